"""Has a backend compile or load a program."""

import contextlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import attrs

from ifrt_py.backend import Backend, BaseExecutable, registry
from ifrt_py.backend.base import calling_backend
from ifrt_py.core.compile_options import CompileOptions, Setting
from ifrt_py.core.device import Device
from ifrt_py.core.errors import (
    CompileError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    UnimplementedError,
)
from ifrt_py.core.events import CompileKind
from ifrt_py.core.program import Program
from ifrt_py.runtime.compilation import cache, saving
from ifrt_py.runtime.compilation.compilation import Compilation
from ifrt_py.system import user_warnings
from ifrt_py.system.files import FilePath


class Built(NamedTuple):
    """An executable, whether its code was compiled or loaded, and any `Saved.packed` with it."""

    compilation: Compilation
    executable: BaseExecutable
    kind: CompileKind
    packed: Mapping[str, bytes] = {}


@attrs.frozen
class Compiler:
    """The part of a client behind `compile` and `load`."""

    backend: Backend
    devices: tuple[Device, ...]
    option_values: Callable[[], Mapping[str, Setting]]

    def compile(self, program: Program, options: CompileOptions | None) -> Built:
        """See `Client.compile`."""
        return _through_cache(self._resolved(program, options))

    def load(self, path: FilePath, options: CompileOptions | None, strict: bool) -> Built:
        """See `Client.load`."""
        saved = saving.read(path, self.backend.name)
        wanted = self._resolved(saved.program, options)
        if saved.backend == self.backend.name and not wanted.options.compiler_options:
            options = attrs.evolve(wanted.options, compiler_options=saved.compiler_options)
            wanted = attrs.evolve(wanted, options=options)
        problem = saved.incompatibility(wanted)
        if problem is None and saved.native is not None:
            try:
                return _build(wanted, saved.native)._replace(packed=saved.packed)
            except (CompileError, UnimplementedError) as error:
                problem = f"its native code did not load ({error})"
        if problem is not None and strict:
            raise FailedPreconditionError(
                f"{path} does not fit here: {problem}; compile and save it on this machine"
            )
        if problem is not None and saved.backend is not None:
            user_warnings.warn(f"compiling {path} again: {problem}")
        return _through_cache(wanted)

    def _resolved(self, program: Program, options: CompileOptions | None) -> Compilation:
        if not isinstance(program, Program):
            raise InvalidArgumentError(
                f"expected a Program, got {type(program).__name__}; "
                "make one with Program.from_jax, from_onnx or from_stablehlo"
            )
        if program.format not in self.backend.formats:
            takers = " or ".join(map(repr, _backends_for(program.format))) or "none here does"
            raise CompileError(
                f"{program.name} is in the format {program.format!r}, and backend "
                f"{self.backend.name!r} takes {', '.join(map(repr, self.backend.formats))}; "
                f"use a backend that takes it: {takers}"
            )
        if not isinstance(options, CompileOptions | None):
            raise InvalidArgumentError(f"expected CompileOptions, got {type(options).__name__}")
        options = options or CompileOptions()
        devices = options.devices or self.backend.choose_devices(program)
        if foreign := [device for device in devices if device not in self.devices]:
            raise InvalidArgumentError(
                f"{program.name}: {foreign[0]!r} belongs to another client; use client.devices"
            )
        if len(devices) != program.device_count:
            given = "the options name" if options.devices else "the client has"
            raise InvalidArgumentError(
                f"{program.name} is a program for {program.device_count} devices, "
                f"and {given} {len(devices)}"
            )
        options = attrs.evolve(options, devices=devices)
        return Compilation(
            self.backend, program, options, self.option_values(), self.backend.target()
        )


def build(wanted: Compilation, saved: Mapping[str, bytes]) -> Built:
    """From the code that is `saved` under its cache key, or from the cache, or by compiling."""
    if saved and (native := saved.get(wanted.cache_key())) is not None:
        with contextlib.suppress(CompileError, UnimplementedError):
            return _build(wanted, native)
    return _through_cache(wanted)


def _backends_for(format: str) -> list[str]:
    found = []
    for name in registry.names():
        with contextlib.suppress(Error):
            found += [name] * (format in registry.find(name).formats)
    return found


def _through_cache(wanted: Compilation) -> Built:
    if (folder := wanted.options.cache) is None or wanted.program.host_callbacks:
        return _build(wanted)
    key, sources = wanted.cache_key(), wanted.program.payload.sources()
    if (native := cache.native_code(folder, key, sources)) is not None:
        with contextlib.suppress(CompileError, UnimplementedError):
            return _build(wanted, native)
    built = _build(wanted)
    cache.keep(folder, key, sources, lambda: saving.to_archive(wanted, built.executable))
    return built


def _build(wanted: Compilation, native: bytes | None = None) -> Built:
    backend, program, options = wanted.backend, wanted.program, wanted.options
    culprit = f"{program.name}: backend {backend.name!r}"
    with calling_backend(wanted.values, CompileError, f"{culprit} could not compile it"):
        if native is None:
            executable = backend.compile(program, options)
        else:
            executable = backend.deserialize(native, program, options)
    if not isinstance(executable, BaseExecutable) or not hasattr(executable, "program"):
        raise CompileError(
            f"{culprit} returned {type(executable).__name__} from compile; "
            "it should return a backend.Executable that was given the program"
        )
    executable.devices = options.devices or ()
    return Built(wanted, executable, "compile" if native is None else "load")
