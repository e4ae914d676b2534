"""Events as NumPy columns, in which a million take little time or memory."""

import collections
import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from ifrt_profiling.feed import Compile, Event, RequestEnd
from ifrt_profiling.store.entries import Entry
from ifrt_profiling.store.file_marks import FileMark, Stored
from ifrt_py import CustomOptions, ExecutionRecord

Column: TypeAlias = npt.NDArray[Any]
NONE = -1
"""In a column of numbers or codes, None."""

# For each table: its columns of numbers, and those whose values are coded.
RECORD_COLUMNS = (
    (
        *("id", "execution_id", "request_id", "start_ns", "dispatch_ns", "queue_ns", "run_ns"),
        *("shared_ns", "batch_size", "process_index", "estimated", "first_run"),
    ),
    ("executable", "error", "devices"),
)
END_COLUMNS = (
    ("request_id", "start_ns", "latency_ns", "executions", "process_index", "parent_id"),
    ("executable", "error", "outcome"),
)


class Codes:
    """Numbers each distinct value. Unlike a dict, it tells `True`, `1` and `1.0` apart."""

    def __init__(self) -> None:
        self._codes = collections.defaultdict[Any, int](itertools.count().__next__, {None: NONE})
        self._originals: dict[Any, Any] = {}
        self._tokens: list[Any] = []

    def encode(self, values: Sequence[Any]) -> Column:
        if (types := set(map(type, values))) <= {list, tuple}:
            values = list(map(tuple, values))
        elif not types <= {str, int, type(None)}:
            values = [value if type(value) is str else self._token(value) for value in values]
        return np.fromiter(map(self._codes.__getitem__, values), np.int32, len(values))

    def find(self, value: Any) -> int | None:
        """The code of `value`, if it occurs."""
        return self._codes.get(value if type(value) is str else self._token(value))

    def __getitem__(self, code: Any) -> Any:
        if len(self._tokens) != len(self._codes):
            self._tokens = list(self._codes)
        token = self._tokens[code + 1]
        return self._originals.get(token, token) if type(token) is tuple else token

    def _token(self, value: Any) -> Any:
        if value is None or type(value) is int:
            return value
        if isinstance(value, list | tuple):
            return tuple(value)
        self._originals[token := (None, repr(value))] = value
        return token


class Table:
    """Columns that grow in chunks, and are then read as attributes."""

    def __init__(self, names: Iterable[str]) -> None:
        self._chunks: dict[str, list[Column]] = {name: [] for name in names}
        self.size = 0

    def extend(self, columns: Mapping[str, Column]) -> None:
        for name, chunks in self._chunks.items():
            chunks.append(columns[name])
        self.size += len(next(iter(columns.values())))

    def keep(self, rows: Column) -> None:
        for name in self._chunks:
            self._chunks[name] = [getattr(self, name)[rows]]
        self.size = len(rows)

    def __getattr__(self, name: str) -> Column:
        if len(chunks := self._chunks[name]) != 1:
            chunks[:] = [np.concatenate(chunks) if chunks else np.zeros(0, np.int64)]
        return chunks[0]


class Options:
    """Many maps of custom options, end to end, with names and values as codes."""

    def __init__(self, codes: Codes) -> None:
        self._codes, self._maps, self._pairs = codes, Table(["sizes"]), Table(["names", "values"])

    def extend(self, maps: Sequence[Mapping[str, Any]]) -> Column:
        """Adds `maps`, and gives their numbers."""
        names = list(itertools.chain.from_iterable(maps))
        values = list(itertools.chain.from_iterable(each.values() for each in maps))
        self._pairs.extend(
            {"names": self._codes.encode(names), "values": self._codes.encode(values)}
        )
        self._maps.extend({"sizes": np.fromiter(map(len, maps), np.int16, len(maps))})
        return np.arange(self._maps.size - len(maps), self._maps.size, dtype=np.int32)

    def column(self, name: str) -> Column:
        """For each map, the code of its value for `name`."""
        found = np.full(self._maps.size, NONE, np.int32)
        if (code := self._codes.find(name)) is not None:
            places = np.flatnonzero(self._pairs.names == code)
            found[np.searchsorted(self._ends, places, "right")] = self._pairs.values[places]
        return found

    def commonest(self, count: int) -> list[str]:
        codes, uses = np.unique(self._pairs.names, return_counts=True)
        return [self._codes[code] for code in codes[np.argsort(-uses, kind="stable")[:count]]]

    def pairs(self, numbers: Column) -> tuple[Column, Column, Column]:
        """For each option of some maps: its map's position among them, its name and its value."""
        places, positions = ranges(
            self._ends[numbers] - self._maps.sizes[numbers], self._ends[numbers]
        )
        return positions, self._pairs.names[places], self._pairs.values[places]

    def __getitem__(self, number: Any) -> CustomOptions:
        own, codes = (
            slice(self._ends[number] - self._maps.sizes[number], self._ends[number]),
            self._codes,
        )
        pairs = zip(self._pairs.names[own].tolist(), self._pairs.values[own].tolist(), strict=True)
        return CustomOptions({codes[name]: codes[value] for name, value in pairs})

    @functools.cached_property
    def _ends(self) -> Column:
        return np.cumsum(self._maps.sizes, dtype=np.int64)


