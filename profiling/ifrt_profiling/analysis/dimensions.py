"""What requests can be grouped and chosen by: their options, and a few facts of their own."""

from typing import NamedTuple

import numpy as np

from ifrt_profiling.analysis.books import STATES, Books
from ifrt_profiling.store.columns import NONE, Column, firsts, totals
from ifrt_py import PROFILING_KEY

BUILT_IN = ("executable", "outcome", "worker", "key")
"""Each of these names stands for a fact of the request, unless it has a custom option so named."""


class Uses(NamedTuple):
    """A row for each executable of each request, in the order of the requests.

    A request without records has one row, for the executable that it asked for.

    Attributes:
        position: Its request's, among those that were given.
        device: What its executions of that executable cost.
        latency: How much of its latency it spent in them. A moment in several counts for the one
            that ended first, as the others were waiting for that.
        devices: The code of the devices of the first of them.
        run_start: When the first of them began to run.
        run_end: When the last of them ended.
    """

    position: Column
    executable: Column
    device: Column
    latency: Column
    devices: Column
    run_start: Column
    run_end: Column


def is_built_in(books: Books, name: str) -> bool:
    return name in BUILT_IN and not (books.option(name) != NONE).any()


def values_of(books: Books, name: str) -> Column:
    """For each request, the code of its value. Of several executables, that is the first."""
    if not is_built_in(books, name):
        return books.option(name)
    if name == "outcome":
        outcomes: Column = books.codes.encode(STATES)[books.state]
        return outcomes
    if name == "worker":
        return of_writers(books, {n: f"{w.host}:{w.pid}" for n, w in books.store.writers.items()})
    return books.executable if name == "executable" else books.option(PROFILING_KEY)


def of_writers(books: Books, texts: dict[int, str]) -> Column:
    """For each request, the code of its writer's text, or `NONE` if the files describe none."""
    numbers = np.array([NONE, *sorted(texts)])
    codes = books.codes.encode([texts.get(number) for number in numbers.tolist()])
    places = np.searchsorted(numbers, books.writer, "right") - 1
    return np.where(numbers[places] == books.writer, codes[places], NONE)


def has_value(books: Books, name: str, code: int) -> Column:
    """For each request, whether it has that value. Any of its executables counts."""
    found: Column = values_of(books, name) == code
    if name == "executable" and is_built_in(books, name):
        found[books.owner] = False
        found[books.owner[books.records.executable == code]] = True
    return found


def uses_of(books: Books, requests: Column) -> Uses:
    records, (rows, position) = books.records, books.rows_of(requests)
    order = np.lexsort((books.run_end[rows], position))
    rows, position = rows[order], position[order]
    began = books.start[requests][position]
    end = np.clip(books.run_end[rows], began, began + books.latency[requests][position])
    counted_to = np.where(firsts(position), began, np.roll(end, 1))
    latency = np.maximum(end - np.maximum(records.start_ns[rows], counted_to), 0)
    # The steps of a merged record are spread over all of its time.
    is_merged = books.generations.steps[rows] > 1
    run_start = np.where(is_merged, records.start_ns[rows], books.run_start[rows])

    bare = np.flatnonzero(np.bincount(position, minlength=len(requests)) == 0)
    executable = np.append(records.executable[rows], books.executable[requests[bare]])
    pairs = np.append(position, bare) << 32 | executable
    pairs, first, use = np.unique(pairs, return_index=True, return_inverse=True)
    use, starts = use[: len(rows)], books.start[requests[bare]]
    last_end = np.zeros(len(pairs), np.int64)
    np.maximum.at(last_end, use, books.run_end[rows])
    first_start = np.append(run_start, starts)[first]
    return Uses(
        position=pairs >> 32,
        executable=executable[first],
        device=totals(use, books.billed[rows], len(pairs)),
        latency=totals(use, latency, len(pairs)),
        devices=np.append(records.devices[rows], np.full(len(bare), NONE, np.int32))[first],
        run_start=first_start,
        run_end=np.maximum(last_end, first_start),
    )
