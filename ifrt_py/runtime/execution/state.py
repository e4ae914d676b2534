"""The state machine of one execution.

Nothing watches an execution until someone asks, so a plain `execute` pays for no thread or future.
"""

import contextlib
import enum
import itertools
import operator
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ifrt_py.backend import Backend, Completion, Probe, Timing
from ifrt_py.core import native
from ifrt_py.core.array import Array
from ifrt_py.core.compile_options import Setting
from ifrt_py.core.custom_options import PROFILING_KEY, CustomOptions
from ifrt_py.core.errors import (
    CancelledError,
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
)
from ifrt_py.core.execute_options import ExecuteOptions
from ifrt_py.core.record import Shapes
from ifrt_py.runtime.execution.inbox import Inbox
from ifrt_py.runtime.execution.info import ExecutableInfo
from ifrt_py.runtime.ids import next_id
from ifrt_py.runtime.request import CALLER_WAITS, REQUEST, Request, Step
from ifrt_py.system.latch import Latch
from ifrt_py.system.workers import Workers

MAX_COUNTERS = 256
FORKED = (
    "this process was forked from the one that made the client, and device threads do not survive "
    "a fork; make clients after forking, or use the 'spawn' start method"
)

WAITERS = Workers("ifrt-wait")

_NOT_TRACED = contextlib.nullcontext()
_IS_DELETED, _IS_READY = operator.methodcaller("is_deleted"), operator.methodcaller("is_ready")
_lock = threading.RLock()  # a signal handler may call the client while its thread holds this
_first_own_id = 0


class Stage(enum.Enum):
    """An execution goes through these in order. One that fails early skips `LAUNCHED`."""

    ADMITTING = "being checked; it may still be refused, and then leaves no trace"
    COMMITTED = "sure to finish once, and to be recorded if it is observed"
    LAUNCHED = "with its backend"
    FINISHED = "ended, as far as the runtime has seen; the device may be ahead of it"


_FINISHED = Stage.FINISHED  # looking a member up is slow enough to show in `wait`


