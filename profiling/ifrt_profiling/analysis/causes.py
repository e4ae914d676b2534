"""Splits requests' latencies by cause, and finds who had the device meanwhile."""

import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ifrt_profiling.analysis.books import Books, RequestSummary
from ifrt_profiling.analysis.placement import Placement
from ifrt_profiling.store.columns import NONE, Column, firsts, grouped, ranges, totals
from ifrt_py import PROFILING_KEY

# A moment that has several causes counts for the last of them here.
CAUSES = ("host", "unrecorded", "nested", "waiting", "wire", "compile", "running")
USUAL_CAUSES = ("host", "waiting", "compile", "running")
"""These are listed even where they took no time."""
_HOST, _UNRECORDED, _NESTED, _WAITING, _WIRE, _COMPILE, _RUNNING = range(len(CAUSES))
_HELD = len(CAUSES)  # no cause of its own, but a mark on the waiting that came before a launch

Rivalry: TypeAlias = Literal["same process", "other processes", "prefills"]
_Runs: TypeAlias = dict[int, list[tuple[Column, Column, int]]]

_USUAL_DISPATCH_NS = 1_000_000
_WAKE_UP_NS = 2_000_000
_AT_ONCE = 20_000  # requests, for the memory
_KEPT_RUNS = 8


class Spans(NamedTuple):
    """Stretches of time with one cause each. `position` says of which of the requests."""

    position: Column
    start: Column
    end: Column
    cause: Column
    is_held: Column

    def where(self, chosen: Column) -> "Spans":
        return Spans(*(each[chosen] for each in self))


class Holders(NamedTuple):
    """For each `position` among the requests, the others that had the device, longest first.

    `waiting_ns` is the part of `ns` in which the request waited, and did not run beside them.
    """

    position: Column
    request: Column
    ns: Column
    waiting_ns: Column

    def in_order(self) -> "Holders":
        order = np.lexsort((-self.ns, self.position))
        return Holders(*(each[order[self.ns[order] > 0]] for each in self))

    def while_waiting(self) -> "Holders":
        return self._replace(ns=self.waiting_ns).in_order()

    def while_running(self) -> "Holders":
        return self._replace(ns=self.ns - self.waiting_ns, waiting_ns=0 * self.ns).in_order()


