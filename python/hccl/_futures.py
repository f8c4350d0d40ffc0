"""Tells the backend of Python's callbacks, so that what they start has one order on all ranks.

csrc/sequencer.h describes that order. It depends on when each callback is attached, which PyTorch's
futures tell nobody, so three methods of ``torch._C.Future`` are wrapped. On a future that does not
come from an hccl collective, a callback runs when and where it would without them.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

_UNORDERED = 0
"""In place of the id of the group that orders a future's callbacks."""


class _HiddenOperators:
    """Calls the extension's operators unseen by the application's modes, such as a FLOP counter."""

    def __init__(self, operators: Any) -> None:
        self._operators = operators

    def __getattr__(self, name: str) -> Callable[..., Any]:
        import torch

        operator = getattr(self._operators, name)

        def call(*arguments: Any) -> Any:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                return operator(*arguments)

        setattr(self, name, call)
        return call


@functools.cache
def wrap_methods(operators: Any) -> None:
    import torch

    native = _HiddenOperators(operators)
    future_class: Any = torch._C.Future
    # The group and position of each future that `then` has made of an ordered one.
    children: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()

    def origin_of(future: Any) -> tuple[int, int]:
        return children.get(future) or native.origin_of(future)

    def ordered(attach: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        @functools.wraps(attach)
        def method(future: Any, callback: Any) -> Any:
            done = future.done()
            position, nested = native.place_callback()
            # One that runs at once inside another callback is a part of that one.
            if (nested and done) or not callable(callback):
                return attach(future, callback)
            group = _UNORDERED if nested else origin_of(future)[0]

            def run(_completed: Any) -> Any:
                native.enter_callback(group, position)
                try:
                    return callback(future)
                finally:
                    native.leave_callback()

            if group == _UNORDERED or done:
                child = attach(future, run)
            else:
                gate = future_class([])
                child = attach(gate, run)
                native.queue_callback(group, position, future, gate)
            if child is not None and group != _UNORDERED:
                children[child] = (group, position)
            return child

        return method

    plain_wait = future_class.wait

    @functools.wraps(plain_wait)
    def wait(future: Any) -> Any:
        if not future.done():
            native.prepare_to_wait(*origin_of(future))
        return plain_wait(future)

    future_class.then = ordered(future_class.then)
    future_class.add_done_callback = ordered(future_class.add_done_callback)
    future_class.wait = wait
