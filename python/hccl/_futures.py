"""Tells the backend of Python's callbacks, so that what they start has one order on all ranks.

csrc/sequencer.h describes that order. It depends on when each callback is attached, which PyTorch's
futures tell nobody, so three methods of ``torch._C.Future`` are wrapped. On a future that does not
come from an hccl collective, a callback runs when and where it would without them.
"""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from hccl import _interrupts

_UNORDERED = 0
"""Stands for the group id of a future whose callbacks no group orders."""

_WITHIN_CURRENT = 0
"""Stands for the position of a callback that runs as a part of the current one."""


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


class _Attachments:
    """What the check of an order needs to know: see PrependOrderCheck in csrc/callbacks.h."""

    def __init__(self) -> None:
        self._counts: dict[int, Iterator[int]] = collections.defaultdict(itertools.count)
        # The group of each callback that has yet to return, by position, oldest first. A future
        # that never completes leaves its entries here, as it and its callbacks keep each other.
        self.pending: dict[int, int] = {}

    def identify(self, callback: Any) -> int:
        """Numbers a new callback by its code, and by how often that has been attached."""
        while isinstance(callback, functools.partial):
            callback = callback.func
        code = getattr(callback, "__code__", None)
        name = f"{code.co_name}:{code.co_firstlineno}" if code else type(callback).__name__
        key = zlib.crc32(name.encode())
        return next(self._counts[key]) % 2**31 << 32 | key

    def may_overtake(self, group: int, position: int) -> bool:
        try:
            for its_position, its_group in self.pending.items():
                if its_group != group or group == _UNORDERED:
                    return its_position < position
        except RuntimeError:  # Another thread has changed them.
            return True
        return False


def wrap_methods(operators: Any) -> None:
    import torch

    native = _HiddenOperators(operators)
    future_class: Any = torch._C.Future
    # The group and position of each future that `then` has made of an ordered one.
    children: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
    attachments = _Attachments()

    def origin_of(future: Any) -> tuple[int, int]:
        return children.get(future) or native.origin_of(future)

    def ordered(attach: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        @functools.wraps(attach)
        def method(future: Any, callback: Any) -> Any:
            if not callable(callback):
                return attach(future, callback)
            done = future.done()
            position, nested = native.place_callback()
            group = _UNORDERED if nested else origin_of(future)[0]
            # One that runs at once inside another callback takes that one's place.
            place = _WITHIN_CURRENT if nested and done else position
            identity = attachments.identify(callback)
            attachments.pending[position] = group

            def run(_completed: Any) -> Any:
                may_overtake = attachments.may_overtake(group, position)
                native.enter_callback(group, place, identity, may_overtake)
                try:
                    return callback(future)
                finally:
                    native.leave_callback()
                    del attachments.pending[position]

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
        try:
            return plain_wait(future)
        except RuntimeError:
            _interrupts.raise_if_interrupted()
            raise

    future_class.then = ordered(future_class.then)
    future_class.add_done_callback = ordered(future_class.add_done_callback)
    future_class.wait = wait
