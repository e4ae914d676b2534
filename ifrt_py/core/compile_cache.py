"""Compiled code on disk, shared between runs and between processes."""

import os
from pathlib import Path

import attrs

from ifrt_py.core import checks
from ifrt_py.core.errors import InvalidArgumentError


def _folder(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise InvalidArgumentError(f"folder should be a path, got {folder!r}")
    return Path(folder).expanduser().absolute()


def _max_bytes(value: int) -> int:
    return checks.integer("max_bytes", value, 1)


@attrs.frozen
class CompileCache:
    """A folder of saved executables that `Client.compile` reuses. Give it to `CompileOptions`.

    A damaged entry is a miss, and a folder that cannot be written costs only a warning. Entries
    hold native code, so a folder that another user could change is not used, with a warning.

    Attributes:
        folder: Made on first use, for its owner alone.
        max_bytes: Past this, the entries that were used longest ago are removed.
    """

    folder: Path = attrs.field(converter=_folder)
    max_bytes: int = attrs.field(default=2**31, converter=_max_bytes)
