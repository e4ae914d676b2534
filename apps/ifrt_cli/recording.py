"""The part of `ifrt record` that runs inside the program, once there is something to record."""

import contextlib
import functools
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, Protocol

from ifrt_cli import last_calls
from ifrt_profiling import instrument
from ifrt_profiling.collect.incidents import IncidentSampler
from ifrt_profiling.collect.ledger_writer import LedgerWriter
from ifrt_profiling.instrumenters.instrumentation import Instrumentation
from ifrt_py import ExecutionRecord, extend
from ifrt_py.system import threads

LEDGER, FIRST, TENANT = "IFRT_RECORD", "IFRT_RECORD_FIRST", "IFRT_RECORD_TENANT"
"""The variables with the file, the id of the program's first Python process, and a header."""

PATIENCE_SECONDS = 2.0
FIRST_REQUESTS = 3


class Run(Hashable, Protocol):
    """What startup/_ifrt_record.py knows of the process."""

    ledger: str
    tenant_header: str | None

    @property
    def is_first(self) -> bool: ...

    def say(self, text: str) -> None: ...

    def say_how_to_report(self) -> None: ...


def start(run: Run) -> None:
    """Gives the process a ledger, and instruments what it has imported and will import."""
    _record(run).instrument()


@functools.cache  # `start` is called after each of several imports
def _record(run: Run) -> "_Recording":
    return _Recording(run)


class _Recording:
    """Opens a ledger in each process, forked ones too, at its first client or request.

    Until then the process has no file and no thread of ours.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._writers: dict[int, LedgerWriter | None] = {}  # by process; None if it failed
        self._locks: dict[int, threading.RLock] = {}  # a forked child may inherit one that is held
        self._instrumented: Instrumentation | None = None
        threads.stop_listing()
        last_calls.before_ending(self._end)
        last_calls.before_becoming_another_program(lambda: self._save(LedgerWriter.prepare_to_end))
        os.register_at_fork(before=_hide_our_threads_from_fork)
        extend.watch_clients(self._open)
        extend.watch_blocks(self._open)

    def instrument(self) -> None:
        """Calling it again takes in what has just been imported, while our own imports are safe."""
        earlier, self._instrumented = (
            self._instrumented,
            instrument(tenant_header=self._run.tenant_header),
        )
        if earlier is not None:
            earlier.close()

    def _open(self, _: object) -> None:
        if (process := os.getpid()) not in self._writers:
            with self._locks.setdefault(process, threading.RLock()):
                if process not in self._writers:
                    self._writers[process] = self._writer_for(process)

    def _writer_for(self, process: int) -> LedgerWriter | None:
        path = Path(self._run.ledger)
        numbers = itertools.chain([process], (f"{process}-{n}" for n in itertools.count(2)))
        spares = (path.with_stem(f"{path.stem}.{number}") for number in numbers)
        last_calls.before_answering_its_parent(lambda: self._save(LedgerWriter.catch_up))
        try:
            first = path if self._run.is_first else next(spares)
            writer = LedgerWriter(None, first, spare_paths=spares)
            IncidentSampler(writer.add_sample)
            _EmptyRequests(self._run)
            return writer
        except Exception as error:  # the program must run all the same
            self._run.say(f"not recording process {process}: {error}")
            return None

    def _end(self) -> None:
        self._save(LedgerWriter.prepare_to_end)
        self._run.say_how_to_report()

    def _save(self, write: Callable[[LedgerWriter], object]) -> None:
        """On another thread and for a limited time, as this one may hold any lock."""
        if (writer := self._writers.get(os.getpid())) is not None:
            with contextlib.suppress(RuntimeError):
                threads.OwnThread(lambda: write(writer), "ifrt-save").join(PATIENCE_SECONDS)


def _hide_our_threads_from_fork() -> None:
    """From 3.12, Python warns of a fork among threads. It must not if they are all ours."""
    text = r"This process \(pid=\d+\) is multi-threaded"
    filters: Any = warnings.filters
    filters[:] = [each for each in filters if getattr(each[1], "pattern", None) != text]
    has_pools = not {"jax", "torch", "onnxruntime"}.isdisjoint(sys.modules)
    if sys.version_info >= (3, 12) and threading.active_count() == 1 and not has_pools:
        warnings.filterwarnings("ignore", text, DeprecationWarning)


class _EmptyRequests:
    """Says so at once if a process's first requests run nothing. A server may run for weeks."""

    def __init__(self, run: Run) -> None:
        self._run, self._count, self._is_settled = run, 0, False
        self._has_started = threading.Event()
        self._stream = extend.subscribe(self._take)
        self._has_started.set()

    def _take(self, events: Sequence[extend.Event]) -> None:
        if self._is_settled:
            return
        ends = [event for event in events if isinstance(event, extend.RequestEnd)]
        self._count += len(ends)
        has_run = isinstance(events[0], ExecutionRecord) or any(end.executions for end in ends)
        self._is_settled = has_run or self._count >= FIRST_REQUESTS
        if self._is_settled and not has_run:
            self._run.say(
                f"the first {FIRST_REQUESTS} requests of process {os.getpid()} ran nothing on JAX, "
                "PyTorch or ONNX Runtime, so all their time is recorded as time on the host"
            )
        if self._is_settled and self._has_started.wait():
            # From its own thread, closing would drop the events that are queued, and warn of it.
            with contextlib.suppress(RuntimeError):  # no thread starts while the interpreter exits
                threads.OwnThread(self._stream.close, "ifrt-close")
