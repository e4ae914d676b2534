"""The part of `ifrt record` that runs inside the program, once that has imported JAX or us."""

import contextlib
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Protocol

from ifrt_cli import last_calls
from ifrt_profiling.collect.coverage import Coverage
from ifrt_profiling.collect.ledger_writer import LedgerWriter
from ifrt_profiling.store.ledger_file import LedgerFile
from ifrt_py import Client, extend
from ifrt_py.system import threads
from ifrt_py.system.once import once

LEDGER, FIRST = "IFRT_RECORD", "IFRT_RECORD_FIRST"
"""The variables that name the file, and the id of the program's first Python process."""

PATIENCE_SECONDS = 2.0


class Run(Protocol):
    """What startup/_ifrt_record.py knows of the process."""

    ledger: str

    @property
    def is_first(self) -> bool: ...

    def say(self, text: str) -> None: ...

    def say_how_to_report(self) -> None: ...


_started: list[object] = []


def start(run: Run) -> None:
    """Gives each client a ledger, and has the default one take all that JAX executes."""
    if not _started:
        _started.append(extend.watch_clients(_Recording(run)))
    if "jax" in sys.modules:
        _instrument()


@once
def _instrument() -> None:
    import_module("ifrt_xla.instrumentation").instrument_for_good()


class _Recording:
    """The ledgers of this process. It is called with each new client."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._writers = weakref.WeakKeyDictionary[LedgerWriter, int]()  # and the process of each
        threads.stop_listing()
        last_calls.before_ending(self._end)
        last_calls.before_becoming_another_program(lambda: self._each(LedgerWriter.prepare_to_end))

    def __call__(self, runtime: extend.ClientState) -> None:
        client = Client.__new__(Client)
        client.runtime = runtime
        path, process = Path(self._run.ledger), os.getpid()
        numbers = itertools.chain([process], (f"{process}-{n}" for n in itertools.count(2)))
        spares = (path.with_stem(f"{path.stem}.{number}") for number in numbers)
        try:
            file = LedgerFile(
                path if self._run.is_first else next(spares), Coverage().writer, spare_paths=spares
            )
            self._writers[LedgerWriter(client, file)] = process
        except Exception as error:  # the program must run all the same
            self._run.say(f"not recording process {process}: {error}")
        last_calls.before_answering_its_parent(lambda: self._each(LedgerWriter.catch_up))

    def _end(self) -> None:
        self._each(LedgerWriter.prepare_to_end)
        self._run.say_how_to_report()

    def _each(self, write: Callable[[LedgerWriter], object]) -> None:
        """On another thread and for a limited time, as this one may hold any lock."""
        own = [writer for writer, process in list(self._writers.items()) if process == os.getpid()]
        if own:
            with contextlib.suppress(RuntimeError):
                threads.OwnThread(lambda: list(map(write, own)), "ifrt-save").join(PATIENCE_SECONDS)
