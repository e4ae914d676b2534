"""Events in memory. They are NumPy columns, in which a million take little time or space."""

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from ifrt_profiling.store import schema
from ifrt_profiling.store.columns import NONE, Codes, Column, Options, Table, firsts, numbers
from ifrt_profiling.store.merged_steps import STEPS
from ifrt_profiling.store.remote_calls import copies_of_remote_calls
from ifrt_profiling.text import plain_key
from ifrt_py import PROFILING_KEY, DeviceTime, ExecutionRecord, Op
from ifrt_py.extend import TOKENS_COUNTER, Event

_CODED = ("executable", "error", "devices", "outcome", "input_shapes", "wire")
_FLAGS = ("estimated", "first_run", "is_scope", "is_revision")
_OPTIONAL = ("execution_id", "request_id", "parent_id")
_RECORD_COLUMNS = (*schema.PLAIN_RECORD_FIELDS, "writer")
_END_COLUMNS = tuple(name for name in schema.End.__struct_fields__ if name != "ifrt_ledger")


class Entry(NamedTuple):
    """A record and the ops of its execution. The members of a batch share one tuple of ops."""

    record: ExecutionRecord
    ops: tuple[Op, ...] = ()


class Detail(NamedTuple):
    """What few records have, and so has no column.

    `samples` has the ops of each execution that the record stands for and that was profiled.
    """

    counters: Mapping[str, Any] = {}
    device_times: tuple[DeviceTime, ...] = ()
    samples: tuple[tuple[Op, ...], ...] = ()


