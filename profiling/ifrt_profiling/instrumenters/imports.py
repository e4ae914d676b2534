"""Calls a function once the program has imported a module, without importing it."""

import sys
import threading
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _ThreadState(threading.local):
    finding: str | None = None
    is_announcing = False


class _Loaded:
    """A loader that gives a module which has run already."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._module


class ImportWatcher:
    """An import hook. It calls `on_import(module)` once for each module, until `close`.

    `marks` has, for each module, a name that it defines late. A module that lacks that name is
    still being imported, and is looked at again during later imports.
    """

    def __init__(self, marks: Mapping[str, str], on_import: Callable[[str], object]) -> None:
        self._waiting, self._on_import = dict(marks), on_import
        self._half_made: list[str] = []
        self._thread = _ThreadState()
        sys.meta_path.insert(0, self)

    def catch_up(self) -> None:
        """Takes in the modules that are there already."""
        self._half_made = [name for name in list(self._waiting) if name in sys.modules]
        self._look_again()

    def close(self) -> None:
        self._waiting.clear()
        # A new list, as an import on another thread may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_new = name not in sys.modules
        self._look_again()
        if is_new and name in sys.modules:  # `on_import` needed it, and Python would run it again
            return ModuleSpec(name, _Loaded(sys.modules.pop(name)))  # type: ignore[arg-type]
        if name not in self._waiting or self._thread.finding == name:
            return None
        self._thread.finding = name  # other hooks also ask all finders, this one among them
        try:
            finders = (each for each in sys.meta_path if hasattr(each, "find_spec"))
            spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._thread.finding = None
        if spec is not None and hasattr(spec.loader, "path"):  # a loader for this module alone
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._load(load, name, module)
        return spec  # type: ignore[no-any-return]

    def _load(self, load: Callable[[Any], object], name: str, module: Any) -> None:
        load(module)
        self._announce(name)

    def _look_again(self) -> None:
        """Not from inside `on_import`, whose own modules are then half made."""
        for name in () if self._thread.is_announcing else self._half_made:
            if self._waiting.get(name) in getattr(sys.modules.get(name), "__dict__", ()):
                self._announce(name)

    def _announce(self, name: str) -> None:
        if self._waiting.pop(name, None) is not None:
            was_announcing = self._thread.is_announcing
            try:
                self._thread.is_announcing = True
                self._on_import(name)
            finally:
                self._thread.is_announcing = was_announcing
