"""A few numbers for every request, from which the page works out its figures and its plots.

They take about ten bytes for each request, and give exactly the figures that the terminal prints.
"""

import bisect
import json
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from ifrt_profiling.analysis import dimensions
from ifrt_profiling.analysis.books import Books
from ifrt_profiling.analysis.labels import NO_VALUE, Labels
from ifrt_profiling.analysis.view import View
from ifrt_profiling.store.columns import NONE, Column
from ifrt_profiling.text import duration_text
from ifrt_py import PROFILING_KEY

MAX_OPTIONS, MAX_VALUES, MAX_TEXT = 16, 100_000, 2100


class Lanes:
    """Numbers the sets of devices that runs use. A device is a label on a host."""

    def __init__(self, books: Books) -> None:
        self._books = books
        self._hosts = {number: writer.host for number, writer in books.store.writers.items()}
        self._has_hosts = len(set(self._hosts.values())) > 1
        self.sets: dict[tuple[str, ...], int] = {}

    def of(self, writers: Column, devices: Column) -> Column:
        numbers, writer = np.unique(writers, return_inverse=True)
        pairs, inverse = np.unique(writer << 32 | devices + 1, return_inverse=True)
        found = [self._number(numbers[pair >> 32], (pair & 0xFFFFFFFF) - 1) for pair in pairs]
        lanes: Column = np.array(found, np.int64)[inverse]
        return lanes

    def _number(self, writer: int, devices: int) -> int:
        host = self._hosts.get(writer, "") if self._has_hosts else ""
        labels = () if devices == NONE else self._books.codes[devices] or ("device",)
        names = tuple(dict.fromkeys(f"{host} {label}".strip()[:MAX_TEXT] for label in labels))
        return self.sets.setdefault(names, len(self.sets))


class AllRequests:
    """Columns of whole numbers, end to end.

    Attributes:
        layout: What the script needs to read `blocks`.
        blocks: Each column, compressed. Its lowest bytes come first, then the next, and so on,
            as the high bytes are alike and so take no room.
    """

    def __init__(self, view: View, by: str, origin_ns: int, lanes: Lanes, room: int) -> None:
        self._books, self._requests, self._room = view.books, view.requests, room
        self.blocks: list[bytes] = []
        self.layout: dict[str, Any] = {"columns": [], "dimensions": [], "leftOut": []}
        self._add_requests(origin_ns, lanes)
        books, label = view.books, Labels(view.books.codes).of
        options = books.store.options.commonest(MAX_OPTIONS + 1)
        options = [name for name in options if name != PROFILING_KEY][:MAX_OPTIONS]
        self._add_dimension("error", books.error, lambda text: text or NO_VALUE, role="errors")
        for name in dict.fromkeys(["outcome", by, "worker", *options, "executable"]):
            if name != "executable" or not dimensions.is_built_in(books, name):
                self._add_dimension(name, dimensions.values_of(books, name), label, role="groups")
        self._add_dimension(PROFILING_KEY, books.option(PROFILING_KEY), label, role="keys")

    @property
    def size(self) -> int:
        return sum(map(len, self.blocks))

    def _add_requests(self, origin_ns: int, lanes: Lanes) -> None:
        books, requests = self._books, self._requests
        uses, start = dimensions.uses_of(books, requests), books.start[requests]
        latency = books.latency[requests]
        times = _distinct_times(np.append(latency, uses.latency))
        ranks = np.searchsorted(times, latency, "right") - 1
        codes, executable = np.unique(uses.executable, return_inverse=True)
        names = [Labels(books.codes).of(name)[:MAX_TEXT] for name in books.codes.decode(codes)]
        self.layout |= {"times": times.tolist(), "executables": names}
        self._add("gapUs", np.diff((start - origin_ns) // 1000, prepend=0))
        self._add("latency", ranks)
        self._add("state", books.state[requests])
        self._add("isCounted", books.is_served[requests])
        self._add("uses", np.bincount(uses.position, minlength=len(requests)))
        self._add("useExecutable", executable)
        self._add("useDevice", uses.device)
        self._add("useLess", ranks[uses.position] - times.searchsorted(uses.latency, "right") + 1)
        self._add("useDelayUs", (uses.run_start - start[uses.position]) // 1000)
        self._add("usePauseUs", (uses.run_end - uses.run_start - uses.device) // 1000)
        self._add("useLanes", lanes.of(books.writer[requests][uses.position], uses.devices))

    def _add_dimension(
        self, name: str, codes: Column, label: Callable[[Any], str], role: str
    ) -> None:
        """One with too many values, or for which there is no room, is named as left out."""
        distinct, column = np.unique(codes[self._requests], return_inverse=True)
        if len(distinct) <= MAX_VALUES:
            values = [label(value)[:MAX_TEXT] for value in self._books.codes.decode(distinct)]
            none = 0 if NONE in distinct[:1] else NONE
            needed = len(zlib.compress(json.dumps(values).encode(), 1)) + len(_packed(column)[1])
            if needed <= self._room - self.size:
                self._room -= needed - len(self._add(f"{role} {name}", column))
                found = {"name": name, "role": role, "values": values, "none": none}
                self.layout["dimensions"].append(found)
                return
        self.layout["leftOut"].append({"name": name, "role": role})

    def _add(self, name: str, column: Column) -> bytes:
        width, block = _packed(column)
        self.layout["columns"].append([name, len(column), width, len(block)])
        self.blocks.append(block)
        return block


def _packed(column: Column) -> tuple[int, bytes]:
    """How many bytes each number has, and those bytes."""
    numbers = np.maximum(column, 0).astype("<u8")
    width = (int(numbers.max(initial=0)).bit_length() + 7) // 8
    planes = numbers.view(np.uint8).reshape(-1, 8)[:, :width].T.tobytes()
    # Such bytes seldom repeat in rows, so searching for rows would only take time.
    packer = zlib.compressobj(strategy=zlib.Z_RLE)
    return width, packer.compress(planes) + packer.flush()


def _distinct_times(times: Column) -> Column:
    """The least of each set of times that print alike. A percentile of those prints the same."""
    ascending, found, place = np.sort(times), list[int](), 0

    def prints_otherwise(ns: int) -> bool:
        return duration_text(int(ns)) != text

    while place < len(ascending):
        found.append(int(ascending[place]))
        text = duration_text(found[-1])
        place = bisect.bisect(ascending, False, place + 1, key=prints_otherwise)
    return np.array(found, np.int64)
