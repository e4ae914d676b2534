"""The one billing rule: each moment of a device is billed once, in equal parts to what ran in it.

Each writer's records are billed by themselves, so that reading files together changes no bill.
"""

from typing import NamedTuple

import numpy as np

from ifrt_profiling.store.columns import NONE, Column, grouped
from ifrt_profiling.store.store import Store
from ifrt_py import DeviceTime


class Runs(NamedTuple):
    """For each record of a store: when its execution began and ended, and what the record pays."""

    start: Column
    end: Column
    billed: Column


def bill(store: Store) -> Runs:
    """A run on several devices pays the mean of what it would pay on each."""
    records = store.records
    start = records.start_ns + records.dispatch_ns + records.queue_ns
    end = start + records.run_ns + records.shared_ns
    own = records.run_ns.copy()
    for row in store.detailed_rows():
        length = int(end[row] - start[row])
        if held_up := max(min(_held_up_ns(store.detail(row).device_times), length), 0):
            own[row] *= 1 - held_up / length
            start[row] += held_up

    paid, counts = np.zeros((2, records.size), np.int64)
    for of_writer in grouped(records.writer).values():
        launched = of_writer[records.execution_id[of_writer] != NONE]
        for rows in by_device(store, launched).values():
            paid[rows] += _shares(start[rows], end[rows], own[rows])
            counts[rows] += 1
    return Runs(start, end, paid // np.maximum(counts, 1))


def by_device(store: Store, rows: Column) -> dict[str, Column]:
    """For each device's label, those of `rows` that used it. Version 1 names none: "" has those."""
    parts: dict[str, list[Column]] = {}
    for code, places in grouped(store.records.devices[rows]).items():
        for label in dict.fromkeys(store.codes[code] or ("",)):
            parts.setdefault(label, []).append(rows[places])
    return {label: np.concatenate(parts[label]) for label in sorted(parts)}


def _held_up_ns(times: tuple[DeviceTime, ...]) -> int:
    """For how long a run's first devices only waited, in a collective, for the last to start."""
    if not times:
        return 0
    starts = [time.start_ns for time in times]
    return min(max(starts) - min(starts), max(time.collective_ns for time in times))


def _shares(start: Column, end: Column, own: Column) -> Column:
    """What each record pays on one device. Executions that overlap pay equal parts.

    `start` and `end` are its execution's, and `own` is its part of that as a member of a batch.
    """
    weight = own / np.maximum(end - start, 1)
    times = np.concatenate([start, end])
    order = np.argsort(times, kind="stable")
    running = np.cumsum(np.concatenate([weight, -weight])[order]).round(4)[:-1]
    # What an execution is spared up to each time. It stays exactly level while none overlap.
    spared = np.empty(len(times))
    steps = np.diff(times[order]) * (1 - 1 / np.maximum(running, 1))
    spared[order] = np.concatenate([[0], np.cumsum(steps)])
    discount = np.ceil(weight * (spared[len(start) :] - spared[: len(start)]))
    paid: Column = np.maximum(own - discount.astype(np.int64), 0)
    return paid
