"""Finds the part of a wait in which the request's device had nothing to do."""

from typing import Any, NamedTuple

import numpy as np

from ifrt_profiling.analysis.books import Books
from ifrt_profiling.analysis.causes import Causes
from ifrt_profiling.store.columns import Column, grouped

_LEAST_SHARE, _LEAST_NS = 0.05, 1_000_000


class _Busy(NamedTuple):
    """Runs in order of start. Up to each: the latest end, and for how long any had run by then."""

    start: Column
    reached: Column
    total: Column

    def until(self, moments: Column) -> Column:
        last = np.searchsorted(self.start, moments, "right") - 1
        busy: Column = self.total[last] - np.maximum(self.reached[last] - moments, 0)
        return busy


def idle_waits(books: Books, causes: Causes, requests: Column) -> Column:
    """For each request, the nanoseconds of its waiting in which none of its devices ran.

    Only the work that its own writer saw counts, as for those that it waited behind.
    """
    spans, bits = causes.spans(requests, "waiting"), causes.placement.label_bits
    rows, positions = books.rows_of(requests)
    devices, idle = np.zeros(len(requests), np.uint64), np.zeros(len(requests), np.int64)
    np.bitwise_or.at(devices, positions, bits[rows])
    records = grouped(books.records.writer)
    for writer, of_writer in grouped(books.writer[requests[spans.position]]).items():
        launched = records[writer][books.launched[records[writer]]]
        for wanted, places in grouped(devices[spans.position[of_writer]]).items():
            busy = _busy(books, launched[(bits[launched] & np.uint64(wanted)) != 0])
            own = spans.where(of_writer[places])
            used = busy.until(own.end) - busy.until(own.start)
            np.add.at(idle, own.position, own.end - own.start - used)
    return idle


def matters(idle_ns: Any, latency_ns: Any) -> Any:
    """Whether an idle wait is worth a sentence, as each launch has a little. It takes columns."""
    return idle_ns >= np.maximum(_LEAST_SHARE * latency_ns, _LEAST_NS)


def _busy(books: Books, rows: Column) -> _Busy:
    rows = rows[np.argsort(books.run_start[rows], kind="stable")]
    # An empty run at the epoch gives every moment a run before it.
    start = np.append(0, books.run_start[rows])
    reached = np.maximum.accumulate(np.append(0, books.run_end[rows]))
    added = reached - np.maximum(start, np.append(0, reached[:-1]))
    return _Busy(start, reached, np.cumsum(added))
