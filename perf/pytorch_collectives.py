"""Times single calls from Python on hccl and on a rival in turns, and checks their results.

    torchrun --nproc-per-node 2 perf/pytorch_collectives.py              # against Gloo
    torchrun --nproc-per-node 2 perf/pytorch_collectives.py --deepspeed

A size is that of a rank's larger tensor. An asynchronous or functional call is waited for at once.
The time of a ping-pong is its round trip, between each even rank and the next.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pytorch_comparison as comparison
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

OPERATIONS = ("allreduce", "alltoall", "allgather", "reduce-scatter", "ping-pong")
FORMS = ("blocking", "async", "functional")
GLOO_SIZES = (8, 4 << 10, 256 << 10, 16 << 20)
DEEPSPEED_SIZES = tuple(1024 * 4**power for power in range(9))

# Newer versions of PyTorch renamed these, and warn in every call of the old names.
ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Call(NamedTuple):
    """A call with its arguments bound."""

    run: Callable[[], Any]
    input: torch.Tensor
    # This is None if `run` returns the output.
    output: torch.Tensor | None
    # For each equal block of the output, the ranks whose inputs it is the sum of.
    sources: Sequence[Sequence[int]]


def bind(operation: str, form: str, size: int, group: Any) -> Call:
    rank, ranks = dist.get_rank(), range(dist.get_world_size())
    if operation == "ping-pong":
        sent, received = torch.empty(2, max(1, size // 4))
        return Call(ping_pong(form, sent, received, group), sent, received, [[rank ^ 1]])
    if operation == "allreduce":
        tensor = torch.empty(max(1, size // 4))
        if form == "functional":
            reduce = partial(functional.all_reduce, tensor, "sum", group)
            return Call(waited(reduce), tensor, None, [ranks])
        call = Call(partial(dist.all_reduce, tensor, group=group), tensor, tensor, [ranks])
    else:
        block = torch.empty(max(1, size // 4 // len(ranks)))
        whole, each = block.repeat(len(ranks)), [[peer] for peer in ranks]
        choices: dict[str, tuple[Any, torch.Tensor, torch.Tensor, Sequence[Sequence[int]]]] = {
            "alltoall": (dist.all_to_all_single, whole, torch.empty_like(whole), each),
            "allgather": (ALL_GATHER, block, whole, each),
            "reduce-scatter": (REDUCE_SCATTER, whole, block, [ranks]),
        }
        function, given, output, sources = choices[operation]
        call = Call(partial(function, output, given, group=group), given, output, sources)
    start: Callable[..., Any] = call.run
    return call._replace(run=waited(partial(start, async_op=True))) if form == "async" else call


def waited(start: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: start().wait()


def ping_pong(
    form: str, sent: torch.Tensor, received: torch.Tensor, group: Any
) -> Callable[[], Any]:
    peer = dist.get_rank() ^ 1
    send: Callable[[], Any] = partial(dist.send, sent, peer, group)
    receive: Callable[[], Any] = partial(dist.recv, received, peer, group)
    if form == "async":
        send = waited(partial(dist.isend, sent, peer, group))
        receive = waited(partial(dist.irecv, received, peer, group))
    first, second = (send, receive) if peer % 2 else (receive, send)
    return lambda: (first(), second())


def value(rank: int, number: int) -> int:
    """A rank's input to a call. It is small, so that sums are exact in bfloat16 too."""
    return rank % 4 + number % 3


