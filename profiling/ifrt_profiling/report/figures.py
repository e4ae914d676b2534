"""The report's counts, costs and percentiles. The tables and the JSON show these.

The page works out the same for whatever its reader chooses, in `figures.js`.
"""

from typing import Any

import attrs
import numpy as np

from ifrt_profiling.analysis import dimensions
from ifrt_profiling.analysis.books import OK, STATES, UNFINISHED, Books
from ifrt_profiling.analysis.changes import steps
from ifrt_profiling.analysis.changes.period import Period
from ifrt_profiling.analysis.summary import percentiles
from ifrt_profiling.analysis.view import View
from ifrt_profiling.store import gaps
from ifrt_profiling.store.columns import NONE, Codes, Column, totals
from ifrt_profiling.text import clock_text, counted, duration_text, foreign_ops_text


@attrs.frozen
class Figures:
    """Of some requests. Start-up work, and one that has not ended, count only in `device_ns`.

    Attributes:
        value: What they have in common.
        failed: How many had any outcome but "ok".
        latency_ns: The 50th, 95th and 99th percentile of their latencies.
        each_device_ns: The same of their shares of the device.
    """

    value: Any
    requests: int
    failed: int
    outcomes: dict[str, int]
    device_ns: int
    latency_ns: list[int]
    each_device_ns: list[int]


def overall(view: View) -> Figures:
    books, requests = view.books, view.requests
    return _figures(books, None, requests, books.latency[requests], books.device[requests])


def groups(view: View, by: str, top: int | None) -> tuple[list[Figures], int]:
    """The `top` costliest values of `by`, and how many values there are.

    A request counts once under each executable that it used, with its time and cost on that one.
    """
    books, requests = view.books, view.requests
    if by == "executable" and dimensions.is_built_in(books, by):
        position, codes, device, latency, *_ = dimensions.uses_of(books, requests)
        requests = requests[position]
    else:
        columns = dimensions.values_of(books, by), books.device, books.latency
        codes, device, latency = (column[requests] for column in columns)
    values, group = np.unique(codes, return_inverse=True)
    order = np.argsort(group, kind="stable")
    edges = np.searchsorted(group[order], np.arange(len(values) + 1))
    found = []
    for index in np.argsort(-totals(group, device, len(values)), kind="stable")[:top]:
        own, value = order[edges[index] : edges[index + 1]], books.codes[values[index]]
        found.append(_figures(books, value, requests[own], latency[own], device[own]))
    return found, len(values)


def steps_of(view: View, by: str) -> steps.Steps:
    return steps.steps(Period.of(view, by, Codes()))


def group_to_json(group: Figures) -> dict[str, Any]:
    """`total_ns` and the plain percentiles are of device time, as in a `Summary`."""
    ranks = ("p50_ns", "p95_ns", "p99_ns")
    return {
        "value": None if group.value is None else str(group.value),
        "count": group.requests,
        "errors": group.failed,
        "total_ns": group.device_ns,
        **dict(zip(ranks, group.each_device_ns, strict=True)),
        "value_type": None if group.value is None else type(group.value).__name__,
        "outcomes": group.outcomes,
        "device_ns": group.device_ns,
        **{f"device_{rank}": ns for rank, ns in zip(ranks, group.each_device_ns, strict=True)},
        **{f"latency_{rank}": ns for rank, ns in zip(ranks, group.latency_ns, strict=True)},
    }


def period(view: View) -> str:
    first, last = view.period()
    return f"{duration_text(last - first)} from {clock_text(first)}"


def remarks(view: View) -> list[str]:
    """What a reader should know before trusting the figures."""
    books = view.books
    found = []
    if outside := int((books.is_served & ~view.has).sum()):
        found.append(f"This has only the requests{view.conditions()}, and leaves out {outside:,}")
    if errors := books.store.clock_errors_ns.values():
        within = duration_text(max(errors))
        found.append(f"{len(errors) + 1} hosts, whose clocks are aligned to within {within}")
    if len(processes := {(each.host, each.pid) for each in books.store.writers.values()}) > 1:
        hosts = counted(len({host for host, _ in processes}), "host")
        found.append(
            f"{len(processes):,} processes on {hosts} wrote this; each is billed by itself"
        )
    if count := int((is_startup := books.is_startup & view.has).sum()):
        took = duration_text(books.latency[is_startup].sum())
        failed = int((~np.isin(books.state[is_startup], (OK, UNFINISHED))).sum())
        found.append(
            f"Start-up work took {took} in {counted(count, 'step')}"
            f"{f', of which {failed:,} failed' if failed else ''}, and is in no count or percentile"
        )
    if count := int((books.state[view.has] == UNFINISHED).sum()):
        found.append(f"{counted(count, 'more request')} had not ended")
    if count := int(books.missing[view.has].sum()):
        found.append(f"{counted(count, 'execution')} of these requests had no record here")
    if count := int(books.records.estimated[view.has[books.owner]].sum()):
        found.append(f"{counted(count, 'execution')} had times that the host estimated")
    if unasked := books.compiles.get(NONE):
        took = duration_text(sum(event.duration_ns for event in unasked))
        found.append(f"Compiles and loads outside any request took {took}")
    if books.store.foreign_ops:
        found.append(foreign_ops_text(books.store.foreign_ops))
    if books.store.dropped:
        found.append(f"{books.store.dropped:,} lines, executions or ops were left out")
    return found + gaps.remarks(books.gaps)


def _figures(
    books: Books, value: Any, requests: Column, latency: Column, device: Column
) -> Figures:
    ended = books.is_served[requests]
    counts = np.bincount(books.state[requests[ended]], minlength=len(STATES)).tolist()
    return Figures(
        value=value,
        requests=int(ended.sum()),
        failed=int(ended.sum()) - counts[OK],
        outcomes=dict(zip(STATES[:UNFINISHED], counts, strict=False)),
        device_ns=int(device.sum()),
        latency_ns=percentiles(np.sort(latency[ended])),
        each_device_ns=percentiles(np.sort(device[ended])),
    )
