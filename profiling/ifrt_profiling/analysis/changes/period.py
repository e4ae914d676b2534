"""All that a comparison needs of some requests. It is small, and does not keep their books."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from ifrt_profiling.analysis import dimensions
from ifrt_profiling.analysis.books import STATES
from ifrt_profiling.analysis.causes import CAUSES, Causes
from ifrt_profiling.analysis.host_causes import UNSEEN, host_causes
from ifrt_profiling.analysis.idle import idle_waits
from ifrt_profiling.analysis.labels import Labels
from ifrt_profiling.analysis.run_causes import generated_tokens
from ifrt_profiling.analysis.view import View
from ifrt_profiling.store.columns import NONE, Codes, Column, commonest
from ifrt_profiling.store.schema import Writer
from ifrt_profiling.text import ROUTE

MAX_EXAMINED, MAX_RUNS = 50_000, 200_000
MAX_NAMES = 1000  # of each scope; the rarer values count as no value
MAX_LOOKED_AT, MAX_SAMPLES = 200, 2000

SCOPES = ("route", "tenant", "host", "executable")
"""The columns of a request to which a change may be confined. "tenant" is the option `by`."""
SIZE_CLASSES = 4
"""For each doubling of the inputs."""


class Rows:
    """Columns of equal length, in order of `start`, which is that of each row's request."""

    def __init__(self, **columns: Column) -> None:
        self._columns = columns

    def __getitem__(self, name: str) -> Column:
        return self._columns[name]

    def __len__(self) -> int:
        return len(self["start"])

    def where(self, chosen: Column | slice) -> "Rows":
        return Rows(**{name: column[chosen] for name, column in self._columns.items()})

    def plus(self, **columns: Column) -> "Rows":
        return Rows(**self._columns | columns)


@attrs.frozen(eq=False)
class Period:
    """Texts are codes of `names`, which the two sides of a comparison share.

    Attributes:
        requests: All that were served: their `gap` since the one before, `latency`, `device`,
            `writer`, kind of `failure`, and `SCOPES`.
        examined: A random sample of those that were neither refused nor failed. They also have
            their `number`, their `parts`, the `idle` part of their waiting, and the `own` time
            that is not waiting.
        runs: Their executions, less first runs and failures: the `ns` that each took, what it
            would have taken `alone`, and the `count` of steps or tokens that it stands for.
        lines: For some late requests, the `ns` of each `cause` of host time, by `location`.
        ops: For some sampled executions, the `ns` of each `op`.
        compiles: The `executable`, `cause` and `ns` of the steps that requests caused.
        errors: For each kind of failure, the text of one.
        is_sampled: Whether there were too many requests to examine them all.
    """

    by: str
    names: Codes
    requests: Rows
    examined: Rows
    runs: Rows
    lines: Rows
    ops: Rows
    compiles: Rows
    errors: Mapping[int, str]
    writers: Mapping[int, Writer]
    is_sampled: bool

    @classmethod
    def of(cls, view: View, by: str, names: Codes) -> "Period":
        return _Reader(view, by, names).period()

    def between(self, since_ns: int, until_ns: int) -> "Period":
        return self._where(lambda start: slice(*start.searchsorted([since_ns, until_ns])))

    def outside(self, since_ns: int, until_ns: int) -> "Period":
        return self._where(lambda start: (start < since_ns) | (start >= until_ns))

    def for_each_request(self, amounts: Column) -> Column:
        """The sums of a column of `runs`, beside the rows of `examined`."""
        owners = np.searchsorted(self.examined["number"], self.runs["number"])
        return np.bincount(owners, amounts, len(self.examined))

    def main_writers(self) -> list[Writer]:
        """Those that have nearly all requests. The last few of an old process are left out."""
        numbers, counts = np.unique(self.requests["writer"], return_counts=True)
        order = np.argsort(counts)
        main = numbers[order[np.cumsum(counts[order]) > 0.05 * counts.sum()]].tolist()
        return [self.writers[number] for number in main if number in self.writers]

    def _where(self, is_kept: Callable[[Column], Column | slice]) -> "Period":
        fields = attrs.asdict(self, recurse=False).items()
        tables: dict[str, Any] = {
            name: rows.where(is_kept(rows["start"])) for name, rows in fields if type(rows) is Rows
        }
        return attrs.evolve(self, **tables)


