"""Finds the user's line, and the modules round it, in the stack frames of XLA's HLO text."""

import re
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import ifrt_py
from ifrt_py.extend.jax import source_paths

_NNX_LAYERS, _NNX_JIT = "/flax/nnx/nn/", "/flax/nnx/transforms/compilation.py"


class Frame(NamedTuple):
    file: str
    function: str
    line: str


class Frames:
    """`tables` has the rows under `FileNames`, `StackFrames` and so on, by their numbers.

    `paths` has the full paths of the files that go by a short name there.
    """

    def __init__(self, tables: Mapping[str, Mapping[str, str]], paths: Mapping[str, str]) -> None:
        self._tables, self._paths = tables, paths
        folders = Path(ifrt_py.__file__).parent, Path(__file__).parent.parent
        self._ours = tuple(
            name for f in folders for name in (f"{f}/", f"{source_paths.LIBRARY}{f.name}/")
        )
        self._standard_library = f"{sysconfig.get_path('stdlib')}/"
        self._known: dict[str, tuple[str, list[str]]] = {}
        files = [*tables["FileNames"].values(), *paths.values()]
        self._has_nnx = any(_NNX_LAYERS in file for file in files)

    def place(self, number: str) -> tuple[str, list[str]]:
        """The `file:line` of a frame, outside installed libraries if any caller is, and a scope.

        Flax's NNX names no scopes, so there the classes of the modules stand in for them.
        """
        if number not in self._known:
            stack = list(self._stack(number))
            best = min(stack, key=lambda frame: self._is_library(frame.file), default=None)
            location = f"{best.file}:{best.line}" if best else ""
            self._known[number] = location, self._modules(stack) if self._has_nnx else []
        return self._known[number]

    def _stack(self, number: str) -> Iterator[Frame]:
        """From the innermost frame outwards."""
        tables, frames = self._tables, self._tables["StackFrames"]
        none = int(field(r"parent_frame_id=(\d+)", frames.get("1", "")) or 0)  # 0 or 1, by version
        while (frame := frames.get(number)) is not None:
            place = tables["FileLocations"].get(field(r"file_location_id=(\d+)", frame), "")
            file = tables["FileNames"].get(field(r"file_name_id=(\d+)", place), "")
            function = tables["FunctionNames"].get(field(r"function_name_id=(\d+)", place), "")
            if file := unescaped(file[1:-1]):
                file = self._paths.get(file, file)
                yield Frame(file, unescaped(function[1:-1]), field(r" line=(\d+)", place))
            parent = int(field(r"parent_frame_id=(\d+)", frame) or 0) - none
            number = str(parent if parent < int(number) else 0)

    def _is_library(self, file: str) -> bool:
        is_installed = "/site-packages/" in file or "/dist-packages/" in file
        others = *self._ours, self._standard_library, source_paths.LIBRARY, "<frozen"
        return is_installed or file.startswith(others)

    def _modules(self, stack: list[Frame]) -> list[str]:
        names = []
        for file, function, _ in stack:
            if file.startswith(self._ours) or file.endswith(_NNX_JIT):
                break  # the callers of the traced function
            if function.endswith(".__call__") and (_NNX_LAYERS in file or "/flax/" not in file):
                names.append(function.split(".")[-2])
        return names[::-1]


def field(pattern: str, line: str) -> str:
    found = re.search(pattern, line)
    return found[1] if found else ""


def unescaped(text: str) -> str:
    """XLA writes strings as C does, with UTF-8 bytes in octal."""
    if "\\" not in text:
        return text
    return text.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")
