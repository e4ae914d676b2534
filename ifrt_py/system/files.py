"""Reading and replacing files, with this library's errors."""

import contextlib
import errno
import functools
import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from ifrt_py.core.errors import (
    DataLossError,
    Error,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
)

FilePath: TypeAlias = str | os.PathLike[str]

PARTIAL_SUFFIX = ".ifrt-partial"
OWNER_ONLY = 0o600
"""The mode of a file that holds what requests brought: options, errors, inputs or outputs."""
READABLE = 0o644
"""That of a program. Others may read it, as the umask allows, and never change its code."""
MAX_UNPACKED = 4 * 2**30

_HEAD = 2**16
_BEST_GZIP_RATIO = 1032


@contextlib.contextmanager
def explained(path: FilePath, verb: str) -> Iterator[None]:
    """Turns the system's errors about `path` into ours."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"path should be a str or a Path, got {type(path).__name__}")
    if "\0" in str(path):
        raise InvalidArgumentError(f"cannot {verb} {path!r}: a path cannot hold a null character")
    try:
        yield
    except OSError as error:
        kind: type[Error] = InvalidArgumentError
        if isinstance(error, FileNotFoundError):
            kind = NotFoundError
        elif error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            kind = ResourceExhaustedError
        raise kind(f"cannot {verb} {path}: {error.strerror or error}") from error
    except MemoryError:
        raise ResourceExhaustedError(f"cannot {verb} {path}: it does not fit in memory") from None


def read(
    path: FilePath, *, limit: int | None = None, check: Callable[[bytes], object] = len
) -> bytes:
    """The contents of a file, unpacked if it is gzipped.

    It is refused before it is held in memory if it has more than `limit` bytes (for gzip,
    `MAX_UNPACKED` by default), or if `check` raises on its first bytes.
    """
    with _unpacked(path) as (file, stream):
        if stream is not file:
            limit = limit or MAX_UNPACKED
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe
        if limit and size > limit:
            raise _too_large(path, limit)
        check(head := stream.read(_HEAD))
        if limit and stream is not file and size * _BEST_GZIP_RATIO > limit:
            if stream.seek(limit + 1) > limit:  # this unpacks it, and keeps nothing
                raise _too_large(path, limit)
            stream.seek(len(head))
        if size > _HEAD and stream is file:
            file.seek(0)
            return file.read(size)  # in one piece, which is far quicker
        data = io.BytesIO()
        data.write(head)
        while chunk := stream.read(2**20):
            data.write(chunk)
            if limit and data.tell() > limit:
                raise _too_large(path, limit)
        return data.getvalue()


def read_head(path: FilePath) -> bytes:
    """What `read` would give its `check`."""
    with _unpacked(path) as (_, stream):
        return stream.read(_HEAD)


def read_text(path: FilePath, *, limit: int) -> Iterator[str]:
    """What `read` would give, as UTF-8 or UTF-16, in pieces small enough to stay in cache.

    A piece ends with a line, unless the line has over 16 million characters.
    """
    with _unpacked(path) as (file, stream):
        is_wide = stream.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
        text = io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8-sig", errors="replace")
        size, seen = os.fstat(file.fileno()).st_size, 0
        while max(size, seen) <= limit and (piece := text.read(2**17)):
            seen += len(piece := piece + text.readline(2**24))
            yield piece
        if max(size, seen) > limit:
            raise _too_large(path, limit)


@contextlib.contextmanager
def _unpacked(path: FilePath) -> Iterator[tuple[BinaryIO, io.BufferedReader | gzip.GzipFile]]:
    with explained(path, "read"), Path(path).open("rb") as file:
        try:
            yield file, gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise DataLossError(f"{path} is a damaged gzip file: {error}; copy it again") from error


def _too_large(path: FilePath, limit: int) -> InvalidArgumentError:
    size = f"{limit >> 30} GiB" if limit >> 30 else f"{limit >> 20} MiB"
    return InvalidArgumentError(
        f"{path} holds more than {size}, the limit for this kind of file; "
        "check that it is the right file, or split it"
    )


@contextlib.contextmanager
def replacing(path: FilePath, *, pipes: bool = True, mode: int = OWNER_ONLY) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` in one step, so a kill or a full disk spares the old.

    It has no permission beyond `mode`, nor any that the old file lacked. A pipe or a device is
    written in place, or refused without `pipes`.
    """
    with explained(path, "write"):
        if Path(path).exists() and not Path(path).is_file():
            if not pipes:
                raise OSError(errno.EINVAL, "it is a folder or a device; name a file")
            with Path(path).open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".{os.urandom(8).hex()}{PARTIAL_SUFFIX}")
        try:
            with open(draft, "xb", opener=functools.partial(os.open, mode=mode)) as file:
                with contextlib.suppress(OSError):  # there may be no old file
                    os.fchmod(file.fileno(), target.stat().st_mode & mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
