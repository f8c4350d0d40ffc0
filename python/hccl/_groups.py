"""What hccl can tell of a process group, and recovery. Like _backend, it imports torch late."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, NamedTuple

from hccl import _extension, _store

if TYPE_CHECKING:
    from torch import device
    from torch.distributed import ProcessGroup


class Counters(NamedTuple):
    """What this rank has done in a group, or on its link to one peer."""

    operations: int
    bytes_sent: int
    bytes_received: int
    retries: int
    worst_latency_ns: int


def counters(group: ProcessGroup | None = None, peer: int | None = None) -> Counters:
    """The counters of the whole group, or of the link to `peer`, which is a rank in the group."""
    return Counters(*_extension.operators().counters(_boxed(group), peer))


def failed_ranks(group: ProcessGroup | None = None) -> list[int]:
    """The ranks in the group that died, left or were given up, as ``shrink_group`` takes them."""
    return list(_extension.operators().failed_ranks(_boxed(group)))


def drop_failed_ranks(group: ProcessGroup | None = None) -> ProcessGroup:
    """Replaces a broken group by one of its survivors, all of which must call this.

    It is ``shrink_group`` for the failed ranks, and also copes with ranks that fail meanwhile, and
    with a store that died with its rank.
    """
    import torch.distributed as dist
    from torch.distributed import distributed_c10d as c10d

    group = _or_default(group)
    failed = failed_ranks(group)
    if not failed:
        raise dist.DistBackendError("hccl: no rank of the group has failed")
    is_default = group == dist.group.WORLD
    members = dist.get_process_group_ranks(group)
    backends = _extension.backends_of(group)
    # A wrapper's checks run on Gloo, which does not shrink. Not every PyTorch's passes a shrink on.
    for each, backend in backends.items():
        if group._get_backend(each) is not backend:
            group._register_backend(each, group.BackendType.UNDEFINED, backend)
    while True:
        _store.set_aside_if_lost(group)
        try:
            shrunk: ProcessGroup = c10d.shrink_group(failed, group, c10d.SHRINK_ABORT)
            break
        except dist.DistBackendError:
            tried, failed = failed, failed_ranks(group)
            if failed == tried or group.rank() in failed:
                raise
    _serve_too(shrunk, list(backends))
    # shrink_group takes ranks in the group for global ones, and keeps the default group's old ones.
    kept = [member for rank, member in enumerate(members) if rank not in failed]
    c10d._world.pg_group_ranks[shrunk] = {
        rank if is_default else member: rank for rank, member in enumerate(kept)
    }
    if is_default:
        # If yet another rank fails, the group's next call says so on all survivors.
        with contextlib.suppress(dist.DistError):
            _store.replace_if_lost(shrunk)
    return shrunk


def _boxed(group: Any) -> Any:
    """Finds the backend of a group, of a mesh of one dimension, or of a wrapper around a group."""
    import torch.distributed as dist

    if _extension.is_ours(_extension.unwrapped(group)):
        return _extension.boxed(_extension.unwrapped(group))
    if hasattr(group, "get_group"):
        group = group.get_group()
    # torchft's groups have the one that does the work as their parent.
    while isinstance(getattr(group, "parent", None), dist.ProcessGroup):
        group = group.parent
    group = _or_default(group)
    for backend in _extension.backends_of(group).values():
        return _extension.boxed(backend, group.bound_device_id)
    raise dist.DistBackendError("hccl: the group has another backend")


def _serve_too(group: ProcessGroup, devices: list[device]) -> None:
    """shrink_group gives its group a backend for one kind of device, which it files as below."""
    served = group._device_types[0]
    kind = group.BackendType.NCCL if served.type == "cuda" else group.BackendType.GLOO
    for each in devices:
        if each not in group._device_types:
            group._register_backend(each, kind, group._get_backend(served))


def _or_default(group: ProcessGroup | None) -> ProcessGroup:
    import torch.distributed as dist

    if group is None:
        return dist.distributed_c10d._get_default_group()
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"hccl: {group!r} is not a process group that this rank belongs to")
    return group
