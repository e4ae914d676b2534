"""XLA's own form of a program, as `--xla_dump_to` writes it: text, or a protocol buffer."""

import math
import re
from typing import Any

from jax.extend.mlir import hlo_to_stablehlo, ir

from ifrt_py.core.errors import CompileError
from ifrt_py.frontends import jax_internals
from ifrt_py.frontends.stablehlo import entry, modules
from ifrt_py.frontends.stablehlo.errors import IncompleteError

_LONGEST_MESSAGE = 2000


def from_text(text: str) -> Any:
    """The StableHLO module for HLO text."""
    try:
        proto = jax_internals.hlo_text_to_proto(text)
    except RuntimeError as error:
        reason = str(error).partition("HloModule:")[2].strip() or str(error)
        raise CompileError(
            f"not valid HLO: {reason[:_LONGEST_MESSAGE]}; dump it again with this version of XLA"
        ) from error
    if re.search(r"^\s*HloModule .*\breplica_count=(?!1\b)", text, re.MULTILINE):
        raise CompileError("it is replicated, which is not supported; use jax.shard_map for pmap")
    declared = re.search(r"^\s*HloModule .*\bnum_partitions=(\d+)", text, re.MULTILINE)
    module = _converted(proto, int(declared[1]) if declared else 1)
    # XLA's parser makes up the values of these.
    if re.search(r"\bconstant\([^\n]*?\{\s*\.\.\.\s*\}", text):
        raise IncompleteError(
            "its large constants are printed as {...}; take the .hlo.pb file that "
            "--xla_dump_hlo_as_proto writes, or dump with --xla_dump_large_constants=true",
            module,
        )
    return module


def from_proto(data: bytes) -> Any:
    """The StableHLO module for an `HloModuleProto`, or an `HloProto` or snapshot around one."""
    start, end = _module_span(data) or (0, len(data))
    return _converted(data[start:end], 1)


def is_proto(head: bytes) -> bool:
    """Whether a file that begins with `head` is one that `from_proto` takes."""
    return _module_span(head) is not None


def _module_span(data: bytes) -> tuple[int, int] | None:
    """A module starts with two names, as fields 1 and 2. Its wrappers hold it as their field 1."""
    start, end = 0, len(data)
    for _ in range(3):
        if (
            field := re.match(rb"\x0a([\x80-\xff]{0,4}[\x00-\x7f])", data[start : start + 6])
        ) is None:
            return None
        size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(field[1]))
        inner = start + field.end()
        is_name = size < 4096 and re.fullmatch(rb"[^\x00-\x1f]+", data[inner : inner + size])
        if is_name and data[inner + size : inner + size + 1] == b"\x12":
            return start, end
        start, end = inner, inner + size
    return None


def _converted(proto: bytes, partitions: int) -> Any:
    try:
        module = modules.parse(hlo_to_stablehlo(proto))
    except RuntimeError as error:
        raise CompileError(
            f"its HLO is damaged or from another version of XLA ({str(error)[:_LONGEST_MESSAGE]}); "
            "dump it again with this one"
        ) from error
    text = modules.without_weights(module).decode(errors="replace")
    # A proto does not say how many devices it is for, but its shardings and meshes do.
    for sizes in re.findall(r"devices=\[([\d,]+)\]", text):
        partitions = max(partitions, math.prod(map(int, sizes.split(","))))
    for axes in re.findall(r"sdy\.mesh(?: @\w+ = )?<\[([^\]]*)\]", text):
        partitions = max(partitions, math.prod(map(int, re.findall(r"=(\d+)", axes))))
    marks = entry.attributes(module.operation)
    is_split = re.search(rb"\x12.main[\w.]*_spmd\x1a", proto[:4096], re.DOTALL)
    if (
        is_split
        or "mhlo.spmd_output_sharding" in marks
        or (partitions > 1 and "mhlo.fusion" in text)
    ):
        raise CompileError(
            "it holds one device's part of a program, after partitioning; "
            "take the dump whose name has before_optimizations"
        )
    if "xla.sdy.GlobalToLocalShape" in text and "xla.sdy.in_shardings" not in text:
        raise CompileError(
            "it has a shard_map in the form of dumps from jaxlib 0.11.2 on, which XLA cannot take "
            "back; save the program with jax.export, or as lower(...).as_text()"
        )
    if partitions > 1:
        int32 = ir.IntegerType.get_signless(32, module.context)
        module.operation.attributes["mhlo.num_partitions"] = ir.IntegerAttr.get(int32, partitions)
    return module
