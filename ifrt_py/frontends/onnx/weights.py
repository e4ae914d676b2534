"""Leaves a model's large weights where they are, as parsing it whole would copy them."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from ifrt_py.frontends.onnx.schema import protos
from ifrt_py.system.protobuf import field, fields

OWN_FILE = f"the model itself {os.urandom(8).hex()}"
"""The location of the weights that stay in the serialized model. No model can name it itself."""

_LEAST_LEFT = 2**16


def without_weights(model: bytes) -> bytes:
    """The model with each large weight as external data in `OWN_FILE`; else `model` itself.

    Raises `ValueError` if it is damaged.
    """
    start = _address(model)

    def of_graph(graph: memoryview) -> bytes | None:
        number = protos().GraphProto.INITIALIZER_FIELD_NUMBER
        return _replaced(graph, number, lambda tensor: _reference(tensor, start))

    return _replaced(memoryview(model), protos().ModelProto.GRAPH_FIELD_NUMBER, of_graph) or model


def parse_without_weights(model: bytes) -> Any:
    """The same as a `protos().ModelProto`."""
    return _parsed(protos().ModelProto, without_weights(model))


def _replaced(
    message: memoryview, number: int, replace: Callable[[memoryview], bytes | None]
) -> bytes | None:
    """`message` with `replace` applied to its fields `number`, or None if it replaced none."""
    parts: list[bytes | memoryview] = []
    has_changed = False
    for own in fields(message):
        is_wanted = own.number == number and len(own.value) >= _LEAST_LEFT
        new = replace(own.value) if is_wanted else None
        parts.append(own.whole if new is None else field(number, new))
        has_changed = has_changed or new is not None
    return b"".join(parts) if has_changed else None


def _reference(serialized: memoryview, start: int) -> bytes | None:
    """A tensor that points to its data in the model, whose address is `start`."""
    kind, parts = protos().TensorProto, list(fields(serialized))
    raw = [own.value for own in parts if own.number == kind.RAW_DATA_FIELD_NUMBER]
    if not raw or not raw[-1]:
        return None
    rest = (own.whole for own in parts if own.number != kind.RAW_DATA_FIELD_NUMBER)
    tensor = _parsed(kind, b"".join(rest))
    # Shape inference may need integers, and it reads no external data.
    if tensor.data_type in (kind.INT32, kind.INT64) or tensor.data_location == kind.EXTERNAL:
        return None
    tensor.data_location = kind.EXTERNAL
    tensor.ClearField("external_data")
    place = {"location": OWN_FILE, "offset": _address(raw[-1]) - start, "length": len(raw[-1])}
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    return bytes(tensor.SerializeToString())


def _parsed(kind: Any, data: bytes) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return kind.FromString(data)
    except DecodeError:
        raise ValueError("it is damaged") from None


def _address(data: bytes | memoryview) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data
