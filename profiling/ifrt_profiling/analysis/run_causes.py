"""Why a request's executions ran for longer than usual: larger inputs, or too little CPU."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import attrs
import numpy as np

from ifrt_profiling.analysis.books import Books
from ifrt_profiling.analysis.causes import Causes
from ifrt_profiling.analysis.host_causes import overlaps
from ifrt_profiling.store.columns import NONE, Column, grouped
from ifrt_profiling.store.merged_steps import STEPS
from ifrt_py.extend import Shapes

_ENOUGH_RUNS = 5
_LARGER, _SLOWER, _LEAST_SHARE = 1.5, 1.5, 0.1
_STARVED_SHARE, _SATURATED = 0.25, 0.8
_LONGEST_RUNS = 16


@attrs.frozen
class RunCause:
    """One reason for which a request ran for longer than usual.

    Attributes:
        cause: `"larger inputs"`, `"starved of CPU"`, or `"slower than usual"` where the shapes were
            the same and nothing says why.
        ns: About how much time it added.
        run_ns: How long the execution took, or all of them if they were starved.
        usual_ns: How long the executable's runs take at the usual shapes, or at the same shapes.
        shape: For larger inputs, that of the argument which had grown the most.
        usual_shape: What that argument usually has.
        cores: For a starved process, how many it got on average.
    """

    cause: str
    ns: int
    run_ns: int
    executable: str = ""
    usual_ns: int | None = None
    shape: tuple[int, ...] | None = None
    usual_shape: tuple[int, ...] | None = None
    cores: float | None = None


class _Usual(NamedTuple):
    """An executable's runs. `by_shapes` has the median time for shapes that have run often."""

    shapes: Shapes
    ns: int
    by_shapes: dict[int, int]


class RunCauses:
    """Usual is the median of all that the books have, less first runs and failures."""

    def __init__(self, books: Books, causes: Causes) -> None:
        self._books, self._causes = books, causes
        self._known: dict[int, _Usual | None] = {}

    def of(self, request: int) -> list[RunCause]:
        """The longest first. What added under a tenth of the request's latency is left out."""
        rows, _ = self._books.rows_of(np.array([request]))
        rows = rows[self._is_comparable[rows]]
        rows = rows[np.argsort(-self._length(rows))[:_LONGEST_RUNS]]
        least = _LEAST_SHARE * self._books.latency[request]
        starved = self._starved(request)
        share = 0.0 if starved is None else starved.ns / starved.run_ns
        found = [each for row in rows.tolist() for each in self._of_run(row, share)]
        found = [each for each in (*found, starved) if each is not None and each.ns >= least]
        return sorted(found, key=lambda each: -each.ns)

    def _of_run(self, row: int, starved_share: float) -> Iterator[RunCause]:
        records, codes = self._books.records, self._books.codes
        if (usual := self._usual(int(records.executable[row]))) is None:
            return
        name, ns = codes[records.executable[row]], int(self._length(row))
        alike = usual.by_shapes.get(int(records.input_shapes[row]))
        own = int(ns * (1 - starved_share))
        if alike is not None and own > _SLOWER * alike:
            yield RunCause("slower than usual", own - alike, ns, name, alike)
        grown = _most_grown(codes[records.input_shapes[row]], usual.shapes)
        if grown is not None and (added := min(alike or own, own) - usual.ns) > 0:
            yield RunCause("larger inputs", added, ns, name, usual.ns, *grown)

    def _starved(self, request: int) -> RunCause | None:
        """A process whose own threads fill all its cores is busy, and not starved."""
        if not (events := self._books.looks.get(request)):
            return None
        stretches = self._causes.stretches(request, "running")
        seen = cpu = waited = 0.0
        for look in (look for event in events for look in event.looks):
            share = sum(share for _, share in overlaps(look, stretches))
            seen += share * look.duration_ns
            cpu, waited = cpu + share * look.process_cpu_ns, waited + share * look.process_wait_ns
        if waited <= _STARVED_SHARE * (cpu + waited) or cpu > _SATURATED * events[0].cores * seen:
            return None
        run_ns = sum(end - start for start, end in stretches)
        # A thread or two that wait a moment, beside a GPU that works, hold nothing up for long.
        lost = min(seen * waited / (cpu + waited), waited)
        return RunCause("starved of CPU", int(lost), run_ns, cores=round(cpu / seen, 2))

    def _usual(self, executable: int) -> _Usual | None:
        if executable not in self._known:
            records, codes = self._books.records, self._books.codes
            rows = np.flatnonzero((records.executable == executable) & self._is_comparable)
            self._known[executable] = None
            if len(rows) >= _ENOUGH_RUNS:
                groups = {c: rows[p] for c, p in grouped(records.input_shapes[rows]).items()}
                by_size = sorted(groups, key=lambda code: sum(map(math.prod, codes[code])))
                middle = np.searchsorted(
                    np.cumsum([len(groups[c]) for c in by_size]), len(rows) / 2
                )
                by_shapes = {
                    code: self._median(own)
                    for code, own in groups.items()
                    if len(own) >= _ENOUGH_RUNS
                }
                ns = by_shapes.get(by_size[middle]) or self._median(rows)
                self._known[executable] = _Usual(codes[by_size[middle]], ns, by_shapes)
        return self._known[executable]

    def _length(self, rows: Column | int) -> Column:
        length: Column = self._books.run_end[rows] - self._books.run_start[rows]
        return length

    def _median(self, rows: Column) -> int:
        return int(np.median(self._length(rows)))

    @functools.cached_property
    def _is_comparable(self) -> Column:
        """A record of a stream's steps stands for any number of runs."""
        books, records = self._books, self._books.records
        found: Column = books.launched & ~records.first_run & (records.error == NONE)
        found &= ~records.is_open
        found[
            [r for r in books.store.detailed_rows() if STEPS in books.store.detail(r).counters]
        ] = 0
        return found


def _most_grown(shapes: Shapes, usual: Shapes) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The argument that is the largest for its usual size, if that is by enough to matter."""
    if len(shapes) != len(usual) or not shapes:
        return None
    ratios = [math.prod(a) / max(math.prod(b), 1) for a, b in zip(shapes, usual, strict=True)]
    index = ratios.index(max(ratios))
    return (shapes[index], usual[index]) if ratios[index] >= _LARGER else None
