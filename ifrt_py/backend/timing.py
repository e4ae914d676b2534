"""What a backend says of an execution's times."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, Self


class Timing(NamedTuple):
    """When an execution ran, on this process's `time.monotonic_ns`. A time of 0 is not yet reached.

    A device with another clock uses `of_duration`.

    Attributes:
        counters: What its kernels reported.
        devices: If it has several, each one's start, end and time in collectives.
        is_estimate: Whether the record should say that the times are not exact.
        may_have_failed: For a `Probe` that cannot tell a success from a failure by the end alone.
    """

    start_ns: int
    end_ns: int
    counters: Mapping[str, int | float] | None = None
    devices: Sequence[tuple[int, int, int]] = ()
    is_estimate: bool = False
    may_have_failed: bool = False

    @classmethod
    def of_duration(
        cls,
        run_ns: int,
        *,
        ended_ns_ago: int = 0,
        counters: Mapping[str, int | float] | None = None,
    ) -> Self:
        """For a run that took `run_ns`, and whose news took `ended_ns_ago` to get here."""
        end = time.monotonic_ns() - ended_ns_ago
        return cls(end - run_ns, end, counters)


class Probe(Protocol):
    """The device's own measurement of an execution."""

    def read(self) -> Timing:
        """What is known so far. An end says that the execution succeeded. Never blocks."""
