"""Traces on disk: the Trace Event JSON that Perfetto opens, with our data in its `metadata`."""

import contextlib
import gzip
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from ifrt_profiling.analysis import timeline
from ifrt_profiling.store import record_json
from ifrt_profiling.store.entries import Entry, Recording
from ifrt_profiling.store.file_marks import Stored
from ifrt_py.system import files

MARK = "ifrt_trace"


def write(trace: Recording, events: Sequence[Stored], path: files.FilePath) -> None:
    """See `Trace.save`."""
    ours = to_json(trace, events)
    encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
    with files.replacing(path) as raw, contextlib.ExitStack() as stack:
        packed = str(path).lower().endswith(".gz")
        file = stack.enter_context(gzip.GzipFile("", "wb", fileobj=raw)) if packed else raw
        file.write(b'{"displayTimeUnit":"ns","traceEvents":[')
        for index, event in enumerate(_events(trace)):
            file.write((b",\n" if index else b"\n") + encode(event).encode())
        file.write(b'\n],"metadata":' + encode({MARK: ours}).encode() + b"}\n")


def from_json(ours: Any) -> tuple[list[Entry], int, dict[int, int], list[Stored]]:
    """`made_of`'s arguments, from `metadata.ifrt_trace`. Raises one of `record_json.MALFORMED`."""
    record_json.check_version(ours["version"])
    executions = [tuple(map(record_json.op_from_json, ops)) for ops in ours["executions"]]
    entries = [
        Entry(record_json.record_from_json(record), executions[index])
        for record, index in ours["requests"]
    ]
    errors = {
        int(process): record_json.checked_time(error)
        for process, error in ours.get("clock_errors_ns", ())
    }
    events = list(map(record_json.event_from_json, ours.get("events", ())))
    return entries, int(ours["dropped"]), errors, events


def to_json(trace: Recording, events: Sequence[Stored]) -> dict[str, Any]:
    """The inverse of `from_json`. The members of a batch refer to one list of ops."""
    executions = {id(entry.ops): entry.ops for entry in trace.entries()}
    indices = {identity: index for index, identity in enumerate(executions)}
    return {
        "version": record_json.VERSION,
        "dropped": trace.dropped,
        "foreign_ops": trace.foreign_ops,
        "clock_errors_ns": list(trace.clock_errors_ns.items()),
        "requests": [
            [record_json.record_to_json(record), indices[id(ops)]]
            for record, ops in trace.entries()
        ],
        "events": list(map(record_json.event_to_json, events)),
        "executions": [list(map(record_json.op_to_json, ops)) for ops in executions.values()],
    }


def _events(trace: Recording) -> Iterator[dict[str, Any]]:
    # Times are microseconds in a double, which keeps nanoseconds only near zero.
    origin = min((record.start_ns for record, _ in trace.entries()), default=0)
    numbers = itertools.count(1)
    for group in timeline.groups(trace):
        pid = next(numbers)
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": group.name}}
        for track in group.tracks:
            place = {"pid": pid, "tid": next(numbers)}
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": track.name}}
            for bar in track.slices:
                at = {**place, "ts": (bar.start_ns - origin) / 1000}
                duration = (bar.end_ns - bar.start_ns) / 1000
                yield {
                    "ph": "X",
                    "name": bar.name,
                    "cat": bar.category,
                    **at,
                    "dur": duration,
                    "args": bar.args,
                }
                for arrow in bar.arrows_out:
                    yield {"ph": "s", "name": "launch", "cat": "flow", "id": arrow, **at}
                for arrow in bar.arrows_in:
                    yield {"ph": "f", "name": "launch", "cat": "flow", "id": arrow, "bp": "e", **at}
