"""The executables that workers share: equal programs, and equal weights, are held once."""

import hashlib
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

import ifrt_py as ifrt
from ifrt_py import serving
from ifrt_py.backend import Pack
from ifrt_py.core import dimensions
from ifrt_py.core.compile_options import Setting, reaches_other_files
from ifrt_py.core.errors import not_found
from ifrt_py.core.payload import FORMATS
from ifrt_py.frontends import trial
from ifrt_server import queues
from ifrt_server.remote.values import Value
from ifrt_server.server import Server

_Shared = TypeVar("_Shared")


class Served(Protocol):
    """A model of the command line."""

    program: ifrt.Program
    client: ifrt.Client
    executable: ifrt.LoadedExecutable
    queue: serving.Queue
    why_alone: str | None


class Runner:
    """An executable with the one queue that all workers' calls go through.

    The queue closes when this is garbage.

    Attributes:
        output_sizes: The bytes of each output, or 0 where that depends on the call.
        parts: The runner and the weights that it was bound from, which stay shared while it lives.
    """

    def __init__(
        self,
        server: Server,
        client: ifrt.Client,
        executable: ifrt.LoadedExecutable,
        served: Served | None = None,
    ) -> None:
        self._server, self.client, self.executable = server, client, executable
        self.donatable = frozenset(executable.donatable_input_indices)
        self.output_sizes = [
            math.prod(spec.shape) * spec.dtype.itemsize if dimensions.are_fixed([spec]) else 0
            for spec in executable.outputs
        ]
        self.parts: object = None
        self._queue, self._making_queue = served.queue if served else None, threading.Lock()
        self.is_batched = served is not None and served.why_alone is None
        # A worker calls a program of fixed size with all its rows, and donation is for one caller.
        if not (served or self.donatable or dimensions.are_fixed(executable.inputs)):
            self._queue, why_alone = queues.batching_queue(executable, server)
            self.is_batched = why_alone is None

    @property
    def queue(self) -> serving.Queue:
        """Many are only ever bound, and need no threads."""
        if self._queue is None:
            with self._making_queue:
                self._queue = self._queue or queues.plain_queue(self.executable, self._server)
        return self._queue


class Runners:
    """Any thread may use it. It holds the served models; the rest live while a worker has them.

    Args:
        backend_for: Names the backend of a program.
        is_trusted: Whether compiler options may read and write the server's files.

    Attributes:
        formats: Those of the programs that it takes.
    """

    def __init__(
        self,
        server: Server,
        served: Mapping[str, Served],
        backend: str | None,
        backend_for: Callable[[ifrt.Program], str],
        *,
        is_trusted: bool,
    ) -> None:
        self._server, self._backend_for, self._is_trusted = server, backend_for, is_trusted
        own = FORMATS if backend is None else server.client(backend).runtime.backend.formats
        self.formats = tuple(name for name in FORMATS if name in own)
        self._runners, self._weights = _Table[Runner](), _Table[Value]()
        self._served = {name: (model.program, self._add(model)) for name, model in served.items()}

    def named(self, name: str) -> tuple[ifrt.Program, Runner]:
        if name not in self._served:
            raise not_found("served model", name[:100], self._served)
        return self._served[name]

    def compile(self, data: memoryview, options: Mapping[str, Setting]) -> Runner:
        def read() -> Runner:
            program = queues.flattened(trial.from_bytes(data))
            client = self._server.client(self._backend_for(program))
            self._check(client.runtime.backend.lower(program), options)
            return self._runners.get(
                _identity(program, client, options), lambda: build(program, client)
            )

        def build(program: ifrt.Program, client: ifrt.Client) -> Runner:
            executable = client.compile(program, ifrt.CompileOptions(None, options))
            return Runner(self._server, client, executable)

        return self._runners.get((hashlib.sha256(data).digest(), _text_of(options)), read)

    def bind(
        self, runner: Runner, values: Sequence[Value], pack: Pack
    ) -> tuple[Runner, list[Value]]:
        """Also gives the values that it holds, which the caller should keep in place of its own."""
        client, executable = runner.client, runner.executable
        weights = [self._weights.get((id(client), v.identity()), lambda: v) for v in values]  # noqa: B023
        for weight in weights:
            weight.is_shared = True

        def build() -> Runner:
            narrowed = weights[: pack.inputs] if pack.narrow else []
            arrays = [
                weight.narrowed[pack.narrow] if pack.narrow in weight.narrowed else weight.on_host()
                for weight in narrowed
            ]
            arrays += [weight.for_binding(client) for weight in weights[len(narrowed) :]]
            bound = executable
            if pack.inputs:  # the worker warns, if nothing is packed
                bound = bound._bind_quietly(*arrays[: pack.inputs], pack=pack.argument)
            bound = bound.bind(*arrays[pack.inputs :])
            for index, (weight, array) in enumerate(zip(weights, bound.bound_arrays, strict=True)):
                if index < len(narrowed):  # its values are rounded, and the weight's must stay
                    weight.narrowed[pack.narrow] = array
                else:
                    weight.set(array, client)  # so that it is not held both packed and as it came
            made = Runner(self._server, client, bound)
            made.parts = runner, weights
            return made

        if executable.bound_arrays or pack.inputs > len(weights):
            raise ifrt.InvalidArgumentError("all of an executable's weights are bound at once")
        return self._runners.get((id(runner), *map(id, weights), pack), build), weights

    def _add(self, model: Served) -> Runner:
        runner = Runner(self._server, model.client, model.executable, model)
        return self._runners.get(_identity(model.program, model.client, {}), lambda: runner)

    def _check(self, program: ifrt.Program, options: Mapping[str, Setting]) -> None:
        if program.host_callbacks:
            raise ifrt.CompileError(f"{program.name} has host callbacks, which cannot travel")
        names = [*options, *program.payload.compiler_options()]
        if not self._is_trusted and (name := next(filter(reaches_other_files, names), None)):
            raise ifrt.CompileError(
                f"{program.name} has the compiler option {name}, which reads or writes the "
                "server's files; to allow that, start the server with --trust"
            )


class _Table(Generic[_Shared]):
    """Makes one thing for each key, and forgets it when nobody else has it."""

    def __init__(self) -> None:
        self._made = weakref.WeakValueDictionary[Hashable, _Shared]()
        self._making = weakref.WeakValueDictionary[Hashable, threading.Condition]()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], _Shared]) -> _Shared:
        with self._lock:
            making = self._making.setdefault(key, threading.Condition())
        with making:
            if (made := self._made.get(key)) is None:
                self._made[key] = made = make()
            return made


def _identity(
    program: ifrt.Program, client: ifrt.Client, options: Mapping[str, Setting]
) -> Hashable:
    """With the name, as records show it, and with what the fingerprint leaves out."""
    lowered = client.runtime.backend.lower(program)
    own_code = lowered is not program and hashlib.sha256(lowered.text.encode()).digest()
    keys = tuple(spec.key_impl for spec in (*program.inputs, *program.outputs))
    return (
        program.fingerprint,
        program.name,
        program.donated_inputs,
        keys,
        own_code,
        _text_of(options),
    )


def _text_of(options: Mapping[str, Setting]) -> str:
    return repr(sorted(options.items()))  # which tells True from 1
