"""What ledgers' files lack, from the marks that the ledgers left in them."""

from collections.abc import Iterable

import attrs

from ifrt_profiling.store.schema import FileMark
from ifrt_profiling.text import counted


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


def gaps_of(found: Iterable[FileMark]) -> Gaps:
    distinct = {(mark.writer, mark.number): mark for mark in found}
    marks = [distinct[place] for place in sorted(distinct)]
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
