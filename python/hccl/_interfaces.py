"""Keeps a job that was set up for Gloo on the network that it used."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator

_OURS = "HCCL_SOCKET_IFNAME"
_GLOOS = "GLOO_SOCKET_IFNAME"

# What this module has put into _OURS. It stays there, since splits and shrinks read it again.
_translation: str | None = None


@contextlib.contextmanager
def following_gloo() -> Iterator[None]:
    """Gives the library Gloo's interfaces, and has its errors name the variable that was set."""
    import torch.distributed as dist

    global _translation
    if _translation is not None and os.environ.get(_OURS) == _translation:
        del os.environ[_OURS]
    _translation = _translate()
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


def _translate() -> str | None:
    import torch

    # PyTorch ignores a value of one character, and takes others as exact names, between commas.
    names = os.environ.get(_GLOOS, "").strip()
    if len(names) < 2 or os.environ.get(_OURS, "").strip():
        return None
    # Of two inherited variables, the one for the backend that this job would otherwise use counts.
    if os.environ.get("NCCL_SOCKET_IFNAME", "").strip():
        present = {name for _, name in socket.if_nameindex()}
        is_stale = present.isdisjoint(name.strip() for name in names.split(","))
        if is_stale or torch.cuda.device_count() > 0:
            return None
    return f"={names}"
