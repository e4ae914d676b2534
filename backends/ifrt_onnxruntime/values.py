"""NumPy arrays as `OrtValue`s, and back."""

import contextlib
import copy
import ctypes
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ifrt_onnxruntime.c_api import api, call_with_out_param
from ifrt_onnxruntime.session import Session, Settings
from ifrt_py import ArraySpec, InvalidArgumentError, Program
from ifrt_py.extend.helpers import from_scalar
from ifrt_py.extend.onnx import onnx_schema, onnx_weights

# `enum ONNXTensorElementDataType`, from 1. Its last few are not in the order of onnx.proto, so a
# number of the one must become a dtype before it is compared with a number of the other.
_ELEMENT_TYPES = """
    float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64 complex64
    complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4
    float4_e2m1fn uint2 int2 float8_e8m0fnu
"""
_STRING = 8
# NumPy gives each of these a whole byte, and ONNX packs them.
_BITS = {"uint4": 4, "int4": 4, "float4_e2m1fn": 4, "uint2": 2, "int2": 2}
_TENSOR, _SEQUENCE, _MAP = 1, 2, 3


def element_type(dtype: np.dtype[Any]) -> int:
    """The C API's number for a dtype."""
    if (name := "string" if dtype.kind in "OTU" else dtype.name) not in _ELEMENT_TYPES.split():
        raise TypeError(f"ONNX has no type for {dtype}")
    return _ELEMENT_TYPES.split().index(name) + 1


def is_plain(spec: ArraySpec) -> bool:
    """Whether NumPy and ONNX Runtime lay it out alike."""
    return spec.dtype.kind not in "OT" and spec.dtype.name not in _BITS


def declared_types(program: Program) -> dict[str, Any]:
    """The `TypeProto` of each input that is a sequence, a map or optional."""
    if not (wanted := {spec.path for spec in program.inputs if spec.dtype.kind == "O"}):
        return {}
    inputs = onnx_weights.parse_without_weights(program.bytecode).graph.input
    types = {onnx_schema.text(value.name): value.type for value in inputs}
    return {name: copy.deepcopy(types[name]) for name in wanted}  # a part would keep the model


def run(
    session: Session,
    program: Program,
    types: Mapping[str, Any],
    args: Sequence[NDArray[Any]],
    options: int | None,
) -> list[NDArray[Any]]:
    """Runs a program with inputs and outputs of any type. The outputs are copies.

    An argument beyond the program's inputs holds a dict with some of its optional ones.
    """
    specs, optional = program.inputs, args[len(program.inputs) :]
    with _Values() as values:
        inputs = {
            spec.path: values.of_input(spec, arg, types.get(spec.path))
            for spec, arg in zip(specs, args, strict=False)
            if not (spec.dtype.kind == "O" and arg.shape == () and arg[()] is None)
        }
        for name, array in optional[0].item().items() if optional else ():
            inputs[name] = values.tensor(array)
        results = session.run(options, inputs, [spec.path for spec in program.outputs])
        outputs = list(map(values.read, list(map(values.owned, results))))
    return list(map(_as_output, program.outputs, outputs))


class _Values(contextlib.ExitStack):
    """The `OrtValue`s of one run, and the arrays that they point into."""

    def owned(self, value: int) -> int:
        self.callback(api().ReleaseValue, value)
        return value

    def of_input(self, spec: ArraySpec, arg: NDArray[Any], declared: Any) -> int:
        if spec.dtype.kind != "O":
            return self.tensor(arg)
        try:
            return self._of(arg.tolist(), declared)
        except (OverflowError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"the input {spec.path} is wrong: {error}") from error

    def read(self, value: int) -> Any:
        """An array, a list, a dict or None."""
        ort = api()
        if not value or not call_with_out_param(ort.HasValue, value, kind=ctypes.c_int):
            return None
        if (kind := call_with_out_param(ort.GetValueType, value, kind=ctypes.c_int)) == _TENSOR:
            return _read_tensor(value)
        parts = [
            self.read(self.owned(call_with_out_param(ort.GetValue, value, index, ort.allocator)))
            for index in range(call_with_out_param(ort.GetValueCount, value, kind=ctypes.c_size_t))
        ]
        return dict(zip(*(p.tolist() for p in parts), strict=True)) if kind == _MAP else parts

    def _of(self, held: Any, declared: Any) -> int:
        """`declared` is a `TypeProto`."""
        if declared.HasField("optional_type"):
            return self._of(held, declared.optional_type.elem_type)
        if declared.HasField("sequence_type"):
            part = declared.sequence_type.elem_type
            parts = [self._of(each, part) for each in _checked(held, list)]
            return self._compound(_SEQUENCE, parts) if parts else self._empty_sequence(part)
        if declared.HasField("map_type"):
            kinds = declared.map_type
            keys = _column(_checked(held, dict), onnx_schema.dtype_of(kinds.key_type))
            values = _column(
                held.values(), onnx_schema.dtype_of(kinds.value_type.tensor_type.elem_type)
            )
            return self._compound(_MAP, [self.tensor(keys), self.tensor(values)])
        wanted = onnx_schema.dtype_of(declared.tensor_type.elem_type)
        if element_type(_checked(held, np.ndarray).dtype) != element_type(wanted):
            name = "string" if wanted.kind == "T" else wanted
            raise TypeError(f"expected {name}, got {held.dtype}")
        return self.tensor(held)

    def _compound(self, kind: int, parts: Sequence[int]) -> int:
        values = (ctypes.c_void_p * len(parts))(*parts)
        return self.owned(call_with_out_param(api().CreateValue, values, len(parts), kind))

    def tensor(self, array: NDArray[Any]) -> int:
        ort, kind = api(), element_type(array.dtype)
        layout = (ctypes.c_int64 * array.ndim)(*array.shape), array.ndim, kind
        if kind == _STRING:
            value = self.owned(
                call_with_out_param(ort.CreateTensorAsOrtValue, ort.allocator, *layout)
            )
            for index, data in enumerate(map(str.encode, array.ravel().tolist())):
                place = call_with_out_param(
                    ort.GetResizedStringTensorElementBuffer, value, index, len(data)
                )
                ctypes.memmove(place, data, len(data))
            return value
        held = np.ascontiguousarray(_packed(array) if array.dtype.name in _BITS else array)
        self.callback(len, held)  # which keeps it alive
        create = ort.CreateTensorWithDataAsOrtValue
        return self.owned(
            call_with_out_param(create, ort.memory, held.ctypes.data, held.nbytes, *layout)
        )

    def _empty_sequence(self, part: Any) -> int:
        """The C API cannot make one, but a model of one `SequenceEmpty` can."""
        dtype = {"name": "dtype", "type": "INT", "i": part.tensor_type.elem_type}
        node = {"op_type": "SequenceEmpty", "output": ["y"], "attribute": [dtype]}
        graph = {"name": "empty", "node": [node], "output": [{"name": "y"}]}
        model = onnx_schema.protos().ModelProto(
            ir_version=8, graph=graph, opset_import=[{"version": 13}]
        )
        session = Session(model.SerializeToString(), {}, Settings())
        return self.owned(session.run(None, {}, ["y"])[0])


