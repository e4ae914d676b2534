"""Executions with their ops."""

import collections
from collections.abc import Iterable, Mapping, Sequence

from ifrt_profiling.analysis import op_totals, trace_file
from ifrt_profiling.analysis.books import Books
from ifrt_profiling.analysis.op_totals import Comparison
from ifrt_profiling.analysis.requests import Requests
from ifrt_profiling.store.columns import Columns
from ifrt_profiling.store.entries import Entry, across_hosts, in_order
from ifrt_profiling.store.file_marks import Gaps, Stored, gaps_of
from ifrt_profiling.text import foreign_ops_text, identity
from ifrt_py import ExecutionRecord, FailedPreconditionError, NotFoundError, Op, OptionValue
from ifrt_py.system import files


class Trace(Requests):
    """Requests, records and ops, by profiling key. Made by `trace`, `Sampler.trace` or `load`.

    Attributes:
        dropped: How many executions, ops or damaged lines were left out.
        foreign_ops: How many ops plain JAX ran meanwhile, which `ifrt_xla.instrument` would show.
        clock_errors_ns: For each other process that `gather` took times from, the most by which
            they may be off process 0's clock.
    """

    def __init__(
        self,
        entries: Iterable[Entry] | None = (),
        dropped: int = 0,
        clock_errors_ns: Mapping[int, int] | None = None,
    ) -> None:
        self.dropped, self.foreign_ops = dropped, 0
        self.clock_errors_ns = dict(clock_errors_ns or {})
        self._entries: list[Entry] | None = None
        self._by_key: dict[str, list[Entry]] = {}
        self._events: Sequence[Stored] = ()
        self._known_books: Books | None = None
        if entries is not None:
            fill(self, entries)

    @property
    def gaps(self) -> Gaps:
        """If it was loaded from ledgers, what their files say is missing from them."""
        return gaps_of(self._events)

    def keys(self) -> list[OptionValue]:
        """The profiling keys, in the order of their first requests."""
        self.entries()
        keys = (entries[0].record.key for entries in self._by_key.values())
        return [key for key in keys if key is not None]

    def records(self, key: OptionValue | None = None) -> list[ExecutionRecord]:
        """The records of `key`, or all, in the order of their requests."""
        return [entry.record for entry in (self.entries() if key is None else self._of(key))]

    def ops(self, key: OptionValue | None) -> list[Op]:
        """The device ops of the executions with this key, and of no other, in order of time.

        None gives those of the executions that had no key.
        """
        distinct = {id(entry.ops): entry.ops for entry in self._of(key)}
        return sorted((op for ops in distinct.values() for op in ops), key=lambda op: op.start_ns)

    def device_ns(self, key: OptionValue | None) -> int:
        """For how long a device was running any op of `key`, added over the devices.

        For a member of a batch those are the batch's ops; `request(key).device_ns` is its share.
        """
        return op_totals.busy_ns(self.ops(key))

    def totals(
        self, key: OptionValue | None, by: str = "op", depth: int | None = None
    ) -> dict[str, int]:
        """Nanoseconds of `key` by `"op"`, `"scope"`, `"location"` or `"device"`, costliest first.

        An op inside another is counted once. `depth` keeps only the outer named scopes.
        """
        return op_totals.totals(self.ops(key), by, depth)

    def compare(
        self, first: OptionValue, second: OptionValue, by: str = "op", depth: int | None = None
    ) -> Comparison:
        """The `totals` of two keys, side by side."""
        for key in (first, second):
            if not self._of(key):
                raise NotFoundError(f"the trace has no key {key!r}; see its keys()")
        sides = (self.totals(key, by, depth) for key in (first, second))
        return op_totals.compare((first, second), *sides)

    def save(self, path: files.FilePath) -> None:
        """Writes JSON that Perfetto opens and `load` reads; gzipped if `path` ends in `.gz`."""
        trace_file.write(self, self._events, path)

    def entries(self) -> Sequence[Entry]:
        """Each record as a pair with its execution's ops."""
        if self._entries is None:
            raise FailedPreconditionError(
                "the trace is still running; read it after its with block"
            )
        return self._entries

    def __repr__(self) -> str:
        if self._entries is None:
            return "<Trace: running>"
        hint = f". {foreign_ops_text(self.foreign_ops)}" if self.foreign_ops else ""
        return f"<Trace of {len(self._entries)} records with {len(self.keys())} keys{hint}>"

    def _books(self) -> Books:
        if self._known_books is None:
            entries = across_hosts(self)
            # A request that was merged into its first host's must not stay behind by itself.
            merged = {e.record.request_id for e in self.entries()}
            merged -= {None, *(entry.record.request_id for entry in entries)}
            columns = Columns()
            columns.add_entries(entries)
            columns.add_events([event for event in self._events if event.request_id not in merged])
            self._known_books = Books(columns, self.dropped, list(self.clock_errors_ns.values()))
            self._known_books.foreign_ops = self.foreign_ops
        return self._known_books

    def _of(self, key: OptionValue | None) -> list[Entry]:
        self.entries()
        return self._by_key.get(identity(key), [])


def made_of(
    entries: Iterable[Entry],
    dropped: int,
    clock_errors_ns: Mapping[int, int] | None,
    events: Iterable[Stored],
) -> Trace:
    """A trace that also has the ends of requests and the compiles in `events`."""
    fill(trace := Trace(None, dropped, clock_errors_ns), entries, events)
    return trace


def events_of(trace: Trace) -> Sequence[Stored]:
    """All that it has besides records."""
    return trace._events


def fill(trace: Trace, entries: Iterable[Entry], events: Iterable[Stored] = ()) -> None:
    """Gives a trace that was made without entries its contents."""
    trace._events = list(events)
    trace._entries = in_order(entries)
    trace._by_key = collections.defaultdict(list)
    for entry in trace._entries:
        trace._by_key[identity(entry.record.key)].append(entry)
