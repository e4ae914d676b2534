"""A wrapper that looks like a `jax.jit` function, and sends its calls elsewhere."""

import operator
import types
from collections.abc import Callable
from typing import Any


class JittedFunction:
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

    def __copy__(self) -> "JittedFunction":
        return self

    def __deepcopy__(self, memo: object) -> "JittedFunction":
        return self

    def __reduce__(self) -> Any:
        return operator.getitem, ([self.jitted], 0)

    def __repr__(self) -> str:
        return f"<ifrt.jit of {self.jitted.__wrapped__!r}>"
