"""Registers the backend with PyTorch, and makes its instances.

``import torch`` imports this module, through an entry point. So it imports torch only inside
functions, and leaves all that is slow to the first group.
"""

from __future__ import annotations

import atexit
import functools
import importlib.util
import os
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from hccl import _adapt, _exit, _extension, _futures, _interfaces, _interrupts, _memory, _replace

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

SECOND_NAME = "open_hccl"
"""A name for the backend that also works where another plug-in has taken "hccl"."""

# Huawei's and Intel's. They may register after us, or skip a name that is taken.
_OTHER_PLUGINS = ("torch_npu", "habana_frameworks")

_names: list[str] = []


class _MatchesOurBackends(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return _extension.is_ours(instance)


class ProcessGroupHCCL(metaclass=_MatchesOurBackends):
    """Makes a backend from a store, as ``torch.distributed.ProcessGroupGloo`` does.

    All `size` ranks call it, and it returns once they are connected. With `enable_reconfigure` it
    returns at once, and the backend is connected by its ``reconfigure`` method.
    """

    def __new__(
        cls,
        store: Store,
        rank: int,
        size: int,
        timeout: timedelta = timedelta(minutes=30),
        enable_reconfigure: bool = False,
    ) -> Any:
        return _create(store, rank, size, timeout, enable_reconfigure)


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or _names:
        return
    _replace.install(functools.partial(_create, like_gloo=True))
    _names.append(SECOND_NAME)
    if "hccl" not in dist.Backend.backend_list and not any(map(_is_installed, _OTHER_PLUGINS)):
        _names.append("hccl")
    _register_for(["cpu", "cuda"])
    # Handlers run in reverse, so the user's own can still use their groups.
    atexit.register(_prepare_to_exit)


def _register_for(devices: list[str]) -> None:
    import torch.distributed as dist

    for name in _names:
        dist.Backend.register_backend(name, _create_for_group, extended_api=True, devices=devices)


def _is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except ValueError:  # It has been imported, but has no spec.
        return True


def _create_for_group(group: Any, _options: object) -> Any:
    reconfigurable = getattr(group, "enable_reconfigure", False)
    return _create(group.store, group.group_rank, group.group_size, group.timeout, reconfigurable)


def _create(
    store: Store,
    rank: int,
    size: int,
    timeout: timedelta,
    reconfigurable: bool,
    interfaces: str | None = None,
    like_gloo: bool = False,
) -> Any:
    import torch
    import torch.distributed as dist

    native = _extension.operators()
    if os.environ.get("HCCL_MODE", "").strip().lower() == "host":
        raise dist.DistBackendError(
            "hccl: HCCL_MODE=host starts no engines, so futures would never complete; "
            "use auto or offload"
        )
    _prepare_pytorch()
    _exit.leave_with_forked_child(native, os.getpid())
    # A group of our own carries the backend from C++ to Python.
    carrier = dist.ProcessGroup(store, rank, size)
    with _interfaces.following_gloo(interfaces):
        milliseconds = timeout // timedelta(milliseconds=1)
        native.attach(carrier.boxed(), milliseconds, like_gloo, reconfigurable)
    return carrier._get_backend(torch.device("cpu"))


@functools.cache
def _prepare_pytorch() -> None:
    import torch

    native = _extension.operators()
    # Counting does not start CUDA, but is too slow for every `import torch`.
    has_gpu = torch.cuda.device_count() > 0
    if not has_gpu:
        # ShardedTensor stages its data on any other device than the CPU that a backend names.
        _register_for(["cpu"])
    _adapt.add_missing_methods()
    _adapt.keep_out_of_gloos_type()
    _adapt.name_groups_as_built_in_ones()
    _futures.wrap_methods(native)
    _interrupts.install(native)
    _memory.serve_ddp_and_fsdp(has_gpu)
    _exit.note_exit_codes()


def _prepare_to_exit() -> None:
    if _extension.is_loaded():
        _extension.operators().prepare_to_exit(_exit.is_failing())
