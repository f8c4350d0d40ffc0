"""Loads the C++ extension, and passes backends between it and Python."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from pathlib import Path
from typing import Any


@functools.cache
def operators() -> Any:
    import torch

    from hccl import _build

    extension = _build.find_or_build()
    # The extension finds the library by its name among those loaded, so it needs no path.
    ctypes.CDLL(str(Path(__file__).parent / "lib" / "libhccl.so"))
    ctypes.CDLL(str(extension))
    return torch.ops.open_hccl


def is_loaded() -> bool:
    return operators.cache_info().currsize > 0


def unwrapped(backend: Any) -> Any:
    """The backend inside wrappers such as that of TORCH_DISTRIBUTED_DEBUG=DETAIL."""
    while hasattr(backend, "wrapped_pg"):
        backend = backend.wrapped_pg
    return backend


def is_ours(backend: object) -> bool:
    """Python sees our backends as objects of the base class, unlike a plug-in of the same name."""
    from torch._C._distributed_c10d import Backend

    return type(backend) is Backend and backend.name() == "hccl"  # type: ignore[attr-defined]


def backends_of(group: Any) -> dict[Any, Any]:
    """The group's hccl backends by device, out of their wrappers."""
    found = {}
    for device in group._device_types:
        # A device may have been registered without a backend.
        with contextlib.suppress(RuntimeError):
            if is_ours(backend := unwrapped(group._get_backend(device))):
                found[device] = backend
    return found


def boxed(backend: Any, device_id: Any = None) -> Any:
    """An operator cannot take a backend, so a group of our own carries it."""
    import torch
    import torch.distributed as dist

    carrier = dist.ProcessGroup(dist.HashStore(), backend.rank(), backend.size())
    # Registering gives the carrier's device to the backend.
    carrier.bound_device_id = getattr(backend, "bound_device_id", device_id)
    carrier._register_backend(torch.device("cpu"), carrier.BackendType.CUSTOM, backend)
    return carrier.boxed()
