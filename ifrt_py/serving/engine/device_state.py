"""A state on the device, which each execution passes on to the next."""

import collections
from collections.abc import Callable
from typing import Any


class DeviceState:
    """Makes its arrays when they are first needed.

    Attributes:
        used: The slots that hold something of a request.
        reach: For each slot, the position from which no token has been read into it.
    """

    def __init__(self, make: Callable[[], list[Any]]) -> None:
        self._make = make
        self._arrays: list[Any] | None = None
        self.used: set[int] = set()
        self.reach = collections.Counter[int]()

    @property
    def arrays(self) -> list[Any]:
        if self._arrays is None:
            self._arrays = self._make()
        return self._arrays

    def replace(self, outputs: list[Any]) -> None:
        """Takes the last of an execution's `outputs`."""
        self._arrays = outputs[-len(self.arrays) :]

    def note_written(self, slot: int, end: int) -> None:
        self.reach[slot] = max(self.reach[slot], end)

    def overwrite(self, slot: int, reach: int) -> int:
        """Notes that a slot gets contents of this `reach`, and gives how far to write for that."""
        end, self.reach[slot] = max(self.reach[slot], reach), reach
        return end

    def lose(self) -> None:
        """An execution has failed. The next gets new arrays."""
        self._arrays, self.used, self.reach = None, set(), collections.Counter()
