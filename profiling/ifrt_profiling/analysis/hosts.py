"""Joins the records that the hosts of one job have of the same request."""

import collections
from collections.abc import Sequence

import attrs
import numpy as np

from ifrt_profiling.store import schema
from ifrt_profiling.store.store import Entry, Store
from ifrt_profiling.text import identity


def joined_across_hosts(store: Store) -> Store:
    """A store in which each request's first host has the devices and ops of its other hosts."""
    if len(np.unique(store.records.process_index)) < 2:
        return store
    entries, writers = store.entries(), store.records.writer.tolist()
    records, ops = [], []
    for rows in _same_requests(entries, is_gathered=bool(store.clock_errors_ns)):
        entry = _merged([entries[row] for row in rows])
        records.append(schema.stored_record(entry.record, writers[rows[0]]))
        ops.append(entry.ops)
    # A request that was merged into its first host's must not stay behind by itself.
    gone = {entry.record.request_id for entry in entries}
    gone -= {None, *(record.request_id for record in records)}
    joined = Store()
    joined.add_records(records, ops)
    joined.add(
        [
            event
            for event in store.other_events()
            if not (isinstance(event, schema.End | schema.Compile) and event.request_id in gone)
        ]
    )
    joined.dropped, joined.foreign_ops = store.dropped, store.foreign_ops
    joined.clock_errors_ns = store.clock_errors_ns
    return joined.finish()


def _same_requests(entries: Sequence[Entry], *, is_gathered: bool) -> list[list[int]]:
    """Hosts launch in one order, so the nth request with a key is the same request on each."""
    counts: collections.Counter[tuple[int, str, str]] = collections.Counter()
    requests: dict[object, list[int]] = collections.defaultdict(list)
    for row in sorted(range(len(entries)), key=lambda row: entries[row].record.process_index):
        record = entries[row].record
        if record.device_times or (is_gathered and record.execution_id is not None):
            alike = (record.executable, identity(record.key))
            counts[record.process_index, *alike] += 1
            requests[*alike, counts[record.process_index, *alike]].append(row)
        else:
            requests[row].append(row)
    return list(requests.values())


def _merged(parts: Sequence[Entry]) -> Entry:
    if len(parts) == 1:
        return parts[0]
    times = tuple(time for part in parts for time in part.record.device_times)
    failed = next((part.record for part in parts if part.record.error), parts[0].record)
    record = attrs.evolve(
        parts[0].record,
        device_times=times,
        devices=tuple(time.device for time in times) or parts[0].record.devices,
        error=failed.error,
        outcome=failed.outcome,
    )
    ops = sorted((op for part in parts for op in part.ops), key=lambda op: op.start_ns)
    return Entry(record, tuple(ops))
