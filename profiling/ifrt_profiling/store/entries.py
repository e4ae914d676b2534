"""The contents of a trace: each request's record, with the ops of its execution."""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import attrs

from ifrt_profiling.text import identity
from ifrt_py import ExecutionRecord, Op


class Entry(NamedTuple):
    """A request and the ops of its execution. The members of a batch share one tuple of ops."""

    record: ExecutionRecord
    ops: tuple[Op, ...] = ()


class Recording(Protocol):
    """What files and timelines need of a `Trace`."""

    dropped: int
    foreign_ops: int
    clock_errors_ns: dict[int, int]

    def entries(self) -> Sequence[Entry]: ...


def joined(records: Iterable[ExecutionRecord], ops: Mapping[int, Sequence[Op]]) -> list[Entry]:
    """One process's records, each with what a tracer found for its execution."""
    ops_of = functools.cache(lambda execution_id: tuple(ops.get(execution_id, ())))
    return [Entry(record, ops_of(record.execution_id)) for record in records]


BLANK = (
    "the profiler gave no ops for work that ran, so it did not start; see the errors that XLA "
    "logged. On a GPU, check that CUPTI is installed and that no other tool is using it"
)


def is_blank(entry: Entry, tracer: object) -> bool:
    """Whether it lacks ops that the tracer should have found."""
    should_have_ops = getattr(tracer, "should_have_ops", None)
    record = entry.record
    return bool(
        not entry.ops
        and not record.error
        and should_have_ops
        and should_have_ops(record.execution_id)
    )


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    """The entries by the time of their requests."""
    return sorted(entries, key=lambda entry: (entry.record.start_ns, entry.record.id))


def across_hosts(trace: Recording) -> Sequence[Entry]:
    """Gives each request's first host the devices and ops of its other hosts.

    Hosts launch in one order, so the nth request with a key is the same request on each.
    """
    entries = trace.entries()
    if len({entry.record.process_index for entry in entries}) < 2:
        return entries
    counts: collections.Counter[tuple[int, str, str]] = collections.Counter()
    requests: dict[object, list[Entry]] = collections.defaultdict(list)
    for entry in sorted(entries, key=lambda e: (e.record.process_index, e.record.start_ns)):
        record = entry.record
        if record.device_times or (trace.clock_errors_ns and record.execution_id is not None):
            alike = (record.executable, identity(record.key))
            counts[record.process_index, *alike] += 1
            requests[*alike, counts[record.process_index, *alike]].append(entry)
        else:
            requests[id(entry)].append(entry)
    return in_order(map(_merged, requests.values()))


def _merged(parts: Sequence[Entry]) -> Entry:
    if len(parts) == 1:
        return parts[0]
    record = attrs.evolve(
        parts[0].record,
        device_times=tuple(time for part in parts for time in part.record.device_times),
        error=next((part.record.error for part in parts if part.record.error), None),
    )
    ops = sorted((op for part in parts for op in part.ops), key=lambda op: op.start_ns)
    return Entry(record, tuple(ops))
