"""Makes programs of ONNX models."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import attrs

from ifrt_py.core import checks, conditions, dimensions
from ifrt_py.core.array import ArraySpec
from ifrt_py.core.errors import CompileError, Error, InvalidArgumentError, not_found
from ifrt_py.core.program import Dims, Program
from ifrt_py.frontends import other_files
from ifrt_py.frontends.onnx import external_data, model, stack_traces, untyped_outputs
from ifrt_py.frontends.onnx.payload import OnnxPayload
from ifrt_py.frontends.onnx.schema import text
from ifrt_py.system import files

_LARGEST_MESSAGE = 2**31


def is_onnx(head: bytes) -> bool:
    """Whether a file begins as ONNX does: with its IR version, and then a field of a model."""
    return re.match(rb"\x08[\x03-\x7f](?:[\x12\x1a\x22\x28\x32\x3a\x42]|\Z)", head) is not None


def from_onnx(source: Any, dims: Dims | None) -> Program:
    """See `Program.from_onnx`."""
    if isinstance(source, str | os.PathLike):
        data = files.read(source, limit=_LARGEST_MESSAGE, check=lambda h: _check_kind(source, h))
        return _with_dims(from_file(data, source), dims)
    if hasattr(source, "SerializeToString"):
        source = source.SerializeToString()
    if not isinstance(source, bytes | bytearray | memoryview):
        raise InvalidArgumentError(
            f"expected a path, bytes or an onnx.ModelProto, got {type(source).__name__}"
        )
    data = bytes(source)
    _check_kind("the model", data[:4096])
    return _with_dims(from_file(data, None), dims)


def from_file(data: bytes, path: files.FilePath | None) -> Program:
    """The program in `data`, with the external data that lies beside `path`."""
    subject = "the model" if path is None else str(path)
    try:
        outline = model.outline(data := stack_traces.removed(data))
        if names := model.untyped_output_names(outline):
            data = untyped_outputs.with_types(model.parse(data), names, subject)
            outline = model.outline(data)
        signature, tensors = model.signature_of(outline), external_data.tensors_of(outline)
    except model.UnsupportedError as error:
        raise CompileError(f"{subject} cannot be opened: in this ONNX model, {error}") from None
    except Error:
        raise
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise CompileError(
            f"{subject} is not a whole ONNX model: {error}; download or export it again"
        ) from error
    own_name = text(outline.graph.name) or "model"
    name = own_name if path is None else Path(path).name.removesuffix(".gz")
    name = re.sub(r"(?i)\.onnx\Z", "", name)
    stored = MappingProxyType(external_data.read(tensors, path))
    return Program(name, signature, OnnxPayload(data, stored))


def _with_dims(program: Program, dims: Dims | None) -> Program:
    """`program` with the sizes, names and shapes that `dims` gives."""
    if dims is None:
        return program
    if not isinstance(dims, Mapping):
        raise InvalidArgumentError(f"dims should be a dict, such as {{'batch': 1}}, got {dims!r}")
    shapes = {key: value for key, value in dims.items() if isinstance(value, tuple | list)}
    program = attrs.evolve(program, signature=model.with_required(program.signature, shapes))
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
    return program.with_signature(
        inputs=inputs,
        outputs=tuple(map(changed, program.outputs)),
        optional_inputs=tuple(map(changed, program.optional_inputs)),
    )


def _check_kind(subject: files.FilePath, head: bytes) -> None:
    if not is_onnx(head):
        kind, remedy = other_files.identify(head) or ("text", other_files.OPEN_WITH_LOAD)
        raise other_files.NotAProgramError(
            f"{subject} is not an ONNX model: it is {kind}; {remedy}"
        )


def _size(key: str, size: Any) -> int | str | None:
    return size if isinstance(size, str | None) else checks.integer(f"dims[{key!r}]", size, 0)
