"""Backend options as people write them: in `IFRT_OPTIONS`, or in a TOML file."""

import re
from pathlib import Path
from typing import Any

from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.system import files
from ifrt_py.system.files import FilePath

MAX_FILE_BYTES = 2**20


class Unparsed(str):
    """Text that stands for a value, whose type its option's declaration decides."""

    __slots__ = ()


def from_variable(text: str) -> dict[str, dict[str, Any]]:
    """Reads `backend.name=value` pairs with commas or spaces between, or the path of a file."""
    text = text.strip()
    if text and ("=" not in text or (text.lower().endswith(".toml") and Path(text).is_file())):
        return from_file(text)
    options: dict[str, dict[str, Any]] = {}
    for pair in re.split(r"[,;\s]+(?=[\w-]+\.\w+\s*=)", text.rstrip(",;")) if text else ():
        found = re.fullmatch(r"([\w-]+)\.(\w+)\s*=\s*(.*)", pair, re.DOTALL)
        if found is None:
            raise InvalidArgumentError(f"expected backend.name=value, got {pair!r}")
        options.setdefault(found[1].lower(), {})[found[2]] = Unparsed(found[3])
    return options


def from_file(path: FilePath) -> dict[str, dict[str, Any]]:
    """Reads a TOML file with one table for each backend."""
    import tomllib

    data = files.read(path, limit=MAX_FILE_BYTES)
    try:
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
        tables = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{path} is not valid TOML: {error}") from error
    options: dict[str, dict[str, Any]] = {}
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise InvalidArgumentError(
                f"{path}: {name} is outside any table; put it under its backend's name, as [cpu]"
            )
        options.setdefault(name.lower(), {}).update(table)
    return options
