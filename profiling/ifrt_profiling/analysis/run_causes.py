"""Why a request's executions ran for longer than usual: its inputs, the CPU or the GIL."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import attrs
import numpy as np

from ifrt_profiling.analysis.books import Books
from ifrt_profiling.analysis.causes import Causes
from ifrt_profiling.analysis.host_causes import HostCause, host_causes, overlaps
from ifrt_profiling.store.columns import NONE, Column, firsts, grouped
from ifrt_profiling.store.merged_steps import STEPS
from ifrt_profiling.store.store import Store
from ifrt_profiling.text import GENERATED_COUNTER, ROUTE
from ifrt_py.extend import Shapes

_ENOUGH_RUNS = 5
_LARGER, _SLOWER, _LEAST_SHARE = 1.5, 1.5, 0.1
_STARVED_SHARE, _SATURATED = 0.25, 0.8
_LONGEST_RUNS = 16


@attrs.frozen
class RunCause:
    """One reason for which a request ran for longer than usual.

    Attributes:
        cause: `"larger inputs"`, `"longer output"`, `"starved of CPU"`, `"waiting for the GIL"`,
            or `"slower than usual"` where the shapes were the same and nothing says why.
        ns: About how much time it added.
        run_ns: How long the execution took, or all of them for the CPU and the GIL.
        usual_ns: How long the executable's runs take at the usual shapes, or at the same shapes.
        shape: For larger inputs, that of the argument which had grown the most. For a longer
            output, its number of tokens.
        usual_shape: What that argument usually has.
        cores: For a starved process, how many it got on average.
        wait: For the GIL, which request and line held it the longest.
    """

    cause: str
    ns: int
    run_ns: int
    executable: str = ""
    usual_ns: int | None = None
    shape: tuple[int, ...] | None = None
    usual_shape: tuple[int, ...] | None = None
    cores: float | None = None
    wait: HostCause | None = None


class _Usual(NamedTuple):
    """The shapes of the median request's largest run of an executable, and its time."""

    shapes: Shapes
    ns: int


