"""Executables in files: the program, and native code with what it was built for."""

import hashlib
import os
import re
from collections.abc import Mapping
from typing import Any

import attrs

from ifrt_py.backend import BaseExecutable
from ifrt_py.core.compile_options import CompileOptions, Setting
from ifrt_py.core.program import Program
from ifrt_py.runtime.archive import Archive, malformed_as_damaged
from ifrt_py.runtime.compilation.compilation import Compilation
from ifrt_py.system.files import FilePath

_PACKED = "packed "
_PATH = re.compile(r"(?<![^=\s\"'])/\S+")
_HASHED = "<path "


@attrs.frozen
class Saved:
    """The contents of a saved executable, or of a saved program.

    Attributes:
        packed: The native code for packed weights, by the cache key of its compilation.
    """

    program: Program
    backend: str | None
    compiler_options: Mapping[str, Setting]
    built_for: Mapping[str, Any]
    native: bytes | None
    packed: Mapping[str, bytes] = attrs.Factory(dict)

    def incompatibility(self, wanted: Compilation) -> str | None:
        """How the native code differs from what is wanted here, or None if it fits."""
        if self.backend is None:
            return "it holds only a program"
        if self.backend != wanted.backend.name:
            return f"backend was {self.backend!r} and is {wanted.backend.name!r}"
        here = wanted.built_for()
        # A compiler option with a path is not kept, so it has to fit only if it is given again.
        names = {*here, *(n for n, v in self.built_for.items() if _HASHED not in str(v))}
        differences = [
            f"{name} was {self.built_for.get(name)!r} and is {here.get(name)!r}"
            for name in sorted(names)
            if _without_paths(self.built_for.get(name)) != _without_paths(here.get(name))
        ]
        return "; ".join(differences) or None


def to_archive(
    compilation: Compilation, executable: BaseExecutable, packed: Mapping[str, bytes] | None = None
) -> Archive:
    """See `LoadedExecutable.save`."""
    program = Archive.of(compilation.program)
    sections = dict(program.sections)
    if executable.program.bytecode != compilation.program.bytecode:
        sections["lowered"] = Archive.of(executable.program).sections["program"]
    if (native := executable.serialize()) is not None:
        sections["native"] = native
    sections |= {_PACKED + key: code for key, code in (packed or {}).items()}
    given = compilation.options.compiler_options
    description = {
        "backend": compilation.backend.name,
        "compiler_options": {n: v for n, v in given.items() if not _PATH.search(str(v))},
        "built_for": {n: _without_paths(v) for n, v in compilation.built_for().items()},
    }
    return Archive({**program.header, "executable": description}, sections)


def _without_paths(setting: Any) -> Any:
    """A setting, such as `XLA_FLAGS`, with a hash for each absolute path. It still compares."""

    def hashed(path: re.Match[str]) -> str:
        return f"{_HASHED}{hashlib.sha256(os.fsencode(path[0])).hexdigest()[:12]}>"

    return _PATH.sub(hashed, setting) if isinstance(setting, str) else setting


def read(path: FilePath, backend_name: str) -> Saved:
    """Reads what `LoadedExecutable.save` or `Program.save` wrote, for use on a backend."""
    stored = Archive.read(path)
    if "executable" not in stored.header:
        return Saved(stored.program(path), None, {}, {}, None)
    with malformed_as_damaged(path):
        description = stored.header["executable"]
        backend = str(description["backend"])
        compiler_options = CompileOptions(None, description["compiler_options"]).compiler_options
        built_for = dict(description["built_for"])
    lowered = backend == backend_name and "lowered" in stored.sections
    program = stored.program(path, "lowered" if lowered else "program")
    sections = stored.sections
    packed = {n.removeprefix(_PACKED): sections[n] for n in sections if n.startswith(_PACKED)}
    return Saved(program, backend, compiler_options, built_for, sections.get("native"), packed)