class Store:
    """All that a ledger, a trace or some files hold. Add to it, `finish` it, and then read it.

    Attributes:
        records: A column for each plain field of `schema.Record`, in order of start. Texts and
            tuples are numbers of `codes`, and `custom_options` of `options`. `is_open` marks an
            execution in flight, and `detail` leads into `details`.
        ends: The same for `schema.End`, in order of `request_id`.
        writers: The descriptions of the numbers in the columns `writer`. Old files have none.
        other_samples: Samples whose records are not here. They still show what is usual.
        dropped: How many executions, ops or damaged lines were left out.
        foreign_ops: How many ops ran outside the runtime while it was traced.
        clock_errors_ns: For each other host, the most by which its times may be off.
    """

    def __init__(self) -> None:
        self.codes = Codes()
        self.options = Options(self.codes)
        self.records = Table([*_RECORD_COLUMNS, "is_open", "detail"])
        self.ends = Table(_END_COLUMNS)
        self.details: list[Detail] = []
        self.compiles: list[schema.Compile] = []
        self.looks: list[schema.Looks] = []
        self.marks: list[schema.FileMark] = []
        self.writers: dict[int, schema.Writer] = {}
        self.other_samples: Sequence[Entry] = ()
        self.dropped = self.foreign_ops = 0
        self.clock_errors_ns: dict[int, int] = {}
        self.is_finished = False
        self._samples: list[schema.Sample] = []

    def add(self, events: Sequence[schema.Stored], writer: int = 0) -> None:
        """`writer` stands in for that of the events which name none."""
        records = [event for event in events if type(event) is schema.Record]
        self.add_records(records, writer=writer)
        if len(records) == len(events):
            return
        ends = [event for event in events if type(event) is schema.End]
        self.ends.extend(self._columns(ends, _END_COLUMNS, writer))
        for event in events:
            if type(event) is schema.Compile:
                self.compiles.append(event)
            elif type(event) is schema.Looks:
                self.looks.append(event)
            elif type(event) is schema.Sample:
                self._samples.append(event)
            elif type(event) is schema.FileMark:
                self.marks.append(event)
            elif type(event) is schema.Writer:
                self._describe(event)

    def add_records(
        self,
        records: Sequence[schema.Record],
        ops: Sequence[tuple[Op, ...]] = (),
        *,
        writer: int = 0,
        is_open: bool = False,
    ) -> None:
        """`ops` has those of each record, or is empty."""
        detail = np.full(len(records), NONE, np.int32)
        for index, (record, own) in enumerate(zip(records, ops or itertools.repeat(()))):  # noqa: B905
            if own or record.counters or record.device_times:
                detail[index] = len(self.details)
                times = tuple(itertools.starmap(DeviceTime, record.device_times))
                self.details.append(Detail(record.counters, times, (own,) if own else ()))
        more = {"is_open": np.full(len(records), is_open), "detail": detail}
        self.records.extend(self._columns(records, _RECORD_COLUMNS, writer) | more)

    def add_live(
        self,
        entries: Iterable[Entry],
        events: Iterable[Event | schema.Looks] = (),
        writer: schema.Writer | None = None,
    ) -> Self:
        """Adds records with their ops, and other events, as the runtime gives them."""
        entries, number = list(entries), writer.writer if writer else 0
        records = [schema.stored_record(entry.record, number) for entry in entries]
        self.add_records(records, [entry.ops for entry in entries])
        self.add([*(schema.stored(event, number) for event in events), *filter(None, [writer])])
        return self

    def add_in_progress(self, events: Sequence[Event], writer: int) -> None:
        """Adds what a stream's `catch_up` gave, less what has ended since."""
        stored = [schema.stored(event, writer) for event in events]
        running = [event for event in stored if type(event) is schema.Record]
        has_ended = np.isin([record.id for record in running], self.records.id)
        self.add_records(list(itertools.compress(running, ~has_ended)), is_open=True)
        self.add([event for event in stored if type(event) is not schema.Record])

    def finish(self) -> Self:
        """Puts the events in order, and keeps one copy of those that came from several files."""
        self._drop_repeated_records()
        self._attach_samples()
        self._drop_copies_of_remote_calls()
        ends = self.ends
        order = np.lexsort((-ends.latency_ns, ends.request_id))  # a later end replaces an earlier
        ends.keep(order[firsts(ends.request_id[order])])
        self.compiles = list({msgspec.structs.astuple(e): e for e in self.compiles}.values())
        self.looks = list(
            {(e.request_id, e.looks[0].start_ns): e for e in self.looks if e.looks}.values()
        )
        self.is_finished = True
        return self

    def detail(self, row: Any) -> Detail:
        index = self.records.detail[row]
        return Detail() if index == NONE else self.details[index]

    def detailed_rows(self) -> list[int]:
        rows: list[int] = np.flatnonzero(self.records.detail != NONE).tolist()
        return rows

    def record_keys(self) -> Column:
        """The code of each record's profiling key."""
        keys: Column = self.options.column(PROFILING_KEY)[self.records.custom_options]
        return keys

    def key_code(self, key: object) -> int:
        """The code of a key as a caller gives it. One that does not occur matches nothing."""
        code = self.codes.find(plain_key(key))
        return NONE - 1 if code is None else code

    def ops(self, row: int) -> tuple[Op, ...]:
        samples = self.detail(row).samples
        return samples[0] if len(samples) == 1 else tuple(itertools.chain.from_iterable(samples))

    def stored_records(self, rows: Column | None = None) -> list[schema.Record]:
        """The records of `rows`, or all, as they were added."""
        rows = np.arange(self.records.size) if rows is None else rows
        records = self._events(schema.Record, self.records, _RECORD_COLUMNS, rows)
        for index in np.flatnonzero(self.records.detail[rows] != NONE).tolist():
            counters, times, _ = self.detail(rows[index])
            records[index].counters = dict(counters)
            records[index].device_times = tuple(map(schema.device_time_values, times))
        return records

    def entries(self, rows: Column | None = None) -> list[Entry]:
        """The same in the runtime's form, with their ops."""
        rows = np.arange(self.records.size) if rows is None else rows
        records = map(schema.execution_record, self.stored_records(rows))
        return list(map(Entry, records, map(self.ops, rows.tolist())))

    def other_events(self) -> list[schema.Tagged]:
        """All that it holds besides records."""
        ends = self._events(schema.End, self.ends, _END_COLUMNS, np.arange(self.ends.size))
        return [*self.writers.values(), *self.marks, *self.compiles, *self.looks, *ends]

    def _describe(self, writer: schema.Writer) -> None:
        """A writer gains devices over time, and its files may be given in any order."""
        if (known := self.writers.get(writer.writer)) is not None:
            writer = msgspec.structs.replace(
                writer,
                versions=known.versions | writer.versions,
                devices=known.devices | writer.devices,
            )
        self.writers[writer.writer] = writer

    def _columns(
        self, events: Sequence[Any], names: Sequence[str], writer: int
    ) -> dict[str, Column]:
        columns = {}
        for name in names:
            values = list(map(operator.attrgetter(name), events))
            if name == "writer" and 0 in values:
                values = [value or writer for value in values]
            if name == "custom_options":
                columns[name] = self.options.extend(values)
            elif name in _CODED:
                columns[name] = self.codes.encode(values)
            else:
                columns[name] = numbers(values, bool if name in _FLAGS else np.int64)
        return columns

    def _events(self, kind: Any, table: Table, names: Sequence[str], rows: Column) -> list[Any]:
        """The inverse of `_columns`."""
        fields: list[list[Any]] = []
        for name in names:
            column = getattr(table, name)[rows]
            if name == "custom_options":
                fields.append(self.options.maps(column))
            elif name in _CODED:
                fields.append(self.codes.decode(column))
            elif name in _OPTIONAL:
                fields.append([None if value == NONE else value for value in column.tolist()])
            else:
                fields.append(column.tolist())
        return [kind(**dict(zip(names, each, strict=True))) for each in zip(*fields, strict=True)]

    def _drop_repeated_records(self) -> None:
        """The copy that stays gets the ops, and its writer is known to be the other copies' too."""
        records = self.records
        keys = (self.record_keys(), records.process_index, records.id, records.start_ns)
        # Merged steps have the id and the start of their first step, and ran for longer.
        order = np.lexsort((-records.run_ns, *keys))
        is_first = firsts(*(key[order] for key in keys))
        kept, copies = order[is_first], order[~is_first]
        originals = kept[np.cumsum(is_first)[~is_first] - 1]
        has_detail = records.detail[copies] != NONE
        for copy, row in zip(copies[has_detail], originals[has_detail], strict=True):
            if not self.detail(row).samples:
                self._add_samples(row, self.detail(copy).samples)
        steps, merged = self._steps_inside_merged(kept)
        for step, row in zip(steps, merged, strict=True):
            self._add_samples(row, self.detail(step).samples)
        pairs = np.concatenate([[copies, originals], np.array([steps, merged], np.int64)], axis=1)
        self._unite_writers(np.unique(records.writer[pairs], axis=1).T.tolist())
        records.keep(kept[~np.isin(kept, steps)])

    def _steps_inside_merged(self, rows: Column) -> tuple[list[int], list[int]]:
        """A trace has a record for each step of a stream, where a ledger has one for many."""
        records = self.records
        merged: dict[int, list[int]] = {}
        steps, owners = [], []
        detailed = rows[records.detail[rows] != NONE]
        if not len(detailed) or np.ptp(records.writer[detailed]) == 0:
            return [], []
        run = records.run_ns + records.shared_ns
        end = records.start_ns + records.dispatch_ns + records.queue_ns + run
        for row in detailed[np.argsort(records.id[detailed], kind="stable")].tolist():
            counters, earlier = self.detail(row).counters, merged.get(records.request_id[row], [])
            if STEPS in counters:
                merged[records.request_id[row]] = [*earlier[-7:], row]  # it may have many streams
            elif TOKENS_COUNTER in counters:
                middle, writer = end[row] - run[row] // 2, records.writer[row]
                if around := [
                    m for m in earlier if middle < end[m] and records.writer[m] != writer
                ]:
                    steps.append(row)
                    owners.append(around[0])
        return steps, owners

    def _drop_copies_of_remote_calls(self) -> None:
        dropped, heirs = copies_of_remote_calls(self.records, self.codes, self.details)
        for row, heir in heirs.items():
            if not self.detail(heir).samples:
                self._add_samples(heir, self.detail(row).samples)
        if dropped.any():
            self.records.keep(np.flatnonzero(~dropped))

    def _attach_samples(self) -> None:
        samples, self._samples = {(each.id, each.start_ns): each for each in self._samples}, []
        records = self.records
        for row in np.flatnonzero(np.isin(records.id, [n for n, _ in samples])) if samples else ():
            sample = samples.get((records.id[row], records.start_ns[row]))
            if sample is not None and not self.detail(row).samples:
                self._add_samples(row, (tuple(map(schema.op_of, sample.ops)),))

    def _add_samples(self, row: Any, samples: tuple[tuple[Op, ...], ...]) -> None:
        if samples:
            detail = self.detail(row)
            self.records.detail[row] = len(self.details)
            self.details.append(detail._replace(samples=detail.samples + samples))

    def _unite_writers(self, pairs: Iterable[Sequence[int]]) -> None:
        """Two writers that saw one execution watched one device, so they are billed as one."""
        united: dict[int, int] = {}
        for pair in pairs:
            both = {united.get(number, number) for number in pair}
            *others, chosen = sorted(both, key=lambda n: (n in self.writers, n))
            for other in others:
                united = {n: chosen if to == other else to for n, to in united.items()}
                united[other] = chosen
                for table in (self.records, self.ends):
                    table.replace("writer", np.where(table.writer == other, chosen, table.writer))
                if other in self.writers:
                    self._describe(msgspec.structs.replace(self.writers.pop(other), writer=chosen))
