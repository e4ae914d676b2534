"""The container of saved programs and executables. docs/saving.md gives the layout."""

import contextlib
import hashlib
import json
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from ifrt_py.core.errors import DataLossError, InvalidArgumentError
from ifrt_py.core.payload import Sections, payload_type
from ifrt_py.core.program import Program
from ifrt_py.system import files
from ifrt_py.system.files import FilePath

MAGIC = b"\x89IFRT\r\n\x1a"
VERSION = 2
VARIANT = "program for "
"""Begins the name of a section that has the program for one platform."""
_PREFIX = struct.Struct("<8sI32sQ")  # magic, version, SHA-256, length of the header


@attrs.frozen
class Archive:
    """A JSON header and named sections of bytes, under one checksum."""

    header: Mapping[str, Any]
    sections: Mapping[str, bytes]

    @classmethod
    def of(cls, program: Program) -> "Archive":
        """What `Program.save` writes."""
        description, sections = program.payload.to_sections(program.name, program.signature)
        return cls({"program": description}, sections)

    def program(self, path: FilePath, entry: str = "program") -> Program:
        """The program whose code is in the section `entry`. `path` names the archive in errors."""
        with malformed_as_damaged(path):
            description = self.header["program"]
            # Only later formats name themselves, as the first files could hold nothing else.
            kind = payload_type(format := description.get("format", "stablehlo"))
            if kind is not None:
                stored = Sections(description, self.sections)
                signature, payload = kind.from_sections(stored, entry, str(path))
                signature.check_structures()
                return Program(str(description["name"]), signature, payload)
        raise InvalidArgumentError(
            f"{path} holds a program in the format {format!r:.100}, which this release cannot "
            "read; upgrade ifrt-py"
        )

    @property
    def size(self) -> int:
        """The length of the file."""
        return _PREFIX.size + sum(map(len, self._parts()))

    def write(self, path: FilePath) -> None:
        """Replaces `path` in one step: a kill or a full disk leaves the old file whole."""
        with files.replacing(path, pipes=False, mode=files.READABLE) as file:
            file.writelines(self._prefixed_parts())

    def to_bytes(self) -> bytes:
        """The contents of the file."""
        return b"".join(self._prefixed_parts())

    def _prefixed_parts(self) -> list[bytes]:
        parts = self._parts()
        header_size = len(parts[0])
        checksum = _checksum(VERSION, header_size, *parts)
        return [_PREFIX.pack(MAGIC, VERSION, checksum, header_size), *parts]

    def _parts(self) -> list[bytes]:
        sizes = [[name, len(data)] for name, data in self.sections.items()]
        return [json.dumps({**self.header, "sections": sizes}).encode(), *self.sections.values()]

    @classmethod
    def read(cls, path: FilePath) -> "Archive":
        """Reads `path`, and interprets none of it until the checksum is right."""
        return cls.parse(files.read(path, check=lambda head: _check_magic(head, path)), path)

    @classmethod
    def parse(cls, data: bytes, path: FilePath) -> "Archive":
        """The same for the contents of `path`."""
        _check_magic(data[: len(MAGIC)], path)
        prefix, body = data[: _PREFIX.size], memoryview(data)[_PREFIX.size :]
        if len(prefix) < _PREFIX.size:
            raise _damaged(path, "it is cut short")
        _, version, checksum, header_size = _PREFIX.unpack(prefix)
        if version > VERSION:
            raise InvalidArgumentError(
                f"{path} has format version {version} and this release reads up to {VERSION}; "
                "upgrade ifrt-py"
            )
        if checksum != _checksum(version, header_size, body):
            raise _damaged(path, "its checksum is wrong")
        with malformed_as_damaged(path):
            header = json.loads(bytes(body[:header_size]))
            sections, offset = {}, header_size
            for name, size in header.pop("sections"):
                if size < 0 or name in sections:
                    raise ValueError(f"section {name!r}")
                sections[name] = bytes(body[offset : offset + size])
                offset += size
        if offset != len(body):
            raise _damaged(path, "its sections do not add up")
        return cls(header, sections)


def is_archive(path: FilePath) -> bool:
    """Whether the file begins as a saved program or executable does."""
    return files.read_head(path).startswith(MAGIC)


@contextlib.contextmanager
def malformed_as_damaged(path: FilePath) -> Iterator[None]:
    """Reports a header that lacks a field, or has one of the wrong type, as a damaged file."""
    try:
        yield
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as e:
        raise _damaged(path, f"its header is malformed ({e!r})") from e


def _check_magic(head: bytes, path: FilePath) -> None:
    if not head.startswith(MAGIC):
        raise InvalidArgumentError(
            f"{path} is {'not' if head else 'empty, not'} a saved program or executable; "
            "make one with program.save() or executable.save(), or read it with Program.load"
        )


def _checksum(version: int, header_size: int, *parts: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(struct.pack("<IQ", version, header_size))
    for part in parts:
        digest.update(part)
    return digest.digest()


def _damaged(path: FilePath, sign: str) -> DataLossError:
    return DataLossError(f"{path} is damaged: {sign}; copy or save it again")
