"""An ONNX model's nodes and weights as plain values, for code that follows its data flow."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ifrt_py.core.array import ArraySpec, HostArray
from ifrt_py.frontends.onnx import external_data, model
from ifrt_py.frontends.onnx.schema import dtype_of, text
from ifrt_py.frontends.onnx.weights import OWN_FILE

# ONNX Runtime 1.32 ends the process if it runs one of these on a tensor with no elements.
CRASH_WHEN_EMPTY = ("ConvTranspose", "GRU", "InstanceNormalization", "LSTM", "RNN")


class Tensor:
    """A weight. Its data is a view of the model's bytes wherever it can be."""

    def __init__(self, proto: Any, files: Mapping[str, bytes]) -> None:
        self._proto, self._files = proto, files
        self.name = text(proto.name)
        self.shape = tuple(proto.dims)
        self.dtype = dtype_of(proto.data_type)

    def array(self) -> HostArray | None:
        """None for the types that are narrower than a byte."""
        proto, dtype = self._proto, self.dtype
        if dtype.name.endswith(("int2", "int4")) or dtype.name.startswith("float4"):
            return None
        flat: HostArray
        if dtype.kind == "T":
            flat = np.array(list(map(text, proto.string_data)), dtype)
        elif place := external_data.place_of(proto):
            count = math.prod(self.shape)
            flat = np.frombuffer(self._files[place.location], dtype, count, place.offset)
        elif proto.HasField("raw_data"):
            flat = np.frombuffer(proto.raw_data, dtype)
        elif proto.float_data or proto.double_data:  # a complex number takes two
            flat = np.array(proto.float_data or proto.double_data, np.finfo(dtype).dtype).view(
                dtype
            )
        else:  # a narrow float is stored as the integer with its bits
            numbers = proto.int32_data or proto.int64_data or proto.uint64_data
            flat = np.array(numbers, "u8" if proto.uint64_data else "i8")
            flat = flat.astype(f"u{dtype.itemsize}").view(dtype)
        return flat.reshape(self.shape)


class Node:
    """`kind` is the op's name, after its domain and a dot unless that is ONNX's own."""

    def __init__(self, proto: Any, files: Mapping[str, bytes]) -> None:
        self._proto, self._files = proto, files
        self.inputs, self.outputs = list(map(text, proto.input)), list(map(text, proto.output))
        domain, op = text(proto.domain), text(proto.op_type)
        self.kind = op if domain in ("", "ai.onnx") else f"{domain}.{op}"

    @property
    def name(self) -> str:
        return text(self._proto.name)

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        """In a function, one that stands for an attribute of the call is a `Reference`."""
        return {text(own.name): _attribute(own, self._files) for own in self._proto.attribute}

    def subgraphs(self) -> list["Graph"]:
        """The graphs among its attributes, such as the body of a loop."""
        return [Graph(own.g, self._files) for own in self._proto.attribute if own.HasField("g")]


class Reference(str):
    """The name of an attribute of a function's call."""


class Graph:
    """A model's graph, one of a node, or the body of a function."""

    def __init__(self, proto: Any, files: Mapping[str, bytes], *, function: bool = False) -> None:
        self._proto, self._files, self._is_function = proto, files, function
        self.nodes = [Node(node, files) for node in proto.node]
        self.inputs, self.outputs = (
            [text(value if function else value.name) for value in values]
            for values in (proto.input, proto.output)
        )

    @functools.cached_property
    def weights(self) -> list[Tensor]:
        """Raises `ValueError` if one has a type that is not known here."""
        own = () if self._is_function else self._proto.initializer
        return [Tensor(tensor, self._files) for tensor in own]

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """The attributes that a function has if its call gives none."""
        own = self._proto.attribute_proto if self._is_function else ()
        return {text(attribute.name): _attribute(attribute, self._files) for attribute in own}

    def declared(self, name: str) -> ArraySpec | None:
        """The type that the graph gives a value, if it does."""
        values = self._proto.value_info
        if not self._is_function:
            values = (*values, *self._proto.output)
        return next((model.spec_of(value) for value in values if text(value.name) == name), None)


class Model:
    """Raises `ValueError` if it is damaged.

    Attributes:
        opset: The version of ONNX's own ops.
        functions: Those that it defines, by the `kind` of the nodes that call them.
    """

    def __init__(self, data: bytes, files: Mapping[str, bytes]) -> None:
        proto = model.outline(data)
        files = {**files, OWN_FILE: data}
        self.graph = Graph(proto.graph, files)
        own = [each.version for each in proto.opset_import if each.domain in ("", "ai.onnx")]
        self.opset: int = max(own, default=1)
        self.functions = {
            f"{text(each.domain)}.{text(each.name)}": Graph(each, files, function=True)
            for each in proto.functions
        }


def _attribute(proto: Any, files: Mapping[str, bytes]) -> Any:
    if proto.ref_attr_name:
        return Reference(text(proto.ref_attr_name))
    match proto.type:
        case proto.FLOAT:
            return proto.f
        case proto.INT:
            return proto.i
        case proto.STRING:
            return text(proto.s)
        case proto.TENSOR:
            return Tensor(proto.t, files)
        case proto.GRAPH:
            return Graph(proto.g, files)
        case proto.FLOATS:
            return list(proto.floats)
        case proto.INTS:
            return list(proto.ints)
        case proto.STRINGS:
            return list(map(text, proto.strings))
    return None
