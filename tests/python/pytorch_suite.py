"""Runs the distributed tests that ship inside PyTorch on Gloo and on hccl, and compares them.

Usage: python tests/python/pytorch_suite.py [--ranks 3] [--replace] [--shard INDEX OF] [PART...]

It fails if Gloo passes a test that hccl does not, unless REASONS says why.
"""

import argparse
import collections
import contextlib
import multiprocessing
import os
import sys
import tempfile
import unittest

REASONS = {
    "test_ddp_logging_data_cpu": 'DDP logs every backend from outside PyTorch as "custom"',
}


class AlsoGloo(str):
    """A backend's name that also takes the branches that the tests keep for Gloo."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("gloo", str(self))

    def __ne__(self, other):
        return not self == other


@contextlib.contextmanager
def output_into(file):
    saved = [os.dup(1), os.dup(2)]
    for descriptor in (1, 2):
        os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        for descriptor, original in zip((1, 2), saved, strict=True):
            os.dup2(original, descriptor)
            os.close(original)


def load_suite(ranks):
    # The suite's decorators skip by the backend's name when it is imported. With Gloo's name, they
    # keep all that Gloo runs.
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(ranks), OMP_NUM_THREADS="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", HCCL_SOCKET_IFNAME="lo")
    import torch._dynamo  # So that the ranks need not.
    from hccl import _build
    from torch.testing._internal import common_distributed
    from torch.testing._internal.distributed import distributed_test

    _build.find_or_build()
    for backends in common_distributed.DistTestCases.backend_feature.values():
        if "gloo" in backends:
            backends.add("hccl")

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            # Spawning would import PyTorch again in every rank of every test.
            self._start_processes(multiprocessing.get_context("fork").Process)

        def run_test(self, *arguments):
            backend = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
            assert backend.name() == os.environ["SERVED_BY"]
            super().run_test(*arguments)

    return distributed_test, Suite


def run(module, test, backend, replace=False):
    """Returns "passed", "skipped" or "failed", and what the test said."""
    asked = "gloo" if replace else backend
    os.environ.update(BACKEND=asked, SERVED_BY=backend, HCCL_REPLACE="gloo" if replace else "")
    module.BACKEND = AlsoGloo(asked)
    result = unittest.TestResult()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with output_into(log):
            unittest.TestSuite([test]).run(result)
        log.seek(0)
        said = log.read() + "".join(text for _, text in result.errors + result.failures)
    return (
        "failed" if not result.wasSuccessful() else "skipped" if result.skipped else "passed",
        said,
    )


def main():
    parser = argparse.ArgumentParser(description="Runs PyTorch's own tests on Gloo and on hccl.")
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--replace", action="store_true", help="reach hccl by HCCL_REPLACE=gloo")
    parser.add_argument("parts", nargs="*", help="run only the tests whose names hold one of these")
    parser.add_argument("--shard", nargs=2, type=int, default=[0, 1], metavar=("INDEX", "OF"))
    options = parser.parse_args()

    module, suite = load_suite(options.ranks)
    names = unittest.defaultTestLoader.getTestCaseNames(suite)[options.shard[0] :: options.shard[1]]
    tally = collections.Counter()
    unexplained = 0
    for name in [n for n in names if any(part in n for part in options.parts or [""])]:
        gloo, _ = run(module, suite(name), "gloo")
        # Skips are for want of GPUs or of ranks, or are meant for another backend.
        ours, said = gloo, ""
        if gloo != "skipped":
            ours, said = run(module, suite(name), "hccl", options.replace)
        tally[gloo, ours] += 1
        if gloo != "skipped":
            print(f"{name}: Gloo {gloo}, hccl {ours}", flush=True)
        if gloo == "passed" and ours != "passed":
            print(f"  because {REASONS[name]}" if name in REASONS else said, flush=True)
            unexplained += name not in REASONS
    print(f"PyTorch {module.torch.__version__}, {options.ranks} ranks")
    for (gloo, ours), count in sorted(tally.items()):
        print(f"{count:4}  Gloo {gloo}, hccl {ours}")
    sys.exit(1 if unexplained or not tally["passed", "passed"] else 0)


if __name__ == "__main__":
    main()
