"""Finds the moments at which something changed within one period.

Many series are searched for a step. Each moment that one suggests is kept only if a comparison of
the requests on its two sides finds a change.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ifrt_profiling.analysis.changes.comparison import TOLERANCE, Diff, compare
from ifrt_profiling.analysis.changes.noise import without_stalls
from ifrt_profiling.analysis.changes.parts import times_by_part
from ifrt_profiling.analysis.changes.period import SCOPES, SIZE_CLASSES, Period
from ifrt_profiling.analysis.changes.series import SHORTEST, Cut, Series
from ifrt_profiling.store.columns import NONE, Column, commonest
from ifrt_profiling.store.schema import NO_END_NS
from ifrt_profiling.text import clock_text

MAX_STEPS = 8

_EXECUTABLES, _VALUES = 16, 8  # that have series of their own
_BACKLOG_RATIO = 2.0


class Step(NamedTuple):
    """`change` compares the requests since the step before with those up to the next."""

    at_ns: int
    change: Diff

    def text(self) -> str:
        change, sentences = self.change, self.change.sentences()
        moved = [text for name, text in sentences.items() if change.moves[name] != "held"]
        causes = [cause.text for cause in change.causes[:1]]
        return " ".join([f"At {clock_text(self.at_ns)} it got {change.verdict}.", *causes, *moved])


class Steps(NamedTuple):
    """In order of time. `has_more` says that the search stopped at `MAX_STEPS`."""

    found: list[Step]
    has_more: bool

    def sentences(self) -> list[str]:
        more = f"The search stopped at {MAX_STEPS} steps. Choose a shorter period to find others."
        return [step.text() for step in self.found] + [more] * self.has_more


def steps(period: Period, tolerance: float = TOLERANCE) -> Steps:
    if len(period.requests) < 2 * SHORTEST:
        return Steps([], False)
    cuts, has_more = _cuts(period)

    @functools.cache
    def change(since_ns: int, at_ns: int, until_ns: int) -> Diff:
        sides = period.between(since_ns, at_ns), period.between(at_ns, until_ns)
        return compare(*sides, tolerance)

    while True:
        edges = [0, *(cut.at_ns for cut in cuts), NO_END_NS]
        changes = [change(*edges[n : n + 3]) for n in range(len(cuts))]
        if not (idle := [cut for n, cut in enumerate(cuts) if not _is_step(changes, n)]):
            found = [Step(each.after.first_ns, each) for each in changes]
            return Steps(found, has_more and bool(found))
        cuts.remove(min(idle))


def _is_step(changes: Sequence[Diff], index: int) -> bool:
    """Waiting with no other cause must be large, and not the backlog of the step before."""
    own = changes[index]
    if own.verdict not in ("worse", "better"):
        return False
    is_backlog = all(cause.kind == "waiting" and not cause.is_same_work for cause in own.causes)
    if not is_backlog:
        return True
    means = sorted((own.before.latency_mean_ns, own.after.latency_mean_ns))
    goes_on = index > 0 and changes[index - 1].verdict == own.verdict
    return not goes_on and means[1] >= _BACKLOG_RATIO * means[0]


def _cuts(period: Period) -> tuple[list[Cut], bool]:
    """Cuts where the strongest step is, again and again.

    A cause shows a step sooner and more sharply than the latency that follows from it, so the
    causes' series are searched first.
    """
    tiers = list(_causes(period)), list(_effects(period))

    @functools.cache
    def best(since_ns: int, until_ns: int) -> Cut | None:
        for tier in tiers:
            if found := list(filter(None, (each.cut(since_ns, until_ns) for each in tier))):
                return max(found)
        return None

    cuts: list[Cut] = []
    while True:
        edges = [0, *(cut.at_ns for cut in cuts), NO_END_NS]
        found = list(filter(None, map(best, edges, edges[1:])))
        if not found or len(cuts) == MAX_STEPS:
            return cuts, bool(found)
        cuts = sorted([*cuts, max(found)], key=lambda cut: cut.at_ns)


def _causes(period: Period) -> Iterator[Series]:
    requests, examined, runs = period.requests, period.examined, period.runs
    if (gaps := without_stalls(requests["gap"])).any():
        yield Series(requests["start"], gaps / gaps.mean(), "gaps")
    yield Series(requests["start"], requests["failure"] != NONE, "events")
    if not len(examined):
        return
    start, floor = examined["start"], np.median(examined["own"]) / 10 + 1
    parts = {part: ns for part, ns in times_by_part(examined) if part != "waiting"}
    for ns in parts.values():
        yield Series(start, ns > floor, "events")
        if (ns > floor).mean() > 0.25:
            yield Series(start, without_stalls(np.log(ns + floor)))
    times = runs["ns"] / runs["count"] + 1
    usual = _means(np.log(times), runs["executable"].astype(np.int64) << 32 | runs["size"])
    for code in commonest(runs["executable"], _EXECUTABLES, runs["ns"]):
        own = runs["executable"] == code
        yield Series(runs["start"][own], usual[own])
        yield Series(runs["start"][own], without_stalls(np.log(times[own]) - usual[own]))
    sizes = runs["size"] * (math.log(2) / SIZE_CLASSES)
    yield Series(runs["start"], sizes - _means(sizes, runs["executable"]))
    # Of each request: what work like its own takes, and by how much it took longer than that.
    work = period.for_each_request(np.exp(usual) * runs["count"])
    work = np.log(work + sum(np.median(ns) for ns in parts.values()) + 1)
    excess = without_stalls(np.log(examined["own"] + 1.0) - work)
    yield from (Series(start, work), Series(start, excess))
    for name in SCOPES:
        for code in commonest(examined[name], _VALUES):
            if not (own := examined[name] == code).all():
                yield from (Series(start, own, "events"), Series(start[own], excess[own]))


def _effects(period: Period) -> Iterator[Series]:
    """Any queue has bursts of waiting, so only a clear and lasting one is a step."""
    latency = np.log(period.examined["latency"] + 1.0)
    yield Series(period.examined["start"], latency, least_share=0.1, least_score=10)


def _means(values: Column, keys: Column) -> Column:
    """For each value, the mean of those with its key."""
    _, groups = np.unique(keys, return_inverse=True)
    means: Column = (np.bincount(groups, values) / np.bincount(groups))[groups]
    return means
