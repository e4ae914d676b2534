"""Records or requests as columns: for a dataframe or a CSV file."""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ifrt_profiling.analysis.books import STATES, RequestSummary
from ifrt_profiling.analysis.causes import CAUSES, Causes
from ifrt_profiling.analysis.requests import Requests
from ifrt_profiling.analysis.stragglers import straggler
from ifrt_profiling.analysis.view import View
from ifrt_profiling.text import option_text
from ifrt_py import PROFILING_KEY, ExecutionRecord, InvalidArgumentError
from ifrt_py.extend.helpers import files

MAX_NAMED_COLUMNS = 256

_RECORD_FIELDS = (
    *("key", "executable", "id", "execution_id", "launch_id", "process_index", "start_ns"),
    *("dispatch_ns", "queue_ns", "run_ns", "total_ns", "batch_size", "estimated", "error"),
    *("outcome", "request_id", "held_ns", "input_shapes"),
)
_REQUEST_FIELDS = (
    *("key", "start_ns", "latency_ns", "outcome", "error"),
    *("executions", "device_ns", "compile_ns", "executable", "is_counted"),
)

Rows: TypeAlias = Requests | Iterable[ExecutionRecord] | Iterable[RequestSummary]
Table: TypeAlias = dict[str, list[Any]]


def to_table(rows: Rows) -> Table:
    """Columns of equal length, as `pandas.DataFrame`, `polars.DataFrame` and `pyarrow.table` take.

    It takes records, or the summaries of requests. Given a ledger or a trace, it has each of its
    records, with the two columns that need the rest: `device_ns` and `request_outcome`. A request
    has each part of its latency in a column `part.NAME_ns`.

    Each custom option is a column `option.NAME`, and each counter `counter.NAME`, with None where
    a row lacks it. Past 256 names, the rest are JSON in `other_options` or `other_counters`.
    """
    if isinstance(rows, Requests):
        return records_table(View(rows._books()))
    listed: list[Any] = list(rows)
    if all(isinstance(row, ExecutionRecord) for row in listed):
        return _of_records(listed, {})
    if all(isinstance(row, RequestSummary) for row in listed):
        return _of_requests(listed)
    raise InvalidArgumentError("expected a ledger, a trace, or what its records or requests gives")


def write_csv(rows: Rows, path: files.FilePath) -> None:
    """Writes `to_table` as UTF-8. Text that a spreadsheet would run gets a `'` in front."""
    write(to_table(rows), path)


def records_table(view: View) -> Table:
    books = view.books
    ended = np.flatnonzero((books.records.is_open == 0) & view.has[books.owner])
    booked = {
        "device_ns": books.billed[ended].tolist(),
        "request_outcome": [STATES[state] for state in books.state[books.owner[ended]]],
    }
    return _of_records([entry.record for entry in books.store.entries(ended)], booked)


def requests_table(view: View) -> Table:
    """It has those that have not ended too, as their cost is in the report's."""
    return _of_requests(Causes(view.books).summaries(view.requests))


def write(table: Table, path: files.FilePath) -> None:
    with files.replacing(path) as raw:
        text = io.TextIOWrapper(raw, encoding="utf-8", errors="backslashreplace", newline="")
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(table)
        writer.writerows(map(_cell, row) for row in zip(*table.values(), strict=True))
        text.detach()


def _of_requests(requests: Sequence[RequestSummary]) -> Table:
    parts = {f"part.{part}_ns": [each.parts.get(part, 0) for each in requests] for part in CAUSES}
    return _fields(requests, _REQUEST_FIELDS) | parts | _options(requests)


def _of_records(records: Sequence[ExecutionRecord], booked: Mapping[str, list[Any]]) -> Table:
    return {
        **_fields(records, _RECORD_FIELDS),
        **booked,
        "straggler": [time and time.device for time in map(straggler, records)],
        **_options(records),
        **_spread("counter", [record.counters for record in records]),
    }


def _fields(rows: Sequence[object], names: Sequence[str]) -> Table:
    return {name: [getattr(row, name) for row in rows] for name in names}


def _options(rows: Sequence[ExecutionRecord | RequestSummary]) -> Table:
    maps = [{k: v for k, v in row.custom_options.items() if k != PROFILING_KEY} for row in rows]
    return _spread("option", maps)


def _spread(prefix: str, maps: Sequence[Mapping[str, Any]]) -> Table:
    names = list(dict.fromkeys(name for values in maps for name in values))
    named = names[:MAX_NAMED_COLUMNS]
    columns = {f"{prefix}.{name}": [values.get(name) for values in maps] for name in named}
    if rest := set(names[MAX_NAMED_COLUMNS:]):
        others = ({k: v for k, v in values.items() if k in rest} for values in maps)
        columns[f"other_{prefix}s"] = [json.dumps(values) if values else None for values in others]
    return columns


def _cell(value: Any) -> Any:
    if isinstance(value, tuple):
        return option_text(value)
    if isinstance(value, str) and (
        value.lstrip()[:1] in tuple("=+-@") or value[:1] in tuple("\t\r\n'")
    ):
        return "'" + value
    return value
