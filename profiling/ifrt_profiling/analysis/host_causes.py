"""Splits a request's time on the host by cause, from the watcher's looks at it."""

import bisect
import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np

from ifrt_profiling.analysis.books import Books
from ifrt_profiling.analysis.causes import Causes
from ifrt_profiling.store.schema import Look
from ifrt_profiling.text import ROUTE
from ifrt_py import PROFILING_KEY, CustomOptions, OptionValue

UNSEEN = "unseen"
_OF_ANOTHER = ("waiting for the GIL", "blocked event loop")
_AT_ANY_LINE = ("garbage collection", "waiting for a core")
_MAX_OTHERS = 32

_Stretch: TypeAlias = tuple[int, int]


@attrs.frozen
class HostCause:
    """One part of a request's time on the host.

    Attributes:
        cause: `"computing"`, `"blocked"`, `"awaiting"`, `"garbage collection"`,
            `"waiting for a core"`, `"waiting for the GIL"`, `"blocked event loop"`, or `"unseen"`
            for the time in which nothing looked.
        location: The line to look at, as `app.py:31`, or "". For the GIL and the event loop, it is
            the line that held them.
        waited_at: For those two, the request's own line.
        inside: The library's function that the request's own line had called, or "".
        blocker: The options of the request that held the GIL or the loop, if that is known.
        after: The executable that the request had run last, or None.
        before: The one that it ran next, or None.
    """

    cause: str
    ns: int
    location: str = ""
    waited_at: str = ""
    inside: str = ""
    blocker: CustomOptions | None = None
    after: str | None = None
    before: str | None = None

    @property
    def blocker_key(self) -> OptionValue | None:
        return None if self.blocker is None else self.blocker.get(PROFILING_KEY)


class _Piece(NamedTuple):
    """The part of a look that has one cause, and lies in one stretch of host time."""

    ns: int
    start_ns: int
    cause: str
    look: Look


def overlaps(look: Look, stretches: Sequence[_Stretch]) -> Iterator[tuple[int, float]]:
    """For each sorted stretch that a look touches: from when, and with what share of the look."""
    end = look.start_ns + look.duration_ns
    for index in range(bisect.bisect(stretches, look.start_ns, key=lambda s: s[1]), len(stretches)):
        if (start := max(stretches[index][0], look.start_ns)) >= end:
            break
        yield start, (min(stretches[index][1], end) - start) / look.duration_ns


def host_causes(books: Books, causes: Causes, request: int, part: str = "host") -> list[HostCause]:
    """What the host did for the request during that part, the longest first. They add up to it."""
    stretches = causes.stretches(request, part)
    groups = collections.defaultdict[object, list[_Piece]](list)
    unseen = sum(end - start for start, end in stretches)
    for look in (look for event in books.looks.get(request, ()) for look in event.looks):
        for start, share in overlaps(look, stretches):
            for cause, ns in look.times.items():
                if (ns := min(int(ns * share), unseen)) > 0:
                    groups[_group_of(cause, look)].append(_Piece(ns, start, cause, look))
                    unseen -= ns
    found = list(_summed(books, request, list(groups.values()))) if groups else []
    return sorted(found + [HostCause(UNSEEN, unseen)] * (unseen > 0), key=lambda each: -each.ns)


def usual_cause(books: Books, causes: Causes, request: int) -> HostCause | None:
    """The longest cause among the other requests of its route that were looked at."""
    routes, sums = books.option(ROUTE), collections.Counter[HostCause]()
    others = [each for each in books.looks if routes[each] == routes[request] and each != request]
    for other in others[:_MAX_OTHERS]:
        for each in host_causes(books, causes, other)[:1]:
            if each.cause != UNSEEN:
                sums[HostCause(each.cause, 0, each.location)] += 1
    best = sums.most_common(1)
    return best[0][0] if best and 2 * best[0][1] > len(others[:_MAX_OTHERS]) else None


def _group_of(cause: str, look: Look) -> object:
    if cause in _OF_ANOTHER:  # a loop that computes is at several lines in turn
        return cause, look.blocker_id, look.blocker_location.partition(":")[0]
    return cause if cause in _AT_ANY_LINE else (cause, look.location)


def _summed(books: Books, request: int, groups: Sequence[list[_Piece]]) -> Iterator[HostCause]:
    """A group goes by the line, and the place among the executions, with most of its time."""
    rows, _ = books.rows_of(np.array([request]))
    rows = rows[books.launched[rows]]
    rows = rows[np.argsort(books.run_start[rows])]
    names = [None, *books.codes.decode(books.records.executable[rows]), None]
    ids = [pieces[0].look.blocker_id for pieces in groups if pieces[0].cause in _OF_ANOTHER]
    blockers = books.with_ids(ids) if any(ids) else {}
    for pieces in groups:
        cause, lines = pieces[0].cause, collections.Counter[str]()
        is_others = cause in _OF_ANOTHER
        located = [(p.look.blocker_location if is_others else p.look.location, p) for p in pieces]
        for line, piece in located:
            lines[line] += piece.ns
        location = max(lines, key=lambda line: (bool(line), lines[line]))
        _, start, _, look = max((p for line, p in located if line == location), key=lambda p: p.ns)
        blocker = blockers.get(look.blocker_id) if is_others else None
        launched = int(np.searchsorted(books.run_start[rows], start, "right"))
        yield HostCause(
            cause=cause,
            ns=lines.total(),
            location=location,
            waited_at=look.location if is_others else "",
            inside="" if cause == "garbage collection" else look.inside,
            blocker=None if blocker is None else books.store.options[books.options[blocker]],
            after=names[launched],
            before=names[launched + 1],
        )
