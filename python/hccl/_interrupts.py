"""Python's side of Ctrl-C in a call that waits. csrc/interrupt.h describes the rest."""

from __future__ import annotations

import ctypes
import functools
import signal
from typing import Any


@ctypes.CFUNCTYPE(ctypes.c_bool)
def _raises_keyboard_interrupt() -> bool:
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler


def install(native: Any) -> None:
    import torch.distributed as dist

    native.watch_interrupts(ctypes.cast(_raises_keyboard_interrupt, ctypes.c_void_p).value)
    plain_wait = dist.Work.wait

    @functools.wraps(plain_wait)
    def wait(*arguments: Any, **keywords: Any) -> bool:
        try:
            return plain_wait(*arguments, **keywords)
        except RuntimeError:
            raise_if_interrupted()
            raise

    dist.Work.wait = wait  # type: ignore[method-assign]


def raise_if_interrupted() -> None:
    """Python runs signal handlers late, and the caller would meet the group's error first."""
    ctypes.pythonapi.PyErr_CheckSignals()
