"""``with hccl.wire("int8"):``. Like _backend, it imports torch late."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from hccl import _extension, _futures

FORMATS = ("exact", "bfloat16", "int8", "mxfp8", "nvfp4")
"""In the order of hcclWire_t."""


class wire(contextlib.ContextDecorator):
    """Sets the wire format of the collectives that this thread starts inside, on all its groups.

    With a `tier`, only hops from that tier outward are encoded. Calls that a format cannot serve
    stay exact: those on other types than float32, bfloat16 and float16, reductions other than sums
    and averages, sparse sums, sends and receives. torch.distributed turns complex64 into float32
    before a backend sees it.

    It nests, and one object may be entered many times, and on several threads.
    """

    def __init__(self, format: str, *, tier: str | None = None) -> None:
        if not isinstance(format, str) or format.lower() not in FORMATS:
            raise ValueError(f"hccl: {format!r} is not a wire format; use {', '.join(FORMATS)}")
        if not isinstance(tier, str | None):
            raise TypeError(f"hccl: a tier is given by its name, not as {tier!r}")
        self.format = format.lower()
        self.tier = tier

    def __call__(self, function: Any) -> Any:
        kinds = (
            inspect.isgeneratorfunction,
            inspect.iscoroutinefunction,
            inspect.isasyncgenfunction,
        )
        if any(is_kind(function) for is_kind in kinds):
            raise TypeError(
                "hccl: a generator or a coroutine runs after its call has left the format"
            )
        return super().__call__(function)

    def __enter__(self) -> None:
        _native().enter(FORMATS.index(self.format), self.tier or "")

    def __exit__(self, *_exception: object) -> None:
        _native().leave()


def quantize(tensor: Any, format: str) -> None:
    """Encodes and decodes a contiguous tensor in place. The library's codecs run on the host."""
    on_host = tensor.cpu()
    _extension.operators().quantize(on_host, FORMATS.index(format))
    if on_host is not tensor:
        tensor.copy_(on_host)


class _Native:
    def __init__(self) -> None:
        import torch

        operators = _futures._HiddenOperators(_extension.operators())
        # The compiler would drop these, since they have no result.
        self.enter: Callable[[int, str], None] = torch._disable_dynamo(operators.enter_wire)
        self.leave: Callable[[], None] = torch._disable_dynamo(operators.leave_wire)
        _keep_module_states_exact()


_native = functools.cache(_Native)


def _keep_module_states_exact() -> None:
    """DDP sends parameters and buffers by this function, the buffers in every forward pass."""
    import torch.distributed as dist

    dist._broadcast_coalesced = wire("exact")(dist._broadcast_coalesced)  # type: ignore[attr-defined]
