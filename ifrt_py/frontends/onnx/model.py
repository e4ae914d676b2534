"""Reads a signature from an ONNX model."""

import collections
import contextlib
import json
from collections.abc import Container, Iterator, Sequence
from typing import Any

import attrs

from ifrt_py.core import conditions, dimensions
from ifrt_py.core.array import ArraySpec
from ifrt_py.core.errors import CompileError, Error
from ifrt_py.core.signature import Signature
from ifrt_py.core.structure import Structure
from ifrt_py.frontends.onnx import libraries
from ifrt_py.frontends.onnx.schema import dtype_of, text
from ifrt_py.frontends.onnx.weights import parse_without_weights
from ifrt_py.system.protobuf import fields

CONDITIONS_KEY, CONDITIONS_VERSION = "ifrt.conditions", 1


def outline(data: bytes) -> Any:
    """The `protos().ModelProto`, without large weights. Raises `ValueError` if it is damaged."""
    model = parse_without_weights(data)
    graphs = [own for own in fields(data) if own.number == model.GRAPH_FIELD_NUMBER]
    if len(graphs) != 1 or not model.opset_import:
        raise ValueError("it is cut short, or lacks its graph or its opset")
    return model


def signature_of(model: Any) -> Signature:
    """The signature of an `outline`."""
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    weights |= {sparse.values.name for sparse in graph.sparse_initializer}
    inputs = tuple(spec_of(value) for value in graph.input if value.name not in weights)
    # Before version 4, every weight had to be listed among the inputs, and was still a constant.
    with_default = [v for v in graph.input if v.name in weights and model.ir_version >= 4]
    outputs = tuple(map(spec_of, graph.output))
    names = [spec.path for spec in outputs]
    result = "*" if len(names) == 1 else ["namedtuple Outputs", names, ["*"] * len(names)]
    return Signature(
        inputs=inputs,
        outputs=outputs,
        takes_names=True,
        result=Structure(result),
        optional_inputs=tuple(spec_of(v) for v in with_default if v.type.tensor_type.elem_type),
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
        nodes = outline(data).graph.node
        kinds = [f"{text(n.domain)}.{text(n.op_type)}".removeprefix(".") for n in nodes]
    return dict(collections.Counter(kinds).most_common())


def parse(data: bytes) -> Any:
    """An `onnx.ModelProto`."""
    with _as_damage():
        return libraries.onnx().ModelProto.FromString(data)


def to_text(data: bytes) -> str:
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
    """For the parts of a model that `outline` does not look into."""
    try:
        yield
    except Error:
        raise
    except Exception as error:  # protobuf's and onnx's have no common class
        raise CompileError(f"the ONNX model is damaged: {error}; export it again") from error


class UnsupportedError(ValueError):
    """The model is whole, and has something that this release cannot take."""


def untyped_output_names(model: Any) -> list[str]:
    """The outputs of an `outline` that have only a name."""
    return [text(value.name) for value in model.graph.output if _is_untyped(value.type)]


def _is_untyped(kind: Any) -> bool:
    is_set = {field.name for field, _ in kind.ListFields()}
    return not kind.tensor_type.elem_type and is_set <= {"tensor_type"}


def _conditions(model: Any, inputs: Sequence[ArraySpec]) -> tuple[conditions.Condition, ...]:
    """`from_torch` keeps them in the model's metadata, so they go wherever the model goes."""
    entries = {entry.key: text(entry.value) for entry in model.metadata_props}
    if CONDITIONS_KEY not in entries:
        return ()
    stored = json.loads(entries[CONDITIONS_KEY])
    if stored["version"] != CONDITIONS_VERSION:
        raise UnsupportedError("the conditions on sizes are from a later release; upgrade ifrt-py")
    return tuple(conditions.Condition.of(each, inputs) for each in stored["conditions"])


def spec_of(value: Any) -> ArraySpec:
    """The type in a `ValueInfoProto`."""
    name, kind = text(value.name), value.type
    if kind.HasField("sequence_type"):
        return ArraySpec((None,), object, name)
    if kind.HasField("map_type") or kind.HasField("optional_type"):
        return ArraySpec((), object, name)
    if _is_untyped(kind):
        remedy = "give it one with onnx.helper.make_tensor_value_info"
        raise UnsupportedError(f"{name!r} has no type; {remedy}")
    if kind.HasField("sparse_tensor_type"):
        raise UnsupportedError(f"{name!r} is a sparse tensor; export it as a dense one")
    tensor = kind.tensor_type
    try:
        dtype = dtype_of(tensor.elem_type)
    except ValueError:
        problem = "has a type that this release does not know; cast it"
        raise UnsupportedError(f"{name!r} {problem}") from None
    sizes = map(_dimension, tensor.shape.dim) if tensor.HasField("shape") else dimensions.ANY_RANK
    return ArraySpec(sizes, dtype, name)


def _dimension(dimension: Any) -> int | str | None:
    """Exporters also write "any size" as -1, or as a name that only stands for that."""
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    return None if (name := text(dimension.dim_param)) in ("", "?", "*", "-1", "None") else name
