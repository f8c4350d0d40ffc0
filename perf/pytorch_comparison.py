"""What the comparisons of hccl with Gloo share: one job with both, and Gloo at its best."""

from __future__ import annotations

import ctypes
import os
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

BACKENDS = ("gloo", "hccl")

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def join(tuned: bool, backends: Sequence[str] = BACKENDS) -> dict[str, Any]:
    """Returns a group of all ranks for each backend."""
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("Start this with torchrun --nproc-per-node RANKS")
    if tuned:
        _tune()
    dist.init_process_group("gloo")
    groups = {backend: dist.new_group(backend=backend) for backend in backends}
    report(
        f"PyTorch {torch.__version__}, {dist.get_world_size()} ranks, "
        + ("tuned" if tuned else "untuned")
        + f", TORCH_FR_BUFFER_SIZE={os.environ.get('TORCH_FR_BUFFER_SIZE', '(default)')}"
    )
    return groups


def _tune() -> None:
    """Applies to both backends, whose threads inherit it."""
    cpus = sorted(os.sched_getaffinity(0))
    rank, ranks = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    first, end = rank * len(cpus) // ranks, (rank + 1) * len(cpus) // ranks
    os.sched_setaffinity(0, cpus[first : max(end, first + 1)])
    # Otherwise Gloo's threads preempt each other, which makes it up to ten times slower.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # PyTorch's flight recorder takes a stack trace in every call.
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")
    # Gloo allocates scratch in every call, and would pay for its page faults each time.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def alternate(rounds: int, backends: Sequence[str] = BACKENDS) -> Iterator[str]:
    """Gives each backend a turn in each round, since a machine's speed drifts."""
    for number in range(rounds):
        for backend in backends[:: -1 if number % 2 else 1]:
            dist.barrier()
            yield backend


def from_all_ranks(figures: torch.Tensor) -> torch.Tensor:
    gathered = [torch.empty_like(figures) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, figures)
    return torch.stack(gathered)


def heading(first: str, rival: str = "Gloo") -> None:
    report(f"{first:28}{rival + ', us':>16}{'hccl, us':>12}{'ratio':>8}  quartiles")


def row(name: str, gloo: Sequence[float], hccl: Sequence[float]) -> float:
    """Takes a time for each round. Prints and returns the median of the rounds' ratios."""
    ratios = torch.tensor(gloo) / torch.tensor(hccl)
    low, median, high = ratios.quantile(torch.tensor([0.25, 0.5, 0.75])).tolist()
    times = f"{statistics.median(gloo):12.1f}{statistics.median(hccl):12.1f}"
    report(f"{name:32}{times}{median:8.2f}  {low:.2f}-{high:.2f}")
    return float(median)


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
