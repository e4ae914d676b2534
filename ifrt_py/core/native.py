"""The optional C++ extensions, built from cpp/. The Python code is complete without them."""

import functools
import importlib
import inspect
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Class = TypeVar("_Class", bound=type)
_Method = TypeVar("_Method", bound=Callable[..., Any])


@functools.cache  # one answer for the whole process; importing has its own lock
def extension(package: str = "ifrt_py") -> Any:
    """A package's extension, or None if it is not built or `IFRT_NO_NATIVE=1` turns it off."""
    if os.environ.get("IFRT_NO_NATIVE", "0") not in ("", "0"):
        return None
    try:
        return importlib.import_module(f"{package}._native")
    except ModuleNotFoundError:
        return None


def struct(declared: _Class) -> _Class:
    """Puts a class's methods on the extension's type of the same name, which holds its fields.

    So C++ makes only objects of its own types, and a field that it lacks is an error at once.
    """
    if (module := extension()) is None:
        return declared
    fields, own = tuple(inspect.get_annotations(declared)), getattr(module, declared.__name__, None)
    if getattr(own, "_fields", None) != fields:
        raise ImportError(
            f"{declared.__name__} has other fields than in {module.__file__}; "
            "if cpp/runtime.h has them all, install ifrt-py again"
        )
    for name, value in vars(declared).items():
        if name not in (*fields, "__dict__", "__weakref__"):
            setattr(own, name, value)
    return cast(_Class, own)


def fast(method: _Method) -> _Method:
    """Has the extension's function of the same name try each call before `method` does."""
    if (module := extension()) is None:
        return method
    return cast(_Method, functools.update_wrapper(module.fast(method, method.__name__), method))
