"""Runs the distributed tests that ship inside TorchRec on Gloo and on hccl, and compares them.

Usage: python tests/frameworks/torchrec_suite.py [--examples 4] [--replace] [PART_OF_A_NAME...]

It also runs the tests that TorchRec keeps from Gloo or from CPUs, such as those of row-wise
sharding. FBGEMM's kernels for CPUs fail a few of their examples on any backend, so each example
counts alone. The run fails if Gloo passes one that hccl does not.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import traceback
import unittest
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
from pytorch_suite import output_into

# These need FBGEMM's kernels for GPUs, whatever the backend.
NEED_A_GPU = ("test_sharding_multiple_kernels", "numerical_equivalence")
# The suites wait forever for a rank that has crashed.
SECONDS_FOR_AN_EXAMPLE = 30
# The outcomes on Gloo and on hccl.
ACCEPTED = {("passed", "passed"), ("failed", "passed"), ("failed", "failed")}


class NotGloo(str):
    """A backend's name that passes no test for Gloo's, on which TorchRec skips some cases."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other != "gloo" and str(self) == other


def reporting(body):
    """Makes a test print the outcome of each example, and go on after one that fails."""
    import hypothesis
    import numpy
    import torch

    @functools.wraps(body)
    def test(self, **example):
        hypothesis.assume("uvm" not in example.get("kernel_type", ""))
        # The suites take their seeds from the clock.
        for seed in (random.seed, numpy.random.seed, torch.manual_seed):
            seed(0)
        try:
            body(self, **example)
            print("\nOutcome: passed", flush=True)
        except hypothesis.errors.UnsatisfiedAssumption:
            raise
        except Exception:
            print(example, traceback.format_exc(), "Outcome: failed", sep="\n", flush=True)

    return test


def load_tests(examples):
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", HCCL_SOCKET_IFNAME="lo")
    import hypothesis
    import torch
    import torchrec  # noqa: F401
    from hccl import _build

    _build.find_or_build()
    # Both backends get the same examples.
    bounded = hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    # The suites import this for a case that none of them has, and the wheel leaves it out.
    sys.modules["torchrec.distributed.tests.test_sequence_model"] = mock.Mock()
    # The suites' decorators count the GPUs when they are imported, but the tests take CPUs too.
    with mock.patch.object(torch.cuda, "device_count", return_value=8):
        from torchrec.distributed.test_utils import test_model_parallel, test_model_parallel_base

    for suite in (
        test_model_parallel._ModelParallelBase,
        test_model_parallel_base.ModelParallelSparseOnlyBase,
        test_model_parallel_base.ModelParallelStateDictBase,
    ):
        for name in unittest.defaultTestLoader.getTestCaseNames(suite):
            if hypothesis.is_hypothesis_test(method := getattr(suite, name)):
                method._hypothesis_internal_use_settings = bounded
                method.hypothesis.inner_test = reporting(method.hypothesis.inner_test)
            else:
                setattr(suite, name, reporting(method))
            yield suite, name


def run_here(suite, name, backend, replace):
    import hccl
    import torch.distributed as dist

    os.setpgrp()
    if replace:
        os.environ["HCCL_REPLACE"] = "gloo"
    init_process_group = dist.init_process_group
    groups = multiprocessing.Value("i", 0)

    def checked(**options):
        init_process_group(**{**options, "backend": "gloo" if replace else backend})
        if backend == "hccl":
            # This raises if another backend serves the group.
            hccl.counters()
        groups.value += 1

    dist.init_process_group = checked
    suite.backend = NotGloo(backend)
    test = suite(name)
    # Spawning would import TorchRec again in every rank of every example.
    test._mp_init_mode = "fork"
    result = unittest.TestResult()
    # A TestSuite would call setUpClass, which skips any backend but NCCL and Gloo.
    test.run(result)
    assert result.wasSuccessful(), result.errors + result.failures
    assert groups.value, "the test made no group"


def run(seconds, *arguments):
    """Returns the outcome of each example, or none if the test broke off, and what it said."""
    # Tests of one rank make their group in their own process, and the others fork theirs.
    process = multiprocessing.get_context("fork").Process(target=run_here, args=arguments)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with output_into(log):
            process.start()
            try:
                process.join(seconds)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.join()
        log.seek(0)
        said = log.read()
    outcomes = re.findall(r"^Outcome: (\w+)", said, re.MULTILINE)
    return outcomes if process.exitcode == 0 else [], said


def main():
    parser = argparse.ArgumentParser(description="Runs TorchRec's own tests on Gloo and on hccl.")
    parser.add_argument("--examples", type=int, default=4, help="the most for each test")
    parser.add_argument("--replace", action="store_true", help="use HCCL_REPLACE, not the name")
    parser.add_argument("parts", nargs="*", help="run only the tests whose names hold one of these")
    options = parser.parse_args()

    seconds = SECONDS_FOR_AN_EXAMPLE * options.examples
    tally = collections.Counter()
    for suite, name in load_tests(options.examples):
        if not any(part in name for part in options.parts or [""]):
            continue
        if any(part in name for part in NEED_A_GPU):
            print(f"{name}: needs a GPU", flush=True)
            continue
        gloo, _ = run(seconds, suite, name, "gloo", False)
        ours, said = run(seconds, suite, name, "hccl", options.replace)
        pairs = list(itertools.zip_longest(gloo, ours or ["broke off"], fillvalue="broke off"))
        tally.update(pairs)
        passed = f"Gloo {gloo.count('passed')}, hccl {ours.count('passed')}"
        print(f"{name}: of {len(pairs)} passed {passed}", flush=True)
        if not ACCEPTED.issuperset(pairs):
            print(said, flush=True)
    for (gloo, ours), count in sorted(tally.items()):
        print(f"{count:4}  Gloo {gloo}, hccl {ours}")
    sys.exit(0 if ACCEPTED.issuperset(tally) and tally["passed", "passed"] else 1)


if __name__ == "__main__":
    main()
