"""A request's ops, added up by name and line, beside what is usual for the same work."""

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from ifrt_profiling.analysis.books import Books
from ifrt_profiling.analysis.op_totals import scope_of
from ifrt_py import Op
from ifrt_py.extend import Shapes

MAX_REFERENCES = 64
_SLOWER, _LEAST_NS, _LEAST_SHARE = 1.5, 20_000, 0.05

_Name: TypeAlias = tuple[str, str, str]  # source, location and scope
_Work: TypeAlias = tuple[str, Shapes]  # an executable, and the shapes of its inputs
_Sample: TypeAlias = tuple[_Work, tuple[Op, ...]]  # with the ops of one run


@attrs.frozen
class OpTotal:
    """All of a request's ops with one name and line.

    Attributes:
        source: The name, under its named scopes.
        location: The `file:line`, or "".
        scope: Those scopes alone.
        count: How often it ran.
        ns: For how long. In a batch that is the whole batch's time.
        usual_ns: The median of other requests' runs of the executable at the same shapes, or None.
    """

    source: str
    location: str
    scope: str
    count: int
    ns: int
    usual_ns: int | None


class RequestOps:
    """Only a request's own executions count, never those of another with its key."""

    def __init__(self, books: Books) -> None:
        self._books = books
        self._known: dict[int, dict[_Name, tuple[int, int]]] = {}

    def totals(self, request: int) -> list[OpTotal]:
        """The costliest first."""
        rows, _ = self._books.rows_of(np.array([request]))
        own = _distinct(self._samples(rows.tolist()))
        counts, times, usual = (collections.Counter[_Name]() for _ in range(3))
        has_references, mine = True, {id(ops) for _, ops in own}
        for work, ops in own:
            others = [other for other in self._references[work] if id(other) not in mine]
            has_references &= bool(others)
            references = list(map(self._by_name, others))
            for name, (count, time) in self._by_name(ops).items():
                theirs = sorted([each[name][1] if name in each else 0 for each in references])
                counts[name] += count
                times[name] += time
                usual[name] += theirs[(len(theirs) - 1) // 2] if theirs else 0
        return [
            OpTotal(*name, counts[name], time, usual[name] if has_references else None)
            for name, time in times.most_common()
        ]

    def _samples(self, rows: Iterable[int]) -> Iterator[_Sample]:
        store, codes = self._books.store, self._books.codes
        for row in rows:
            for ops in store.detail(row).samples:
                yield (
                    (codes[store.records.executable[row]], codes[store.records.input_shapes[row]]),
                    ops,
                )

    @functools.cached_property
    def _references(self) -> dict[_Work, list[tuple[Op, ...]]]:
        store, found = self._books.store, collections.defaultdict(list)
        others = [((r.executable, r.input_shapes), ops) for r, ops in store.other_samples]
        for work, ops in _distinct([*self._samples(store.detailed_rows()), *others]):
            found[work].append(ops)
        return {name: own[:: -(-len(own) // MAX_REFERENCES)] for name, own in found.items()}

    def _by_name(self, ops: Sequence[Op]) -> dict[_Name, tuple[int, int]]:
        if id(ops) not in self._known:
            groups = collections.defaultdict(list)
            for op in ops:
                groups[op.source, op.location].append(op)
            self._known[id(ops)] = {
                (*name, scope_of(same[0])): (len(same), sum(op.self_ns for op in same))
                for name, same in groups.items()
            }
        return self._known[id(ops)]


def slower_than_usual(totals: Sequence[OpTotal]) -> list[OpTotal]:
    """Those that are so by enough to matter, the greatest excess first."""
    least = max(_LEAST_NS, _LEAST_SHARE * sum(op.ns for op in totals))
    slow = [
        op
        for op in totals
        if op.usual_ns is not None and op.ns > max(_SLOWER * op.usual_ns, op.usual_ns + least)
    ]
    return sorted(slow, key=lambda op: (op.usual_ns or 0) - op.ns)


def _distinct(samples: Iterable[_Sample]) -> list[_Sample]:
    """One for each execution that has ops. The members of a batch share theirs."""
    return list({id(ops): (work, ops) for work, ops in samples if ops}.values())
