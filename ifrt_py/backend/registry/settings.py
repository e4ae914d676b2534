"""The current option values of one backend."""

import weakref
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from ifrt_py.backend import Backend, Option
from ifrt_py.core.compile_options import Setting
from ifrt_py.core.errors import not_found


class Settings:
    """One backend's option values, and who depends on them.

    Attributes:
        values: Replaced, never changed, so whoever reads it once has a consistent set.
        overrides: The custom options that override a value, or None if an option that is read per
            execution has been changed. The fast path is for calls that have neither.
    """

    __slots__ = ("backend", "clients", "declared", "executables", "overrides", "values", "warned")

    def __init__(self, backend: type[Backend]) -> None:
        self.backend = backend.name
        self.declared = {option.name: option for option in backend.options}
        self.values: Mapping[str, Setting] = {}
        self.overrides: tuple[str, ...] | None = None
        self.update({option.name: option.default for option in backend.options})
        self.warned: set[str] = set()
        self.clients: weakref.WeakSet[Any] = weakref.WeakSet()
        self.executables: weakref.WeakSet[Any] = weakref.WeakSet()

    def update(self, changes: Mapping[str, Setting]) -> None:
        self.overrides = None
        self.values = MappingProxyType({**self.values, **changes})
        if all(
            self.declared[n].default == v for n, v in self.only(self.values, "execution").items()
        ):
            self.overrides = tuple(
                f"{self.backend}.{n}" for n, o in self.declared.items() if o.per_call
            )

    def declaration(self, name: str) -> Option:
        """The option called `name`, in any letter case."""
        option = self.declared.get(name) or self.declared.get(str(name).lower())
        if option is None:
            raise not_found(f"option of backend {self.backend!r}", name, self.declared)
        return option

    def only(self, values: Mapping[str, Setting], *stages: str) -> dict[str, Setting]:
        """Those of `values` that apply to one of `stages`."""
        return {name: values[name] for name, o in self.declared.items() if o.applies_to in stages}
