"""The hccl backend for torch.distributed: ``init_process_group("hccl")``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hccl import _backend, _extension, _imports
from hccl._backend import SECOND_NAME, ProcessGroupHCCL
from hccl._groups import Counters, counters, drop_failed_ranks, failed_ranks
from hccl._wire import wire

if TYPE_CHECKING:
    import torch

__all__ = [
    "SECOND_NAME",
    "Counters",
    "ProcessGroupHCCL",
    "counters",
    "drop_failed_ranks",
    "empty",
    "failed_ranks",
    "wire",
]


def empty(*size: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """Like ``torch.empty``, in memory from ``hcclMemAlloc``, which is freed with its last view."""
    import torch

    layout = torch.empty(*size, dtype=dtype, device="meta")  # type: ignore[arg-type]
    tensor: torch.Tensor = _extension.operators().empty(layout.shape, layout.dtype)
    return tensor


def __getattr__(name: str) -> str:
    if name != "__version__":
        raise AttributeError(f"module 'hccl' has no attribute {name!r}")
    # It is slow to import, and `import torch` imports this package.
    import importlib.metadata

    return importlib.metadata.version("hccl")


_imports.after_import("torch", _backend.register)
