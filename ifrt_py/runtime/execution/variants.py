"""The code of one program: as it was compiled, and as it is compiled again for packed weights."""

import threading
import time
from collections.abc import Mapping

import attrs

from ifrt_py.backend import BaseExecutable, Pack, Packing
from ifrt_py.backend.base import calling_backend
from ifrt_py.backend.packing import Layout
from ifrt_py.core.errors import CompileError
from ifrt_py.core.events import CompileKind
from ifrt_py.runtime.archive import Archive
from ifrt_py.runtime.compilation import compiler, saving
from ifrt_py.runtime.compilation.compilation import Compilation
from ifrt_py.runtime.compiles import note_compile
from ifrt_py.runtime.execution.client_state import ClientState
from ifrt_py.runtime.execution.info import ExecutableInfo


@attrs.frozen
class Variant:
    """The code compiled for one packing of the weights.

    Its first `inputs`, and `unpacked`, are as `Packing` describes them.
    """

    compilation: Compilation
    executable: BaseExecutable
    info: ExecutableInfo
    inputs: tuple[tuple[int, Layout | None], ...] = ()
    unpacked: Mapping[int, str] = attrs.Factory(dict)


class Variants:
    """It has at most one for each `Pack`, and each is compiled once, when it is first needed.

    Args:
        compilation: That of the program as it is.
        built: Its code, if that is there already.
    """

    def __init__(
        self, client: ClientState, compilation: Compilation, built: compiler.Built | None = None
    ) -> None:
        self.client, self._compilation = client, compilation
        self._saved = {} if built is None else built.packed
        self._made = {} if built is None else {Pack(): self._variant(built, ())}
        self._compiling = threading.RLock()

    @property
    def plain(self) -> Variant:
        return self.packing(Pack())

    def packing(self, pack: Pack) -> Variant:
        """The code for that packing."""
        if pack not in self._made:
            began = time.monotonic_ns()
            kind: CompileKind = "wait"
            try:
                with self._compiling:
                    if pack not in self._made:
                        kind = "compile"
                        self._made[pack], kind = self._compile(pack)
            finally:
                note_compile(kind, self._compilation.program.name, began, self.client)
        return self._made[pack]

    def to_archive(self) -> Archive:
        """See `LoadedExecutable.save`."""
        packed = dict(self._saved)
        for variant in self._made.copy().values():
            is_packed = variant.executable is not self.plain.executable
            if is_packed and (native := variant.executable.serialize()) is not None:
                packed[variant.compilation.cache_key()] = native
        return saving.to_archive(self.plain.compilation, self.plain.executable, packed)

    def _compile(self, pack: Pack) -> tuple[Variant, CompileKind]:
        plain = self._compilation
        if not pack.inputs:
            built = compiler.build(plain, {})
            return self._variant(built, ()), built.kind
        backend, program = plain.backend, plain.program
        failure = f"{program.name}: backend {backend.name!r} could not pack its weights"
        narrow = [pack.narrow] if pack.narrow in backend.narrow_packings else []
        with calling_backend(plain.values, CompileError, failure):
            packing = backend.packing(program, pack.inputs, *narrow)
        if packing is None:
            why = f"backend {backend.name!r} packs no weights"
            packing = Packing.nothing(dict.fromkeys(range(pack.inputs), why))
        if not packing.source:
            inputs = tuple((index, None) for index in range(pack.inputs))
            return attrs.evolve(self.plain, inputs=inputs, unpacked=packing.unpacked), "compile"
        built = compiler.build(plain.packed(packing, pack.inputs), self._saved)
        return attrs.evolve(
            self._variant(built, packing.inputs), unpacked=packing.unpacked
        ), built.kind

    def _variant(
        self, built: compiler.Built, inputs: tuple[tuple[int, Layout | None], ...]
    ) -> Variant:
        client, compilation, executable = self.client, built.compilation, built.executable
        client.settings.executables.add(executable)
        client.tell_of_observers(executable)
        name, devices = compilation.program.name, compilation.options.devices or ()
        info = ExecutableInfo.of(name, devices, client, compilation.values)
        info.cancellable = executable.cancellable
        return Variant(compilation, executable, info, inputs)