def time_batch(name: str, call: Call, first: int) -> float:
    """Returns the mean time of a call, in microseconds, over calls and ranks."""
    rank, (run, given, output, sources) = dist.get_rank(), call
    calls = max(1, min(100, (16 << 20) // given.nbytes))
    elapsed = []
    for number in range(first, first + 1 + calls):
        # As in training, the input is fresh and the result is read.
        given.fill_(value(rank, number))
        began = time.perf_counter_ns()
        returned = run()
        elapsed.append(time.perf_counter_ns() - began)
        blocks = (returned if output is None else output).chunk(len(sources))
        for block, summed in zip(blocks, sources, strict=True):
            least, most = block.aminmax()
            if not least.item() == most.item() == sum(value(peer, number) for peer in summed):
                raise SystemExit(f"{name} gave a wrong result")
    # The first call only brings the ranks into step, since they leave Gloo's barrier far apart.
    mean = statistics.fmean(elapsed[1:]) / 1000
    return comparison.from_all_ranks(torch.tensor(mean)).mean().item()


def time_rounds(calls: dict[str, Call], rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name in comparison.alternate(1 + rounds, list(calls)):
        times[name].append(time_batch(name, calls[name], len(times[name])))
    # The first round warms up.
    return {name: each[1:] for name, each in times.items()}


def against_gloo(groups: dict[str, Any], options: argparse.Namespace) -> None:
    for operation, form in selected(options):
        comparison.heading(f"{operation}, {form}")
        for size in options.bytes or GLOO_SIZES:
            calls = {name: bind(operation, form, size, group) for name, group in groups.items()}
            times = time_rounds(calls, options.rounds)
            comparison.row(str(size), times["gloo"], times["hccl"])


def selected(options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    for operation in options.operations:
        if operation == "ping-pong" and dist.get_world_size() % 2:
            comparison.report("ping-pong is left out: it needs an even number of ranks")
            continue
        for form in options.forms:
            if form != "functional" or operation == "allreduce":
                yield operation, form


def load_deepspeed() -> Callable[[torch.Tensor], Any]:
    """Returns DeepSpeed's operator itself, without the checks of deepspeed.comm around it."""
    from deepspeed.ops.op_builder import ShareMemCommBuilder

    rank, ranks = dist.get_rank(), dist.get_world_size()
    if int(os.environ["LOCAL_WORLD_SIZE"]) != ranks:
        raise SystemExit("DeepSpeed's shared-memory allreduce needs all ranks on one host")
    module = ShareMemCommBuilder().load(verbose=False)
    if module.vector_kernel_level() < 2:
        raise SystemExit("DeepSpeed's shared-memory allreduce of bfloat16 needs AVX-512")
    # Its copies and sums use OpenMP, so it gets all of this rank's cores.
    torch.set_num_threads(max(1, len(os.sched_getaffinity(os.getppid())) // ranks))
    os.environ["LOCAL_SIZE"] = str(ranks)
    module.initialize(ranks, rank)
    dist.barrier()
    # DeepSpeed would leave 66 MiB for each rank behind.
    job = f"{os.getuid()}_{os.environ['MASTER_ADDR']}_{os.environ['MASTER_PORT']}"
    Path(f"/dev/shm/deepspeed_allreduce_buffer_{job}_{rank}").unlink(missing_ok=True)
    operator: Callable[[torch.Tensor], Any] = torch.ops.deepspeed.inference_all_reduce_.default
    return operator


def against_deepspeed(group: Any, options: argparse.Namespace) -> None:
    """Calls hccl both as scripts do, and by the group's method, which skips PyTorch's checks."""
    operator = load_deepspeed()
    blocking = dist.AllreduceOptions()
    blocking.asyncOp = False
    results = {}
    for dtype in ("bfloat16", "float32"):
        for size in options.bytes or DEEPSPEED_SIZES:
            element = getattr(torch, dtype)
            tensor = torch.empty(max(1, size // element.itemsize), dtype=element)
            runs: dict[str, Callable[[], Any]] = {
                "DeepSpeed": partial(operator, tensor),
                "dist.all_reduce": partial(dist.all_reduce, tensor, group=group),
                "group.allreduce": partial(allreduce_by_method, group, [tensor], blocking),
            }
            sources = [range(dist.get_world_size())]
            calls = {name: Call(run, tensor, tensor, sources) for name, run in runs.items()}
            results[f"{dtype} {size}"] = time_rounds(calls, options.rounds)
    for way in ("dist.all_reduce", "group.allreduce"):
        comparison.heading(way, "DeepSpeed")
        ratios = [comparison.row(name, t["DeepSpeed"], t[way]) for name, t in results.items()]
        mean = statistics.geometric_mean(ratios)
        comparison.report(f"geometric mean of the ratios: {mean:.2f}, least: {min(ratios):.2f}")


def allreduce_by_method(group: Any, tensors: list[torch.Tensor], options: Any) -> None:
    if (work := group.allreduce(tensors, options)) is not None:
        work.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description="Times calls on hccl, and on Gloo or DeepSpeed.")
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--bytes", nargs="+", type=comparison.positive, help="the sizes")
    parser.add_argument("--rounds", type=comparison.positive, default=9)
    parser.add_argument("--untuned", action="store_true", help="leave the system's defaults")
    parser.add_argument(
        "--deepspeed", action="store_true", help="compare with its shared-memory allreduce"
    )
    options = parser.parse_args()
    if options.deepspeed and (options.operations, options.forms) != (OPERATIONS, FORMS):
        parser.error("--deepspeed times only a blocking allreduce")
    if set(options.forms) == {"functional"} and "allreduce" not in options.operations:
        parser.error("only allreduce is timed in the functional form")

    groups = comparison.join(tuned=not options.untuned)
    if options.deepspeed:
        against_deepspeed(groups["hccl"], options)
    else:
        against_gloo(groups, options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
