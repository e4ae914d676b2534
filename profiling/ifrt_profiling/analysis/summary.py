"""Records, grouped by a custom option."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from ifrt_profiling.text import identity
from ifrt_py import ExecutionRecord, InvalidArgumentError, OptionValue

MEASURES = ("run_ns", "queue_ns", "dispatch_ns", "total_ns")


@attrs.frozen
class Summary:
    """One measure over one group of records. Each percentile is a value that really occurred."""

    count: int
    errors: int
    total_ns: int
    p50_ns: int
    p95_ns: int
    p99_ns: int


def summarize(
    records: Iterable[ExecutionRecord], by: str = "tenant", of: str = "run_ns"
) -> dict[OptionValue | None, Summary]:
    """A `Summary` for each value of the custom option `by`, costliest first.

    Records without that option are under None. `of` is `"run_ns"` (what a group cost),
    `"total_ns"` (how long it waited for answers), `"queue_ns"` or `"dispatch_ns"`.
    """
    if not isinstance(by, str):
        raise InvalidArgumentError(f"by should name a custom option, got {by!r}")
    if of not in MEASURES:
        raise InvalidArgumentError(f"of should be one of {', '.join(MEASURES)}, got {of!r}")
    found: dict[OptionValue | None, Summary] = {}
    for value, members in grouped(records, by):
        # A dict cannot hold both True and 1, so the later one is spelled out.
        found[f"{value!r} ({type(value).__name__})" if value in found else value] = summary_of(
            members, of
        )
    return {value: found[value] for value in sorted(found, key=lambda v: -found[v].total_ns)}


def grouped(
    records: Iterable[ExecutionRecord], by: str
) -> Iterator[tuple[OptionValue | None, list[ExecutionRecord]]]:
    """Each value of the option `by` with its records, in the order of first appearance."""
    # One group at a time: a live list for each of many keys would set off a full collection.
    kept, seen = list(records), dict[str, int]()
    ranks = [seen.setdefault(identity(record.custom_options.get(by)), len(seen)) for record in kept]
    order = sorted(range(len(kept)), key=ranks.__getitem__)
    for _, indices in itertools.groupby(order, ranks.__getitem__):
        members = [kept[index] for index in indices]
        yield members[0].custom_options.get(by), members


def summary_of(records: Sequence[ExecutionRecord], of: str) -> Summary:
    """The summary of one or more records."""
    counted = _without_retried(records)
    values = sorted(getattr(record, of) for record in counted)
    errors = sum(record.error is not None for record in counted)
    total = sum(getattr(record, of) for record in records)
    return Summary(len(values), errors, total, *percentiles(values))


def percentiles(ascending: Any) -> list[int]:
    """The 50th, 95th and 99th of some sorted numbers, or zeros for none."""
    size = len(ascending)
    return [int(ascending[math.ceil(size * p / 100) - 1]) if size else 0 for p in (50, 95, 99)]


def _without_retried(records: Sequence[ExecutionRecord]) -> Sequence[ExecutionRecord]:
    """A member of a failed batch counts as what became of it afterwards."""
    failed = {r.request_id for r in records if r.error and r.batch_size > 1} - {None}
    if not failed:
        return records
    latest = {(r.request_id, r.executable): r.id for r in sorted(records, key=lambda r: r.id)}
    return [
        r
        for r in records
        if not (r.error and r.batch_size > 1 and r.request_id in failed)
        or latest[r.request_id, r.executable] == r.id
    ]