class RunCauses:
    """Usual is the median of all that the books have, less first runs and failures."""

    def __init__(self, books: Books, causes: Causes) -> None:
        self._books, self._causes = books, causes
        self._rows, self._alike = (
            functools.cache(self._find_rows),
            functools.cache(self._find_alike),
        )
        self._usual = functools.cache(self._find_usual)

    def of(self, request: int) -> list[RunCause]:
        """The longest first. What added under a tenth of the request's latency is left out."""
        rows, _ = self._books.rows_of(np.array([request]))
        rows = rows[self._is_comparable[rows]]
        rows = rows[np.argsort(-self._length(rows))[:_LONGEST_RUNS]]
        least = _LEAST_SHARE * self._books.latency[request]
        starved = self._starved(request)
        share = 0.0 if starved is None else starved.ns / starved.run_ns
        found = [each for row in rows.tolist() for each in self._of_run(row, share)]
        if held := self._without_gil(request, sum(each.ns for each in found)):
            share += held.ns / held.run_ns
            found = [held, *(each for row in rows.tolist() for each in self._of_run(row, share))]
        found = [each for each in (*found, starved) if each is not None and each.ns >= least]
        return sorted(found, key=lambda each: -each.ns)

    def _of_run(self, row: int, lost_share: float) -> Iterator[RunCause]:
        """`lost_share` of its time has another cause already."""
        books, records, codes = self._books, self._books.records, self._books.codes
        executable, shapes = int(records.executable[row]), int(records.input_shapes[row])
        name, ns = codes[executable], int(self._length(row))
        own, alike = int(ns * (1 - lost_share)), self._alike(executable).get(shapes)
        if (tokens := self._tokens.get(row)) and (longer := self._longer(row, own, tokens)):
            yield attrs.evolve(longer, run_ns=ns)
            return
        if alike is not None and own > _SLOWER * alike:
            yield RunCause("slower than usual", own - alike, ns, name, alike)
        route = int(books.option(ROUTE)[books.owner[row]])
        if (usual := self._usual(executable, route) or self._usual(executable, None)) is not None:
            grown = _most_grown(codes[shapes], usual.shapes)
            if grown is not None and (added := min(alike or own, own) - usual.ns) > 0:
                yield RunCause("larger inputs", added, ns, name, usual.ns, *grown)

    def _longer(self, row: int, ns: int, tokens: int) -> RunCause | None:
        executable = int(self._books.records.executable[row])
        rows = [each for each in self._rows(executable).tolist() if each in self._tokens]
        usual = int(np.median([self._tokens[each] for each in rows]))
        if len(rows) < _ENOUGH_RUNS or tokens < _LARGER * usual:
            return None
        name, usual_ns = self._books.codes[executable], self._median(np.array(rows))
        added = min(ns, usual_ns * tokens // usual) - usual_ns
        return RunCause("longer output", added, ns, name, usual_ns, (tokens,), (usual,))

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

    def _without_gil(self, request: int, excess_ns: int) -> RunCause | None:
        """PyTorch needs the GIL after each op, and ONNX Runtime to return. A device needs none.

        So a wait counts only as far as the runs took longer than usual.
        """
        if not excess_ns or request not in self._books.looks:
            return None
        during = host_causes(self._books, self._causes, request, "running")
        if not (waits := [each for each in during if each.cause == "waiting for the GIL"]):
            return None
        ns, run_ns = min(sum(each.ns for each in waits), excess_ns), sum(each.ns for each in during)
        wait = attrs.evolve(waits[0], after=None, before=None)
        return RunCause(wait.cause, ns, run_ns, wait=wait)

    def _find_rows(self, executable: int) -> Column:
        return np.flatnonzero((self._books.records.executable == executable) & self._is_comparable)

    def _find_alike(self, executable: int) -> dict[int, int]:
        """The median time at each set of shapes that has run often."""
        rows = self._rows(executable)
        groups = grouped(self._books.records.input_shapes[rows]).items()
        return {code: self._median(rows[own]) for code, own in groups if len(own) >= _ENOUGH_RUNS}

    def _find_usual(self, executable: int, route: int | None) -> _Usual | None:
        """Each request counts with its largest run, as many run one model on small and large."""
        books, rows = self._books, self._rows(executable)
        if route is not None:
            rows = rows[books.option(ROUTE)[books.owner[rows]] == route]
        codes, inverse = np.unique(books.records.input_shapes[rows], return_inverse=True)
        sizes = np.array([sum(map(math.prod, books.codes[code])) for code in codes], float)[inverse]
        order = np.lexsort((-sizes, books.owner[rows]))
        largest = order[firsts(books.owner[rows][order])]
        if len(largest) < _ENOUGH_RUNS:
            return None
        rows = rows[largest[np.argsort(sizes[largest], kind="stable")]]
        shapes = int(books.records.input_shapes[rows[(len(rows) - 1) // 2]])
        return _Usual(
            books.codes[shapes], self._alike(executable).get(shapes) or self._median(rows)
        )

    @functools.cached_property
    def _tokens(self) -> dict[int, int]:
        store = self._books.store
        return generated_tokens(store, store.detailed_rows())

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


def generated_tokens(store: Store, rows: Iterable[int]) -> dict[int, int]:
    """For each of these records that is of a `generate`, the length of what it made."""
    counts = ((row, store.detail(row).counters.get(GENERATED_COUNTER)) for row in rows)
    return {row: count for row, count in counts if type(count) is int and count > 0}


def _most_grown(shapes: Shapes, usual: Shapes) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The argument that is the largest for its usual size, if that is by enough to matter."""
    if len(shapes) != len(usual) or not shapes:
        return None
    ratios = [math.prod(a) / max(math.prod(b), 1) for a, b in zip(shapes, usual, strict=True)]
    index = ratios.index(max(ratios))
    return (shapes[index], usual[index]) if ratios[index] >= _LARGER else None
