"""Wire formats for the collectives of FSDP2."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import (
    DefaultAllGather,
    DefaultReduceScatter,
)

from hccl._wire import wire

__all__ = ["set_wire"]


class _InFormat:
    def __init__(self, format: wire) -> None:
        self._format = format

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with self._format:
            return super().__call__(*arguments, **keywords)  # type: ignore[misc]


class _AllGather(_InFormat, DefaultAllGather):
    pass


class _ReduceScatter(_InFormat, DefaultReduceScatter):
    pass


def set_wire(
    model: nn.Module,
    *,
    gradients: str = "exact",
    parameters: str = "exact",
    tier: str | None = None,
) -> None:
    """Sets the formats of the reduce-scatter and of the allgather, in each sharded module.

    They also hold inside ``hccl.wire``. The shards that the optimizer updates are never quantized.
    """
    reduce_scatter = _ReduceScatter(wire(gradients, tier=tier))
    all_gather = _AllGather(wire(parameters, tier=tier))
    sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not sharded:
        raise ValueError("hccl: the model has no sharded module; call fully_shard first")
    for module in sharded:
        module.set_custom_reduce_scatter(reduce_scatter)
        module.set_custom_all_gather(all_gather)
