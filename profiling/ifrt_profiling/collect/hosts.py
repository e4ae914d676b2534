"""The records and ops of several hosts, in one trace."""

import json
from collections.abc import Iterable
from typing import Protocol

import attrs

from ifrt_profiling.analysis import trace_file
from ifrt_profiling.analysis.trace import Trace, events_of, made_of
from ifrt_profiling.collect.ledger import Ledger, kept_events
from ifrt_profiling.store.entries import Entry
from ifrt_py import ExecutionRecord, Op


class Job(Protocol):
    """What `gather` needs of `ifrt_xla.distributed.Job`."""

    def gather(self, data: bytes) -> list[bytes] | None: ...

    def clock_offsets(self) -> list[tuple[int, int]] | None: ...


def gather(source: Trace | Ledger, job: Job) -> Trace | None:
    """Every process's trace or ledger as one trace on process 0, and None on the others.

    All processes call it. Times are moved to process 0's clock, to within `clock_errors_ns`.
    A request has one record from each host that ran it.
    """
    if isinstance(source, Ledger):
        source.flush()
        source = made_of(map(Entry, source.records()), source.dropped, None, kept_events(source))
    offsets = job.clock_offsets()
    parts = job.gather(json.dumps(trace_file.to_json(source, events_of(source))).encode())
    if offsets is None or parts is None:
        return None
    traces = [made_of(*trace_file.from_json(json.loads(part))) for part in parts]
    return made_of(
        (
            e
            for trace, (ahead, _) in zip(traces, offsets, strict=True)
            for e in _moved(trace, -ahead)
        ),
        sum(trace.dropped for trace in traces),
        {process: error for process, (_, error) in enumerate(offsets) if process},
        (
            event._replace(start_ns=event.start_ns - ahead)
            for trace, (ahead, _) in zip(traces, offsets, strict=True)
            for event in events_of(trace)
            if not isinstance(event, ExecutionRecord)
        ),
    )


def _moved(trace: Trace, shift: int) -> Iterable[Entry]:
    moved_ops: dict[int, tuple[Op, ...]] = {}
    for record, ops in trace.entries():
        if id(ops) not in moved_ops:
            moved_ops[id(ops)] = tuple(attrs.evolve(op, start_ns=op.start_ns + shift) for op in ops)
        times = tuple(attrs.evolve(t, start_ns=t.start_ns + shift) for t in record.device_times)
        moved = attrs.evolve(record, start_ns=record.start_ns + shift, device_times=times)
        yield Entry(moved, moved_ops[id(ops)])
