"""Gives a type to an output that has only a name, which is the usual way to see an inner tensor."""

import re
from typing import Any

from ifrt_py.core.errors import CompileError
from ifrt_py.frontends.onnx import libraries


def with_types(model: Any, names: list[str], subject: str) -> bytes:
    """The `ModelProto`, serialized, with the types that ONNX Runtime finds for those outputs.

    The onnx package's own inference knows none of the ops that only ONNX Runtime has.
    """
    untyped = [output for output in model.graph.output if output.name in names]
    for output in untyped:
        output.ClearField("type")  # ONNX Runtime refuses a tensor whose elements are undefined
    onnx, light = libraries.onnx(), _without_external_data(model)
    try:
        found = {output.name: output for output in libraries.session(light).get_outputs()}
    except Exception as error:  # ONNX Runtime's have no common class
        raise CompileError(
            f"{subject}: the output {names[0]!r} of this ONNX model has no type,"
            f" and ONNX Runtime could not find it "
            f"({error}); give it one with onnx.helper.make_tensor_value_info"
        ) from error
    for output in untyped:
        notation = re.sub(r"tensor\((\w+)\)", r"\1[]", found[output.name].type)
        kind = onnx.parser.parse_graph(f"g () => ({notation} y) {{}}").output[0].type
        # It gives no sizes both for a scalar and for an unknown rank.
        if kind.HasField("tensor_type") and (shape := found[output.name].shape):
            kind = onnx.helper.make_tensor_type_proto(kind.tensor_type.elem_type, shape)
        output.type.CopyFrom(kind)
    return bytes(model.SerializeToString())


def _without_external_data(model: Any) -> bytes:
    """With those weights as inputs, as only their types matter."""
    onnx, light = libraries.onnx(), type(model)()
    light.CopyFrom(model)
    graph, listed = light.graph, {value.name for value in model.graph.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].external_data:
            tensor = graph.initializer.pop(index)
            if tensor.name not in listed:
                info = onnx.helper.make_tensor_value_info(
                    tensor.name, tensor.data_type, tensor.dims
                )
                graph.input.append(info)
    return bytes(light.SerializeToString())
