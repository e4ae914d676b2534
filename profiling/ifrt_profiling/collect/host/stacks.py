"""Finds the user's line in the stack of a thread or of a task. It reads no values."""

import functools
import itertools
import os
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

_Frame: TypeAlias = tuple[str, str, int]
Stack: TypeAlias = Sequence[_Frame]
"""The file, the function and the line of each frame, the innermost first."""

_USER, _LIBRARY, _PYTHON, _OURS = range(4)
_LONGEST = 200
_OUR_PACKAGES = ("py", "profiling", "xla", "onnxruntime", "iree", "reference", "cli")
_LOOP_FILES = ("/asyncio/events.py", "/asyncio/base_events.py", "/asyncio/runners.py")
_IDLE_FILES = (*_LOOP_FILES[1:], "/selectors.py", "/uvloop/__init__.py")


class Place(NamedTuple):
    """As in `schema.Look`. `is_users` is False if only libraries have frames in the stack."""

    location: str = ""
    inside: str = ""
    is_users: bool = False


def place_of(stack: Stack, *, is_in_loop: bool) -> Place:
    """The innermost line outside installed libraries, or else the innermost of a library.

    The frames that run the server or the event loop are under every request, and so say nothing.
    """
    outer = ("/ifrt_profiling/wsgi.py", *(_LOOP_FILES if is_in_loop else ()))
    innermost: dict[int, _Frame] = {}
    for frame in itertools.takewhile(lambda frame: not frame[0].endswith(outer), stack):
        innermost.setdefault(_kind_of(frame[0]), frame)
        if _USER in innermost:
            break
    library = innermost.get(_LIBRARY) or innermost.get(_PYTHON)
    if (chosen := innermost.get(_USER) or library) is None:
        return Place()
    inside = "" if library is None else f"{library[1]} ({_short(library[0])})"
    return Place(f"{_short(chosen[0])}:{chosen[2]}", inside[:_LONGEST], _USER in innermost)


def is_idle_loop(stack: Stack) -> bool:
    """Whether it is clear that it is that of an event loop which has nothing to run."""
    return not stack or stack[0][0].endswith(_IDLE_FILES)


def runs_callback(stack: Stack) -> bool:
    """Whether it is that of asyncio's own loop, inside a callback or a step of a task."""
    return any(file.endswith(_LOOP_FILES[0]) for file, _, _ in stack)


def is_users(file: str) -> bool:
    return _kind_of(file) == _USER


@functools.lru_cache(4096)
def _kind_of(file: str) -> int:
    parts = Path(file).parts
    if any(f"ifrt_{name}" in parts[-5:-1] for name in _OUR_PACKAGES):
        return _OURS
    if "site-packages" in parts or "dist-packages" in parts:
        return _LIBRARY
    own_folders = (f"{sysconfig.get_path(name)}/" for name in ("stdlib", "scripts"))
    # A name in brackets is that of code which a library has generated, or of Python's own.
    is_generated = (not file or file.startswith("<")) and not file.startswith(
        ("<stdin", "<string", "<ipython")
    )
    return _PYTHON if is_generated or file.startswith(tuple(own_folders)) else _USER


@functools.lru_cache(4096)
def _short(file: str) -> str:
    """As it is imported, such as `shop/api.py`, so that it is the same on each host."""
    folders: Iterable[str] = (f"{os.path.abspath(entry)}/" for entry in sys.path)  # noqa: PTH100
    names = [file.removeprefix(folder) for folder in folders if file.startswith(folder)]
    return min(names, key=len, default=Path(file).name)[-_LONGEST:]
