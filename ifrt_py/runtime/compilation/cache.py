"""The entries in the folder of a `CompileCache`.

There are no locks: an entry appears in one step, and a reader keeps one that is removed.
"""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ifrt_py.core.compile_cache import CompileCache
from ifrt_py.core.errors import (
    DataLossError,
    Error,
    FailedPreconditionError,
    ResourceExhaustedError,
)
from ifrt_py.runtime.archive import Archive
from ifrt_py.system import permissions, user_warnings
from ifrt_py.system.files import PARTIAL_SUFFIX, explained

_ENTRY = re.compile(r"[0-9a-f]{64}\.ifrt")
_ABANDONED_AFTER_SECONDS = 3600


def native_code(cache: CompileCache, key: str, sources: str) -> bytes | None:
    """The code that was kept under `key`, unless it is absent or damaged.

    Code holds the scopes and lines that traces show, so those must be the same `sources` too.
    """
    with contextlib.suppress(Error):
        return _read(cache, _name(key, sources)).sections.get("native")
    return None


def keep(cache: CompileCache, key: str, sources: str, to_archive: Callable[[], Archive]) -> None:
    """Adds an executable, if it has native code. A failure is only a warning."""
    try:
        if "native" in (saved := to_archive()).sections:
            _write(cache, _name(key, sources), saved)
    except Exception as error:
        cause = error.__cause__ or error  # without the entry's name, so that repeats are shown once
        reason = getattr(cause, "strerror", None) or cause
        message = f"nothing was added to the compile cache in {cache.folder}: {reason}"
        user_warnings.warn(message)


def remembered(cache: CompileCache, key: str, answer: Callable[[], Any]) -> Any:
    """`answer`'s result, of JSON's types. It is kept under `key`, unless it is None."""
    name = _name(key, "verdict")
    with contextlib.suppress(Error, KeyError):
        return _read(cache, name).header["verdict"]
    if (verdict := answer()) is not None:
        with contextlib.suppress(Error, OSError):  # of which the compile has warned
            _write(cache, name, Archive({"verdict": verdict}, {}))
    return verdict


def _read(cache: CompileCache, name: str) -> Archive:
    """The entry `name`, which now counts as used. Raises an `Error` if it cannot be relied on."""
    path = _trusted(_trusted(cache.folder) / f"{name}.ifrt")
    entry = Archive.read(path)
    if entry.header.get("cache_key") != name:
        raise DataLossError(f"{path} holds another entry")
    with contextlib.suppress(OSError):
        os.utime(path)
    return entry


def _write(cache: CompileCache, name: str, contents: Archive) -> None:
    entry = Archive({**contents.header, "cache_key": name}, contents.sections)
    if entry.size > cache.max_bytes:
        raise ResourceExhaustedError(f"an entry is larger than max_bytes={cache.max_bytes}")
    permissions.make_private_folder(cache.folder)
    folder = _trusted(cache.folder)
    if (path := folder / f"{name}.ifrt").is_symlink():  # which would lead the write elsewhere
        path.unlink(missing_ok=True)
    entry.write(path)
    _trim(folder, cache.max_bytes)


def _trusted(path: Path) -> Path:
    """`path` without links, if no other user could have put code there."""
    with explained(path, "read"):
        problem = permissions.exposure(real := Path(os.path.realpath(path)))
    if problem is not None:
        raise FailedPreconditionError(f"it is not used, as {problem}")
    return real


def _name(key: str, sources: str) -> str:
    return hashlib.sha256(f"{key} {sources}".encode()).hexdigest()


def _trim(folder: Path, max_bytes: int) -> None:
    entries, stale = [], time.time() - _ABANDONED_AFTER_SECONDS
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if _ENTRY.fullmatch(path.name):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif path.name.endswith(PARTIAL_SUFFIX) and path.stat().st_mtime < stale:
                path.unlink()
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        if (total := total + size) > max_bytes:
            path.unlink(missing_ok=True)
