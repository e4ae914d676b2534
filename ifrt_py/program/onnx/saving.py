"""ONNX programs in files."""

from types import MappingProxyType
from typing import Any

import attrs

from ifrt_py.core import dimensions
from ifrt_py.core.array import ArraySpec
from ifrt_py.program import archive
from ifrt_py.program.archive import Archive
from ifrt_py.program.contents import Contents
from ifrt_py.program.onnx import external_data, model
from ifrt_py.program.structure import PlainStructure
from ifrt_py.system.files import FilePath

_DATA = "data "


def holds_onnx(stored: Archive) -> bool:
    """An archive that names no format holds StableHLO."""
    description = stored.header.get("program")
    return isinstance(description, dict) and description.get("format") == "onnx"


def to_archive(program: Contents) -> Archive:
    """Everything that `from_archive` needs."""
    description = {
        "format": "onnx",
        "name": program.name,
        "inputs": list(map(_to_json, program.inputs)),
        "optional_inputs": list(map(_to_json, program.optional_inputs)),
        "outputs": list(map(_to_json, program.outputs)),
        "donated_inputs": program.donated_inputs,
        "parameters": [parameter.outline for parameter in program.parameters],
        "parameter_names": program.parameter_names,
        "result": program.result.outline,
    }
    data = {_DATA + location: stored for location, stored in program.external_data.items()}
    return Archive({"program": description}, {"program": program.bytecode, **data})


def from_archive(stored: Archive, path: FilePath) -> Contents:
    """The program in an archive that was read from `path`."""
    with archive.malformed_as_damaged(path):
        description, plain = stored.header["program"], model.describe(stored.sections["program"])
        locations = {tensor.location for tensor in external_data.tensors_of(plain.bytecode)}
        if not all(map(external_data.stays_inside, locations)):
            raise ValueError("its external data is outside the model's folder")
        data = {location: stored.sections[_DATA + location] for location in sorted(locations)}
        plain = model.with_required(plain, {each["path"] for each in description["inputs"]})
        inputs = _from_json(plain.inputs, description["inputs"])
        # Files of earlier releases do not list these.
        optional = description.get("optional_inputs", map(_to_json, plain.optional_inputs))
        program = attrs.evolve(
            plain,
            name=str(description["name"]),
            external_data=MappingProxyType(data),
            inputs=inputs,
            optional_inputs=_from_json(plain.optional_inputs, list(optional)),
            outputs=_from_json(plain.outputs, description["outputs"]),
            donated_inputs=tuple(range(len(inputs))[i] for i in description["donated_inputs"]),
            parameters=tuple(map(PlainStructure, description["parameters"])),
            parameter_names=tuple(map(str, description["parameter_names"])),
            result=PlainStructure(description["result"]),
        )
        program.check_structures()
    return program


def _to_json(spec: ArraySpec) -> dict[str, Any]:
    return {"path": spec.path, "shape": None if spec.shape == dimensions.ANY_RANK else spec.shape}


def _from_json(specs: tuple[ArraySpec, ...], stored: list[Any]) -> tuple[ArraySpec, ...]:
    named = {spec.path: spec for spec in specs}
    shapes = [dimensions.ANY_RANK if each["shape"] is None else each["shape"] for each in stored]
    return tuple(
        attrs.evolve(named[each["path"]], shape=shape)
        for each, shape in zip(stored, shapes, strict=True)
    )