def _checked(held: Any, kind: type) -> Any:
    if not isinstance(held, kind):
        raise TypeError(f"expected a {kind.__name__}, got {type(held).__name__}")
    return held


def _column(items: Iterable[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A map's keys or values. Each must fit as a number must fit an input of that type."""
    if dtype.kind == "T":
        return np.array([_checked(item, str) for item in items], dtype)
    spec = ArraySpec((), dtype)
    return np.array([_number(item, spec) for item in items], spec.dtype)


def _number(item: Any, spec: ArraySpec) -> NDArray[Any]:
    try:
        return from_scalar(item, spec)
    except (InvalidArgumentError, KeyError) as error:
        raise ValueError(f"{item!r:.40} in a map does not fit {spec.dtype}") from error


def _read_tensor(value: int) -> NDArray[Any]:
    ort = api()
    kind, sizes, rank = ctypes.c_int(), ctypes.POINTER(ctypes.c_int64)(), ctypes.c_size_t()
    ort.GetTensorElementTypeAndShapeDataReference(value, *map(ctypes.byref, (kind, sizes, rank)))
    shape = tuple(sizes[: rank.value]) if rank.value else ()
    if kind.value == _STRING:
        return _read_strings(value, math.prod(shape)).reshape(shape)
    name = _ELEMENT_TYPES.split()[kind.value - 1]
    if not hasattr(np, name):
        import ml_dtypes  # noqa: F401 - it teaches NumPy the names of its types
    dtype, count = np.dtype(name), math.prod(shape)
    data = np.empty(-(-count * _BITS.get(name, 8 * dtype.itemsize) // 8), np.uint8)
    ctypes.memmove(
        data.ctypes.data, call_with_out_param(ort.GetTensorMutableData, value), data.size
    )
    if bits := _BITS.get(name):
        data = (data[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)).ravel()[:count] & (
            2**bits - 1
        )
    return data.view(dtype).reshape(shape)


def _read_strings(value: int, count: int) -> NDArray[Any]:
    size = call_with_out_param(api().GetStringTensorDataLength, value, kind=ctypes.c_size_t)
    buffer, starts = ctypes.create_string_buffer(size), (ctypes.c_size_t * count)()
    api().GetStringTensorContent(value, buffer, size, starts, count)
    data, spans = buffer.raw, itertools.pairwise([*starts, size])
    return np.array([data[start:end].decode() for start, end in spans], np.dtypes.StringDType())


def _packed(array: NDArray[Any]) -> NDArray[np.uint8]:
    bits = _BITS[array.dtype.name]
    codes = array.ravel().view(np.uint8) & (2**bits - 1)
    groups = np.pad(codes, (0, -codes.size % (8 // bits))).reshape(-1, 8 // bits)
    return np.asarray((groups << np.arange(0, 8, bits, dtype=np.uint8)).sum(1, np.uint8))


def _as_output(spec: ArraySpec, value: Any) -> Any:
    """A sequence is a row of objects, and a map or an optional value is a single one."""
    if spec.dtype.kind != "O":
        return value
    return np.fromiter(value, object) if spec.shape else np.fromiter([value], object).reshape(())
