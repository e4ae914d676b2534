"""Drops the stack traces that exporters leave on nodes, as they name the exporter's folders."""

import re
from typing import Any

from ifrt_py.frontends.onnx.schema import protos
from ifrt_py.system.protobuf import field, fields

# For each kind of message, the fields through which a node can be reached.
_PARTS = {
    "ModelProto": ("graph", "functions"),
    "GraphProto": ("node",),
    "FunctionProto": ("node",),
    "NodeProto": ("attribute",),
    "AttributeProto": ("g", "graphs"),
}
_NOTES = ("doc_string", "metadata_props")
_ENDING = re.compile(rb"\.py")  # far quicker to look for in a constant's weights
_SOURCE_FILE = re.compile(rb"[/\\][^\n\"]{0,255}\.py\b")


def removed(model: bytes) -> bytes:
    """The model without them, and otherwise byte for byte the same, as it is hashed.

    Raises `ValueError` if it is damaged.
    """
    return _rebuilt(memoryview(model), protos().ModelProto.DESCRIPTOR) or model


def _rebuilt(data: memoryview, kind: Any) -> bytes | None:
    """`kind` is the message's descriptor. Gives None if there is nothing to drop."""
    if (is_node := kind.name == "NodeProto") and not _ENDING.search(data):
        return None
    inner = {kind.fields_by_name[n].number: kind.fields_by_name[n] for n in _PARTS[kind.name]}
    notes = [kind.fields_by_name[name].number for name in _NOTES] if is_node else []
    parts: list[bytes | memoryview] = []
    has_changed = False
    for number, value, whole in fields(data):
        if number in notes and _SOURCE_FILE.search(whole):
            has_changed = True
        elif number in inner and (new := _rebuilt(value, inner[number].message_type)) is not None:
            has_changed = True
            parts.append(field(number, new))
        else:
            parts.append(whole)
    return b"".join(parts) if has_changed else None
