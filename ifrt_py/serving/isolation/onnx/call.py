"""What a rule is given of a node."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import attrs

from ifrt_py.frontends.onnx.graph import Tensor
from ifrt_py.serving.isolation import values
from ifrt_py.serving.isolation.run import UndecidedError
from ifrt_py.serving.isolation.values import Value


@attrs.define
class Call:
    """A node with its attributes, in a model of some opset."""

    kind: str
    attributes: Mapping[str, Any]
    opset: int
    outputs: int

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def axis(self, value: Value, default: int, name: str = "axis") -> int:
        return range(len(value.shape))[self.get(name, default)]  # type: ignore[no-any-return]

    def listed(self, name: str, given: Value | None) -> list[int] | None:
        """What older opsets have as an attribute, and newer ones as an input."""
        return self.get(name) if given is None else integers(given)

    @property
    def label(self) -> str:
        """For an op whose attributes change what it does to an element."""
        return f"{self.kind} {self.attributes}" if self.attributes else self.kind


Rule: TypeAlias = Callable[..., Value | list[Value]]
"""Takes a `Call` and the inputs, with None for one that is left out."""


def numbers(value: Value) -> list[Any]:
    """The elements of an input that decides a shape."""
    if (found := values.known(value)) is None:
        raise UndecidedError("gives a shape that depends on the data")
    return list(found.ravel().tolist())


def integers(value: Value) -> list[int]:
    return list(map(int, numbers(value)))


def present(*inputs: Value | None) -> list[Value]:
    return [each for each in inputs if each is not None]


def weight(tensor: Tensor) -> Value:
    name = f"weight {id(tensor)}"
    if (data := tensor.array()) is None:
        return values.unknown(name, tensor.shape, tensor.dtype)
    return values.constant(data, name if data.size > 1 else None)
