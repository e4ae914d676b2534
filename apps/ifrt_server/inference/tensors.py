"""The protocol's tensors as NumPy arrays, and back. It never casts a value that does not fit."""

import itertools
import json
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import ifrt_py as ifrt
from ifrt_server.server import MAX_BODY_BYTES

MAX_RANK = 32

_STRING = np.dtypes.StringDType()
_LENGTH = struct.Struct("<I")  # before each element of BYTES
_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{
        f"{kind}{n}": np.dtype(f"{kind.lower()}{n}")
        for kind in ("INT", "UINT")
        for n in (8, 16, 32, 64)
    },
    **{f"FP{n}": np.dtype(f"float{n}") for n in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": _STRING,
}
_VALUE_TYPES = {"b": (bool,), "i": (int,), "u": (int,), "T": (str, bytes)}  # by kind
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}


class Tensor(NamedTuple):
    """An input as it came. `data` is its raw bytes, or a list of its values, nested or flat."""

    name: str
    datatype: str
    shape: Sequence[int]
    data: bytes | memoryview | list[Any]


class Port(NamedTuple):
    """An input or an output of a model. The protocol lacks some of its types, so others stand in.

    A complex number is a last axis of two floats. A type narrower than a byte, or a float8, goes as
    a wider one. A sequence or a map goes as BYTES, with the JSON of each element.

    Attributes:
        shape: With -1 for an open size, or None if even the rank is open.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...] | None

    @property
    def datatype(self) -> str:
        kind = self.dtype.kind
        if kind in "OT":
            return "BYTES"
        if kind == "c":
            return f"FP{4 * self.dtype.itemsize}"
        return _DATATYPES.get(self.dtype, "INT8" if "int" in self.dtype.name else "FP32")

    def metadata(self) -> dict[str, Any]:
        shape = [-1] if self.shape is None else [*self.shape, *[2] * (self.dtype.kind == "c")]
        return {"name": self.name, "datatype": self.datatype, "shape": shape}

    def read(self, tensor: Tensor) -> np.ndarray[Any, Any]:
        """The argument that `tensor` stands for."""
        try:
            if tensor.datatype != self.datatype:
                raise ValueError(f"should be {self.datatype}, got {tensor.datatype:.20}")
            return self._from_stand_in(_array_of(tensor))
        except (ValueError, OverflowError, FloatingPointError) as problem:
            raise ifrt.InvalidArgumentError(f"the input {self.name} {problem}") from None

    def stand_in(self, output: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """An output, in the dtype of `datatype`."""
        if self.dtype.kind == "O":
            texts = [json.dumps(each, default=lambda a: a.tolist()) for each in output.flat]
            return np.array(texts, _STRING).reshape(output.shape)
        if self.dtype.kind == "c":
            return np.stack([output.real, output.imag], axis=-1)
        return output.astype(_DTYPES[self.datatype], copy=False)

    def _from_stand_in(self, array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        if array.dtype == self.dtype:
            return array
        if self.dtype.kind == "c":
            if array.shape[-1:] != (2,):
                raise ValueError("is complex, so its last axis should have the two parts")
            return array.view(self.dtype)[..., 0]
        narrow = array.astype(self.dtype)
        if not np.array_equal(narrow.astype(array.dtype), array, equal_nan=True):
            raise ValueError(f"has a value that is no {self.dtype}; round it first")
        return narrow


def raw_bytes(array: np.ndarray[Any, Any]) -> bytes:
    """As the protocol's binary form has it."""
    if array.dtype.kind != "T":
        return array.tobytes()
    elements = (text.encode() for text in array.ravel().tolist())
    return b"".join(_LENGTH.pack(len(each)) + each for each in elements)


def values(array: np.ndarray[Any, Any]) -> list[Any]:
    """As its JSON has it: flat."""
    plain = array.astype(np.float32) if array.dtype == ml_dtypes.bfloat16 else array
    return plain.ravel().tolist()


def _array_of(tensor: Tensor) -> np.ndarray[Any, Any]:
    """Raises `ValueError` with what is wrong, as the end of a sentence."""
    _, datatype, shape, data = tensor
    # An empty tensor needs no data, and the model would still work through its other axes.
    if (
        len(shape) > MAX_RANK
        or min(shape, default=0) < 0
        or math.prod(filter(None, shape)) > MAX_BODY_BYTES
    ):
        raise ValueError(f"has the shape {list(shape[:MAX_RANK])}, which no request can fill")
    dtype, count = _DTYPES[datatype], math.prod(shape)
    if isinstance(data, list):
        flat = _from_values(data, dtype, shape)
    elif dtype == _STRING:
        flat = np.array(_texts(_elements(memoryview(data), count)), dtype)
    elif len(data) != count * dtype.itemsize:
        raise ValueError(
            f"should have {count * dtype.itemsize} bytes for its shape, got {len(data)}"
        )
    elif dtype.kind == "b":
        flat = np.frombuffer(data, np.uint8) != 0  # NumPy takes a 2 for neither true nor false
    else:
        flat = np.frombuffer(data, dtype)
    if flat.size != count:
        raise ValueError(f"should have {count} elements for its shape, got {flat.size}")
    return flat.reshape(shape)


def _from_values(
    data: list[Any], dtype: np.dtype[Any], shape: Sequence[int]
) -> np.ndarray[Any, Any]:
    for size in shape[1:]:
        if set(map(type, data)) == {list} and len(set(map(len, data))) == 1:
            if len(data[0]) != size:  # as when a matrix is sent transposed
                raise ValueError(f"should be flat, or nested as its shape {list(shape)} says")
            data = list(itertools.chain.from_iterable(data))
    if others := set(map(type, data)).difference(_VALUE_TYPES.get(dtype.kind, (int, float))):
        raise ValueError(
            f"should have only values of {_DATATYPES[dtype]}, got {others.pop().__name__}"
        )
    if dtype == _STRING:
        return np.array(_texts(data), dtype)
    too_large = ValueError(f"has a value that does not fit in {_DATATYPES[dtype]}")
    try:
        wide = np.array(data, dtype if dtype.kind in "biu" else np.float64)
    except OverflowError:
        raise too_large from None
    with np.errstate(over="ignore"):
        array = wide.astype(dtype, copy=False)
    if array is not wide and (np.isfinite(wide) != np.isfinite(array)).any():
        raise too_large
    return array


def _elements(data: memoryview, count: int) -> list[bytes]:
    found, end = list[bytes](), 0
    while end + _LENGTH.size <= len(data) and len(found) < count:
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        found.append(bytes(data[start:end]))
    if end != len(data):
        raise ValueError("should have a length of 4 bytes before each element, and nothing more")
    return found


def _texts(elements: Sequence[str | bytes]) -> list[str]:
    try:
        return [(each.encode() if isinstance(each, str) else each).decode() for each in elements]
    except UnicodeError:
        raise ValueError("should hold text in UTF-8") from None
