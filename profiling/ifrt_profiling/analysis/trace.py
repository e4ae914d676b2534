"""Executions with their ops."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from ifrt_profiling.analysis import op_totals, timeline
from ifrt_profiling.analysis.books import Books
from ifrt_profiling.analysis.op_totals import Comparison
from ifrt_profiling.analysis.requests import Requests
from ifrt_profiling.store import loading, trace_file
from ifrt_profiling.store.columns import NONE, Column, grouped
from ifrt_profiling.store.gaps import Gaps, gaps_of
from ifrt_profiling.store.schema import Writer
from ifrt_profiling.store.store import Entry, Store
from ifrt_profiling.text import foreign_ops_text
from ifrt_py import ExecutionRecord, FailedPreconditionError, NotFoundError, Op, OptionValue
from ifrt_py.extend.helpers import files


class Trace(Requests):
    """Requests, records and ops, by profiling key. Made by `trace`, `Sampler.trace` or `load`."""

    def __init__(self, source: Store | Iterable[Entry] = ()) -> None:
        self._store = source if isinstance(source, Store) else Store().add_live(source).finish()
        self._known_books: Books | None = None

    @property
    def dropped(self) -> int:
        """How many executions, ops or damaged lines were left out."""
        return self._store.dropped

    @property
    def foreign_ops(self) -> int:
        """How many ops plain JAX ran meanwhile, which `ifrt_xla.instrument` would show."""
        return self._store.foreign_ops

    @property
    def clock_errors_ns(self) -> dict[int, int]:
        """For each other process of a `gather`, how far its times may be off process 0's clock."""
        return self._store.clock_errors_ns

    @property
    def gaps(self) -> Gaps:
        """If it was loaded from ledgers, what their files say is missing from them."""
        return gaps_of(self._store.marks)

    @property
    def writers(self) -> list[Writer]:
        """Who recorded it. Each has `host`, `pid`, `versions` and `devices`."""
        return list(self._store.writers.values())

    def keys(self) -> list[OptionValue]:
        """The profiling keys, in the order of their first requests."""
        codes = sorted(self._by_key, key=lambda code: self._by_key[code][0])
        return [self._store.codes[code] for code in codes if code != NONE]

    def records(self, key: OptionValue | None = None) -> list[ExecutionRecord]:
        """The records of `key`, or all, in the order of their requests."""
        entries = self.entries() if key is None else self._finished().entries(self._rows(key))
        return [entry.record for entry in entries]

    def ops(self, key: OptionValue | None) -> list[Op]:
        """The device ops of the executions with this key, and of no other, in order of time.

        None gives those of the executions that had no key.
        """
        details = map(self._store.detail, self._rows(key))
        distinct = {id(ops): ops for detail in details for ops in detail.samples}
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
            if not len(self._rows(key)):
                raise NotFoundError(f"the trace has no key {key!r}; see its keys()")
        sides = (self.totals(key, by, depth) for key in (first, second))
        return op_totals.compare((first, second), *sides)

    def save(self, path: files.FilePath) -> None:
        """Writes JSON that Perfetto opens and `load` reads; gzipped if `path` ends in `.gz`."""
        trace_file.write(self._finished(), timeline.trace_events(self._store), path)

    def entries(self) -> Sequence[Entry]:
        """Each record as a pair with its execution's ops."""
        return self._entries

    def __repr__(self) -> str:
        if not self._store.is_finished:
            return "<Trace: running>"
        hint = f". {foreign_ops_text(self.foreign_ops)}" if self.foreign_ops else ""
        return f"<Trace of {self._store.records.size} records with {len(self.keys())} keys{hint}>"

    def _books(self) -> Books:
        if self._known_books is None:
            self._known_books = Books(self._finished())
        return self._known_books

    def _finished(self) -> Store:
        if not self._store.is_finished:
            raise FailedPreconditionError(
                "the trace is still running; read it after its with block"
            )
        return self._store

    def _rows(self, key: OptionValue | None) -> Column:
        return self._by_key.get(self._store.key_code(key), np.zeros(0, np.int64))

    @functools.cached_property
    def _entries(self) -> list[Entry]:
        return self._finished().entries()

    @functools.cached_property
    def _by_key(self) -> dict[int, Column]:
        return grouped(self._finished().record_keys())


def load(*paths: files.FilePath) -> Trace:
    """The requests, records and ops in ledger and trace files, gzipped or not, as one `Trace`.

    A record that is in several files counts once. A damaged line of a ledger costs that line
    alone: it is logged, and counted in `dropped`.
    """
    return Trace(loading.read(*paths))
