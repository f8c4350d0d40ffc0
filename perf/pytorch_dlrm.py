"""Trains examples/dlrm.py on hccl and on Gloo in turns, and prints where the time goes.

    torchrun --nproc-per-node 2 perf/pytorch_dlrm.py

All its collectives block. pytorch_training.py says how their time is counted.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import pytorch_comparison as comparison
import torch.distributed as dist
from pytorch_training import Call, TimedTraining, compare, dlrm, make_parser


class TimedTrainer(dlrm.Trainer):
    def __init__(self, group: dist.ProcessGroup, calls: dict[str, list[Call]]) -> None:
        super().__init__(group)
        self.calls = calls

    def communicate(self, name: str, collective: Callable[..., Any], *arguments: Any) -> None:
        entered = time.time_ns()
        super().communicate(name, collective, *arguments)
        self.calls[name].append(Call(entered, entered, entered, time.time_ns()))


class Training(TimedTraining):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self.trainer = TimedTrainer(group, self.calls)

    def step(self, batch: dlrm.Batch) -> float:
        return self.trainer.step(batch)[0]


def main() -> None:
    options = make_parser("Times a recommendation model on hccl and Gloo.").parse_args()
    groups = comparison.join(tuned=not options.untuned)
    compare({backend: Training(group) for backend, group in groups.items()}, options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
