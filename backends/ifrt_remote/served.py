"""A model that the server has by name, so that a worker needs neither its file nor its library."""

from typing import Any

import attrs

from ifrt_py import (
    ArraySpec,
    Client,
    InvalidArgumentError,
    LoadedExecutable,
    Program,
    backend,
    extend,
)
from ifrt_remote import messages, tensors
from ifrt_remote.link import Handle, Link


@attrs.frozen(eq=False)
class ServedPayload(backend.Payload):
    """It stands for the server's program, and cannot be saved."""

    format = "served"
    has_strings = True

    name: str
    digest: str

    def fingerprint(self, signature: backend.Signature) -> str:
        return self.digest

    def text(self) -> str:
        return f"the server's model {self.name}"


def served_model(client: Client, name: str) -> LoadedExecutable:
    """The model that `ifrt serve NAME=FILE` has loaded. Its calls join all other callers'."""
    link = getattr(getattr(getattr(client, "runtime", None), "backend", None), "link", None)
    if not isinstance(link, Link) or not isinstance(name, str):
        raise InvalidArgumentError(
            f'served_model takes an open client of "remote" and a name, got {client!r} and {name!r}'
        )
    _, opened = open_model(link, name)
    payload = ServedPayload(name, opened.fingerprint)
    return client.compile(Program(name, _signature_from_wire(opened.signature), payload))


def open_model(link: Link, name: str) -> tuple[Handle, messages.Opened]:
    handle = Handle(link)
    return handle, link.connection.ask(messages.Open(handle.number, messages.as_text(name)))


def signature_to_wire(signature: backend.Signature) -> dict[str, Any]:
    """It leaves out the conditions on sizes, which the server checks."""
    return {
        "inputs": list(map(_spec_to_wire, signature.inputs)),
        "outputs": list(map(_spec_to_wire, signature.outputs)),
        "donated_inputs": signature.donated_inputs,
        "parameters": [parameter.outline for parameter in signature.parameters],
        "result": signature.result.outline,
        "takes_names": signature.takes_names,
        "parameter_names": signature.parameter_names,
    }


def _signature_from_wire(wire: dict[str, Any]) -> backend.Signature:
    return backend.Signature(
        inputs=tuple(_spec_from_wire(*each) for each in wire["inputs"]),
        outputs=tuple(_spec_from_wire(*each) for each in wire["outputs"]),
        donated_inputs=tuple(wire["donated_inputs"]),
        parameters=tuple(map(extend.Structure, wire["parameters"])),
        result=extend.Structure(wire["result"]),
        takes_names=wire["takes_names"],
        parameter_names=tuple(wire["parameter_names"]),
    )


def _spec_to_wire(spec: ArraySpec) -> tuple[Any, ...]:
    shape = None if ... in spec.shape else spec.shape
    return shape, tensors.name_of(spec.dtype), spec.path, spec.key_impl


def _spec_from_wire(shape: Any, dtype: str, path: str, key_impl: str | None) -> ArraySpec:
    return ArraySpec((...,) if shape is None else shape, tensors.dtype_named(dtype), path, key_impl)
