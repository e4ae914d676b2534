"""A session, as the runtime calls it."""

import contextlib
import functools
import math
import operator
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

from ifrt_onnxruntime import graph, plain_run, values
from ifrt_onnxruntime.run_options import RunOptions, entries
from ifrt_onnxruntime.session import Session, Settings
from ifrt_onnxruntime.tracer import Tracer, profiled
from ifrt_py import InvalidArgumentError, Program
from ifrt_py.backend import Executable, Launch

MAX_TIMED_SHAPES = 4096
# Handing a run to another thread and back costs some tens of microseconds, and a cold cache.
_INSTANT_SECONDS, _BRIEF_SECONDS = 100e-6, 0.02

_shape = operator.attrgetter("shape")


class SessionExecutable(Executable):
    """It runs on the caller's thread if shapes decide its time, and the last such run was short."""

    inline = cancellable = True

    def __init__(
        self,
        program: Program,
        session: Session,
        settings: Settings,
        tracers: list[Tracer],
    ) -> None:
        super().__init__(program)
        self._settings, self._tracers = settings, tracers
        self._session, self._plain = session, plain_run.of(session, program)
        self._types = values.declared_types(program)
        self._input_count = len(program.inputs)
        self._caller = threading.local()
        # The graph is read only when these are first needed, which keeps the start short.
        self._is_predictable = functools.cache(lambda: graph.time_follows_from_shapes(program))
        self._op_that_may_crash = functools.lru_cache(64)(
            functools.partial(graph.op_that_may_crash, program)
        )
        self._seconds: dict[tuple[Any, ...], float] = {}

    def is_short(self, args: Sequence[Any]) -> bool:
        if len(args) > self._input_count:  # the last has optional inputs, of any size
            return False
        seconds = self._seconds.get(shapes := tuple(map(_shape, args)), math.inf)
        if (
            seconds < _INSTANT_SECONDS or (seconds < _BRIEF_SECONDS and not _is_in_event_loop())
        ) and self._is_predictable():
            self._caller.shapes = shapes  # the runtime calls `run` next, on this thread
            return True
        return False

    def run(self, args: Sequence[Any], launch: Launch) -> list[Any]:
        shapes, began = self._caller.__dict__.pop("shapes", None), perf_counter()
        if shapes is None or self._tracers or self._plain is None:
            shapes, outputs = tuple(map(_shape, args)), self._run_with_options(args, launch)
            if len(self._seconds) >= MAX_TIMED_SHAPES:
                self._seconds.clear()
        elif launch.custom_options:  # its caller is in here, so nobody could stop it
            outputs = self._plain.run_with_entries(args, *entries(launch))
        else:
            outputs = self._plain.run(args, 0)
        self._seconds[shapes] = perf_counter() - began
        return outputs

    def serialize(self) -> bytes | None:
        """The optimized model. Other providers' code, and external data, do not fit in one."""
        if self.program.external_data or list(self._settings.providers) != ["CPU"]:
            return None
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            Session(self.program.bytecode, {}, self._settings, save_to=path)
            return path.read_bytes()

    def _run_with_options(self, args: Sequence[Any], launch: Launch) -> list[Any]:
        self._refuse_empty(args)  # shapes that have never run always come this way
        options = RunOptions(launch)
        launch.on_cancel(options.terminate)
        tracers = [tracer for tracer in tuple(self._tracers) if tracer.wants(launch.id)]
        with profiled(options.handle, launch, tracers) if tracers else contextlib.nullcontext():
            if self._plain is None or len(args) > self._input_count:
                return values.run(self._session, self.program, self._types, args, options.handle)
            return self._plain.run(args, options.handle)  # type: ignore[no-any-return]

    def _refuse_empty(self, args: Sequence[Any]) -> None:
        pairs = zip(self.program.inputs, args, strict=False)
        empty = tuple(spec.path for spec, arg in pairs if not arg.size)
        if empty and (op := self._op_that_may_crash(empty)):
            raise InvalidArgumentError(
                f"the input {empty[0]} is empty, and ONNX Runtime's {op} can crash on that; "
                "leave out a call that has nothing to compute"
            )


def _is_in_event_loop() -> bool:
    try:
        return "asyncio" in sys.modules and bool(sys.modules["asyncio"].get_running_loop())
    except RuntimeError:
        return False
