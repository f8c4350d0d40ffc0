"""Trains examples/dlrm.py on hccl and on Gloo in turns, and prints where the time goes.

    torchrun --nproc-per-node 2 perf/pytorch_dlrm.py

A rank's time in a collective is split at the moment when the last rank enters it: waiting before,
communication after. Across hosts, that is as exact as their clocks agree.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytorch_comparison as comparison
import torch
import torch.distributed as dist

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
import dlrm


class TimedTrainer(dlrm.Trainer):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self.losses: list[float] = []
        self.spans: dict[str, list[tuple[int, int]]] = defaultdict(list)
        self.times: dict[str, list[float]] = defaultdict(list)

    def communicate(self, name: str, collective: Callable[..., Any], *arguments: Any) -> None:
        entered = time.time_ns()
        super().communicate(name, collective, *arguments)
        self.spans[name].append((entered, time.time_ns()))

    def run_round(self, steps: int, samples: int) -> None:
        """Adds a figure to each of `times`: microseconds a step, as a mean over steps and ranks."""
        batches = [dlrm.generate(len(self.losses) + i, self.rank, samples) for i in range(steps)]
        self.spans.clear()
        dist.barrier(self.group)
        began = time.perf_counter_ns()
        self.losses += [self.step(batch)[0] for batch in batches]
        elapsed = time.perf_counter_ns() - began

        def record(name: str, nanoseconds: torch.Tensor) -> None:
            self.times[name].append(nanoseconds.double().mean().item() / 1000)

        # [rank, collective, step]
        entered, left = comparison.from_all_ranks(torch.tensor([*self.spans.values()])).unbind(3)
        all_there = entered.amax(0)
        communication = (left - all_there).clamp(min=0)
        for index, name in enumerate(self.spans):
            record(f"  {name}", communication[:, index])
        record("communication", communication.sum(1))
        record("waiting for a late rank", (left - entered - communication).sum(1))
        record("step", comparison.from_all_ranks(torch.tensor(elapsed // steps)))


def main() -> None:
    parser = argparse.ArgumentParser(description="Times a recommendation model on hccl and Gloo.")
    parser.add_argument("--rounds", type=comparison.positive, default=30)
    parser.add_argument("--steps", type=comparison.positive, default=10, help="in each round")
    parser.add_argument("--batch", type=comparison.positive, default=128, help="samples a rank")
    parser.add_argument("--untuned", action="store_true", help="leave the system's defaults")
    options = parser.parse_args()

    groups = comparison.join(tuned=not options.untuned)
    trainers = {backend: TimedTrainer(group) for backend, group in groups.items()}
    for backend in comparison.alternate(1 + options.rounds):
        trainers[backend].run_round(options.steps, options.batch)

    comparison.heading("in one step")
    gloo, hccl = trainers["gloo"], trainers["hccl"]
    for name in gloo.times:
        # The first round warms up.
        comparison.row(name, gloo.times[name][1:], hccl.times[name][1:])
    for backend, trainer in trainers.items():
        comparison.report(f"loss on {backend}: {trainer.losses[0]:.5f} to {trainer.losses[-1]:.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
