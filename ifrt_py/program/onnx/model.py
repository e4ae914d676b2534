"""Reads a signature from an ONNX model. The numbers are those of the fields in onnx.proto."""

import collections
import contextlib
import hashlib
import json
import os
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeAlias

import attrs
import numpy as np

from ifrt_py.core import checks, conditions, dimensions
from ifrt_py.core.array import ArraySpec
from ifrt_py.core.errors import Error, InvalidArgumentError, not_found
from ifrt_py.program import other_files
from ifrt_py.program.contents import Contents, NotAProgramError
from ifrt_py.program.onnx import external_data, libraries, stack_traces, untyped_outputs
from ifrt_py.program.structure import PlainStructure
from ifrt_py.system import files
from ifrt_py.system.protobuf import Message

Dims: TypeAlias = Mapping[str, int | str | Sequence[int | str | None]]

CONDITIONS_KEY, CONDITIONS_VERSION = "ifrt.conditions", 1

_IR_VERSION, _GRAPH, _OPSETS, _METADATA = 1, 7, 8, 14
_NODES, _INITIALIZERS, _INPUTS, _OUTPUTS, _SPARSE_INITIALIZERS = 1, 5, 11, 12, 15
_TENSOR, _SEQUENCE, _MAP, _SPARSE, _OPTIONAL = 1, 4, 5, 8, 9
_ELEMENT_TYPES = """
    float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64 complex64
    complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4
    float4_e2m1fn float8_e8m0fnu uint2 int2
"""
_LARGEST_MESSAGE = 2**31


def is_onnx(head: bytes) -> bool:
    """Whether a file begins as ONNX does: with its IR version, and then a field of a model."""
    return re.match(rb"\x08[\x03-\x7f](?:[\x12\x1a\x22\x28\x32\x3a\x42]|\Z)", head) is not None


def from_onnx(source: Any, dims: Dims | None) -> Contents:
    """See `Program.from_onnx`."""
    if isinstance(source, str | os.PathLike):
        data = files.read(source, limit=_LARGEST_MESSAGE, check=lambda h: _check_kind(source, h))
        return with_dims(from_file(data, source), dims)
    if hasattr(source, "SerializeToString"):
        source = source.SerializeToString()
    if not isinstance(source, bytes | bytearray | memoryview):
        raise InvalidArgumentError(
            f"expected a path, bytes or an onnx.ModelProto, got {type(source).__name__}"
        )
    data = bytes(source)
    _check_kind("the model", data[:4096])
    return with_dims(from_file(data, None), dims)


def from_file(data: bytes, path: files.FilePath | None) -> Contents:
    """The program in `data`, with the external data that lies beside `path`."""
    subject = "the model" if path is None else str(path)
    try:
        if names := _untyped_outputs(data):
            data = untyped_outputs.with_types(parse(data), names, subject)
        program = describe(data := stack_traces.removed(data))
        tensors = external_data.tensors_of(data)
    except _UnsupportedError as error:
        raise NotAProgramError(f"{subject} cannot be opened: in this ONNX model, {error}") from None
    except Error:
        raise
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise NotAProgramError(
            f"{subject} is not a whole ONNX model: {error}; download or export it again"
        ) from error
    name = program.name if path is None else Path(path).name.removesuffix(".gz")
    name = re.sub(r"(?i)\.onnx\Z", "", name)
    stored = MappingProxyType(external_data.read(tensors, path))
    return attrs.evolve(program, name=name, external_data=stored)


def describe(data: bytes) -> Contents:
    """The program in a model, less its external data. Raises `ValueError` if it is damaged."""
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
    return Contents(
        name=graph.text(2) or "model",
        format="onnx",
        inputs=inputs,
        outputs=outputs,
        donated_inputs=(),
        device_count=1,
        custom_calls=frozenset(),
        fingerprint="",
        bytecode=data,
        parameters=(PlainStructure.leaf(),) * len(inputs),
        parameter_names=tuple(spec.path for spec in inputs),
        result=PlainStructure(result),
        optional_inputs=tuple(spec_of(v) for v in with_default if v.child(2).child(_TENSOR).one(1)),
        conditions=_conditions(model, inputs),
    )


