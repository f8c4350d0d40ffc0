"""Lets hccl set up a module that is slow to import, without being the one that imports it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, set_up: Callable[[], None]) -> None:
    """Calls `set_up` once the module has been imported, or now if its import has begun."""
    if name in sys.modules:
        set_up()
    else:
        sys.meta_path.insert(0, _Finder(name, set_up))


class _Finder:
    def __init__(self, name: str, set_up: Callable[[], None]) -> None:
        self._name = name
        self._set_up = set_up
        self._searching = False

    def find_spec(self, name: str, _path: Any, _target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        # Programs also look for a module without importing it, so the finder stays until here.
        def execute_and_set_up(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._set_up()

        spec.loader.exec_module = execute_and_set_up  # type: ignore[method-assign]
        return spec
