"""Replaces PyTorch's store, which with ``env://`` and ``tcp://`` dies with rank 0."""

from __future__ import annotations

import contextlib
import socket
import threading
from datetime import timedelta
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Store

_PROBE_SECONDS = 10
_CONNECT_TIMEOUT = timedelta(seconds=60)
_MESSAGE_BYTES = 128

# The default group's store, from when it is found lost until it has been replaced.
_lost: Store | None = None


def set_aside_if_lost(group: ProcessGroup) -> None:
    """shrink_group connects to the store anew, although the shrunk group has no need of it."""
    import torch.distributed as dist
    from torch.distributed import distributed_c10d as c10d

    global _lost
    name, store = c10d._world.pg_map[group]
    if not _answers(store):
        c10d._world.pg_map[group] = (name, dist.HashStore())
        if group == dist.group.WORLD:
            _lost = store


def replace_if_lost(world: ProcessGroup) -> None:
    """If any rank has lost the store, gives the default group an empty one in its rank 0.

    All ranks of `world` call it.
    """
    import torch
    import torch.distributed as dist
    from torch.distributed import distributed_c10d as c10d

    global _lost
    name, store = c10d._world.pg_map[world]
    old = _innermost(store if _lost is None else _lost)
    if not isinstance(old, dist.TCPStore):
        return
    device = min(world._device_types, key=lambda each: each.type != "cpu")
    any_lost = torch.tensor(_lost is not None, device=device)
    dist.all_reduce(any_lost, dist.ReduceOp.MAX, world)
    if not any_lost:
        return
    text = b""
    if world.rank() == 0:
        family, host = _address_towards(old.host, old.port)
        listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        port = listener.getsockname()[1]
        new = dist.TCPStore(
            host, port, None, True, _CONNECT_TIMEOUT, False, master_listen_fd=listener.detach()
        )
        text = f"{host} {port}".encode()
    message = torch.tensor(list(text.ljust(_MESSAGE_BYTES)), dtype=torch.uint8, device=device)
    dist.broadcast(message, 0, world)
    if world.rank() != 0:
        host, number = bytes(message.tolist()).decode().split()
        new = dist.TCPStore(host, int(number), None, False, _CONNECT_TIMEOUT)
    new.set_timeout(old.timeout)  # type: ignore[attr-defined]
    c10d._world.pg_map[world] = (name, new)
    _lost = None


def _answers(store: Store) -> bool:
    """Asks from another thread, since a store whose host is frozen blocks its caller."""
    answered = threading.Event()

    def ask() -> None:
        with contextlib.suppress(RuntimeError):
            store.check(["hccl/probe"])
            answered.set()

    asker = threading.Thread(target=ask, daemon=True)
    asker.start()
    # It waits in slices, so that a stop of this process uses up only one.
    for _ in range(10 * _PROBE_SECONDS):
        asker.join(0.1)
    return answered.is_set()


def _innermost(store: Any) -> Any:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def _address_towards(host: str, port: int) -> tuple[socket.AddressFamily, str]:
    """This host's address on the network on which all ranks reached the old store."""
    # The name of a host that has gone may no longer resolve.
    for name in (host, socket.gethostname()):
        with contextlib.suppress(OSError):
            found = socket.getaddrinfo(name, port, type=socket.SOCK_DGRAM)
            for family, kind, _, _, address in found:
                # Connecting a datagram socket sends nothing, but picks the route.
                with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                    probe.connect(address)
                    return family, probe.getsockname()[0]
    raise OSError(f"hccl: no address for a new store: neither {host} nor this host has a route")
