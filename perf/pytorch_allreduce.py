"""Times a blocking dist.all_reduce of float32 on hccl and on Gloo, and checks its results.

torchrun --nproc-per-node 2 perf/pytorch_allreduce.py
"""

from __future__ import annotations

import argparse
import time
from typing import Any

import pytorch_comparison as comparison
import torch
import torch.distributed as dist


def time_batch(tensor: torch.Tensor, group: Any) -> float:
    """Returns the mean time of a call, in microseconds, over calls and ranks."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    calls = max(1, min(100, (16 << 20) // tensor.nbytes))
    elapsed = 0
    dist.barrier(group)
    for call in range(calls):
        # As in training, the input is fresh and the result is read.
        tensor.fill_(rank + call)
        began = time.perf_counter_ns()
        dist.all_reduce(tensor, group=group)
        elapsed += time.perf_counter_ns() - began
        least, most = tensor.aminmax()
        if not least.item() == most.item() == ranks * call + ranks * (ranks - 1) // 2:
            raise SystemExit(f"{dist.get_backend(group)} gave a wrong sum")
    return comparison.from_all_ranks(torch.tensor(elapsed / calls / 1000)).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Times all_reduce on hccl and on Gloo.")
    parser.add_argument("--rounds", type=comparison.positive, default=15)
    parser.add_argument("--max-bytes", type=comparison.positive, default=128 << 20)
    parser.add_argument("--untuned", action="store_true", help="leave the system's defaults")
    options = parser.parse_args()

    groups = comparison.join(tuned=not options.untuned)
    comparison.heading("bytes")
    size = 8
    while size <= options.max_bytes:
        tensor = torch.empty(size // 4)
        times: dict[str, list[float]] = {backend: [] for backend in groups}
        for backend in comparison.alternate(1 + options.rounds):
            times[backend].append(time_batch(tensor, groups[backend]))
        # The first round warms up.
        comparison.row(str(size), times["gloo"][1:], times["hccl"][1:])
        size *= 4
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
