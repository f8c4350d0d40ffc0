"""Ends the groups' pending work with the interpreter. csrc/exit.h says what is waited for."""

from __future__ import annotations

import dis
import functools
import sys
import threading
from types import FrameType
from typing import Any

# The main thread's outermost frame, if the last call of sys.exit there was for a failure.
_frame_of_failing_exit: FrameType | None = None


@functools.cache
def note_exit_codes() -> None:
    """Python does not tell its exit handlers the status, so sys.exit is wrapped to note it."""
    plain_exit = sys.exit

    @functools.wraps(plain_exit)
    def noting_exit(code: Any = None, /) -> None:
        global _frame_of_failing_exit
        if threading.current_thread() is threading.main_thread():
            _frame_of_failing_exit = _stack()[-1] if _is_failure(code) else None
        plain_exit(code)

    sys.exit = noting_exit  # type: ignore[assignment]


def is_failing() -> bool:
    """Whether the interpreter is known to exit by an error."""
    # An interactive session and pytest also keep exceptions there that did not end them.
    error = getattr(sys, "last_value", None)
    if error is not None and error.__traceback__ is not None and not hasattr(sys, "ps1"):
        outermost = error.__traceback__.tb_frame
        if outermost.f_back is None and not _has_returned(outermost):
            return True
    return _frame_of_failing_exit is not None and not _has_returned(_frame_of_failing_exit)


@functools.cache
def leave_with_forked_child(native: Any, _pid: int) -> None:
    """multiprocessing ends a forked child with os._exit, which peers would take for a death."""
    import multiprocessing.util

    import torch.distributed as dist

    def leave() -> None:
        if _forked_child_is_failing():
            return
        if dist.is_initialized():
            dist.destroy_process_group()
        native.prepare_to_exit(False)

    if multiprocessing.parent_process() and multiprocessing.get_start_method(True) != "spawn":
        multiprocessing.util.Finalize(None, leave, exitpriority=0)


def _forked_child_is_failing() -> bool:
    """Some Pythons run finalizers before the exception is caught, and some after."""
    if (error := sys.exc_info()[1]) is not None:
        return not isinstance(error, SystemExit) or _is_failure(error.code)
    for frame in _stack():
        if frame.f_globals.get("__name__") == "multiprocessing.popen_fork":
            return _is_failure(frame.f_locals.get("code"))
        if frame.f_code.co_name == "_bootstrap":
            break
    return False


def _is_failure(code: object) -> bool:
    return code is not None and code != 0


def _stack() -> list[FrameType]:
    frames = [sys._getframe(1)]
    while frames[-1].f_back is not None:
        frames.append(frames[-1].f_back)
    return frames


def _has_returned(frame: FrameType) -> bool:
    """False for a frame that an exception has ended."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")
