"""How far apart two hosts' clocks are, by round trips through the store."""

import time

from ifrt_py import UnavailableError
from ifrt_xla.store import Store

ROUNDS = 12


def measure(store: Store, process: int, timeout: float) -> tuple[int, int]:
    """How far the clock of `process` is ahead of ours, and the bound on the error.

    It read its clock between our two readings, so the midpoint is off by at most half the trip.
    """
    trips = []
    for number in range(ROUNDS):
        asked = time.time_ns()
        store.put(f"ask/{number}", b"?")
        if (theirs := store.get(f"answer/{number}", timeout)) is None:
            raise UnavailableError(f"process {process} did not tell its time within {timeout:g} s")
        answered = time.time_ns()
        trips.append((int(theirs) - (asked + answered) // 2, (answered - asked + 1) // 2))
    store.delete()
    return min(trips, key=lambda trip: abs(trip[1]))


def answer(store: Store, timeout: float) -> None:
    """The other side of `measure`."""
    for number in range(ROUNDS):
        if store.get(f"ask/{number}", timeout) is None:
            raise UnavailableError(f"process 0 did not ask for the time within {timeout:g} s")
        store.put(f"answer/{number}", b"%d" % time.time_ns())
