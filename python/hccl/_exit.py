"""Ends the groups' pending work with the interpreter. csrc/exit.h says what is waited for."""

from __future__ import annotations

import atexit
import dis
import functools
import sys
import threading
from types import CodeType, FrameType
from typing import Any

# Those of sys.monitoring's ids that are not reserved for a kind of tool.
_TOOL_IDS = (4, 3)

# Whether a SystemExit for a failure has left the main thread's outermost frame.
_exit_failed = False


def note_exit_codes() -> None:
    """Python does not tell its exit handlers the status, so it is noted on the way to them."""
    if not _monitor_unwinding():
        _wrap_sys_exit()


def is_failing() -> bool:
    """Whether the interpreter is known to exit by an error."""
    # An interactive session and pytest also keep exceptions there that did not end them.
    error = getattr(sys, "last_value", None)
    if error is not None and error.__traceback__ is not None and not hasattr(sys, "ps1"):
        outermost = error.__traceback__.tb_frame
        if outermost.f_back is None and not _has_returned(outermost):
            return True
    return _exit_failed


def _monitor_unwinding() -> bool:
    """Python 3.12 can report each frame that an exception leaves, and slows no other code."""
    monitoring: Any = getattr(sys, "monitoring", None)
    free = [each for each in _TOOL_IDS if monitoring and monitoring.get_tool(each) is None]
    if not free:
        return False

    def unwound(_code: CodeType, _offset: int, error: BaseException) -> None:
        if isinstance(error, SystemExit) and sys._getframe(1).f_back is None:
            _note_exit(error.code)

    monitoring.use_tool_id(free[0], "hccl")
    monitoring.register_callback(free[0], monitoring.events.PY_UNWIND, unwound)
    monitoring.set_events(free[0], monitoring.events.PY_UNWIND)
    # The interpreter's end takes away what the function needs.
    atexit.register(monitoring.set_events, free[0], 0)
    return True


class _Uncaught:
    """Is attached to a SystemExit, which was not caught if no frame is left when it is freed."""

    def __init__(self, code: object) -> None:
        self._code = code

    def __del__(self) -> None:
        if not sys.is_finalizing() and sys._getframe().f_back is None:
            _note_exit(self._code)


def _wrap_sys_exit() -> None:
    plain_exit = sys.exit

    @functools.wraps(plain_exit)
    def noting_exit(code: Any = None, /) -> None:
        try:
            plain_exit(code)
        except SystemExit as error:
            vars(error)["_hccl"] = _Uncaught(error.code)
            raise

    sys.exit = noting_exit  # type: ignore[assignment]


def _note_exit(code: object) -> None:
    global _exit_failed
    if threading.get_ident() == threading.main_thread().ident:
        _exit_failed = _is_failure(code)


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
