"""Weights in `dense_resource` constants, as PyTorch exports them. No compiler takes those."""

import binascii
import re
from typing import Any

import numpy as np
from jax.extend.mlir import ir

from ifrt_py.core.errors import CompileError
from ifrt_py.frontends.stablehlo import modules
from ifrt_py.frontends.stablehlo.errors import IncompleteError

_SECTION = re.compile(rb"\{-#\s*dialect_resources\s*:")
_BLOB = re.compile(rb'(?:"((?:[^"\\]|\\.)*)"|([\w$.]+))\s*:\s*"0x\w{8}')  # 4 bytes of alignment


def parse_with_weights(source: str | bytes) -> Any:
    """`modules.parse`, with such constants made plain.

    The data is decoded straight from the text, as MLIR's bindings cannot reach what they parse.
    """
    text = modules.as_bytes(source)
    blobs: dict[str, memoryview] = {}
    if not text.startswith(modules.BYTECODE_MAGIC):
        text, blobs = _split(text)
    module = modules.parse(text)
    uses = [
        (op, name)
        for op in modules.walk(module.operation)
        if op.name.endswith(".constant")
        for name in op.attributes
        if _is_resource(op, name)
    ]
    if uses and text.startswith(modules.BYTECODE_MAGIC):
        _, blobs = _split(module.operation.get_asm(binary=True))
    for op, name in uses:
        constant = op.attributes[name]
        key = str(constant).removeprefix("dense_resource<").rpartition("> : ")[0].strip('"')
        if key not in blobs:
            raise IncompleteError(
                f"the constant dense_resource<{key}> has no data; export it with its weights",
                module,
            )
        op.attributes[name] = _dense(key, blobs[key], constant.type)
    return module


def _is_resource(op: Any, name: str) -> bool:
    try:
        value = op.attributes[name]
    except TypeError:  # the bindings cannot give a plain constant that is complex
        return False
    return not isinstance(value, ir.DenseElementsAttr) and str(value).startswith("dense_resource<")


def _split(text: bytes) -> tuple[bytes, dict[str, memoryview]]:
    """The text without its section of resources, and the hexadecimal digits of each."""
    if (section := _SECTION.search(text)) is None:
        return text, {}
    blobs, position, end = {}, section.end(), text.find(b"#-}", section.end())
    if end < 0:
        raise CompileError("not valid StableHLO: its section of weights is cut short")
    while blob := _BLOB.search(text, position, end):
        position = max(text.find(b'"', blob.end(), end), blob.end())
        key = (blob[1] or blob[2] or b"").decode(errors="replace")
        blobs[key] = memoryview(text)[blob.end() : position]
    return text[: section.start()] + text[end + 3 :], blobs


def _dense(key: str, digits: memoryview, type_: Any) -> Any:
    try:
        data = np.frombuffer(binascii.unhexlify(digits), np.uint8)
        dtype = modules.dtype_of(type_.element_type)
        values = data.view(dtype or np.uint8).reshape(type_.shape)  # refuses a wrong size
        with type_.context, ir.Location.unknown():
            if dtype == np.bool_:
                return ir.DenseElementsAttr.get(data.reshape(values.shape) != 0)
            return ir.DenseElementsAttr.get(data, type=type_)
    except ValueError as error:
        raise CompileError(f"the data of dense_resource<{key}> is not a {type_}") from error
