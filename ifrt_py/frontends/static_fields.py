"""A digest of a pytree node's static fields that is the same in every process."""

import enum
import functools
import hashlib
import re
import types
from collections.abc import Mapping, Set
from typing import Any

import jax
import numpy as np

_DEEPEST = 16


def digest(value: Any) -> str:
    """Equal for values that are built alike, whatever their addresses and the order of sets."""
    return hashlib.sha256(_text(value, ()).encode(errors="backslashreplace")).hexdigest()[:16]


def _text(value: Any, parents: tuple[int, ...]) -> str:
    def texts(values: Any) -> list[str]:
        return [_text(each, (*parents, id(value))) for each in values]

    kind = type(value).__qualname__
    if id(value) in parents or len(parents) > _DEEPEST:
        return kind
    if isinstance(value, np.number | np.bool_) and value.dtype.isbuiltin == 1:
        value = value.item()
    if isinstance(value, enum.Enum):
        return f"{kind}.{value.name}"
    if isinstance(value, int | float):  # JAX compares with ==, to which 2 and 2.0 are the same
        return repr(int(value) if isinstance(value, int) or value.is_integer() else value)
    if isinstance(value, str | bytes | complex | np.dtype | None):
        return repr(value)
    if isinstance(value, type | types.ModuleType):
        return value.__name__
    if isinstance(value, Mapping):
        return f"{{{','.join(sorted(texts(value.items())))}}}"
    if isinstance(value, Set):
        return f"{{{','.join(sorted(texts(value)))}}}"
    if isinstance(value, tuple | list):
        return f"({','.join(texts(value))})"
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        data = (
            texts(array.flat)
            if array.dtype.hasobject
            else hashlib.sha256(array.tobytes()).hexdigest()
        )
        return f"{array.dtype}{array.shape}{data}"
    return f"{kind}({','.join(texts(_parts(value)))})"


def _parts(value: Any) -> list[Any]:
    """What tells an object from others of its class."""
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType):
        captured = [
            cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)
        ]
        # A lambda's name says nothing, so its code has to.
        code = value.__code__ if value.__name__ == "<lambda>" else None
        return [value.__qualname__, value.__defaults__, value.__kwdefaults__, captured, code]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, jax.tree_util.PyTreeDef):
        return [value.node_data(), value.children()]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    if callable(value) and hasattr(value, "__name__"):
        return [value.__name__]
    slots = [s for base in type(value).__mro__ for s in vars(base).get("__slots__", ())]
    fields = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    fields |= getattr(value, "__dict__", {})
    # A remembered hash differs between processes.
    own = {name: field for name, field in fields.items() if not name.endswith("_hash")}
    return [own or re.sub(r"0x[0-9a-f]{6,}", "", repr(value))]
