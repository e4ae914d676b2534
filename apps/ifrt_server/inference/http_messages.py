"""An inference request and its reply over HTTP: JSON, and after it any binary tensors."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

import ifrt_py as ifrt
from ifrt_server.inference import tensors
from ifrt_server.inference.model import Answer, Model, Query
from ifrt_server.inference.parameters import check_of_tensor

JSON_LENGTH = "inference-header-content-length"
"""The header that says where the JSON ends, if binary tensors follow it."""


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: Any = None
    parameters: dict[str, Any] = {}


class _Output(msgspec.Struct):
    name: str
    parameters: dict[str, Any] = {}


class _Request(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: dict[str, str | bool | int | float] | None = None


class Decoded(NamedTuple):
    """`is_binary` says for some outputs, and under None for the rest, how they are to go back."""

    query: Query
    is_binary: Mapping[str | None, bool]


def decode(body: bytes, json_length: str | None) -> Decoded:
    if json_length is not None and not (
        json_length.isascii() and json_length.isdecimal() and len(json_length) < 12
    ):
        raise ifrt.InvalidArgumentError("Inference-Header-Content-Length should be a number")
    end = len(body) if json_length is None else int(json_length)
    try:  # with Python's own parser, as clients write NaN and Infinity
        request = msgspec.convert(json.loads(body[:end]), _Request)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ifrt.InvalidArgumentError(
            f"the body is no inference request: {error!s:.300}"
        ) from None

    inputs = []
    for each in request.inputs:
        check_of_tensor(each.name, each.parameters)
        size, data = each.parameters.get("binary_data_size"), each.data
        if type(size) is int and size >= 0 and data is None:
            data, end = memoryview(body)[end : end + size], end + size
        elif size is not None or not isinstance(data, list):
            raise ifrt.InvalidArgumentError(
                f"the input {each.name:.100} should have a list as data, or a binary_data_size"
            )
        inputs.append(tensors.Tensor(each.name, each.datatype, each.shape, data))
    if end != len(body):
        raise ifrt.InvalidArgumentError(
            f"the body has {len(body)} bytes, and its parts add up to {end}"
        )

    outputs, given = request.outputs or [], request.parameters or {}
    is_binary: dict[str | None, bool] = {None: given.get("binary_data_output") is True}
    for output in outputs:
        check_of_tensor(output.name, output.parameters)
        is_binary[output.name] = output.parameters.get("binary_data", is_binary[None]) is True
    names = [output.name for output in outputs]
    return Decoded(Query(request.id or "", given, inputs, names), is_binary)


def encode(
    model: Model, answer: Answer, is_binary: Mapping[str | None, bool]
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if anything follows that."""
    outputs, binary = [], []
    for port, array in answer.outputs:
        output: dict[str, Any] = {
            "name": port.name,
            "datatype": port.datatype,
            "shape": array.shape,
        }
        if is_binary.get(port.name, is_binary[None]):
            binary.append(tensors.raw_bytes(array))
            output["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            output["data"] = tensors.values(array)
        outputs.append(output)
    reply = {**answer.head(model), "parameters": answer.parameters, "outputs": outputs}
    text = json.dumps(reply, separators=(",", ":")).encode()
    return b"".join([text, *binary]), len(text) if binary else None
