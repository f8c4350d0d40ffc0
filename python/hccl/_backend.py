"""Registers the backend with PyTorch, and loads its extension when a group is first made.

``import torch`` imports this module, through an entry point. So it imports torch only inside
functions, and registering does no work that could fail.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import importlib.util
import os
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hccl import _exit, _futures, _interfaces

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

SECOND_NAME = "open_hccl"
"""A name for the backend that also works where another plug-in has taken "hccl"."""

DEVICES = ("cpu", "cuda")

# Huawei's and Intel's. They may register after us, or skip a name that is taken.
_OTHER_PLUGINS = ("torch_npu", "habana_frameworks")


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or SECOND_NAME in dist.Backend.backend_list:
        return
    dist.Backend.register_backend(SECOND_NAME, _create, devices=list(DEVICES))
    if "hccl" not in dist.Backend.backend_list and not any(map(_is_installed, _OTHER_PLUGINS)):
        dist.Backend.register_backend("hccl", _create, devices=list(DEVICES))
    # Handlers run in reverse, so the user's own can still use their groups.
    atexit.register(_prepare_to_exit)


@functools.cache
def operators() -> Any:
    import torch

    from hccl import _build

    extension = _build.find_or_build()
    # The extension finds the library by its name among those loaded, so it needs no path.
    ctypes.CDLL(str(Path(__file__).parent / "lib" / "libhccl.so"))
    ctypes.CDLL(str(extension))
    return torch.ops.open_hccl


def _is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except ValueError:  # It has been imported, but has no spec.
        return True


def _create(store: Store, rank: int, size: int, timeout: timedelta) -> Any:
    import torch
    import torch.distributed as dist

    native = operators()
    if os.environ.get("HCCL_MODE", "").strip().lower() == "host":
        raise dist.DistBackendError(
            "hccl: HCCL_MODE=host starts no engines, so futures would never complete; "
            "use auto or offload"
        )
    _let_outsiders_skip_splits()
    _futures.wrap_methods(native)
    _exit.note_exit_codes()
    _exit.leave_with_forked_child(native, os.getpid())
    # A group of our own carries the backend from C++ to Python.
    carrier = dist.ProcessGroup(store, rank, size)
    with _interfaces.following_gloo():
        native.attach(carrier.boxed(), timeout // timedelta(milliseconds=1))
    return carrier._get_backend(torch.device("cpu"))


def _let_outsiders_skip_splits() -> None:
    """With a device_id, new_group calls a method of NCCL's backend on the ranks that it leaves out.

    Our groups are made by their members alone, so the others have nothing to do.
    """
    from torch._C._distributed_c10d import Backend

    if not hasattr(Backend, "perform_nocolor_split"):
        Backend.perform_nocolor_split = lambda _backend, _device: None  # type: ignore[attr-defined]


def _prepare_to_exit() -> None:
    if operators.cache_info().currsize > 0:
        operators().prepare_to_exit(_exit.is_failing())
