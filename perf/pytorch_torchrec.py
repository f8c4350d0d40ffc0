"""Trains TorchRec's DLRM on hccl and on Gloo in turns, and prints where the time goes.

    torchrun --nproc-per-node 2 perf/pytorch_torchrec.py

The model has the sizes and the data of examples/dlrm.py. DistributedModelParallel shards its tables
table-wise, and puts its dense layers under DDP. All collectives are asynchronous, and
pytorch_training.py says how their time is counted. With --blocking each is waited for at once, so
that none of its work can hide in the computation.

DDP starts and awaits its allreduces in C++. To time them, a hook makes the same calls from Python,
at the same points of the backward pass.
"""

# TorchRec has no type information, and only this script needs it installed.
# mypy: disable-error-code="import-untyped,import-not-found"

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import hccl
import pytorch_comparison as comparison
import torch
import torch.distributed as dist
from pytorch_training import Call, TimedTraining, compare, dlrm, make_parser
from torch import Tensor
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingEnv, ShardingPlan
from torchrec.models.dlrm import DLRM
from torchrec.optim.optimizers import in_backward_optimizer_filter

TABLES = [f"table_{index}" for index in range(len(dlrm.TABLE_ROWS))]
ALLTOALLS = ("splits", "lengths", "ids", "embeddings", "gradients")
"""What TorchRec exchanges in a step, in order."""

# hccl's first group wraps this method, but DDP's own wait does not pass through the wrapper.
_wait_for_future = torch._C.Future.wait
_all_to_all_single: Callable[..., Any] = dist.all_to_all_single

Batch = tuple[Tensor, KeyedJaggedTensor, Tensor]


class TimedWork(dist.Work):
    """TorchRec waits only for what is a Work."""

    def __init__(self, call: Call, wait: Callable[[], Any]) -> None:
        super().__init__()
        self.call, self.untimed_wait = call, wait

    def wait(self, timeout: Any = None) -> Any:
        began = time.time_ns()
        self.untimed_wait()
        if not self.call.wait_ended:
            self.call.wait_began, self.call.wait_ended = began, time.time_ns()
        return True


def make_model(group: dist.ProcessGroup) -> DistributedModelParallel:
    torch.manual_seed(0)
    configs = [
        EmbeddingBagConfig(rows, dlrm.WIDTH, name, feature_names=[name])
        for name, rows in zip(TABLES, dlrm.TABLE_ROWS, strict=True)
    ]
    tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 0.1})
    places = {name: sharding_plan.table_wise(i % group.size()) for i, name in enumerate(TABLES)}
    plan = sharding_plan.construct_module_sharding_plan(tables, places, device_type="cpu")
    return DistributedModelParallel(
        DLRM(tables, dlrm.DENSE_FEATURES, [512, 256, 64, dlrm.WIDTH], [512, 256, 1]),
        ShardingEnv.from_process_group(group),
        plan=ShardingPlan({"sparse_arch.embedding_bag_collection": plan}),
    )


class Training(TimedTraining):
    def __init__(self, group: dist.ProcessGroup, samples: int, blocking: bool) -> None:
        super().__init__(group)
        self.blocking = blocking
        self.sizes: dict[str, int] = {}
        self.model = make_model(group)
        dense = in_backward_optimizer_filter(self.model.named_parameters())
        self.optimizer = torch.optim.SGD([parameter for _, parameter in dense], lr=0.1)
        # DDP learns the graph in its first steps, and then lays its buckets out anew.
        for number in range(3):
            self.step(self.prepare(dlrm.generate(number, group.rank(), samples)))
        self.model._dmp_wrapped_module.register_comm_hook(None, self.allreduce_bucket)

    def prepare(self, batch: dlrm.Batch) -> Batch:
        sparse = KeyedJaggedTensor(TABLES, batch.ids, lengths=batch.lengths.flatten())
        return batch.dense, sparse, batch.clicks

    def step(self, batch: Batch) -> float:
        dense, sparse, clicks = batch
        self.alltoalls = iter(ALLTOALLS)
        logits = self.model(dense, sparse).squeeze(1)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, clicks)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def run_round(self, steps: int, samples: int) -> None:
        with mock.patch.object(dist, "all_to_all_single", self.all_to_all_single):
            super().run_round(steps, samples)

    def start(self, name: str, sent: Tensor, start: Callable[[], Callable[[], Any]]) -> TimedWork:
        """`start` makes the call, and returns what waits for it."""
        entered = time.time_ns()
        wait = start()
        call = Call(entered, time.time_ns())
        work = TimedWork(call, wait)
        if self.blocking:
            work.wait()
        self.calls[name].append(call)
        self.sizes[name] = sent.nbytes
        return work

    def all_to_all_single(
        self, output: Tensor, input: Tensor, *splits: Any, **options: Any
    ) -> TimedWork:
        return self.start(
            f"alltoall of {next(self.alltoalls)}",
            input,
            lambda: _all_to_all_single(output, input, *splits, **options).wait,
        )

    # DDP refuses annotations that are strings, as all in this file are.
    def allreduce_bucket(self, _state, bucket):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN201
        gradients = bucket.buffer().div_(self.group.size())

        def start() -> Callable[[], Any]:
            future = self.group.allreduce([gradients]).get_future()
            return functools.partial(_wait_for_future, future)

        work = self.start(f"allreduce of DDP's bucket {bucket.index()}", gradients, start)
        # DDP queues its own wait after the last hook, so this one runs just before it.
        torch.autograd.Variable._execution_engine.queue_callback(work.wait)
        done: torch.futures.Future[Tensor] = torch.futures.Future()
        done.set_result(gradients)
        return done


def main() -> None:
    parser = make_parser("Times TorchRec's DLRM on hccl and Gloo.")
    parser.add_argument("--blocking", action="store_true", help="wait for each call at once")
    options = parser.parse_args()

    groups = comparison.join(tuned=not options.untuned)
    trainings = {
        backend: Training(group, options.batch, options.blocking)
        for backend, group in groups.items()
    }
    before = hccl.counters(groups["hccl"]).operations
    compare(trainings, options)
    sizes = trainings["hccl"].sizes
    for name, size in sizes.items():
        comparison.report(f"input of the last {name}: {size} bytes")
    # Each round begins with a barrier.
    timed = (1 + options.rounds) * (1 + options.steps * len(sizes))
    if (made := hccl.counters(groups["hccl"]).operations - before) != timed:
        raise SystemExit(f"The model made {made} calls, but {timed} are accounted for")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
