"""Bills live records by the ledger's rule, once it is known what ran beside them."""

import collections
import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

from ifrt_profiling.analysis import billing
from ifrt_profiling.store.store import Entry, Store
from ifrt_py import ExecutionRecord

MAX_REMEMBERED = 65_536
REMEMBERED_NS = 60 * 10**9


class _Billed(NamedTuple):
    records: Sequence[ExecutionRecord]
    last_end_ns: int


class Meter:
    """Remembers the latest records that it has billed, as a longer run may overlap them."""

    def __init__(self) -> None:
        self._billed: collections.deque[_Billed] = collections.deque()
        self._count = 0

    def bill(self, due: Sequence[ExecutionRecord], later: Sequence[ExecutionRecord]) -> list[int]:
        """The `device_ns` of each of `due`. `later` has all that ended since, or is in flight."""
        if not due:
            return []
        since = min(map(_run_start, due))
        earlier = (each.records for each in self._billed if each.last_end_ns > since)
        # A record may be known both as it stood in flight and as it ended. The first copy counts.
        known: dict[int, ExecutionRecord] = {}
        for record in itertools.chain(due, *earlier, later):
            known.setdefault(record.id, record)
        billed = billing.bill(Store().add_live(map(Entry, known.values()))).billed
        bills = dict(zip(known, billed.tolist(), strict=True))
        self._remember(due, min(map(_run_start, later), default=time.time_ns()))
        return [bills[record.id] for record in due]

    def _remember(self, records: Sequence[ExecutionRecord], needed_since_ns: int) -> None:
        self._billed.append(_Billed(records, max(r.start_ns + r.total_ns for r in records)))
        self._count += len(records)
        # A call that runs on its caller's thread is heard of only when it returns.
        horizon = min(needed_since_ns, time.time_ns() - REMEMBERED_NS)
        while self._billed and (
            self._count > MAX_REMEMBERED or self._billed[0].last_end_ns < horizon
        ):
            self._count -= len(self._billed.popleft().records)


def _run_start(record: ExecutionRecord) -> int:
    return record.start_ns + record.dispatch_ns + record.queue_ns