class _Reader:
    def __init__(self, view: View, by: str, names: Codes) -> None:
        self._books, self._served, self._by, self._names = view.books, view.served, by, names
        self._causes = Causes(view.books)
        self._errors: dict[int, str] = {}

    def period(self) -> Period:
        books, served = self._books, self._served
        requests = self._requests()
        has_ended_early = [STATES.index("failed"), STATES.index("refused")]
        places = np.flatnonzero(~np.isin(books.state[served], has_ended_early))
        count = min(MAX_EXAMINED, MAX_RUNS * books.size // max(books.records.size, 1) + 1)
        places, is_sampled = _some(places, count), len(places) > count
        chosen = served[places]
        parts = self._causes.parts(chosen)
        examined = requests.where(places).plus(
            number=np.arange(len(places)),
            parts=parts,
            idle=idle_waits(books, self._causes, chosen),
            own=books.latency[chosen] - parts[:, CAUSES.index("waiting")],
        )
        return Period(
            by=self._by,
            names=self._names,
            requests=requests,
            examined=examined,
            runs=self._runs(chosen, examined),
            lines=self._table(self._lines(), "cause", "location"),
            ops=self._table(self._ops(), "executable", "size", "sample", "op"),
            compiles=self._table(self._compiles(), "executable", "cause"),
            errors=self._errors,
            writers=books.store.writers,
            is_sampled=is_sampled,
        )

    def _requests(self) -> Rows:
        books, served = self._books, self._served
        start, label = books.start[served], Labels(books.codes).of
        gap = np.diff(start, prepend=start[:1])
        gap[:1] = gap.sum() // max(len(gap) - 1, 1)
        hosts = dimensions.of_writers(books, {n: w.host for n, w in books.store.writers.items()})
        tenants = dimensions.values_of(books, self._by)[served]
        return Rows(
            start=start,
            gap=gap,
            latency=books.latency[served],
            device=books.device[served],
            writer=books.writer[served],
            failure=self._failures(),
            route=self._named(books.option(ROUTE)[served], label),
            tenant=self._named(tenants if self._by != ROUTE else tenants * 0 + NONE, label),
            host=self._named(hosts[served], str),
            executable=self._named(books.executable[served], lambda name: name or None),
        )

    def _failures(self) -> Column:
        """A kind of failure is an outcome and the class of an error."""
        books, found = self._books, np.full(len(self._served), NONE, np.int32)
        failed = np.flatnonzero(books.is_failure[self._served])
        requests = self._served[failed]
        pairs = (books.error[requests].astype(np.int64) + 1) * len(STATES) + books.state[requests]
        pairs, inverse = np.unique(pairs, return_inverse=True)
        texts = [error or "" for error in books.codes.decode(pairs // len(STATES) - 1)]
        outcomes = (STATES[state] for state in pairs % len(STATES))
        kinds = zip(outcomes, (text.partition(":")[0] for text in texts), strict=True)
        codes = self._names.encode(list(kinds))
        self._errors = dict(zip(codes.tolist(), texts, strict=True))
        found[failed] = codes[inverse]
        return found

    def _runs(self, chosen: Column, examined: Rows) -> Rows:
        books, records = self._books, self._books.records
        rows, position = books.rows_of(chosen)
        is_usual = books.launched[rows] & ~records.first_run[rows] & (records.error[rows] == NONE)
        rows, position = rows[is_usual], position[is_usual]
        ns, share = books.run_end[rows] - books.run_start[rows], np.maximum(records.run_ns[rows], 1)
        count = books.generations.steps[rows]
        detailed = np.flatnonzero(records.detail[rows] != NONE)
        tokens = generated_tokens(books.store, rows[detailed].tolist())
        count[detailed] = [min(tokens.get(rows[at], count[at]), 2**31) for at in detailed]
        codes, inverse = np.unique(records.input_shapes[rows], return_inverse=True)
        shapes = books.codes.decode(codes)
        inherited = ("start", "number", "own", "route", "tenant", "host")
        return Rows(**{name: examined[name][position] for name in inherited}).plus(
            executable=self._named(records.executable[rows], str),
            shapes=self._names.encode(shapes)[inverse],
            size=np.array([*map(_size_class, shapes)], np.int64)[inverse],
            ns=ns,
            alone=ns * (books.billed[rows] / share),
            share=share / np.maximum(ns, 1),
            batch=records.batch_size[rows],
            count=count,
        )

    def _lines(self) -> Iterator[tuple[Any, ...]]:
        books = self._books
        for request in _some(self._served_among(books.looks), MAX_LOOKED_AT).tolist():
            for each in host_causes(books, self._causes, request):
                if each.cause != UNSEEN:
                    yield books.start[request], each.ns, each.cause, each.location

    def _ops(self) -> Iterator[tuple[Any, ...]]:
        books, store, records = self._books, self._books.store, self._books.records
        rows = np.array([row for row in store.detailed_rows() if store.detail(row).samples], int)
        rows = rows[np.isin(books.owner[rows], self._served) & ~records.first_run[rows]]
        for row in _some(rows, MAX_SAMPLES).tolist():
            ops, size = (
                store.detail(row).samples[0],
                _size_class(books.codes[records.input_shapes[row]]),
            )
            work = books.codes[records.executable[row]], size, row
            times: dict[tuple[str, str], int] = {}
            for op in ops:
                times[op.source, op.location] = times.get((op.source, op.location), 0) + op.self_ns
            for name, ns in times.items():
                yield books.start[books.owner[row]], ns, *work, name

    def _compiles(self) -> Iterator[tuple[Any, ...]]:
        books = self._books
        for request in self._served_among(books.compiles).tolist():
            for event in books.compiles[request]:
                if event.kind != "wait":
                    yield books.start[request], event.duration_ns, event.executable, event.cause

    def _served_among(self, requests: Mapping[int, object]) -> Column:
        return self._served[np.isin(self._served, list(requests))]

    def _table(self, rows: Iterator[tuple[Any, ...]], *coded: str) -> Rows:
        """Each row is a start, some nanoseconds, and a value for each of `coded`."""
        listed = sorted(rows, key=lambda row: row[0])
        start, ns, *others = zip(*listed, strict=True) if listed else [()] * (len(coded) + 2)
        columns = dict(zip(coded, map(self._names.encode, others), strict=True))
        return Rows(start=np.array(start, np.int64), ns=np.array(ns, float), **columns)

    def _named(self, codes: Column, label: Callable[[Any], str | None]) -> Column:
        """The books' codes as those of `names`."""
        common = np.array(commonest(codes, MAX_NAMES), np.int64)
        table = np.full(codes.max(initial=0) + 2, NONE, np.int32)  # its last entry is for `NONE`
        table[common] = self._names.encode([*map(label, self._books.codes.decode(common))])
        named: Column = table[codes]
        return named


def _size_class(shapes: Sequence[Sequence[int]]) -> int:
    """It goes by the product of the arguments' sizes, so that large weights hide no growth."""
    sizes = itertools.chain.from_iterable(shapes)
    return round(SIZE_CLASSES * sum(math.log2(max(size, 1)) for size in sizes))


def _some(ascending: Column, most: int) -> Column:
    """A random sample in order, which is the same each time."""
    if len(ascending) <= most:
        return ascending
    return np.sort(np.random.default_rng(0).choice(ascending, most, replace=False))
