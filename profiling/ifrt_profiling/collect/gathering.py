"""The records and ops of several hosts, in one trace."""

import json
from typing import Protocol

from ifrt_profiling.analysis.trace import Trace
from ifrt_profiling.collect.ledger import Ledger
from ifrt_profiling.store import schema, trace_file
from ifrt_profiling.store.store import Store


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
    store = source._books().store if isinstance(source, Ledger) else source._finished()
    offsets, parts = job.clock_offsets(), job.gather(trace_file.encode(store))
    if offsets is None or parts is None:
        return None
    whole = Store()
    for process, (part, (ahead, error)) in enumerate(zip(parts, offsets, strict=True)):
        contents = trace_file.checked(json.loads(part))
        _shift(contents, -ahead)
        trace_file.add(whole, contents)
        if process:
            whole.clock_errors_ns[process] = error
    return Trace(whole.finish())


def _shift(contents: trace_file.Contents, ns: int) -> None:
    for record, _ in contents.requests:
        record.start_ns += ns
        times = record.device_times
        record.device_times = tuple((each[0], each[1] + ns, *each[2:]) for each in times)
    for event in contents.events:
        if isinstance(event, schema.Looks):
            for look in event.looks:
                look.start_ns += ns
        elif not isinstance(event, schema.Writer):
            event.start_ns += ns
    for ops in contents.executions:
        ops[:] = [(*op[:3], op[3] + ns, *op[4:]) for op in ops]
