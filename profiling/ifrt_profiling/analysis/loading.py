"""Reads ledgers and traces back."""

import contextlib
import gc
import io
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from ifrt_profiling.analysis import trace_file
from ifrt_profiling.analysis.books import Books
from ifrt_profiling.analysis.requests import books_of
from ifrt_profiling.analysis.trace import Trace, events_of, made_of
from ifrt_profiling.store import ledger_columns, ledger_lines, record_json
from ifrt_profiling.store.columns import Columns
from ifrt_profiling.store.entries import Entry
from ifrt_profiling.store.file_marks import Stored
from ifrt_py import DataLossError, ExecutionRecord, InvalidArgumentError
from ifrt_py.system import files

MAX_BYTES = 4 * 2**30


def load(*paths: files.FilePath) -> Trace:
    """The requests, records and ops in ledger and trace files, gzipped or not, as one `Trace`.

    A record that is in several files counts once. A damaged line of a ledger costs that line
    alone: it is logged, and counted in `dropped`.
    """
    entries: dict[tuple[int, int, int], Entry] = {}
    clock_errors: dict[int, int] = {}
    events: dict[Stored, None] = {}
    dropped = foreign_ops = 0
    for path in paths:
        with _reading(path):
            part = _parse(_text(path), path)
        events |= dict.fromkeys(events_of(part))
        dropped, foreign_ops = dropped + part.dropped, foreign_ops + part.foreign_ops
        clock_errors |= part.clock_errors_ns
        for entry in part.entries():
            record = entry.record
            request = (record.process_index, record.id, record.start_ns)
            if entry.ops or request not in entries:
                entries[request] = entry
    whole = made_of(entries.values(), dropped, clock_errors, events)
    whole.foreign_ops = foreign_ops
    return whole


def load_books(*paths: files.FilePath) -> Books:
    """The books of `load(*paths)`. A ledger goes straight into columns, in far less memory."""
    ledgers = [path for path in paths if _is_plain_ledger(path)]
    rest = load(*(path for path in paths if path not in ledgers))
    if not ledgers:
        return books_of(rest)
    columns, dropped = Columns(), rest.dropped
    columns.add_entries(rest.entries())  # first, as they have the ops
    columns.add_events(events_of(rest))
    for path in ledgers:
        with _reading(path), _without_collector():
            chunks = files.read_lines(path, limit=MAX_BYTES)
            dropped += _warned(path, sum(ledger_columns.add(columns, lines) for lines in chunks))
    if columns.has_several_processes():  # whose records have to be paired up
        return books_of(load(*paths))
    books = Books(columns, dropped, list(rest.clock_errors_ns.values()))
    books.foreign_ops = rest.foreign_ops
    return books


def _is_plain_ledger(path: files.FilePath) -> bool:
    with _reading(path):
        is_file = Path(path).is_file()  # a pipe can be read only once
    return is_file and ledger_lines.has_a_line(files.read_head(path).decode(errors="replace"))


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """Parsed lines are in no cycle, and looking for one takes a sixth of the time."""
    with contextlib.ExitStack() as afterwards:
        if gc.isenabled():
            afterwards.callback(gc.enable)
        gc.disable()
        yield


@contextlib.contextmanager
def _reading(path: files.FilePath) -> Iterator[None]:
    try:
        with files.explained(path, "read"):
            yield
    except record_json.NewerFormatError as error:
        raise InvalidArgumentError(f"{path} {error}") from None


def _warned(path: files.FilePath, damaged: int) -> int:
    if damaged:
        logging.getLogger("ifrt_profiling").warning("%s: skipped %d damaged lines", path, damaged)
    return damaged


def _text(path: files.FilePath) -> str:
    data = files.read(path, limit=MAX_BYTES)
    wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def _parse(text: str, path: files.FilePath) -> Trace:
    if not ledger_lines.has_a_line(text) and re.search(r'"traceEvents"\s*:\s*\[', text):
        return _parse_trace(text, path)
    events, damaged = ledger_lines.read_lines(io.StringIO(text, newline=None))
    if damaged and not events and not ledger_lines.begins_a_line(text):
        raise _unknown(path)
    entries = [Entry(event) for event in events if isinstance(event, ExecutionRecord)]
    others = [event for event in events if not isinstance(event, ExecutionRecord)]
    return made_of(entries, _warned(path, damaged), None, others)


def _parse_trace(text: str, path: files.FilePath) -> Trace:
    try:
        ours = json.loads(text).get("metadata", {}).get(trace_file.MARK)
        if (trace := None if ours is None else made_of(*trace_file.from_json(ours))) is not None:
            trace.foreign_ops = record_json.checked_time(ours.get("foreign_ops", 0))
    except record_json.NewerFormatError:
        raise
    except record_json.MALFORMED as error:
        raise DataLossError(f"{path} is a trace that is damaged or cut short: {error}") from error
    if trace is None:
        raise _unknown(path)
    return trace


def _unknown(path: files.FilePath) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{path} is not a ledger or a trace of ifrt-py; "
        "make one with Ledger(client, path=...) or trace.save()"
    )
