"""Keeps a job that was set up for Gloo on the network that it used."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator

_OURS = "HCCL_SOCKET_IFNAME"
_GLOOS = "GLOO_SOCKET_IFNAME"
_SIOCGIFADDR = 0x8915

# What this module has put into _OURS. It stays there, since splits and shrinks read it again.
_translation: str | None = None


@contextlib.contextmanager
def following_gloo(chosen: str | None) -> Iterator[None]:
    """Gives the library Gloo's interfaces, and has its errors name the variable that was set.

    `chosen` are those of Gloo's options, which come before its variable.
    """
    import torch.distributed as dist

    global _translation
    if _translation is not None and os.environ.get(_OURS) == _translation:
        del os.environ[_OURS]
    _translation = _translate(chosen)
    if _translation is None:
        yield
        return
    os.environ[_OURS] = _translation
    try:
        yield
    except dist.DistBackendError as error:
        message = str(error).replace(_translation, _translation[1:])
        error.args = (message.replace(_OURS, _GLOOS),)
        raise


def having(host: str) -> str:
    """The name of the interface that has the host's IPv4 address, or "" if none has."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        address = socket.inet_aton(socket.gethostbyname(host))
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                if reply[20:24] == address or (name == "lo" and address[0] == 127):
                    return name
    return ""


def _translate(chosen: str | None) -> str | None:
    import torch

    if os.environ.get(_OURS, "").strip():
        return None
    if chosen and chosen.strip(","):
        return f"={chosen.strip(',')}"
    # PyTorch ignores a value of one character, and takes others as exact names, between commas.
    names = os.environ.get(_GLOOS, "").strip()
    if len(names) < 2:
        return None
    # Of two inherited variables, the one for the backend that this job would otherwise use counts.
    if os.environ.get("NCCL_SOCKET_IFNAME", "").strip():
        present = {name for _, name in socket.if_nameindex()}
        is_stale = present.isdisjoint(name.strip() for name in names.split(","))
        if is_stale or torch.cuda.device_count() > 0:
            return None
    return f"={names}"
