"""An inference request and its reply as gRPC's messages."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

import ifrt_py as ifrt
from ifrt_py.extend.helpers import once, protobuf
from ifrt_server.inference import tensors
from ifrt_server.inference.model import Answer, Model, Query
from ifrt_server.inference.parameters import check_of_tensor


@once
def messages() -> Any:
    """The classes, by name. They are in a pool of their own, so tritonclient's do not clash."""
    return protobuf.classes(Path(__file__).with_name("schema.binpb"))


def parse(kind: str, data: bytes) -> Any:
    try:
        return getattr(messages(), kind).FromString(data)
    except DecodeError:
        raise ifrt.InvalidArgumentError(f"the message is no {kind}") from None


def text(value: str | bytes) -> str:
    """protobuf gives bytes for a string that is not in UTF-8."""
    if isinstance(value, bytes):
        raise ifrt.InvalidArgumentError(f"{value[:100]!r} should be text in UTF-8")
    return value


def query_of(request: Any) -> Query:
    raw = request.raw_input_contents
    if raw and (
        len(raw) != len(request.inputs) or any(i.HasField("contents") for i in request.inputs)
    ):
        raise ifrt.InvalidArgumentError(
            "either every input or none should be in raw_input_contents"
        )
    inputs = []
    for index, each in enumerate(request.inputs):
        data = raw[index] if raw else [v for _, field in each.contents.ListFields() for v in field]
        inputs.append(tensors.Tensor(text(each.name), text(each.datatype), list(each.shape), data))
    for each in (*request.inputs, *request.outputs):
        check_of_tensor(text(each.name), each.parameters)
    names = [each.name for each in request.outputs]
    return Query(text(request.id), _values(request.parameters), inputs, names)


def reply_of(model: Model, answer: Answer) -> bytes:
    reply = messages().ModelInferResponse(
        **answer.head(model),
        parameters={name: {"int64_param": value} for name, value in answer.parameters.items()},
    )
    for port, array in answer.outputs:
        reply.outputs.add(name=port.name, datatype=port.datatype, shape=array.shape)
        reply.raw_output_contents.append(tensors.raw_bytes(array))
    return bytes(reply.SerializeToString())


def _values(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Each parameter has its value in the field of its type."""
    try:
        return {
            text(name): text(value) if isinstance(value, bytes) else value
            for name, parameter in parameters.items()
            for _, value in parameter.ListFields()
        }
    except UnicodeError:
        raise ifrt.InvalidArgumentError("a parameter's name should be text in UTF-8") from None
