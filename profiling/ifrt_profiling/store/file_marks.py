"""What a ledger says of itself in its files, so that a reader knows what they lack."""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import attrs

from ifrt_profiling.feed import Event
from ifrt_profiling.text import counted


class FileMark(NamedTuple):
    """A line that a ledger writes when it begins to write to a file, and when it stops.

    Attributes:
        writer: A random number that stands for the ledger.
        number: Its place among that ledger's marks. The last says how the ledger stands.
        name: The name that the file had then. Rotation knows its own files by it.
        unwritten: The ledger's `unwritten` so far.
        removed_records: How many rotation has just deleted. That includes the counts in the marks
            that it deleted, so the marks that remain add up to all that ever went.
        removed_requests: The same for requests.
    """

    writer: int
    number: int
    name: str
    start_ns: int
    is_closed: bool = False
    unwritten: int = 0
    removed_records: int = 0
    removed_requests: int = 0

    @property
    def request_id(self) -> None:
        """Unlike other events, it belongs to no request."""


Stored: TypeAlias = Event | FileMark
"""What a line of a file holds."""


@attrs.frozen
class Gaps:
    """What is known to be missing from some ledgers' files. False if nothing is.

    Attributes:
        removed_records: How many were in older files that rotation has deleted.
        removed_requests: How many requests ended in those files.
        unwritten: The sum of the ledgers' `unwritten`.
        unclosed: How many of the ledgers were never closed, and so may lack their last records.
    """

    removed_records: int = 0
    removed_requests: int = 0
    unwritten: int = 0
    unclosed: int = 0

    def __bool__(self) -> bool:
        return any(attrs.astuple(self))


def gaps_of(lines: Iterable[Stored]) -> Gaps:
    marks = sorted({line for line in lines if isinstance(line, FileMark)})
    latest = {mark.writer: mark for mark in marks}.values()
    return Gaps(
        removed_records=sum(mark.removed_records for mark in marks),
        removed_requests=sum(mark.removed_requests for mark in marks),
        unwritten=sum(mark.unwritten for mark in latest),
        unclosed=sum(not mark.is_closed for mark in latest),
    )


def remarks(gaps: Gaps) -> list[str]:
    found = []
    if gaps.removed_records or gaps.removed_requests:
        requests = counted(gaps.removed_requests, "older request")
        found.append(f"Rotation removed {requests} and {counted(gaps.removed_records, 'record')}")
    if gaps.unwritten:
        found.append(f"{counted(gaps.unwritten, 'record')} could not be written")
    if gaps.unclosed:
        which = "A ledger was" if gaps.unclosed == 1 else f"{gaps.unclosed:,} ledgers were"
        found.append(
            f"{which} never closed, as when a process is killed or still runs; "
            "the last records may be missing"
        )
    return found
