"""All that the XLA backend takes from the runtime, beyond its public API, to run jitted code."""

import operator
import types
from collections.abc import Callable
from typing import Any

from ifrt_py.core.events import explaining_compiles, note_compile
from ifrt_py.runtime.client import backend_of, state_of
from ifrt_py.runtime.execution.adopted import Adopted, as_request
from ifrt_py.runtime.execution.client_state import ClientState
from ifrt_py.runtime.execution.fast_path import of_adopted as fast_launch
from ifrt_py.runtime.execution.member import next_id
from ifrt_py.runtime.execution.process import is_exiting

__all__ = [
    "Adopted",
    "ClientState",
    "Function",
    "as_request",
    "backend_of",
    "explaining_compiles",
    "fast_launch",
    "is_exiting",
    "next_id",
    "note_compile",
    "state_of",
]


class Function:
    """A jitted function whose calls go to `dispatch`. All else is that of `jitted`."""

    # `__call__` is no method, as a Python frame would be a tenth of a small call.
    __slots__ = ("__call__", "__dict__", "__weakref__", "jitted", "lower", "trace")

    def __init__(self, jitted: Any, dispatch: Callable[..., Any]) -> None:
        self.jitted, self.__call__ = jitted, dispatch
        vars(self).update(vars(jitted), __module__=jitted.__module__)
        # `jax.export` checks for these by a protocol, which from Python 3.12 skips `__getattr__`.
        self.lower, self.trace = jitted.lower, jitted.trace

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "jitted"), name)

    def __copy__(self) -> "Function":
        return self

    def __deepcopy__(self, memo: object) -> "Function":
        return self

    def __reduce__(self) -> Any:
        return operator.getitem, ([self.jitted], 0)

    def __repr__(self) -> str:
        return f"<ifrt.jit of {self.jitted.__wrapped__!r}>"
