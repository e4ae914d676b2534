"""Arrays in the form in which they travel."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

import ml_dtypes
import msgspec
import numpy as np
import numpy.typing as npt

from ifrt_py import InvalidArgumentError

_STRING = np.dtypes.StringDType()
_NOTHING = memoryview(b"")


class Tensor(msgspec.Struct, array_like=True):
    """Numbers are `data`, in row-major order. Strings and ONNX's other values are `items`."""

    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    data: memoryview
    items: list["Item"] = []


class Item(msgspec.Struct, omit_defaults=True):
    """A string, a sequence, a map or a tensor. With none of them, a value that is absent."""

    text: str | None = None
    sequence: list["Item"] | None = None
    pairs: list[tuple[str | int, str | int | float]] | None = None
    tensor: Tensor | None = None


def to_wire(array: npt.NDArray[Any]) -> Tensor:
    """It may share the array's memory."""
    if array.dtype.kind in "OT":
        items = list(map(_to_item, array.ravel().tolist()))
        return Tensor(name_of(array.dtype), array.shape, _NOTHING, items)
    return Tensor(name_of(array.dtype), array.shape, array.ravel().view(np.uint8).data)


def from_wire(tensor: Tensor) -> npt.NDArray[Any]:
    """A read-only array with memory of its own."""
    try:
        if tensor.dtype == "object":
            flat = np.fromiter(map(_from_item, tensor.items), object)
        elif tensor.dtype == "string":
            flat = np.array([item.text or "" for item in tensor.items], _STRING)
        else:
            flat = np.frombuffer(tensor.data, dtype_named(tensor.dtype))
        array = flat.reshape(tensor.shape).copy()  # in a frame, it is not aligned
    except (OverflowError, ValueError) as error:
        raise InvalidArgumentError(f"a tensor is malformed: {error}") from None
    array.setflags(write=False)
    return array


def size_of(array: Any) -> int:
    """The bytes of an array on any device."""
    if getattr(array.dtype, "kind", "") in ("O", "T"):
        return len(msgspec.msgpack.encode(to_wire(np.asarray(array))))
    return int(math.prod(array.shape) * array.dtype.itemsize)


@functools.cache
def name_of(dtype: np.dtype[Any]) -> str:
    """The inverse of `dtype_named`."""
    return "string" if dtype.kind == "T" else dtype.name


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    """NumPy's own parser would also take pointers, records and other byte orders."""
    if name in ("string", "object"):
        return _STRING if name == "string" else np.dtype(object)
    is_number = re.fullmatch(r"bool|(u?int|b?float|complex)\d\w*", name)
    if is_number and (scalar := getattr(ml_dtypes, name, None) or getattr(np, name, None)):
        dtype: np.dtype[Any] = np.dtype(scalar)
        return dtype
    raise InvalidArgumentError(f"no dtype is named {name!r:.100}")


def _to_item(value: Any) -> Item:
    if value is None or isinstance(value, str):
        return Item(text=value)
    if isinstance(value, list | tuple):
        return Item(sequence=list(map(_to_item, value)))
    if isinstance(value, Mapping):
        return Item(pairs=[(_plain(key), _plain(each)) for key, each in value.items()])
    array = np.asarray(value)
    return Item(tensor=to_wire(array.astype(_STRING) if array.dtype.kind == "U" else array))


def _plain(value: Any) -> Any:
    if not isinstance(
        plain := value.item() if hasattr(value, "item") else value, str | int | float
    ):
        raise InvalidArgumentError(f"a map should hold text or numbers, got {type(value).__name__}")
    return int(plain) if isinstance(plain, bool) else plain


def _from_item(item: Item) -> Any:
    if item.sequence is not None:
        return list(map(_from_item, item.sequence))
    if item.pairs is not None:
        return dict(item.pairs)
    return item.text if item.tensor is None else from_wire(item.tensor)
