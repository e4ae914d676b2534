"""Reads a signature from an ONNX model. The numbers are those of the fields in onnx.proto."""

import collections
import contextlib
import json
from collections.abc import Container, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from ifrt_py.core import conditions, dimensions
from ifrt_py.core.array import ArraySpec
from ifrt_py.core.errors import CompileError, Error
from ifrt_py.core.signature import Signature
from ifrt_py.core.structure import Structure
from ifrt_py.frontends.onnx import libraries
from ifrt_py.system.protobuf import Message

CONDITIONS_KEY, CONDITIONS_VERSION = "ifrt.conditions", 1

_IR_VERSION, _GRAPH, _OPSETS, _METADATA = 1, 7, 8, 14
_NODES, _INITIALIZERS, _INPUTS, _OUTPUTS, _SPARSE_INITIALIZERS = 1, 5, 11, 12, 15
_TENSOR, _SEQUENCE, _MAP, _SPARSE, _OPTIONAL = 1, 4, 5, 8, 9
_ELEMENT_TYPES = """
    float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64 complex64
    complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4
    float4_e2m1fn float8_e8m0fnu uint2 int2
"""


def describe(data: bytes) -> tuple[str, Signature]:
    """The name and the signature of a model. Raises `ValueError` if it is damaged."""
    graph = _graph(model := Message(data))
    weights = graph.children(_INITIALIZERS)
    weights += [sparse.child(1) for sparse in graph.children(_SPARSE_INITIALIZERS)]
    given, listed = {tensor.text(8) for tensor in weights}, graph.children(_INPUTS)
    inputs = tuple(spec_of(value) for value in listed if value.text(1) not in given)
    # Before version 4, every weight had to be listed among the inputs, and was still a constant.
    with_default = [v for v in listed if v.text(1) in given and model.one(_IR_VERSION) >= 4]
    outputs = tuple(map(spec_of, graph.children(_OUTPUTS)))
    names = [spec.path for spec in outputs]
    result = "*" if len(names) == 1 else ["namedtuple Outputs", names, ["*"] * len(names)]
    return graph.text(2) or "model", Signature(
        inputs=inputs,
        outputs=outputs,
        takes_names=True,
        result=Structure(result),
        optional_inputs=tuple(spec_of(v) for v in with_default if v.child(2).child(_TENSOR).one(1)),
        conditions=_conditions(model, inputs),
    )


def with_required(signature: Signature, names: Container[str]) -> Signature:
    """`signature` with those of its optional inputs as its last ordinary ones."""
    required = [spec for spec in signature.optional_inputs if spec.path in names]
    return attrs.evolve(
        signature,
        inputs=(*signature.inputs, *required),
        parameters=(*signature.parameters, *[Structure.leaf()] * len(required)),
        parameter_names=(*signature.parameter_names, *(spec.path for spec in required)),
        optional_inputs=tuple(spec for spec in signature.optional_inputs if spec.path not in names),
    )


def op_counts(data: bytes) -> dict[str, int]:
    """How many nodes of each kind the main graph has, the commonest first."""
    with _as_damage():
        nodes = Message(data).child(_GRAPH).children(_NODES)
        kinds = [f"{node.text(7)}.{node.text(4)}".removeprefix(".") for node in nodes]
    return dict(collections.Counter(kinds).most_common())


def parse(data: bytes) -> Any:
    """An `onnx.ModelProto`."""
    with _as_damage():
        return libraries.onnx().ModelProto.FromString(data)


def text(data: bytes) -> str:
    """The model in ONNX's own notation, with each weight as an input, so without its values."""
    onnx, model = libraries.onnx(), parse(data)
    with _as_damage():
        return _text(onnx, model)


def _text(onnx: Any, model: Any) -> str:
    listed = {value.name for value in model.graph.input}
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in model.graph.initializer
        if tensor.name not in listed
    )
    model.graph.ClearField("initializer")
    return str(onnx.printer.to_text(model))


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    """For the parts of a model that `describe` does not look into."""
    try:
        yield
    except Error:
        raise
    except Exception as error:  # protobuf's and onnx's have no common class
        raise CompileError(f"the ONNX model is damaged: {error}; export it again") from error


class UnsupportedError(ValueError):
    """The model is whole, and has something that this release cannot take."""


def _graph(model: Message) -> Message:
    if len(model.all(_GRAPH)) != 1 or not model.all(_OPSETS):
        raise ValueError("it is cut short, or lacks its graph or its opset")
    return model.child(_GRAPH)


def untyped_output_names(data: bytes) -> list[str]:
    return [v.text(1) for v in _graph(Message(data)).children(_OUTPUTS) if _is_untyped(v)]


def _is_untyped(value: Message) -> bool:
    kind = value.child(2)
    return not kind.child(_TENSOR).one(1) and {f.number for f in kind.fields} <= {_TENSOR}


def _conditions(model: Message, inputs: Sequence[ArraySpec]) -> tuple[conditions.Condition, ...]:
    """`from_torch` keeps them in the model's metadata, so they go wherever the model goes."""
    entries = {entry.text(1): entry.text(2) for entry in model.children(_METADATA)}
    if CONDITIONS_KEY not in entries:
        return ()
    stored = json.loads(entries[CONDITIONS_KEY])
    if stored["version"] != CONDITIONS_VERSION:
        raise UnsupportedError("the conditions on sizes are from a later release; upgrade ifrt-py")
    return tuple(conditions.Condition.of(each, inputs) for each in stored["conditions"])


def spec_of(value: Message) -> ArraySpec:
    """The type in a `ValueInfoProto`."""
    name, kind = value.text(1), value.child(2)
    if kind.all(_SEQUENCE):
        return ArraySpec((None,), object, name)
    if kind.all(_MAP) or kind.all(_OPTIONAL):
        return ArraySpec((), object, name)
    tensor, known = kind.child(_TENSOR), _ELEMENT_TYPES.split()
    if _is_untyped(value):
        remedy = "give it one with onnx.helper.make_tensor_value_info"
        raise UnsupportedError(f"{name!r} has no type; {remedy}")
    if kind.all(_SPARSE):
        raise UnsupportedError(f"{name!r} is a sparse tensor; export it as a dense one")
    if not 1 <= tensor.one(1) <= len(known):
        raise UnsupportedError(f"{name!r} has a type that this release does not know; cast it")
    sizes = map(_dimension, tensor.child(2).children(1)) if tensor.all(2) else dimensions.ANY_RANK
    return ArraySpec(sizes, dtype_of(tensor.one(1)), name)


def _dimension(dimension: Message) -> int | str | None:
    """Exporters also write "any size" as -1, or as a name that only stands for that."""
    if dimension.all(1):
        return int(dimension.one(1)) if dimension.one(1) < 2**63 else None
    return None if (name := dimension.text(2)) in ("", "?", "*", "-1", "None") else name


def dtype_of(element_type: int) -> np.dtype[Any]:
    """The dtype of a `TensorProto.DataType`."""
    name = _ELEMENT_TYPES.split()[element_type - 1]
    if name == "string":
        return np.dtypes.StringDType()
    if not hasattr(np, name):
        import ml_dtypes  # noqa: F401 - it teaches NumPy the names of its types
    return np.dtype(name)
