"""Saves programs, and loads any file that holds one. Only some kinds of file need JAX."""

from collections.abc import Sequence
from typing import Any

from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.core.program import Program
from ifrt_py.frontends import other_files
from ifrt_py.frontends.onnx import reading as onnx
from ifrt_py.runtime import archive
from ifrt_py.system import files


def load(path: files.FilePath, examples: Sequence[Any]) -> Program:
    """See `Program.load`."""
    read = [files.read(path, check=lambda head: _refuse_other_kinds(path, head))]
    if read[0].startswith(archive.MAGIC):
        return archive.Archive.parse(read.pop(), path).program(path)
    if onnx.is_onnx(read[0]):
        return onnx.from_file(read.pop(), path)
    from ifrt_py.frontends import xla_files

    return xla_files.load(path, read, examples)


def save(program: Program, path: files.FilePath) -> None:
    """See `Program.save`."""
    archive.Archive.of(program).write(path)


def to_bytes(program: Program) -> bytes:
    """See `Program.to_bytes`."""
    return archive.Archive.of(program).to_bytes()


def from_bytes(data: bytes | bytearray | memoryview) -> Program:
    """See `Program.from_bytes`."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidArgumentError(
            f"expected bytes, got {type(data).__name__}; to read a file, use Program.load"
        )
    return archive.Archive.parse(bytes(data), "the data").program("the data")


def is_binary_program(head: bytes) -> bool:
    """Whether jaxlib's native code reads such a file with no checksum before it."""
    if _is_read_in_python(head):
        return False
    from ifrt_py.frontends import xla_files

    return xla_files.is_binary_program(head)


def _is_read_in_python(head: bytes) -> bool:
    return head.startswith(archive.MAGIC) or onnx.is_onnx(head)


def _refuse_other_kinds(path: files.FilePath, head: bytes) -> None:
    is_known = _is_read_in_python(head) or is_binary_program(head)
    if not is_known and (found := other_files.identify(head)):
        neither = "is not a saved program, and not valid StableHLO"
        raise other_files.NotAProgramError(f"{path} {neither}: it is {found[0]}; {found[1]}")
