"""Measures two ranks that share a GPU, and prints each of hccl's targets there as met or missed.

    torchrun --nproc-per-node 2 perf/pytorch_gpu.py

It times allreduce on hccl, Gloo and NCCL, the host path beside plain copies, and a matrix product
with and without the host path at work. With --device cpu it only shows that the script works.
"""

from __future__ import annotations

import argparse
import functools
import math
import os
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import pytorch_comparison as comparison
import pytorch_gpu_targets as targets
import torch
import torch.distributed as dist

RANKS = 2
# A prime, so that data which is misplaced by a slice does not land on equal values.
PERIOD = 1021
# Each call doubles the values, and float32 has room for that.
MOST_CALLS = 20
PRODUCTS_SECONDS = 0.1


class Queue:
    """A CUDA stream of its own, or on the CPU, nothing."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def current(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()


class AllReduce:
    """A float32 tensor with known values, and checked calls on it."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._queue = Queue(device)
        with self._queue.current():
            count = size // 4
            period = torch.arange(PERIOD, dtype=torch.float32, device=device)
            self._pattern = period.repeat(count // PERIOD + 1)[:count]
            self._tensor = torch.empty_like(self._pattern)

    def seconds_a_call(self, group: Any) -> float:
        """Until its result is there, on the slower rank."""
        calls = max(1, min(MOST_CALLS, (16 << 20) // self._tensor.nbytes))
        self.reset()
        dist.barrier()
        # No kernel runs between the calls, or the ranks would wait for each other's time slices.
        elapsed = seconds(lambda: self.repeat(group, calls, dist.ReduceOp.SUM))
        self.check(group, 2.0**calls)
        return comparison.from_all_ranks(torch.tensor(elapsed / calls)).max().item()

    def reset(self) -> None:
        with self._queue.current():
            torch.add(self._pattern, dist.get_rank(), out=self._tensor)
        self._queue.wait()

    def repeat(self, group: Any, calls: int, op: Any) -> None:
        with self._queue.current():
            for _ in range(calls):
                dist.all_reduce(self._tensor, op, group)
                self._queue.wait()

    def check(self, group: Any, times_the_mean: float) -> None:
        with self._queue.current():
            if not torch.equal(self._tensor, (self._pattern + 0.5) * times_the_mean):
                raise SystemExit(f"{dist.get_backend(group)} gave a wrong result")


class Copies:
    """From the device and to it at once, through pinned memory."""

    def __init__(self, size: int, device: torch.device) -> None:
        near = [torch.ones(size, dtype=torch.uint8) for _ in range(2)]
        if device.type == "cuda":
            near = [tensor.pin_memory() for tensor in near]
        far = [tensor.to(device, copy=True) for tensor in near]
        self._ways = [(Queue(device), near[0], far[0]), (Queue(device), far[1], near[1])]

    def run(self) -> None:
        for queue, target, source in self._ways:
            with queue.current():
                target.copy_(source, non_blocking=True)
        for queue, _, _ in self._ways:
            queue.wait()


class Products:
    """Enough products of square bfloat16 matrices to last about PRODUCTS_SECONDS."""

    def __init__(self, side: int, device: torch.device) -> None:
        self._queue = Queue(device)
        with self._queue.current():
            self._a, self._b, self._c = torch.randn(3, side, side, device=device).bfloat16()
        self.count = 1
        self.count = math.ceil(PRODUCTS_SECONDS / min(seconds(self._run) for _ in range(3)))

    def seconds_when_warm(self) -> float:
        # A GPU that has been idle is faster for a while, until it reaches its power limit.
        self._run()
        return seconds(self._run)

    def _run(self) -> None:
        with self._queue.current():
            for _ in range(self.count):
                torch.mm(self._a, self._b, out=self._c)
        self._queue.wait()


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def of_rank_zero(mine: float) -> float:
    return comparison.from_all_ranks(torch.tensor(mine, dtype=torch.float64))[0].item()


def on_rank_zero(work: Callable[[], float]) -> float:
    """Gives all ranks its result. The others sleep meanwhile."""
    return of_rank_zero(work() if dist.get_rank() == 0 else 0)


def by_turns(rounds: int, timers: Mapping[str, Callable[[], float]]) -> targets.Times:
    times = defaultdict(list)
    for name in comparison.alternate(1 + rounds, list(timers)):
        times[name].append(timers[name]())
    # The first round warms up.
    return {name: each[1:] for name, each in times.items()}


def measure_sizes(groups: dict[str, Any], options: argparse.Namespace) -> list[str]:
    peers = [name for name in groups if name != "hccl"]
    columns = [f"{name}, us" for name in groups] + [f"{peer}/hccl" for peer in peers]
    comparison.report("".join(f"{column:>12}" for column in ["bytes", *columns]))
    by_size = {}
    for size in (1 << power for power in range(3, options.max_bytes.bit_length())):
        time_on = AllReduce(size, options.device).seconds_a_call
        timers = {name: functools.partial(time_on, group) for name, group in groups.items()}
        times = by_size[size] = by_turns(options.rounds, timers)
        cells = [f"{1e6 * statistics.median(times[name]):12.1f}" for name in groups]
        cells += [f"{targets.speedup(times, peer):12.2f}" for peer in peers]
        comparison.report(f"{size:12}" + "".join(cells))
    return targets.judge_sizes(by_size)


def measure_copies(host_path: Any, options: argparse.Namespace) -> str:
    size = options.max_bytes
    allreduce, copies = AllReduce(size, options.device), Copies(size, options.device)
    # Both are the time to move `size` each way. Each rank's tensor leaves the GPU and returns.
    timers = {
        "copies": lambda: on_rank_zero(lambda: seconds(copies.run)),
        "host path": lambda: allreduce.seconds_a_call(host_path) / RANKS,
    }
    times = by_turns(options.rounds, timers)
    for name, each in times.items():
        comparison.report(
            f"{name}: {size / statistics.median(each) / 1e9:.2f} GB/s each way at once"
        )
    return targets.judge_copies(targets.ratios(times, "copies", "host path"))


def measure_product(host_path: Any, options: argparse.Namespace) -> str:
    allreduce = AllReduce(options.max_bytes, options.device)
    products = Products(options.matrix, options.device) if dist.get_rank() == 0 else None
    calls = math.ceil(3 * PRODUCTS_SECONDS / allreduce.seconds_a_call(host_path))
    allreduce.reset()
    rates: list[float] = []

    def alone() -> float:
        return on_rank_zero(lambda: products.seconds_when_warm() if products else 0)

    def traffic(started: threading.Event) -> float:
        # A mean leaves the values as they are, however often it is taken.
        try:
            allreduce.repeat(host_path, 1, dist.ReduceOp.AVG)
        finally:
            started.set()
        return seconds(lambda: allreduce.repeat(host_path, calls, dist.ReduceOp.AVG))

    def beside() -> float:
        nonlocal calls
        while True:
            started = threading.Event()
            running = background.submit(traffic, started)
            started.wait()
            elapsed = products.seconds_when_warm() if products else 0
            outlasted = not running.done()
            rate = RANKS * options.max_bytes * calls / running.result()
            if of_rank_zero(outlasted):
                rates.append(rate)
                return of_rank_zero(elapsed)
            calls *= 2

    with ThreadPoolExecutor(1) as background:
        times = by_turns(options.pairs, {"alone": alone, "beside": beside})
    allreduce.check(host_path, 1)
    if products:
        alone_ms, beside_ms = (1e3 * statistics.median(t) / products.count for t in times.values())
        comparison.report(
            f"a product of side {options.matrix}: {alone_ms:.3f} ms alone, and {beside_ms:.3f} ms "
            f"beside {statistics.median(rates) / 1e9:.2f} GB/s each way; {options.pairs} pairs"
        )
    return targets.judge_product([r - 1 for r in targets.ratios(times, "beside", "alone")])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Measures two ranks that share a GPU.")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--max-bytes", type=int, default=256 << 20, help="a power of two")
    parser.add_argument("--rounds", type=comparison.positive, default=11, help="at each size")
    parser.add_argument("--matrix", type=comparison.positive, default=8192, help="its side")
    parser.add_argument("--pairs", type=int, default=200, help="of products alone and disturbed")
    options = parser.parse_args()
    if options.max_bytes < 8 or options.max_bytes.bit_count() != 1:
        parser.error("--max-bytes must be a power of two, at least 8")
    if options.pairs < targets.FEWEST_PAIRS:
        parser.error(f"a confidence interval needs at least {targets.FEWEST_PAIRS} --pairs")
    if os.environ.get("LOCAL_WORLD_SIZE") != str(RANKS) or os.environ["WORLD_SIZE"] != str(RANKS):
        parser.error(f"start this on one host, with torchrun --nproc-per-node {RANKS}")
    if options.device == "cuda" and not (torch.cuda.is_available() and dist.is_nccl_available()):
        parser.error("it needs a GPU, and a PyTorch with CUDA and NCCL; --device cpu does without")
    options.device = torch.device("cuda:0" if options.device == "cuda" else "cpu")
    return options


def main() -> None:
    options = parse_options()
    on_gpu = options.device.type == "cuda"
    # NCCL takes two ranks on one GPU only if it believes them to be on two hosts.
    os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
    groups = comparison.join(tuned=True, backends=["gloo", *(["nccl"] if on_gpu else []), "hccl"])
    comparison.report(f"Both on {torch.cuda.get_device_name(0) if on_gpu else 'the CPU'}")
    results = measure_sizes(groups, options)

    os.environ["HCCL_CUDA_KERNELS"] = "0"
    host_path = dist.new_group(backend="hccl")
    results += [measure_copies(host_path, options), measure_product(host_path, options)]
    caveat = (
        "NCCL ran over the network, in time slices: this says nothing of it on several GPUs."
        if on_gpu
        else "The targets are for a GPU. On the CPU, these lines mean nothing."
    )
    comparison.report("\n".join(["", *results, caveat]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
