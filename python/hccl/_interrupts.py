"""Python's side of Ctrl-C in a call that waits. csrc/interrupt.h describes the rest."""

from __future__ import annotations

import ctypes
import functools
import signal
import threading
from typing import Any

_MARKERS = range(signal.SIGRTMAX - 2, signal.SIGRTMIN + 8, -1)


def _has_default_handler() -> bool:
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler


_raises_keyboard_interrupt = ctypes.CFUNCTYPE(ctypes.c_bool)(_has_default_handler)


def install(native: Any) -> None:
    import torch.distributed as dist

    free = [each for each in _MARKERS if signal.getsignal(each) == signal.SIG_DFL]
    if not free or threading.current_thread() is not threading.main_thread():
        return
    signal.signal(free[0], lambda _number, _frame: native.note_signals_handled())
    raises = ctypes.cast(_raises_keyboard_interrupt, ctypes.c_void_p).value
    native.watch_interrupts(raises, free[0])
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