class Columns:
    """Gathers events for `Books`.

    Attributes:
        records: Besides `RECORD_COLUMNS`, it has `options`, `is_open` for an execution in flight,
            and `detail`, which leads into `details` if the record has more than those.
        other_samples: Samples whose records are not here. They still show what is usual.
    """

    def __init__(self) -> None:
        self.codes = Codes()
        self.options = Options(self.codes)
        self.records = Table([*sum(RECORD_COLUMNS, ()), "options", "is_open", "detail"])
        self.ends = Table([*sum(END_COLUMNS, ()), "options"])
        self.compiles: dict[Compile, None] = {}
        self.marks: list[FileMark] = []
        self.details: list[Entry] = []
        self.other_samples: Sequence[Entry] = ()

    def add_entries(self, entries: Sequence[Entry], *, is_open: bool = False) -> None:
        detail = np.full(len(entries), NONE, np.int32)
        for index, (record, ops) in enumerate(entries):
            if ops or record.counters or record.device_times:
                detail[index] = len(self.details)
                self.details.append(entries[index])
        records = [entry.record for entry in entries]
        fields = _fields(records, RECORD_COLUMNS)
        for index in np.flatnonzero(detail != NONE).tolist():  # version 1, and other hosts' devices
            if times := records[index].device_times:
                fields["devices"][index] = tuple(time.device for time in times)
        self.add_records(fields, detail, is_open)

    def add_events(self, events: Sequence[Stored]) -> None:
        self.add_entries([Entry(event) for event in events if type(event) is ExecutionRecord])
        self.add_ends(_fields([e for e in events if type(e) is RequestEnd], END_COLUMNS))
        self.compiles |= {event: None for event in events if type(event) is Compile}
        self.marks += [event for event in events if type(event) is FileMark]

    def add_in_progress(self, events: Sequence[Event]) -> None:
        """Adds what `Feed.catch_up` gave, less what has ended since."""
        running = [Entry(event) for event in events if isinstance(event, ExecutionRecord)]
        ended = np.isin([entry.record.id for entry in running], self.records.id)
        self.add_entries(list(itertools.compress(running, ~ended)), is_open=True)
        self.add_events([event for event in events if not isinstance(event, ExecutionRecord)])

    def add_records(
        self, fields: Mapping[str, Any], detail: Column | None = None, is_open: bool = False
    ) -> None:
        """`fields` has a list for each of `RECORD_COLUMNS`, and for `custom_options`."""
        size = len(fields["id"])
        detail = np.full(size, NONE, np.int32) if detail is None else detail
        more = {"is_open": np.full(size, is_open), "detail": detail}
        self.records.extend(self._encoded(fields, RECORD_COLUMNS) | more)

    def add_ends(self, fields: Mapping[str, Any]) -> None:
        """The same for `END_COLUMNS`."""
        self.ends.extend(self._encoded(fields, END_COLUMNS))

    def has_several_processes(self) -> bool:
        return len(np.unique(self.records.process_index)) > 1

    def _encoded(
        self, fields: Mapping[str, Any], names: Sequence[Sequence[str]]
    ) -> dict[str, Column]:
        numbers, coded = names
        return {
            **{name: _numbers(name, fields[name]) for name in numbers},
            **{name: self.codes.encode(fields[name]) for name in coded},
            "options": self.options.extend(fields["custom_options"]),
        }


def _fields(events: Sequence[Any], names: Sequence[Sequence[str]]) -> dict[str, list[Any]]:
    every = [*itertools.chain.from_iterable(names), "custom_options"]
    return {name: list(map(operator.attrgetter(name), events)) for name in every}


def _numbers(name: str, values: Any) -> Column:
    if name.endswith("_id") and None in values:
        values = [NONE if value is None else value for value in values]
    return np.fromiter(
        values, bool if name in ("estimated", "first_run") else np.int64, len(values)
    )


def ranges(starts: Column, stops: Column) -> tuple[Column, Column]:
    """Every number of every range, and the position of the range that it is in."""
    sizes = np.maximum(stops - starts, 0)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return np.arange(len(owners)) + (starts - np.cumsum(sizes) + sizes)[owners], owners


def totals(groups: Column, amounts: Column, size: int) -> Column:
    """The sum of the integers `amounts` in each of `size` groups."""
    sums = np.zeros(size, np.int64)
    np.add.at(sums, groups, amounts)
    return sums
