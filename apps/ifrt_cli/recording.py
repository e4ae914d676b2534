"""The part of `ifrt record` that runs inside the program, once that has imported JAX or us."""

import contextlib
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Hashable
from importlib import import_module
from pathlib import Path
from typing import Protocol

from ifrt_cli import last_calls
from ifrt_profiling.collect.ledger_writer import LedgerWriter
from ifrt_py import extend
from ifrt_py.system import threads
from ifrt_py.system.once import once

LEDGER, FIRST = "IFRT_RECORD", "IFRT_RECORD_FIRST"
"""The variables that name the file, and the id of the program's first Python process."""

PATIENCE_SECONDS = 2.0


class Run(Hashable, Protocol):
    """What startup/_ifrt_record.py knows of the process."""

    ledger: str

    @property
    def is_first(self) -> bool: ...

    def say(self, text: str) -> None: ...

    def say_how_to_report(self) -> None: ...


def start(run: Run) -> None:
    """Gives the process a ledger, and has the default client take all that JAX executes."""
    _record(run)
    if "jax" in sys.modules:
        _instrument()


@functools.cache  # `start` is called after each of several imports
def _record(run: Run) -> "_Recording":
    return _Recording(run)


@once
def _instrument() -> None:
    import_module("ifrt_xla.instrumentation").instrument_for_good()


class _Recording:
    """Opens a ledger in each process, forked ones too, at its first client or request.

    Until then the process has no file and no thread of ours.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._writers: dict[int, LedgerWriter | None] = {}  # by process; None if it failed
        self._locks: dict[int, threading.RLock] = {}  # a forked child may inherit one that is held
        threads.stop_listing()
        last_calls.before_ending(self._end)
        last_calls.before_becoming_another_program(lambda: self._save(LedgerWriter.prepare_to_end))
        extend.watch_clients(self._open)
        extend.watch_blocks(self._open)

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
            return LedgerWriter(
                None, path if self._run.is_first else next(spares), spare_paths=spares
            )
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