@native.struct
class Execution:
    """One execution, from its call to its end. Its backend sees it as a `Launch`.

    The times are readings of `time.monotonic_ns`.
    """

    id: int
    options: ExecuteOptions
    custom_options: CustomOptions
    observed: bool
    stage: Stage
    info: ExecutableInfo
    settings: Mapping[str, Setting]
    batch: tuple[Request, ...] | None  # what `execute_for` was given
    inbox: Inbox | None  # until the execution has been left in it
    called_ns: int  # unset on the fast path, unless it is observed
    dispatched_ns: int | None
    started_ns: int | None
    finished_ns: int | None
    completion: Completion | None
    probe: Probe | None
    finishes_itself: bool | None  # whether the backend called `finish_later`
    error: Error | None
    timing: Timing | None
    counters: dict[str, int | float] | None
    kept: list[Any] | None  # what its kernels and callbacks need while it runs
    lane: Hashable
    latch: Latch | None
    request: Request | None  # what a call without a `batch` belongs to
    stop: Callable[[], object] | None  # what the backend gave `on_cancel`
    cancellation: Error | None  # once set, the outcome
    steps: tuple[Step, ...] | None  # one for each of `batch`, if it is observed
    input_shapes: Shapes | None  # if it is observed
    started_on: int | None  # the thread that called `start`

    def __init__(
        self,
        info: ExecutableInfo,
        settings: Mapping[str, Setting],
        options: ExecuteOptions,
        custom_options: CustomOptions,
        batch: tuple[Request, ...] | None,
        inbox: Inbox | None,
    ) -> None:
        self.id, self.stage, self.called_ns = next_id(), Stage.ADMITTING, time.monotonic_ns()
        self.info, self.settings, self.batch = info, settings, batch
        self.options, self.custom_options = options, custom_options
        self.inbox, self.observed = inbox, inbox is not None
        self.dispatched_ns = self.started_ns = self.finished_ns = self.lane = self.latch = None
        self.completion = self.probe = self.finishes_itself = None
        self.error = self.timing = self.counters = self.kept = self.request = None
        self.stop = self.cancellation = self.steps = self.input_shapes = self.started_on = None

    # The steps

    def commit(self) -> None:
        self.stage = Stage.COMMITTED
        if self.info.first_id is None:
            self.info.first_id = self.id
        if self.batch is None:
            self.request = REQUEST.get()
            if self.observed and self.request is not None:
                self.request.count_execution(self.info.client(), self.info.name)
        elif self.observed:
            self.take_steps()

    def take_steps(self) -> None:
        """The part of `commit` for an observed batch. The fast path calls it too."""
        client, name, steps = self.info.client(), self.info.name, []
        for request in self.batch or ():
            steps.append(request.next_step())
            request.count_execution(client, name)
        self.steps = tuple(steps)

    def launch(self) -> bool:
        """Notes that the backend has it. False if it has finished already."""
        with _lock:
            if self.stage is not _FINISHED:
                self.stage = Stage.LAUNCHED
            return self.stage is not _FINISHED

    def start(self) -> bool:
        self.started_on = threading.get_ident()
        if not self.launch():
            return False  # Ctrl-C ended its call, so the client no longer waits for it
        self.started_ns = time.monotonic_ns()
        if self.cancellation is not None:
            self.finish()
        return self.stage is not _FINISHED

    def finish(self, error: BaseException | None = None, timing: Timing | None = None) -> None:
        """The one event that waiters, records and `close` depend on. Only the first call counts."""
        failure = None if error is None else self.info.failure(self.describe(), error)
        now = time.monotonic_ns()
        with _lock:
            if self.stage is not _FINISHED:
                self.error = self.cancellation or failure
                self.timing, self.finished_ns = timing, now
                self.stage = _FINISHED
        self.kept = self.stop = None
        if (latch := self.latch) is not None:
            latch.open()

    def cancel(self) -> bool:
        """See `ExecuteResult.cancel`. It finishes once its backend has let go of it."""
        if self.info.cancellable and self.id >= _first_own_id and self.stage is not _FINISHED:
            cancellation = CancelledError(f"{self.describe()} was cancelled")
            with _lock:
                if self.stage is not _FINISHED:
                    self.cancellation = self.cancellation or cancellation
            if (stop := self.stop) is not None:
                stop()
        return self.cancellation is not None

    # Waiting. `block` turns a backend's `completion` into `finish`.

    @property
    def is_finished(self) -> bool:
        return self.stage is _FINISHED

    def block(self) -> None:
        """Waits on this thread for the completion, which Ctrl-C may not interrupt."""
        assert self.completion is not None
        try:
            self.completion.block_until_ready()
        except BaseException as cause:
            if not isinstance(cause, Exception) and _is_main_thread():
                raise  # a signal's, and not the execution's
            self.finish(cause)
        else:
            self.finish()

    def poll(self, outputs: Sequence[Array]) -> bool:
        """Whether it has finished. Where `outputs` show that, this saves two thread switches."""
        if self._ready_outputs_mean_done() and _are_ready(outputs):
            self.block()
        return self.stage is _FINISHED

    def watch(self) -> Latch:
        """A latch that opens when it finishes, well or not."""
        if self.id < _first_own_id and self.stage is not _FINISHED:
            raise FailedPreconditionError(
                f"this process was forked while {self.describe()} was running, which ends only in "
                "the parent; wait for it before forking, or use the 'spawn' start method"
            )
        # The waiter first: Ctrl-C must not leave a latch that nobody will open.
        if self.latch is None and self.completion is not None and self.stage is not _FINISHED:
            WAITERS.submit(self.id, self.block)
        fresh = self.latch or Latch()
        with _lock:
            self.latch = latch = self.latch or fresh
        if self.stage is _FINISHED:
            latch.open()
        return latch

    def wait(self, timeout: float | None = None, outputs: Sequence[Array] = ()) -> None:
        """Waits until it has finished, and raises its error."""
        if not self.poll(outputs):
            if timeout is None and self._ready_outputs_mean_done():
                self._wait_here(outputs)
            if self.stage is not _FINISHED and not self.watch().wait(timeout):
                late = DeadlineExceededError(
                    f"{self.describe()} did not finish within {timeout} s; it is still running"
                )
                self.note_wait_failed(late)
                raise late
        self.revise_after_timeout()
        if self.error is not None:
            raise self.error.with_traceback(None)

    def revise_after_timeout(self) -> None:
        """A caller that had stopped waiting has come back, and has the outcome after all."""
        if self.latch is not None:  # or no wait has ever failed
            for request in self._whole_requests():
                request.resume(self.error, self.id)

    def note_wait_failed(self, error: BaseException) -> None:
        """A wait has ended in `error`. For a call that is a request, that may be the outcome."""
        if self.observed and self.request is None and self.batch is None:
            self.become_request()
        for request in self._whole_requests():
            request.note_wait_failed(error, self.id)

    def become_request(self) -> Request | None:
        """Gives a plain call a request, which can say more than its record. None if too late."""
        if (client := self.info.client()) is not None:
            own = self._as_request()
            own.count_execution(client, self.info.name)
            with _lock:  # a record that has been made cannot point to it
                if self.stage is not _FINISHED and self.request is None:
                    self.request = own
        return self.request

    def _whole_requests(self) -> list[Request]:
        return [self.request] if self.request else [step.whole for step in self.steps or ()]

    def _as_request(self) -> Request:
        called = self.called_ns or time.monotonic_ns()
        # Unless it is observed, the fast path leaves its request to be looked up during the launch.
        is_looked_up = self.called_ns is None and self.stage is Stage.COMMITTED
        whole = REQUEST.get() if is_looked_up else self.request
        return Request.of_call(self.id, self.options, self.custom_options, called, whole)

    def _wait_here(self, outputs: Sequence[Array]) -> None:
        if _is_main_thread():
            try:
                outputs[0].block_until_ready()  # unlike a completion's, Ctrl-C interrupts this
            except Exception:
                return  # no output, a donated one, or a failure: a waiting thread will find out
        self.block()

    def _ready_outputs_mean_done(self) -> bool:
        # If it keeps something it has effects, and those may go on after the outputs are ready.
        pending = self.stage is not _FINISHED and self.id >= _first_own_id
        return pending and self.completion is not None and self.kept is None

    # The rest of `Launch`

    @property
    def backend(self) -> Backend:
        return self.info.backend

    @property
    def is_scheduled(self) -> bool:
        return self.batch is not None and not CALLER_WAITS.get()

    @property
    def members(self) -> tuple[CustomOptions, ...]:
        return tuple(member.custom_options for member in self.batch or (self,))

    @property
    def requests(self) -> tuple[Request, ...]:
        return self.batch or (self._as_request(),)

    def option(self, name: str) -> Any:
        return self.info.option(name, self.settings, self.custom_options)

    def op(
        self, name: str, *, source: str = "", location: str = "", kind: str = ""
    ) -> AbstractContextManager[None]:
        if not self.info.tracers:
            return _NOT_TRACED
        return self.info.traced(self.id, name, source or name, location, kind)

    def report(self, name: str, amount: int | float) -> None:
        if isinstance(amount, np.generic):
            amount = amount.item()
        if not isinstance(name, str) or not isinstance(amount, int | float):
            raise InvalidArgumentError(f"a counter is a str and a number, got {name!r}, {amount!r}")
        fresh: dict[str, int | float] = {}
        with _lock:
            self.counters = counters = self.counters or fresh
            if name not in counters and len(counters) >= MAX_COUNTERS:
                name, amount = "dropped_counters", 1
            counters[name] = counters.get(name, 0) + amount

    def on_cancel(self, stop: Callable[[], object]) -> None:
        self.stop = stop
        if self.cancellation is not None:
            stop()

    def mark_queued(self) -> None:
        self.dispatched_ns = time.monotonic_ns()

    def keep_until_done(self, value: object) -> None:
        self.kept = [*(self.kept or ()), value]
        if self.stage is _FINISHED:  # on another thread, perhaps just now
            self.kept = None

    def finish_later(self) -> Callable[..., None]:
        self.finishes_itself = True
        return self.finish

    def describe(self) -> str:
        """The executable's name and the profiling keys, for a message."""
        keys = [repr(member[PROFILING_KEY]) for member in self.members if PROFILING_KEY in member]
        return f"{self.info.name} (profiling key {', '.join(keys)})" if keys else self.info.name

    def __repr__(self) -> str:
        return f"<Launch {self.id} of {self.info.name} {self.custom_options}>"


def after_fork() -> None:
    """In a forked child: the parent's executions will never finish here."""
    global _lock, _first_own_id
    _lock, _first_own_id = threading.RLock(), next_id()
    WAITERS.reset()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _are_ready(outputs: Sequence[Array]) -> bool:
    """Whether the first output that is not deleted is ready.

    Asking a deleted `jax.Array` crashes the process. No Python code runs between the two
    questions, so no other thread can delete it there.
    """
    try:
        return bool(next(map(_IS_READY, itertools.filterfalse(_IS_DELETED, outputs)), False))
    except Exception:  # the completion will tell
        return False
