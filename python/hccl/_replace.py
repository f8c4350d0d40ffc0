"""``HCCL_REPLACE=gloo``: hccl serves every group that asks for Gloo.

Every version of PyTorch, and every framework that makes its own groups, gets Gloo by constructing a
``ProcessGroupGloo``. So that class's ``__new__`` is the one place that sees them all. It reads the
variable each time, since scripts also set it after they have imported torch.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from hccl import _extension, _interfaces

_VARIABLE = "HCCL_REPLACE"

# The arguments from which each of Gloo's devices was made. A device does not show them.
_devices: dict[Any, tuple[str, str]] = {}
_has_replaced = False


def is_asked_for() -> bool:
    given = os.environ.get(_VARIABLE, "")
    names = set(given.lower().replace(",", " ").split())
    if names - {"gloo"}:
        raise ValueError(
            f'hccl: {_VARIABLE} is "{given}", but only gloo can be replaced. A script that asks '
            "for nccl can use hccl's libnccl"
        )
    return bool(names)


def install(create: Callable[..., Any]) -> None:
    import torch.distributed as dist

    if is_asked_for() and getattr(getattr(dist, "config", None), "use_torchcomms", False):
        raise ValueError(
            f"hccl: {_VARIABLE}=gloo cannot serve the groups that torchcomms makes; unset "
            "TORCH_DISTRIBUTED_USE_TORCHCOMMS"
        )
    if not dist.is_gloo_available():
        return
    gloo: Any = dist.ProcessGroupGloo
    plain_new, plain_create_device = gloo.__new__, gloo.create_device

    def new(cls: type, *arguments: Any, **keywords: Any) -> Any:
        if not is_asked_for():
            return plain_new(cls)
        if cls is not gloo:
            raise TypeError(
                f"hccl: {_VARIABLE}=gloo cannot serve {cls.__name__}, which is a subclass of "
                "ProcessGroupGloo"
            )
        return _replacement(create, *arguments, **keywords)

    @functools.wraps(plain_create_device)
    def create_device(hostname: str = "", interface: str = "", *rest: Any, **more: Any) -> Any:
        device = plain_create_device(hostname, interface, *rest, **more)
        if is_asked_for():
            _devices[device] = (hostname, interface)
        return device

    gloo.__new__ = staticmethod(new)
    gloo.create_device = staticmethod(create_device)


def _replacement(
    create: Callable[..., Any],
    store: Any,
    rank: int,
    size: int,
    timeout: Any = timedelta(minutes=30),
    enable_reconfigure: bool = False,
    options: Any = None,
) -> Any:
    """It takes the arguments of both of Gloo's constructors."""
    global _has_replaced
    if hasattr(timeout, "_devices"):
        options = timeout
    interfaces = None
    if options is not None:
        timeout = options._timeout
        enable_reconfigure = getattr(options, "enable_reconfigure", False)
        chosen = [_devices[each] for each in options._devices if each in _devices]
        interfaces = ",".join(_interfaces.having(host) if host else name for host, name in chosen)
    elif not isinstance(timeout, timedelta):
        timeout = timedelta(seconds=timeout)
    backend = create(store, rank, size, timeout, enable_reconfigure, interfaces or None)
    if not _has_replaced:
        _has_replaced = True
        _pass_for_gloo()
        if rank == 0:
            print(f"hccl: serving the groups that ask for Gloo ({_VARIABLE}=gloo)", file=sys.stderr)
    return backend


def _pass_for_gloo() -> None:
    """PyTorch checks with isinstance, which asks for ``__class__``, that it has been given Gloo."""
    import torch.distributed as dist
    from torch._C._distributed_c10d import Backend

    def apparent_class(backend: Any) -> type:
        return dist.ProcessGroupGloo if _extension.is_ours(backend) else type(backend)

    # Assigning to Backend.__class__ would change its metaclass, so this goes through a lookup hook.
    plain = Backend.__getattribute__

    def get_attribute(backend: Any, name: str) -> Any:
        return apparent_class(backend) if name == "__class__" else plain(backend, name)

    Backend.__getattribute__ = get_attribute  # type: ignore[method-assign,assignment]
