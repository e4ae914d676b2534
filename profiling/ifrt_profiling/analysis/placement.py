"""Which records used the same device, within one writer and across the processes of a host."""

import collections
import functools

import numpy as np

from ifrt_profiling.analysis.billing import by_device
from ifrt_profiling.store.columns import Column, grouped
from ifrt_profiling.store.store import Store


class Placement:
    """Each record's devices as bits: two records share a device if their bits overlap.

    Past 64 devices in a process, or on a host, the bits repeat.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    @functools.cached_property
    def label_bits(self) -> Column:
        """For comparing the records of one writer."""
        bits = np.zeros(self._store.records.size, np.uint64)
        for of_writer in grouped(self._store.records.writer).values():
            for index, rows in enumerate(by_device(self._store, of_writer).values()):
                bits[rows] |= np.uint64(1 << index % 64)
        return bits

    @functools.cached_property
    def physical_bits(self) -> Column:
        """For comparing the records of `neighbours`. A device without an identity has no bit."""
        store, bits = self._store, np.zeros(self._store.records.size, np.uint64)
        numbers: dict[str, dict[str, int]] = collections.defaultdict(dict)
        for number, of_writer in grouped(store.records.writer).items() if self.neighbours else ():
            if (writer := store.writers.get(number)) is None:
                continue
            on_host = numbers[writer.host]
            for label, rows in by_device(store, of_writer).items():
                if identity := writer.devices.get(label):
                    bits[rows] |= np.uint64(1 << on_host.setdefault(identity, len(on_host)) % 64)
        return bits

    @functools.cached_property
    def neighbours(self) -> dict[int, list[int]]:
        """For each writer that shares a physical device with others, those others."""
        users = collections.defaultdict(set)
        for number, writer in self._store.writers.items():
            for identity in filter(None, writer.devices.values()):
                users[writer.host, identity].add(number)
        found = collections.defaultdict[int, set[int]](set)
        for numbers in users.values():
            for number in numbers:
                found[number] |= numbers - {number}
        return {number: sorted(others) for number, others in found.items() if others}