def with_required(program: Contents, names: Container[str]) -> Contents:
    """`program` with those of its optional inputs as its last ordinary ones."""
    required = [spec for spec in program.optional_inputs if spec.path in names]
    return attrs.evolve(
        program,
        inputs=(*program.inputs, *required),
        parameters=(*program.parameters, *[PlainStructure.leaf()] * len(required)),
        parameter_names=(*program.parameter_names, *(spec.path for spec in required)),
        optional_inputs=tuple(spec for spec in program.optional_inputs if spec.path not in names),
    )


def with_dims(program: Contents, dims: Dims | None) -> Contents:
    """`program` with the sizes, names and shapes that `dims` gives."""
    if dims is None:
        return program
    if not isinstance(dims, Mapping):
        raise InvalidArgumentError(f"dims should be a dict, such as {{'batch': 1}}, got {dims!r}")
    shapes = {key: value for key, value in dims.items() if isinstance(value, tuple | list)}
    program = with_required(program, shapes)
    specs = (*program.inputs, *program.outputs)
    sizes = {key: _size(key, value) for key, value in dims.items() if key not in shapes}
    names = {size for spec in specs for size in spec.shape if isinstance(size, str)}
    for keys, kind, known in (
        (shapes, "input or output", {spec.path for spec in specs}),
        (sizes, "dimension", names),
    ):
        for key in keys.keys() - known:
            raise not_found(f"{kind} of {program.name}", key, sorted(known))

    def changed(spec: ArraySpec) -> ArraySpec:
        if spec.path in shapes:
            return attrs.evolve(spec, shape=[_size(spec.path, s) for s in shapes[spec.path]])
        return attrs.evolve(spec, shape=[sizes.get(size, size) for size in spec.shape])

    inputs = tuple(map(changed, program.inputs))
    for old, new in zip(program.inputs, inputs, strict=True):
        if not dimensions.fits(old, new.shape):
            raise InvalidArgumentError(
                f"{program.name}: {old.path} is {old} in the model, so it cannot be {new}; "
                "export the model again with that shape"
            )
    if found := conditions.violation(program.conditions, [spec.shape for spec in inputs]):
        raise InvalidArgumentError(f"{program.name}: {inputs[found[0]].path} {found[1]}")
    return attrs.evolve(
        program,
        inputs=inputs,
        outputs=tuple(map(changed, program.outputs)),
        optional_inputs=tuple(map(changed, program.optional_inputs)),
    )


def fingerprint(program: Contents) -> str:
    """A hash of the model, its external data and its signature."""
    specs = [(spec.path, repr(spec.shape)) for spec in (*program.inputs, *program.outputs)]
    stored = {"": program.bytecode, **program.external_data}
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in stored.items()}
    facts = json.dumps([specs, program.donated_inputs, hashes], sort_keys=True)
    return hashlib.sha256(facts.encode()).hexdigest()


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
        raise NotAProgramError(f"the ONNX model is damaged: {error}; export it again") from error


class _UnsupportedError(ValueError):
    """The model is whole, and has something that this release cannot take."""


def _graph(model: Message) -> Message:
    if len(model.all(_GRAPH)) != 1 or not model.all(_OPSETS):
        raise ValueError("it is cut short, or lacks its graph or its opset")
    return model.child(_GRAPH)


def _untyped_outputs(data: bytes) -> list[str]:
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
        raise _UnsupportedError("the conditions on sizes are from a later release; upgrade ifrt-py")
    return tuple(conditions.Condition.of(each, inputs) for each in stored["conditions"])


def _check_kind(subject: files.FilePath, head: bytes) -> None:
    if not is_onnx(head):
        kind, remedy = other_files.identify(head) or ("text", other_files.OPEN_WITH_LOAD)
        raise NotAProgramError(f"{subject} is not an ONNX model: it is {kind}; {remedy}")


def _size(key: str, size: Any) -> int | str | None:
    return size if isinstance(size, str | None) else checks.integer(f"dims[{key!r}]", size, 0)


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
        raise _UnsupportedError(f"{name!r} has no type; {remedy}")
    if kind.all(_SPARSE):
        raise _UnsupportedError(f"{name!r} is a sparse tensor; export it as a dense one")
    if not 1 <= tensor.one(1) <= len(known):
        raise _UnsupportedError(f"{name!r} has a type that this release does not know; cast it")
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
