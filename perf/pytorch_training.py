"""What the comparisons of training steps share: where a step's time goes, on hccl and on Gloo.

A rank's time in a blocking call, or in the wait for an asynchronous one, is split at the moment
when the last rank makes that call: waiting before, communication after. Across hosts, that is as
exact as their clocks agree. The time to start an asynchronous call is all communication.

What a backend's threads do while the model computes is in neither. Where they share its core, it
lengthens "the rest". Their CPU time is given too, of which a part lies within the waits.
"""

from __future__ import annotations

import abc
import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytorch_comparison as comparison
import torch
import torch.distributed as dist

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
import dlrm

__all__ = ["Call", "TimedTraining", "compare", "dlrm", "make_parser"]


@dataclass(slots=True)
class Call:
    """A collective's moments on one rank, in nanoseconds. A blocking call is all wait."""

    entered: int
    started: int
    wait_began: int = 0
    wait_ended: int = 0


class TimedTraining(abc.ABC):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.losses: list[float] = []
        self.calls: dict[str, list[Call]] = defaultdict(list)
        self.times: dict[str, list[float]] = defaultdict(list)

    def prepare(self, batch: dlrm.Batch) -> Any:
        """Gives a batch the form that `step` takes, before the clock starts."""
        return batch

    @abc.abstractmethod
    def step(self, batch: Any) -> float:
        """Returns the loss. Each step adds one call under each name in `calls`."""

    def run_round(self, steps: int, samples: int) -> None:
        """Adds a figure to each of `times`: microseconds a step, as a mean over steps and ranks."""
        numbers = range(len(self.losses), len(self.losses) + steps)
        batches = [self.prepare(dlrm.generate(n, dist.get_rank(), samples)) for n in numbers]
        self.calls.clear()
        dist.barrier(self.group)
        other_threads = time.thread_time_ns() - time.process_time_ns()
        began = time.perf_counter_ns()
        self.losses += [self.step(batch) for batch in batches]
        elapsed = time.perf_counter_ns() - began
        other_threads += time.process_time_ns() - time.thread_time_ns()

        def record(name: str, nanoseconds: torch.Tensor) -> None:
            self.times[name].append(nanoseconds.double().mean().item() / 1000)

        moments = [
            [(call.entered, call.started, call.wait_began, call.wait_ended) for call in calls]
            for calls in self.calls.values()
        ]
        # Each is [rank, collective, step].
        entered, started, wait_began, wait_ended = comparison.from_all_ranks(
            torch.tensor(moments)
        ).unbind(3)
        starting = started - entered
        finishing = (wait_ended - wait_began.maximum(entered.amax(0))).clamp(min=0)
        for index, name in enumerate(self.calls):
            record(f"  {name}", (starting + finishing)[:, index])
            if starting[:, index].any():
                record(f"  {name}\n    in the call", starting[:, index])
                record(f"  {name}\n    in the wait", finishing[:, index])
        communication = (starting + finishing).sum(1)
        waiting = (wait_ended - wait_began - finishing).sum(1)
        step, others = comparison.from_all_ranks(torch.tensor([elapsed, other_threads])).T // steps
        record("communication", communication)
        record("waiting for a late rank", waiting)
        record("the rest", step.unsqueeze(1) - communication - waiting)
        record("step", step)
        record("CPU time of other threads", others)


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=comparison.positive, default=30)
    parser.add_argument("--steps", type=comparison.positive, default=10, help="in each round")
    parser.add_argument("--batch", type=comparison.positive, default=128, help="samples a rank")
    parser.add_argument("--untuned", action="store_true", help="leave the system's defaults")
    return parser


def compare(trainings: Mapping[str, TimedTraining], options: argparse.Namespace) -> None:
    for backend in comparison.alternate(1 + options.rounds):
        trainings[backend].run_round(options.steps, options.batch)

    comparison.heading("in one step")
    gloo, hccl = trainings["gloo"], trainings["hccl"]
    for name in gloo.times:
        # The first round warms up.
        comparison.row(name.splitlines()[-1], gloo.times[name][1:], hccl.times[name][1:])
    for backend, training in trainings.items():
        first, last = training.losses[0], training.losses[-1]
        comparison.report(f"loss on {backend}: {first:.5f} to {last:.5f}")
