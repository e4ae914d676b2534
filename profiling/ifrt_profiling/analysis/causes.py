"""Splits requests' latencies by cause, and finds who had the device meanwhile."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ifrt_profiling.analysis.books import Books
from ifrt_profiling.store.columns import NONE, Column, ranges, totals
from ifrt_py import PROFILING_KEY

# A moment that has several causes counts for the last of them here.
CAUSES = ("host", "unrecorded", "nested", "waiting", "compile", "running")
_HOST, _UNRECORDED, _NESTED, _WAITING, _COMPILE, _RUNNING = range(len(CAUSES))

_USUAL_DISPATCH_NS = 1_000_000
_WAKE_UP_NS = 2_000_000


class Spans(NamedTuple):
    """Stretches of time with one cause each. `position` says of which of the requests."""

    position: Column
    start: Column
    end: Column
    cause: Column


class Holders(NamedTuple):
    """For each `position` among the requests, the others that had the device, longest first."""

    position: Column
    request: Column
    ns: Column


class Causes:
    """Answers for many requests at once, so that the report and `explain` share one method."""

    def __init__(self, books: Books) -> None:
        self._books = books

    def parts(self, requests: Column) -> Column:
        """For each request, its nanoseconds of each of `CAUSES`. They add up to its latency."""
        spans, width = self._spans(requests), len(CAUSES)
        cells = spans.position * width + spans.cause
        return totals(cells, spans.end - spans.start, len(requests) * width).reshape(-1, width)

    def effort(self, requests: Column) -> Column:
        """For each request, how many runs `holders` would have to look at."""
        spans = self._spans_on_device(requests)
        counts = sum((high - low for _, low, high in self._near(spans)), 0 * spans.start)
        return totals(spans.position, counts, len(requests))

    def holders(self, requests: Column, by: str, *, stalls: bool = False) -> Holders:
        """Who used a request's devices while it waited or ran, other than its own batches.

        Requests with one key, and one value for the option `by`, are added up under the first.
        So is the work of one executable that has no key. With `stalls`, it is only the prompts
        that were read while the request waited for a token after its first.
        """
        books = self._books
        spans = self._between_tokens(requests) if stalls else self._spans_on_device(requests)
        found = [(np.zeros(0, np.int64), np.zeros(0, np.int64))]
        for sorted_rows, low, high in self._near(spans):
            places, span = ranges(low, high)
            found.append((sorted_rows[places], span))
        rows, span = map(np.concatenate, zip(*found, strict=True))
        ends, starts = (
            (books.run_end[rows], spans.end[span]),
            (books.run_start[rows], spans.start[span]),
        )
        overlap, position = np.minimum(*ends) - np.maximum(*starts), spans.position[span]
        counts = (overlap > 0) & self._are_rivals(requests, position, rows)
        counts &= books.generations.is_prefill[rows] | (not stalls)
        rows, span, position, overlap = (each[counts] for each in (rows, span, position, overlap))

        ns = overlap * (books.billed[rows] / (books.run_end[rows] - books.run_start[rows]))
        # That is at each run's mean rate, so together they could claim more time than there was.
        claimed = np.bincount(span, ns, len(spans.start))
        ns *= np.minimum((spans.end - spans.start) / np.maximum(claimed, 1), 1)[span]

        holder = books.owner[rows]
        names = books.option(PROFILING_KEY)[holder]
        names = np.where(names == NONE, NONE - 2 - books.executable[holder], names)
        keys = (holder, books.option(by)[holder], names, position)
        order = np.lexsort(keys)
        differs = np.logical_or.reduce(
            [np.diff(key[order], prepend=-(2**40)) != 0 for key in keys[1:]]
        )
        firsts = order[differs]
        sums = np.bincount(np.cumsum(differs) - 1, ns[order]).astype(np.int64)
        order = np.lexsort((-sums, position[firsts]))
        order = order[sums[order] > 0]
        return Holders(position[firsts][order], holder[firsts][order], sums[order])

    def _spans(self, requests: Column) -> Spans:
        books = self._books
        rows, positions = books.rows_of(requests)
        everyone, start = np.arange(len(requests)), books.start[requests]
        end = start + books.latency[requests]
        compiles = [
            (position, event.start_ns, event.start_ns + event.duration_ns)
            for position in np.flatnonzero(np.isin(requests, list(books.compiles)))
            for event in books.compiles[requests[position]]
        ]
        inner, outer = books.inside(requests)
        claims = {
            _HOST: (everyone, start, end),
            _UNRECORDED: (everyone, start, np.where(books.missing[requests], end, start)),
            _NESTED: (outer, books.start[inner], books.start[inner] + books.latency[inner]),
            _WAITING: (positions, *self._waits(rows)),
            _COMPILE: tuple(np.array(compiles, np.int64).reshape(-1, 3).T),
            _RUNNING: (positions, books.run_start[rows], books.run_end[rows]),
        }
        # Each claim is an edge up and an edge down; the running sums say which are open.
        position = np.concatenate([np.tile(claim[0], 2) for claim in claims.values()])
        times = np.concatenate([edge for claim in claims.values() for edge in claim[1:]])
        times = np.clip(times, start[position], end[position])
        kinds = np.repeat(list(claims), [2 * len(claim[0]) for claim in claims.values()])
        steps = np.concatenate([np.repeat([1, -1], len(claim[0])) for claim in claims.values()])
        order = np.lexsort((times, position))
        position, times, kinds, steps = (each[order] for each in (position, times, kinds, steps))
        cause = np.zeros(len(times), np.int64)
        for kind in claims:
            cause[np.cumsum(steps * (kinds == kind)) > 0] = kind
        real = np.flatnonzero((position[1:] == position[:-1]) & (times[1:] > times[:-1]))
        return Spans(position[real], times[real], times[real + 1], cause[real])

    def _spans_on_device(self, requests: Column) -> Spans:
        spans = self._spans(requests)
        return Spans(*(each[np.isin(spans.cause, (_WAITING, _RUNNING))] for each in spans))

    def _between_tokens(self, requests: Column) -> Spans:
        """With the host's time: a prefill that runs inside its launch holds the next one back."""
        spans, made = self._spans(requests), self._books.generations
        own = requests[spans.position]
        inside = (spans.start >= made.first_token[own]) & (spans.end <= made.last_token[own])
        return Spans(*(each[inside & np.isin(spans.cause, (_HOST, _WAITING))] for each in spans))

    def _waits(self, rows: Column) -> tuple[Column, Column]:
        """When each began and ended. A call waits after its launch, and a queued request before."""
        books, records = self._books, self._books.records
        launch, is_queued = self._launch_ns(rows), records.id[rows] != records.execution_id[rows]
        return (
            records.start_ns[rows] + launch * ~is_queued,
            books.run_start[rows] - launch * is_queued,
        )

    def _launch_ns(self, rows: Column) -> Column:
        """A long launch that returned just as another run ended was waiting for it.

        XLA blocks a launch while 32 calls are in flight, and some with callbacks behind any work.
        """
        books = self._books
        start, dispatch = books.records.start_ns[rows], books.records.dispatch_ns[rows]
        is_blocked = dispatch > _USUAL_DISPATCH_NS
        if is_blocked.any():
            returned = start + dispatch
            before = np.searchsorted(self._run_ends, [returned - _WAKE_UP_NS, returned])
            is_blocked &= before[1] > before[0]
        return np.where(is_blocked, _USUAL_DISPATCH_NS // 10, dispatch)

    def _near(self, spans: Spans) -> Iterator[tuple[Column, Column, Column]]:
        """Records in order, and for each span a range of them that has all that overlap it."""
        for rows, starts, longest in self._runs:
            yield rows, starts.searchsorted(spans.start - longest), starts.searchsorted(spans.end)

    def _are_rivals(self, requests: Column, position: Column, rows: Column) -> Column:
        books, (own_rows, own_position) = self._books, self._books.rows_of(requests)
        wanted = np.zeros(len(requests), np.uint64)
        np.bitwise_or.at(wanted, own_position, self._device_bits[own_rows])
        rivals: Column = (wanted[position] & self._device_bits[rows]) != 0
        rivals &= books.owner[rows] != requests[position]
        if len(shared := np.flatnonzero(rivals & (books.records.batch_size[rows] > 1))):
            # The members of a batch agree on its number and its start, to the nanosecond.
            batches = books.records.execution_id * 1_000_003 + books.run_start
            own = batches[own_rows] * 1_000_003 + own_position
            rivals[shared] = ~np.isin(batches[rows[shared]] * 1_000_003 + position[shared], own)
        return rivals

    @functools.cached_property
    def _runs(self) -> list[tuple[Column, Column, int]]:
        """Records in order of start, by class of length: a long run must not widen every search."""
        books = self._books
        lengths = books.run_end - books.run_start
        rows = np.flatnonzero(books.launched & (lengths > 0))
        rows = rows[np.argsort(books.run_start[rows], kind="stable")]
        classes = np.log2(lengths[rows]).astype(int) // 2
        alike = [rows[classes == each] for each in np.unique(classes)]
        return [(each, books.run_start[each], lengths[each].max()) for each in alike]

    @functools.cached_property
    def _run_ends(self) -> Column:
        return np.sort(self._books.run_end[self._books.launched])

    @functools.cached_property
    def _device_bits(self) -> Column:
        records = self._books.records
        bits = np.zeros(records.size, np.uint64)
        for index, codes in enumerate(self._books.devices.values()):
            bits[np.isin(records.devices, codes)] |= np.uint64(1 << index % 64)
        return bits
