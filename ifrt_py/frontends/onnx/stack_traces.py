"""Drops the stack traces that exporters leave on nodes, as they name the exporter's folders."""

import re

from ifrt_py.system.protobuf import Message, field

# For each kind of message in onnx.proto, the fields through which a node can be reached.
_PARTS = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {6: "graph", 11: "graph"},
}
_NOTES = (6, 9)  # a node's `doc_string` and `metadata_props`
_ENDING = re.compile(rb"\.py")  # far quicker to look for in a constant's weights
_SOURCE_FILE = re.compile(rb"[/\\][^\n\"]{0,255}\.py\b")


def removed(model: bytes) -> bytes:
    """The model without them. Raises `ValueError` if it is damaged."""
    return _rebuilt(memoryview(model), "model") or model


def _rebuilt(data: memoryview, kind: str) -> bytes | None:
    """None if there is nothing to drop, which spares a copy of the weights."""
    if kind == "node" and not _ENDING.search(data):
        return None
    parts: list[bytes | memoryview] = []
    has_changed = False
    for number, value, whole in Message(data).fields:
        if kind == "node" and number in _NOTES and _SOURCE_FILE.search(whole):
            has_changed = True
        elif number in _PARTS[kind] and (new := _rebuilt(value, _PARTS[kind][number])) is not None:
            has_changed = True
            parts.append(field(number, new))
        else:
            parts.append(whole)
    return b"".join(parts) if has_changed else None
