"""The report as plain text."""

import collections

import numpy as np

from ifrt_profiling.analysis.books import OK, STATES, Books
from ifrt_profiling.analysis.causes import CAUSES, USUAL_CAUSES, Causes
from ifrt_profiling.analysis.explain import explain
from ifrt_profiling.analysis.labels import Labels
from ifrt_profiling.analysis.request_ops import RequestOps
from ifrt_profiling.analysis.requests import latest_with
from ifrt_profiling.analysis.stragglers import slowest_device
from ifrt_profiling.analysis.trace import Trace
from ifrt_profiling.report import figures
from ifrt_profiling.store.columns import Column
from ifrt_profiling.text import duration_text
from ifrt_py import PROFILING_KEY, OptionValue
from ifrt_py.extend.helpers import printable, table_text


def overview_text(trace: Trace, by: str = "tenant", top: int = 10) -> str:
    """The cost of each value of the option `by`, the slowest requests and the latest failures."""
    return overview(trace._books(), by, top)


def key_text(trace: Trace, key: OptionValue, top: int = 10) -> str:
    """The latest request with this key: why it took so long, its executions, devices and ops."""
    return one_key(trace._books(), key, "tenant", top)


def overview(books: Books, by: str, top: int) -> str:
    if not books.size:
        return "\n".join(["No requests were recorded.", *figures.remarks(books)])
    whole, ended = figures.overall(books), np.flatnonzero(books.is_served)
    kinds = ", ".join(f"{n:,} {kind}" for kind, n in whole.outcomes.items() if n and kind != "ok")
    heading = f"{whole.requests:,} requests, {whole.failed:,} failed{kinds and f' ({kinds})'}"
    sections = [
        "\n".join([f"{heading}, in {figures.period(books)}", *figures.remarks(books)]),
        _costs(books, by, top, whole.device_ns),
        "Slowest requests\n" + _requests(books, _slowest(books, ended, top)),
    ]
    if whole.failed:
        latest = ended[books.state[ended] != OK][::-1][:top]
        sections.append("Latest failures\n" + _requests(books, latest))
    details = map(books.store.detail, books.store.detailed_rows())
    slowest = (slowest_device(detail.device_times) for detail in details)
    if blamed := collections.Counter(time.device for time in slowest if time):
        rows = [[device, str(count)] for device, count in blamed.most_common(top)]
        sections.append(table_text([["straggler", "executions"], *rows], left=1))
    return "\n\n".join(sections)


def one_key(books: Books, key: OptionValue, by: str, top: int) -> str:
    request, namesakes = latest_with(books, key), books.with_key(key)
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


def _costs(books: Books, by: str, top: int, device_ns: int) -> str:
    groups, count = figures.groups(books, by, top)
    rows = [
        [
            Labels(books.codes).of(group.value),
            *(f"{group.requests:,}", f"{group.failed:,}"),
            *(duration_text(group.device_ns), f"{group.device_ns / max(device_ns, 1):.1%}"),
            *map(duration_text, group.latency_ns),
        ]
        for group in groups
    ]
    latencies = [f"latency p{rank}" for rank in (50, 95, 99)]
    header = [by, "requests", "failed", "device time", "share", *latencies]
    more = f"\n... and {count - top:,} more" if count > top else ""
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
        [op.source, op.location.rpartition("/")[2], duration_text(op.ns), f"{op.ns / whole:.1%}"]
        for op in ops[:top]
    ]
    return table_text([["op", "source", "time", "share"], *rows], left=2)
