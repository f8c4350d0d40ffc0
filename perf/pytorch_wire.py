"""Trains a language model and a recommendation model in each wire format.

    HCCL_TRANSPORT=tcp torchrun --nproc-per-node 2 perf/pytorch_wire.py loss >losses.jsonl
    python3 perf/pytorch_wire_report.py losses.jsonl curves.svg
    scripts/shaped-pair 100 python perf/pytorch_wire.py time
    HCCL_TRANSPORT=tcp torchrun --nproc-per-node 8 perf/pytorch_wire.py error

"loss" gives a line of JSON for each run, "time" the time of a step, and "error" that of an
allreduce of the gradients. Losses do not depend on the link's speed.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
import time

import hccl
import pytorch_comparison as comparison
import torch
import torch.distributed as dist
from pytorch_wire_models import FORMATS, MODELS, TORCH_HOOK, WAYS
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future


def train(name: str, group: dist.ProcessGroup, options: argparse.Namespace) -> None:
    for seed, way in itertools.product(options.seeds, options.ways):
        training = MODELS[name](way, seed, group)
        steps = options.steps or training.steps
        before = hccl.counters(group).bytes_sent
        losses = [training.step(training.batch(step)) for step in range(steps)]
        sent = (hccl.counters(group).bytes_sent - before) // steps
        own = torch.tensor([*losses, training.final_loss(losses)], dtype=torch.float64)
        *losses, final = comparison.from_all_ranks(own).mean(0).round(decimals=5).tolist()
        run = {"model": name, "way": way, "seed": seed, "bytes": sent, "final": final}
        comparison.report(json.dumps({**run, "losses": losses}))


def time_steps(name: str, group: dist.ProcessGroup, options: argparse.Namespace) -> None:
    trainings = {way: MODELS[name](way, options.seeds[0], group) for way in options.ways}
    times: dict[str, list[float]] = {way: [] for way in trainings}
    for way in comparison.alternate(1 + options.rounds, options.ways):
        training, steps = trainings[way], options.steps or 4
        batches = [training.batch(len(times[way]) * steps + step) for step in range(steps)]
        dist.barrier(group)
        began = time.perf_counter()
        for batch in batches:
            training.step(batch)
        dist.barrier(group)
        times[way].append((time.perf_counter() - began) * 1000 / steps)
    rivals = [way for way in ("exact", TORCH_HOOK) if way in times]
    headings = "".join(f"{'against ' + way:>28}" for way in rivals)
    comparison.report(f"{name:20}{'step, ms':>9}{headings}")
    for way, own in times.items():
        line = f"{way:20}{statistics.median(own[1:]):9.1f}"  # The first round warms up.
        for rival in rivals:
            ratios = [theirs / ours for theirs, ours in zip(times[rival], own, strict=True)][1:]
            line += f"{statistics.median(ratios):16.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        comparison.report(line)


def measure_errors(name: str, group: dist.ProcessGroup, options: argparse.Namespace) -> None:
    training = MODELS[name]("exact", options.seeds[0], group)
    steps = options.steps or 100
    comparison.report(f"{name + ', L2 error in %':32}" + "".join(f"{each:>10}" for each in FORMATS))
    own: list[torch.Tensor] = []

    def keep_and_average(state: dist.ProcessGroup, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        own.append(bucket.buffer().clone())
        return allreduce_hook(state, bucket)

    training.model.register_comm_hook(group, keep_and_average)
    for step in range(1, steps + 1):
        own.clear()
        training.step(training.batch(step))
        if step not in (1, steps):
            continue
        exact = torch.cat(own).double()
        dist.all_reduce(exact, group=group)
        line = f"{f'step {step}, {len(exact)} gradients':32}"
        for format in FORMATS:
            lossy = torch.cat(own)
            with hccl.wire(format):
                dist.all_reduce(lossy, group=group)
            line += f"{100 * (lossy - exact).norm() / exact.norm():10.2f}"
        comparison.report(line)


TASKS = {"loss": train, "time": time_steps, "error": measure_errors}


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains two models in each wire format.")
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="only loss uses several")
    parser.add_argument("--steps", type=comparison.positive, help="in a run, or in a timed round")
    parser.add_argument("--rounds", type=comparison.positive, default=5)
    options = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        group = comparison.join(tuned=True, backends=["hccl"])["hccl"]
    for name in options.models:
        TASKS[options.task](name, group, options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
