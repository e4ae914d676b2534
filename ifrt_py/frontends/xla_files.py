"""Reads StableHLO, HLO or a `jax.export`, whichever a file holds."""

import re
from collections.abc import Sequence
from typing import Any

from ifrt_py.core.errors import CompileError, InvalidArgumentError
from ifrt_py.core.program import Program
from ifrt_py.frontends import other_files
from ifrt_py.frontends.jax import exporting
from ifrt_py.frontends.stablehlo import hlo, modules, reading, resources
from ifrt_py.frontends.stablehlo.errors import IncompleteError
from ifrt_py.system import files


def load(path: files.FilePath, read: list[bytes], examples: Sequence[Any]) -> Program:
    """The program in `path`. Its bytes are taken out of `read`, so as to be freed early."""
    shapes = reading.shapes_of(examples)
    try:
        if _is_export(read[0]):
            return exporting.from_file(read.pop(), shapes)
        return reading.from_module(_module(read.pop()), shapes)
    except IncompleteError as error:
        raise IncompleteError(f"{path}: {error}", error.module) from None
    except (CompileError, InvalidArgumentError) as error:
        if str(error).startswith("not valid StableHLO"):
            message = f"{path} is not a saved program, and {error}; {other_files.INSTEAD}"
            raise other_files.NotAProgramError(message) from error
        raise CompileError(f"{path}: {error}") from error


def is_binary_program(head: bytes) -> bool:
    """Whether native code reads such a file with no checksum before it."""
    return head.startswith(modules.BYTECODE_MAGIC) or _is_export(head) or hlo.is_proto(head)


def _module(data: bytes) -> Any:
    if hlo.is_proto(data):
        return hlo.from_proto(data)
    if re.match(r"(\s|//[^\n]*\n)*HloModule\b", modules.as_text(data[:4096])):
        return hlo.from_text(modules.as_text(data))
    return resources.parse_with_weights(data)


def _is_export(head: bytes) -> bool:
    """A FlatBuffer with no identifier: the offset of its root, then a table of small offsets."""
    root = int.from_bytes(head[:4], "little")
    table = root - int.from_bytes(head[root : root + 4], "little", signed=True)
    fields = int.from_bytes(head[table : table + 2], "little") // 2 - 2 if table >= 4 else 0
    return 8 <= root < 256 and table < root and 12 <= fields <= 64 and not head[4:8].isalnum()
