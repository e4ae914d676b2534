"""The payload of an ONNX program, and its form in a saved file."""

import hashlib
import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Self

import attrs

from ifrt_py.core import dimensions
from ifrt_py.core.array import ArraySpec
from ifrt_py.core.payload import Payload, Sections
from ifrt_py.core.signature import Signature
from ifrt_py.core.structure import Structure
from ifrt_py.frontends.onnx import model
from ifrt_py.frontends.onnx.external_data import stays_inside, tensors_of

_DATA = "data "


@attrs.frozen(eq=False, repr=False)
class OnnxPayload(Payload):
    """A serialized ONNX model, with the contents of its external data files."""

    format = "onnx"
    default_backend = "onnxruntime"
    has_strings = True
    checks_indices = True

    bytecode: bytes = attrs.field()
    external_data: Mapping[str, bytes] = attrs.field()

    def fingerprint(self, signature: Signature) -> str:
        """It covers the signature too, which `dims` can change."""
        specs = [(spec.path, repr(spec.shape)) for spec in (*signature.inputs, *signature.outputs)]
        stored = {"": self.bytecode, **self.external_data}
        hashes = {name: hashlib.sha256(data).hexdigest() for name, data in stored.items()}
        facts = json.dumps([specs, signature.donated_inputs, hashes], sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()

    def text(self) -> str:
        return model.to_text(self.bytecode)

    def module(self) -> Any:
        return model.parse(self.bytecode)

    def op_counts(self) -> dict[str, int]:
        return model.op_counts(self.bytecode)

    def to_sections(self, name: str, signature: Signature) -> Sections:
        description = {
            "format": self.format,
            "name": name,
            "inputs": list(map(_to_json, signature.inputs)),
            "optional_inputs": list(map(_to_json, signature.optional_inputs)),
            "outputs": list(map(_to_json, signature.outputs)),
            "donated_inputs": signature.donated_inputs,
            "parameters": [parameter.outline for parameter in signature.parameters],
            "parameter_names": signature.parameter_names,
            "result": signature.result.outline,
        }
        data = {_DATA + location: stored for location, stored in self.external_data.items()}
        return Sections(description, {"program": self.bytecode, **data})

    @classmethod
    def from_sections(cls, stored: Sections, entry: str, origin: str) -> tuple[Signature, Self]:
        description, bytecode = stored.description, stored.data[entry]
        plain = model.signature_of(outline := model.outline(bytecode))
        locations = {tensor.location for tensor in tensors_of(outline)}
        if not all(map(stays_inside, locations)):
            raise ValueError("its external data is outside the model's folder")
        data = {location: stored.data[_DATA + location] for location in sorted(locations)}
        plain = model.with_required(plain, {each["path"] for each in description["inputs"]})
        inputs = _from_json(plain.inputs, description["inputs"])
        # Files of earlier releases do not list these.
        optional = description.get("optional_inputs", map(_to_json, plain.optional_inputs))
        signature = attrs.evolve(
            plain,
            inputs=inputs,
            optional_inputs=_from_json(plain.optional_inputs, list(optional)),
            outputs=_from_json(plain.outputs, description["outputs"]),
            donated_inputs=tuple(range(len(inputs))[i] for i in description["donated_inputs"]),
            parameters=tuple(map(Structure, description["parameters"])),
            parameter_names=tuple(map(str, description["parameter_names"])),
            result=Structure(description["result"]),
        )
        return signature, cls(bytecode, MappingProxyType(data))


def _to_json(spec: ArraySpec) -> dict[str, Any]:
    return {"path": spec.path, "shape": None if spec.shape == dimensions.ANY_RANK else spec.shape}


def _from_json(specs: tuple[ArraySpec, ...], stored: list[Any]) -> tuple[ArraySpec, ...]:
    named = {spec.path: spec for spec in specs}
    shapes = [dimensions.ANY_RANK if each["shape"] is None else each["shape"] for each in stored]
    return tuple(
        attrs.evolve(named[each["path"]], shape=shape)
        for each, shape in zip(stored, shapes, strict=True)
    )
