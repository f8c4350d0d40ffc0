"""Has DDP and FSDP take their buffers from the backend, which PyTorch does only when it is told."""

from __future__ import annotations

import functools
import math
import os
import sys
from typing import Any

from hccl import _extension, _imports

_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_collectives"


def serve_ddp_and_fsdp(has_gpu: bool) -> None:
    # The variable also changes DDP on NCCL, so it is left alone where that may run.
    if not has_gpu:
        os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")
    _imports.after_import(_FSDP, _serve_fsdp)


def _serve_fsdp() -> None:
    """FSDP's default allocator is not told the group, but the memory serves every group."""
    import torch

    default = getattr(sys.modules[_FSDP], "DefaultAllocMixin", None)
    if default is None:
        return
    plain_allocate = default.allocate
    buffer = _extension.operators().buffer

    @functools.wraps(plain_allocate)
    def allocate(self: Any, size: Any, *, dtype: torch.dtype, device: torch.device) -> Any:
        # A mode, such as that of fake tensors, expects to see torch.empty.
        if torch.compiler.is_compiling() or device.type != "cpu" or _has_mode():
            return plain_allocate(self, size, dtype=dtype, device=device)
        return buffer(math.prod(size), dtype).view(*size)

    default.allocate = allocate


def _has_mode() -> bool:
    import torch

    return torch._C._len_torch_dispatch_stack() > 0