class Causes:
    """Answers for many requests at once, so that the report and `explain` share one method."""

    def __init__(self, books: Books) -> None:
        self._books, self.placement = books, Placement(books.store)
        self._thinned_runs: dict[int, _Runs] = {}

    def parts(self, requests: Column) -> Column:
        """For each request, its nanoseconds of each of `CAUSES`. They add up to its latency."""
        found = np.zeros((len(requests), len(CAUSES)), np.int64)
        for first in range(0, len(requests), _AT_ONCE):
            spans = self._spans(requests[first : first + _AT_ONCE])
            np.add.at(found, (first + spans.position, spans.cause), spans.end - spans.start)
        return found

    def summaries(self, requests: Column) -> list[RequestSummary]:
        """Each has its parts, the longest first. A rare part is left out if it is zero."""
        found = []
        for request, times in zip(requests.tolist(), self.parts(requests).tolist(), strict=True):
            pairs = sorted(zip(CAUSES, times, strict=True), key=lambda pair: -pair[1])
            parts = {cause: ns for cause, ns in pairs if ns or cause in USUAL_CAUSES}
            found.append(self._books.summary(request, parts))
        return found

    def spans(self, requests: Column, cause: str) -> Spans:
        """The stretches of the requests' time that have that cause, in order."""
        spans = self._spans(requests)
        return spans.where(spans.cause == CAUSES.index(cause))

    def held(self, requests: Column) -> Column:
        """For each request, how much of its waiting came before a launch, as in a queue."""
        spans = self._spans(requests)
        return totals(spans.position, (spans.end - spans.start) * spans.is_held, len(requests))

    def stretches(self, request: int, cause: str) -> list[tuple[int, int]]:
        """When each stretch of a request's time with that cause began and ended, in order."""
        spans = self.spans(np.array([request]), cause)
        return list(zip(spans.start.tolist(), spans.end.tolist(), strict=True))

    def effort(self, requests: Column, rivalry: Rivalry) -> Column:
        """For each request, how many runs `holders` would have to look at."""
        spans, counts = self._contested(requests, rivalry), np.zeros(len(requests), np.int64)
        for _, which, low, high in self._near(requests, spans, rivalry):
            np.add.at(counts, spans.position[which], high - low)
        return counts

    def holders(self, requests: Column, by: str, rivalry: Rivalry, thinning: int = 1) -> Holders:
        """Who used a request's devices, other than its own batches.

        Requests with one key, and one value for the option `by`, are added up under the one that
        was most in the way. So is the work of one executable that has no key.

        Args:
            rivalry: `"same process"` is the work that its own writer saw while it waited or ran.
                `"other processes"` is other writers' work on the same physical device while it ran.
                `"prefills"` are the prompts that were read while it waited for a later token.
            thinning: Look only at the longest runs, one in about this many. That is quicker.
        """
        books, spans = self._books, self._contested(requests, rivalry)
        found = [(np.zeros(0, np.int64), np.zeros(0, np.int64))]
        for sorted_rows, which, low, high in self._near(requests, spans, rivalry, thinning):
            places, span = ranges(low, high)
            found.append((sorted_rows[places], which[span]))
        rows, span = map(np.concatenate, zip(*found, strict=True))
        ends, starts = (
            (books.run_end[rows], spans.end[span]),
            (books.run_start[rows], spans.start[span]),
        )
        overlap, position = np.minimum(*ends) - np.maximum(*starts), spans.position[span]
        counts = (overlap > 0) & self._are_rivals(requests, position, rows, rivalry)
        counts &= books.generations.is_prefill[rows] | (rivalry != "prefills")
        rows, span, position, overlap = (each[counts] for each in (rows, span, position, overlap))

        ns = overlap * (books.billed[rows] / (books.run_end[rows] - books.run_start[rows]))
        # That is at each run's mean rate, so together they could claim more time than there was.
        claimed = np.bincount(span, ns, len(spans.start))
        ns *= np.minimum((spans.end - spans.start) / np.maximum(claimed, 1), 1)[span]

        holder = books.owner[rows]
        names = books.option(PROFILING_KEY)[holder]
        names = np.where(names == NONE, NONE - 2 - books.executable[holder], names)
        keys = (holder, books.writer[holder], books.option(by)[holder], names, position)
        order = np.lexsort(keys)
        group = np.cumsum(firsts(*(key[order] for key in keys[1:]))) - 1
        times = ns[order], (ns * (spans.cause[span] == _WAITING))[order]
        members = np.flatnonzero(firsts(group, holder[order]))
        own = (-np.add.reduceat(each, members) for each in times)
        ranked = members[np.lexsort((*own, group[members]))]
        chosen = order[ranked[firsts(group[ranked])]]
        sums = (np.bincount(group, each).astype(np.int64) for each in times)
        return Holders(position[chosen], holder[chosen], *sums).in_order()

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
        held, waits = self._waits(rows)
        claims = {
            _HOST: (everyone, start, end),
            _UNRECORDED: (everyone, start, np.where(books.missing[requests], end, start)),
            _NESTED: (outer, books.start[inner], books.start[inner] + books.latency[inner]),
            _WAITING: (positions, *waits),
            _WIRE: books.on_wire(requests),
            _COMPILE: tuple(np.array(compiles, np.int64).reshape(-1, 3).T),
            _RUNNING: (positions, books.run_start[rows], books.run_end[rows]),
            _HELD: (positions, *held),
        }
        claims = {kind: _not_empty(*claim) for kind, claim in claims.items()}
        # Each claim is an edge up and an edge down; the running sums say which are open.
        position = np.concatenate([np.tile(claim[0], 2) for claim in claims.values()])
        times = np.concatenate([edge for claim in claims.values() for edge in claim[1:]])
        times = np.clip(times, start[position], end[position])
        kinds = np.repeat(list(claims), [2 * len(claim[0]) for claim in claims.values()])
        steps = np.concatenate([np.repeat([1, -1], len(claim[0])) for claim in claims.values()])
        order = np.lexsort((times, position))
        position, times, kinds, steps = (each[order] for each in (position, times, kinds, steps))
        is_open = {kind: np.cumsum(steps * (kinds == kind)) > 0 for kind in claims}
        is_held = is_open.pop(_HELD) & ~is_open[_WAITING]
        is_open[_WAITING] |= is_held
        cause = np.zeros(len(times), np.int64)
        for kind, where in is_open.items():
            cause[where] = kind
        is_held &= cause == _WAITING
        real = np.flatnonzero((position[1:] == position[:-1]) & (times[1:] > times[:-1]))
        return Spans(position[real], times[real], times[real + 1], cause[real], is_held[real])

    def _contested(self, requests: Column, rivalry: Rivalry) -> Spans:
        """The spans in which such rivals matter."""
        if rivalry == "other processes" and not self.placement.neighbours:
            requests = requests[:0]
        spans = self._spans(requests)
        if rivalry == "same process":
            return spans.where(np.isin(spans.cause, (_WAITING, _RUNNING)))
        if rivalry == "other processes":
            return spans.where(spans.cause == _RUNNING)
        # The host's time counts too: a prefill that runs inside its launch holds the next one back.
        made, own = self._books.generations, requests[spans.position]
        inside = (spans.start >= made.first_token[own]) & (spans.end <= made.last_token[own])
        return spans.where(inside & np.isin(spans.cause, (_HOST, _WAITING)))

    def _waits(self, rows: Column) -> tuple[tuple[Column, Column], tuple[Column, Column]]:
        """When each record's wait before its launch began and ended, and its wait after it."""
        books, records = self._books, self._books.records
        start, queue = records.start_ns[rows], records.queue_ns[rows]
        held = np.minimum(records.held_ns[rows], queue)
        # Old files do not say. There, all the wait of a queued request is taken to come first.
        held = np.where((held == 0) & (records.id[rows] != records.execution_id[rows]), queue, held)
        launched = start + held + self._launch_ns(rows, start + held)
        return (start, start + held), (
            np.minimum(launched, books.run_start[rows]),
            books.run_start[rows],
        )

    def _launch_ns(self, rows: Column, began: Column) -> Column:
        """A long launch that returned just as another run ended was waiting for it.

        XLA blocks a launch while 32 calls are in flight, and some with callbacks behind any work.
        """
        records = self._books.records
        dispatch = records.dispatch_ns[rows]
        long = np.flatnonzero(dispatch > _USUAL_DISPATCH_NS)
        for writer, places in grouped(records.writer[rows[long]]).items():
            own = long[places]
            returned = began[own] + dispatch[own]
            before = np.searchsorted(self._run_ends[writer], [returned - _WAKE_UP_NS, returned])
            dispatch[own[before[1] > before[0]]] = _USUAL_DISPATCH_NS // 10
        return dispatch

    def _near(
        self, requests: Column, spans: Spans, rivalry: Rivalry, thinning: int = 1
    ) -> Iterator[tuple[Column, Column, Column, Column]]:
        """Sorted records, some spans, and for each span a range with all that overlap it."""
        neighbours = self.placement.neighbours
        for writer, which in grouped(self._books.writer[requests[spans.position]]).items():
            start, end = spans.start[which], spans.end[which]
            for other in neighbours.get(writer, ()) if rivalry == "other processes" else [writer]:
                for rows, starts, longest in self._runs(thinning).get(other, ()):
                    yield (
                        rows,
                        which,
                        starts.searchsorted(start - longest),
                        starts.searchsorted(end),
                    )

    def _are_rivals(
        self, requests: Column, position: Column, rows: Column, rivalry: Rivalry
    ) -> Column:
        books, (own_rows, own_position) = self._books, self._books.rows_of(requests)
        placement = self.placement
        bits = placement.physical_bits if rivalry == "other processes" else placement.label_bits
        wanted = np.zeros(len(requests), np.uint64)
        np.bitwise_or.at(wanted, own_position, bits[own_rows])
        rivals: Column = (wanted[position] & bits[rows]) != 0
        rivals &= books.owner[rows] != requests[position]
        if len(shared := np.flatnonzero(rivals & (books.records.batch_size[rows] > 1))):
            # The members of a batch agree on its number and its start, to the nanosecond.
            batches = books.records.execution_id * 1_000_003 + books.run_start
            own = batches[own_rows] * 1_000_003 + own_position
            rivals[shared] = ~np.isin(batches[rows[shared]] * 1_000_003 + position[shared], own)
        return rivals

    def _runs(self, thinning: int) -> _Runs:
        """Each writer's records in order of start.

        They are in classes by length, so that one long run does not widen every search.
        """
        if thinning in self._thinned_runs:
            return self._thinned_runs[thinning]
        books, found = self._books, self._thinned_runs.setdefault(thinning, {})
        lengths = books.run_end - books.run_start
        for writer, rows in grouped(books.records.writer).items():
            rows = rows[books.launched[rows] & (lengths[rows] > 0)]
            rows = rows[np.argsort(books.run_start[rows], kind="stable")]
            if thinning > 1:
                rows = rows[_longest_of_each(lengths[rows], _KEPT_RUNS * thinning)]
            classes = np.log2(lengths[rows]).astype(np.int8) // 2
            alike = [rows[places] for places in grouped(classes).values()]
            found[writer] = [(each, books.run_start[each], lengths[each].max()) for each in alike]
        return found

    @functools.cached_property
    def _run_ends(self) -> dict[int, Column]:
        books = self._books
        of_writers = grouped(books.records.writer).items()
        return {
            each: np.sort(books.run_end[rows[books.launched[rows]]]) for each, rows in of_writers
        }


def _not_empty(position: Column, start: Column, end: Column) -> tuple[Column, Column, Column]:
    """Most requests lack most causes, and leaving those claims out makes the sorting quick."""
    is_real = end > start
    return position[is_real], start[is_real], end[is_real]


def _longest_of_each(lengths: Column, size: int) -> Column:
    """The places of the longest few in each row of `size` runs, in order."""
    rows = np.pad(lengths, (0, -len(lengths) % size)).reshape(-1, size)
    longest = np.argpartition(-rows, _KEPT_RUNS)[:, :_KEPT_RUNS]
    places = np.sort((longest + size * np.arange(len(rows))[:, None]).ravel())
    return places[places < len(lengths)]
