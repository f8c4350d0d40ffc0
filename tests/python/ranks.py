"""Runs a test's body on several ranks.

They are forked, so that PyTorch is imported once. The test process itself never makes a group.
"""

import faulthandler
import functools
import inspect
import multiprocessing
import multiprocessing.connection
import os
import resource
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

CHECKOUT = Path(__file__).parents[2]
PATIENCE = 120


def run_ranks(body, ranks, *, timeout=PATIENCE, backend="hccl", exit_codes=None):
    """Calls body(rank, ranks) in each rank. Without a backend, the body also gets a store."""

    def main(rank, folder, report):
        try:
            torch.set_num_threads(1)
            # Some ranks are meant to abort.
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            store = dist.FileStore(f"{folder}/store")
            if backend is None:
                body(rank, ranks, store)
            else:
                limit = timedelta(seconds=timeout)
                dist.init_process_group(backend, None, limit, ranks, rank, store)
                body(rank, ranks)
            if dist.is_initialized():
                dist.destroy_process_group()
        except BaseException:
            report.write_text(f"rank {rank}: {traceback.format_exc()}")
            os._exit(1)

    with tempfile.TemporaryDirectory() as folder:
        reports = [Path(folder, f"report-{rank}") for rank in range(ranks)]
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=main, args=(r, folder, reports[r])) for r in range(ranks)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + PATIENCE
        while any(process.is_alive() for process in processes) and time.monotonic() < deadline:
            if any(report.exists() for report in reports):
                deadline = min(deadline, time.monotonic() + 1)
            multiprocessing.connection.wait([p.sentinel for p in processes if p.is_alive()], 0.2)
        for process in processes:
            process.kill()
            process.join()
        if failures := [report.read_text() for report in reports if report.exists()]:
            pytest.fail("\n".join(failures), pytrace=False)
        assert [process.exitcode for process in processes] == (exit_codes or [0] * ranks)


def on_ranks(*counts, **options):
    """Makes a test of body(rank, ranks, ...), for each count of ranks."""

    def decorate(body):
        @functools.wraps(body)
        def test(ranks, **given):
            run_ranks(functools.partial(body, **given), ranks, **options)

        signature = inspect.signature(body)
        kept = [p for name, p in signature.parameters.items() if name not in ("rank", "store")]
        test.__signature__ = signature.replace(parameters=kept)
        return pytest.mark.parametrize("ranks", counts)(test)

    return decorate


def values(seed, *shape, dtype=torch.float32):
    """Whole numbers that differ by place and by seed, and whose sums are exact."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, 30, shape, generator=generator).to(dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE / 2
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def signal(name):
    """With `await_signal`, orders ranks without using the backend."""
    dist.distributed_c10d._get_default_store().set(name, "")


def await_signal(name):
    eventually(lambda: dist.distributed_c10d._get_default_store().check([name]))


def python(*arguments, check=True, **variables):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "OMP_NUM_THREADS": "1", **variables},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def torchrun(ranks, *arguments, **options):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return python(*launcher, f"--nproc-per-node={ranks}", *arguments, **options)
