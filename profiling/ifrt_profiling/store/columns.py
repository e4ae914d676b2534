"""NumPy columns of numbers, of coded values and of custom options."""

import collections
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from ifrt_py import CustomOptions

Column: TypeAlias = npt.NDArray[Any]
NONE = -1
"""In a column of numbers or codes, None."""


class Codes:
    """Numbers each distinct value. Unlike a dict, it tells `True`, `1` and `1.0` apart."""

    def __init__(self) -> None:
        self._codes = collections.defaultdict[Any, int](itertools.count().__next__, {None: NONE})
        self._originals: dict[Any, Any] = {}
        self._tokens: list[Any] = []

    def encode(self, values: Sequence[Any]) -> Column:
        if not set(map(type, values)) <= {str, int, tuple, type(None)}:
            values = [value if type(value) is str else self._token(value) for value in values]
        return np.fromiter(map(self._codes.__getitem__, values), np.int32, len(values))

    def decode(self, codes: Column) -> list[Any]:
        return list(map(self.__getitem__, codes.tolist()))

    def find(self, value: Any) -> int | None:
        """The code of `value`, if it occurs."""
        return self._codes.get(value if type(value) is str else self._token(value))

    def __getitem__(self, code: Any) -> Any:
        if len(self._tokens) != len(self._codes):
            self._tokens = list(self._codes)
        token = self._tokens[code + 1]
        return self._originals.get(token, token) if type(token) is tuple else token

    def _token(self, value: Any) -> Any:
        if value is None or type(value) in (int, tuple):
            return value
        self._originals[token := (None, repr(value))] = value
        return token


class Table:
    """Columns that grow in chunks, and are then read as attributes.

    A column from `numbers` that holds one value throughout takes no memory. Never write to one.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._chunks: dict[str, list[Column]] = {name: [] for name in names}
        self.size = 0

    def extend(self, columns: Mapping[str, Column]) -> None:
        for name, chunks in self._chunks.items():
            chunks.append(columns[name])
        self.size += len(next(iter(columns.values())))

    def replace(self, name: str, column: Column) -> None:
        self._chunks[name] = [column]

    def keep(self, rows: Column) -> None:
        for name in self._chunks:
            column = getattr(self, name)
            self.replace(name, column[: len(rows)] if _is_constant(column) else column[rows])
        self.size = len(rows)

    def __getattr__(self, name: str) -> Column:
        if len(chunks := self._chunks[name]) != 1:
            filled = [chunk for chunk in chunks if len(chunk)]
            if all(map(_is_constant, filled)) and len({chunk[0] for chunk in filled}) == 1:
                chunks[:] = [np.broadcast_to(filled[0][0], self.size)]
            else:
                chunks[:] = [np.concatenate(chunks) if chunks else np.zeros(0, np.int64)]
        return chunks[0]


def numbers(values: list[Any], dtype: type) -> Column:
    """A column for a `Table`, with `NONE` for None."""
    if values and values[0] == values[-1] and values.count(values[0]) == len(values):
        value: Column = np.array(NONE if values[0] is None else values[0], dtype)
        return np.ndarray(len(values), dtype, value, strides=[0])
    try:
        return np.array(values, dtype)
    except TypeError:
        return np.array([NONE if value is None else value for value in values], dtype)


def _is_constant(column: Column) -> bool:
    return column.strides == (0,)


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

    def maps(self, numbers: Column) -> list[dict[str, Any]]:
        """The maps with these numbers, as they were given to `extend`."""
        found: list[dict[str, Any]] = [{} for _ in numbers]
        positions, names, values = self.pairs(numbers)
        decoded = self._codes.decode(names), self._codes.decode(values)
        for position, name, value in zip(positions.tolist(), *decoded, strict=True):
            found[position][name] = value
        return found

    def __getitem__(self, number: Any) -> CustomOptions:
        own = slice(self._ends[number] - self._maps.sizes[number], self._ends[number])
        names, values = map(self._codes.decode, (self._pairs.names[own], self._pairs.values[own]))
        return CustomOptions(dict(zip(names, values, strict=True)))

    @functools.cached_property
    def _ends(self) -> Column:
        """Only for reading, once all maps have been added."""
        return np.cumsum(self._maps.sizes, dtype=np.int64)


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


def firsts(*keys: Column) -> Column:
    """Whether each row of sorted columns differs from the one before."""
    differs = np.ones(len(keys[0]), bool)
    differs[1:] = np.logical_or.reduce([key[1:] != key[:-1] for key in keys])
    return differs


def grouped(values: Column) -> dict[int, Column]:
    """For each distinct value, the rows that have it, in order."""
    order = np.argsort(values, kind="stable")
    starts = np.flatnonzero(firsts(values[order]))
    return dict(zip(values[order[starts]].tolist(), np.split(order, starts[1:]), strict=False))


def commonest(codes: Column, count: int, weights: Column | None = None) -> list[int]:
    """The codes with the most rows, or the largest sums of `weights`. `NONE` is never one."""
    is_known = codes != NONE
    sums = np.abs(np.bincount(codes[is_known], None if weights is None else weights[is_known]))
    present = np.flatnonzero(sums)
    found: list[int] = present[np.argsort(-sums[present], kind="stable")[:count]].tolist()
    return found
