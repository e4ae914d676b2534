"""The report as plain text."""

import collections

import numpy as np

from ifrt_profiling.analysis.books import OK, STATES, Books
from ifrt_profiling.analysis.causes import CAUSES, USUAL_CAUSES, Causes
from ifrt_profiling.analysis.changes.steps import Steps
from ifrt_profiling.analysis.dimensions import is_built_in
from ifrt_profiling.analysis.explain import explain
from ifrt_profiling.analysis.labels import Labels
from ifrt_profiling.analysis.request_ops import RequestOps
from ifrt_profiling.analysis.requests import latest_with
from ifrt_profiling.analysis.stragglers import slowest_device
from ifrt_profiling.analysis.trace import Trace
from ifrt_profiling.analysis.view import View
from ifrt_profiling.report import figures
from ifrt_profiling.store.columns import Column
from ifrt_profiling.text import duration_text, percent_text
from ifrt_py import PROFILING_KEY, OptionValue
from ifrt_py.extend.helpers import printable, table_text


def overview_text(trace: Trace, by: str = "tenant", top: int = 10) -> str:
    """What changed, the cost of each value of `by`, the slowest requests and the last failures."""
    view = View(trace._books())
    return overview(view, figures.steps_of(view, by), by, top)


def key_text(trace: Trace, key: OptionValue, top: int = 10) -> str:
    """The latest request with this key: why it took so long, its executions, devices and ops."""
    return one_key(View(trace._books()), key, "tenant", top)


def overview(view: View, steps: Steps, by: str, top: int) -> str:
    books = view.books
    if not books.size:
        return "\n".join(["No requests were recorded.", *figures.remarks(view)])
    whole, ended = figures.overall(view), view.served
    kinds = ", ".join(f"{n:,} {kind}" for kind, n in whole.outcomes.items() if n and kind != "ok")
    heading = f"{whole.requests:,} requests, {whole.failed:,} failed{kinds and f' ({kinds})'}"
    times = map(duration_text, (*whole.latency_ns, whole.device_ns))
    lines = [
        f"{heading}, in {figures.period(view)}",
        "Latency p50 {}, p95 {}, p99 {}; device time {}".format(*times),
        *(printable(remark, 600) for remark in figures.remarks(view)),
    ]
    sections = ["\n".join(lines)]
    if steps.found:
        sections.append("\n".join(["Changes", *(printable(s, 1500) for s in steps.sentences())]))
    sections += [
        _costs(view, by, top, whole.device_ns),
        "Slowest requests\n" + _requests(books, _slowest(books, ended, top)),
    ]
    if whole.failed:
        latest = ended[books.state[ended] != OK][::-1][:top]
        sections.append("Latest failures\n" + _requests(books, latest))
    details = (
        books.store.detail(r) for r in books.store.detailed_rows() if view.has[books.owner[r]]
    )
    slowest = (slowest_device(detail.device_times) for detail in details)
    if blamed := collections.Counter(time.device for time in slowest if time):
        rows = [[device, str(count)] for device, count in blamed.most_common(top)]
        sections.append(table_text([["straggler", "executions"], *rows], left=1))
    return "\n\n".join(sections)


def one_key(view: View, key: OptionValue, by: str, top: int) -> str:
    books, request, namesakes = view.books, latest_with(view, key), view.with_key(key)
    sections = [str(explain(books, request, by))]
    rows, _ = books.rows_of(np.array([request]))
    rows = rows[np.argsort(books.records.start_ns[rows] - books.run_end[rows], kind="stable")][:top]
    if len(rows):
        sections += [_executions(books, rows), _devices(books, rows[0])]
    sections.append(_ops(books, request, top))
    if len(namesakes) > 1:
        heading = f"That is the latest of {len(namesakes):,} requests with this key. The slowest:\n"
        sections.append(heading + _requests(books, _slowest(books, namesakes, top)))
    return "\n\n".join(filter(None, sections))


def _slowest(books: Books, requests: Column, top: int) -> Column:
    slowest: Column = requests[np.argsort(-books.latency[requests], kind="stable")[:top]]
    return slowest


def _costs(view: View, by: str, top: int, device_ns: int) -> str:
    books, (groups, count) = view.books, figures.groups(view, by, top)
    rows = [
        [
            Labels(books.codes).of(group.value),
            *(f"{group.requests:,}", f"{group.failed:,}"),
            *(duration_text(group.device_ns), percent_text(group.device_ns, device_ns)),
            *map(duration_text, group.latency_ns),
        ]
        for group in groups
    ]
    latencies = [f"latency p{rank}" for rank in (50, 95, 99)]
    header = [by, "requests", "failed", "device time", "share", *latencies]
    more = f"\n... and {count - top:,} more" if count > top else ""
    if by == "executable" and is_built_in(books, by):
        more += "\nAn executable's latency is the part of each request's that was spent in it."
    return table_text([header, *rows], left=1) + more


def _requests(books: Books, requests: Column) -> str:
    parts, keys = Causes(books).parts(requests), books.option(PROFILING_KEY)
    shown = [i for i, cause in enumerate(CAUSES) if cause in USUAL_CAUSES or parts[:, i].any()]
    rows = [
        [
            Labels(books.codes).of(books.codes[keys[request]]),
            books.codes[books.executable[request]],
            STATES[books.state[request]],
            *map(duration_text, (*own[shown], books.latency[request])),
            (books.codes[books.error[request]] or "").partition(":")[0],
        ]
        for request, own in zip(requests, parts, strict=True)
    ]
    header = ["key", "executable", "outcome", *(CAUSES[i] for i in shown), "latency", ""]
    return table_text([header, *rows], left=3)


def _executions(books: Books, rows: Column) -> str:
    records = books.records
    times = records.dispatch_ns, records.queue_ns, books.run_end - books.run_start, books.billed
    lines = [
        [
            books.codes[records.executable[row]],
            *(duration_text(column[row]) for column in times),
            records.batch_size[row],
            printable((books.codes[records.error[row]] or "").partition(":")[0]),
        ]
        for row in rows
    ]
    header = ["execution", "dispatch", "queue", "run", "its share", "batch", ""]
    return table_text([header, *lines], left=1)


def _devices(books: Books, row: int) -> str:
    times = books.store.detail(row).device_times
    if (slowest := slowest_device(times)) is None:
        return ""
    lines = [
        [
            time.device,
            *map(duration_text, (time.compute_ns, time.collective_ns)),
            "straggler" * (time is slowest),
        ]
        for time in times
    ]
    return table_text([["device", "compute", "collectives", ""], *lines], left=1)


def _ops(books: Books, request: int, top: int) -> str:
    if not (ops := RequestOps(books).totals(request)):
        return "No ops: it ran outside any trace or sample."
    whole = max(sum(op.ns for op in ops), 1)
    rows = [
        [
            op.source,
            op.location.rpartition("/")[2],
            duration_text(op.ns),
            percent_text(op.ns, whole),
        ]
        for op in ops[:top]
    ]
    return table_text([["op", "source", "time", "share"], *rows], left=2)
