"""An ONNX model's nodes and weights, without the onnx package. Numbers are onnx.proto's fields."""

import functools
import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from ifrt_py.core.array import ArraySpec, HostArray
from ifrt_py.frontends.onnx import model
from ifrt_py.system.protobuf import Message

_FLOAT, _INT, _STRING, _TENSOR, _GRAPH, _FLOATS, _INTS, _STRINGS = range(1, 9)


class Tensor:
    """A weight. Its data is a view of the model's bytes wherever it can be."""

    def __init__(self, message: Message, files: Mapping[str, bytes]) -> None:
        self._message, self._files = message, files
        self.name = message.text(8)
        self.shape = tuple(message.numbers(1))
        self.dtype = model.dtype_of(message.one(2))

    def array(self) -> HostArray | None:
        """None for the types that are narrower than a byte."""
        message, dtype, count = self._message, self.dtype, math.prod(self.shape)
        if dtype.name.endswith(("int2", "int4")) or dtype.name.startswith("float4"):
            return None
        if dtype.kind == "T":
            return np.array(list(map(_text, message.all(6))), dtype).reshape(self.shape)
        if message.one(14):
            entries = {entry.text(1): entry.text(2) for entry in message.children(13)}
            data, offset = self._files[entries["location"]], int(entries.get("offset", 0))
            return np.frombuffer(data, dtype, count, offset).reshape(self.shape)
        if parts := message.all(9) or message.all(4) or message.all(10):
            return np.frombuffer(parts[0] if len(parts) == 1 else b"".join(parts), dtype).reshape(
                self.shape
            )
        numbers = np.array(message.numbers(5) or message.numbers(7) or message.numbers(11), "u8")
        return numbers.astype(f"u{dtype.itemsize}").view(dtype).reshape(self.shape)


class Node:
    """`kind` is the op's name, after its domain and a dot unless that is ONNX's own."""

    def __init__(self, message: Message, files: Mapping[str, bytes]) -> None:
        self._message, self._files = message, files
        self.inputs, self.outputs = (list(map(_text, message.all(n))) for n in (1, 2))
        domain, op = message.text(7), message.text(4)
        self.kind = op if domain in ("", "ai.onnx") else f"{domain}.{op}"

    @property
    def name(self) -> str:
        return self._message.text(3)

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        """In a function, one that stands for an attribute of the call is a `Reference`."""
        return {own.text(1): _attribute(own, self._files) for own in self._message.children(5)}


class Reference(str):
    """The name of an attribute of a function's call."""


class Graph:
    """A model's graph, one of a node, or the body of a function."""

    def __init__(
        self, message: Message, files: Mapping[str, bytes], *, function: bool = False
    ) -> None:
        self._message = message
        self.nodes = [Node(node, files) for node in message.children(7 if function else 1)]
        self.weights = [] if function else [Tensor(own, files) for own in message.children(5)]
        self.defaults = {
            own.text(1): _attribute(own, files) for own in message.children(11) if function
        }
        self.inputs, self.outputs = (
            (list(map(_text, message.all(number))) for number in (4, 5))
            if function
            else ([value.text(1) for value in message.children(number)] for number in (11, 12))
        )

    def declared(self, name: str) -> ArraySpec | None:
        """The type that the graph gives a value, if it does."""
        values = (*self._message.children(13), *self._message.children(12))
        return next((model.spec_of(value) for value in values if value.text(1) == name), None)


class Model:
    """Raises `ValueError` if it is damaged.

    Attributes:
        opset: The version of ONNX's own ops.
        functions: Those that it defines, by the `kind` of the nodes that call them.
    """

    def __init__(self, data: bytes, files: Mapping[str, bytes]) -> None:
        message = Message(data)
        self.graph = Graph(message.child(7), files)
        own = [each.one(2) for each in message.children(8) if each.text(1) in ("", "ai.onnx")]
        self.opset: int = max(own, default=1)
        self.functions = {
            f"{each.text(10)}.{each.text(1)}": Graph(each, files, function=True)
            for each in message.children(25)
        }


def _attribute(message: Message, files: Mapping[str, bytes]) -> Any:
    if reference := message.text(21):
        return Reference(reference)
    kind = message.one(20)
    if kind == _FLOAT:
        return struct.unpack("<f", message.one(2, bytes(4)))[0]
    if kind == _INT:
        return _signed(message.one(3))
    if kind == _STRING:
        return message.text(4)
    if kind == _TENSOR:
        return Tensor(message.child(5), files)
    if kind == _GRAPH:
        return Graph(message.child(6), files)
    if kind == _FLOATS:
        return np.frombuffer(b"".join(message.all(7)), np.float32).tolist()
    if kind == _INTS:
        return list(map(_signed, message.numbers(8)))
    return list(map(_text, message.all(9))) if kind == _STRINGS else None


def _signed(number: int) -> int:
    return number - (number >> 63 << 64)


def _text(data: memoryview) -> str:
    return str(data, errors="replace")
