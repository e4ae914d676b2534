"""Records, grouped by a custom option."""

from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from ifrt_profiling.store.columns import NONE, Column, firsts, totals
from ifrt_profiling.store.store import Entry, Store
from ifrt_py import ExecutionRecord, InvalidArgumentError, OptionValue
from ifrt_py.extend import STARTUP_KEY

MEASURES = ("device_ns", "run_ns", "queue_ns", "dispatch_ns", "total_ns")
_RANKS = (50, 95, 99)


@attrs.frozen
class Summary:
    """One measure over one group of records. Each percentile is a value that really occurred.

    The records of start-up work count only in `total_ns`.
    """

    count: int
    errors: int
    total_ns: int
    p50_ns: int
    p95_ns: int
    p99_ns: int


def summarize(
    records: Iterable[ExecutionRecord], by: str = "tenant", of: str = "run_ns"
) -> dict[OptionValue | None, Summary]:
    """A `Summary` of one of the records' times, for each value of the custom option `by`.

    `of` is `"run_ns"`, `"queue_ns"`, `"dispatch_ns"` or `"total_ns"`. None of these is a cost, as
    runs may overlap; `Ledger.summary` and `Trace.summary` give that.
    """
    if of == "device_ns":
        raise InvalidArgumentError(
            "device_ns depends on what ran beside the records; use their ledger's summary"
        )
    store = Store().add_live(map(Entry, records))
    return summaries(store, by, of, store.records.run_ns)


def summaries(store: Store, by: str, of: str, billed: Column) -> dict[OptionValue | None, Summary]:
    """See `Ledger.summary`. `billed` has each record's share of the device."""
    if not isinstance(by, str):
        raise InvalidArgumentError(f"by should name a custom option, got {by!r}")
    if of not in MEASURES:
        raise InvalidArgumentError(f"of should be one of {', '.join(MEASURES)}, got {of!r}")
    records = store.records
    if of == "total_ns":
        measure = records.dispatch_ns + records.queue_ns + records.run_ns + records.shared_ns
    else:
        measure = billed if of == "device_ns" else getattr(records, of)
    rows = np.flatnonzero(records.is_open == 0)
    options, measure = records.custom_options[rows], measure[rows]
    codes = store.options.column(by)[options]
    values, first_seen, group = np.unique(codes, return_index=True, return_inverse=True)
    sums = totals(group, measure, len(values)).tolist()

    counts = (store.options.column(STARTUP_KEY)[options] == NONE) & ~_was_retried(store)[rows]
    errors = totals(group, counts & (records.error[rows] != NONE), len(values)).tolist()
    order = np.lexsort((measure[counts], group[counts]))
    ascending = measure[counts][order].tolist()
    edges = np.searchsorted(group[counts][order], np.arange(len(values) + 1)).tolist()

    found: dict[OptionValue | None, Summary] = {}
    for index in np.argsort(first_seen).tolist():
        value, own = store.codes[values[index]], ascending[edges[index] : edges[index + 1]]
        # A dict cannot hold both True and 1, so the later one is spelled out.
        name = f"{value!r} ({type(value).__name__})" if value in found else value
        found[name] = Summary(len(own), errors[index], sums[index], *percentiles(own))
    return {value: found[value] for value in sorted(found, key=lambda v: -found[v].total_ns)}


def percentiles(ascending: Any) -> list[int]:
    """The 50th, 95th and 99th of some sorted numbers, or zeros for none."""
    size = len(ascending)
    return [int(ascending[-(-size * rank // 100) - 1]) if size else 0 for rank in _RANKS]


def _was_retried(store: Store) -> Column:
    """A member of a failed batch counts as what became of it afterwards."""
    records = store.records
    order = np.lexsort((-records.id, records.executable, records.request_id))
    is_latest = np.empty(records.size, bool)
    is_latest[order] = firsts(records.request_id[order], records.executable[order])
    has_failed = (records.error != NONE) & (records.batch_size > 1)
    retried: Column = has_failed & (records.request_id != NONE) & ~is_latest
    return retried
