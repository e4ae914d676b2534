"""Compiles and checks an engine's programs: all at its start, or a few then and the rest later."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs

from ifrt_py.core.errors import FailedPreconditionError
from ifrt_py.core.events import STARTUP_KEY
from ifrt_py.frontends.jax_internals import sharing_traces
from ifrt_py.runtime.request import Request, request
from ifrt_py.serving.admission.lifetime import start_thread
from ifrt_py.serving.compiling import Progress
from ifrt_py.serving.engine import checks, trials
from ifrt_py.serving.engine.model import Shape
from ifrt_py.serving.engine.programs import Programs
from ifrt_py.serving.engine.sizes import Sizes
from ifrt_py.system import user_warnings
from ifrt_py.system.heap import release_free_memory

_NO_PREFIXES = "the engine reuses no prefix, as in a trial the state at a position depended on {}"


class Ready(NamedTuple):
    """Programs, and what their checks allow.

    Attributes:
        may_shorten_chunks: Whether a prompt may be read in smaller chunks while others stream.
        only_appends: Whether a slot need be overwritten only as far as tokens have been read in.
        seconds: How long those that have been run took.
    """

    programs: Programs
    may_shorten_chunks: bool
    reuses_prefixes: bool
    only_appends: bool = False
    seconds: Mapping[Shape, float] = {}


def start_request() -> Request:
    """That to which an engine's compiles and trials are billed."""
    return request("engine start", **{STARTUP_KEY: True})


class Startup:
    """`wanted` has all the sizes, and no executable yet.

    Attributes:
        is_over: Set once nothing more will be compiled.
    """

    def __init__(self, wanted: Programs, progress: Progress, *, is_checked: bool) -> None:
        self._wanted, self._progress, self._is_checked = wanted, progress, is_checked
        self.is_over, self._is_stopped = threading.Event(), False
        self._shown: int | None = None
        self._thread: threading.Thread | None = None

    @property
    def is_on_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def first(self, sizes: Sizes, weights: Any, *, warns: bool) -> Ready:
        """The programs of `sizes`, or those for one slot if the step is not shown to take more."""
        with sharing_traces():
            self._show(0)
            programs = attrs.evolve(self._wanted, sizes=sizes).with_weights(weights, warns=warns)
            programs = programs.completed(self._show)
            if self._is_checked and sizes.slots[-1] > 1 and (problem := checks.why_alone(programs)):
                user_warnings.warn(f"the engine runs one stream at a time, as {problem}")
                self._wanted = self._wanted.for_one_slot()
                programs = programs.for_one_slot().with_weights(weights, warns=False)
                programs = programs.completed(self._show)
        if programs.sizes == self._wanted.sizes:
            self.is_over.set()
        reuses = bool(programs.kept_lengths)
        if not self._is_checked:
            return Ready(programs, True, reuses)
        if reuses and not (reuses := trials.steps_as_it_reads(programs)):
            user_warnings.warn(_NO_PREFIXES.format("whether prefill or step had read its tokens"))
        may_shorten = programs.sizes.slots[-1] == 1 or trials.reads_alike_in_any_chunks(programs)
        appends = reuses and trials.step_only_appends(programs)
        return _after_trials_of_prefills(Ready(programs, may_shorten, reuses, appends))

    @contextlib.contextmanager
    def finishing(self, first: Ready, take: Callable[[Ready], object]) -> Iterator[None]:
        """During the block a thread compiles the rest, for `take`. Its end stops that thread."""
        if self.is_over.is_set():
            yield
            return
        thread = start_thread("ifrt-engine-compile", lambda: self._finish(first, take))
        try:
            yield
        finally:
            self._is_stopped = True
            thread.join()

    def _finish(self, first: Ready, take: Callable[[Ready], object]) -> None:
        self._thread = threading.current_thread()
        try:
            with start_request(), contextlib.suppress(_StoppedError):
                take(self._rest(first))
                self._show(len(self._wanted.shapes))
        except Exception as error:
            if not self._is_stopped and first.programs.client.runtime.refusal is None:
                user_warnings.warn(
                    f"the engine keeps to its first sizes, which are slower: {error}"
                )
        finally:
            release_free_memory()  # what tracing and compiling took
            self.is_over.set()

    def _rest(self, first: Ready) -> Ready:
        """No answer may depend on whether it came before or after these."""
        with sharing_traces():
            programs = attrs.evolve(first.programs, sizes=self._wanted.sizes)
            most = len(programs.shapes) - 1  # the last is shown once all are in use
            programs = programs.completed(lambda n: self._show(min(n, most)), on_this_thread=True)
            if self._is_checked and (problem := checks.why_alone(programs, self._check_wanted)):
                raise FailedPreconditionError(problem)
        for shape, executable in first.programs.executables.items():
            old = executable.program.fingerprint
            if shape.takes_weights and programs.model.program(shape).fingerprint != old:
                raise FailedPreconditionError(
                    f"{shape.kind} now traces to another program, so it has changed or JAX's "
                    "settings differ on this thread; make the engine without background=True"
                )
        # No step is run, as it would need a second state of all slots.
        seconds = programs.warm_up(programs.new_state(of_prompt=True))
        ready = first._replace(programs=programs, seconds=seconds)
        if not self._is_checked:
            return ready
        if not trials.reads_as_with(first.programs.sizes, programs):
            raise FailedPreconditionError("in a trial, prefill gave another answer at other sizes")
        return _after_trials_of_prefills(ready)

    def _show(self, done: int) -> None:
        self._check_wanted()
        if done != self._shown:
            self._shown = done
            self._progress(done, len(self._wanted.shapes))

    def _check_wanted(self) -> None:
        if self._is_stopped:
            raise _StoppedError


def _after_trials_of_prefills(ready: Ready) -> Ready:
    reuses = ready.reuses_prefixes
    if reuses and not (reuses := trials.keeps_its_past(ready.programs)):
        user_warnings.warn(_NO_PREFIXES.format("later tokens"))
    appends = reuses and ready.only_appends and trials.prefill_only_appends(ready.programs)
    return ready._replace(reuses_prefixes=reuses, only_appends=appends)


class _StoppedError(Exception):
    pass
