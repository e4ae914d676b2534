"""Bills live records."""

import bisect
from collections.abc import Sequence

from ifrt_py import ExecutionRecord

MAX_REMEMBERED_SPANS = 8192


def held_up_ns(record: ExecutionRecord) -> int:
    """For how long a run's first devices only waited, in a collective, for the last to start."""
    starts = [time.start_ns for time in record.device_times] or [0]
    waits = [time.collective_ns for time in record.device_times] or [0]
    return min(max(starts) - min(starts), max(waits), record.run_ns + record.shared_ns)


class Meter:
    """The same for a counter, which cannot wait to see what overlaps: the first to end pays."""

    def __init__(self) -> None:
        # For each device, the starts and ends of the spans that are paid for, in turn.
        self._paid: dict[str, list[int]] = {}

    def bill(self, records: Sequence[ExecutionRecord]) -> list[int]:
        """The nanoseconds of each record. The members of a batch come together."""
        fractions: dict[int | None, float] = {None: 0.0}
        for record in sorted(records, key=lambda record: record.start_ns + record.total_ns):
            if record.execution_id not in fractions:
                end, length = record.start_ns + record.total_ns, record.run_ns + record.shared_ns
                start = end - length + held_up_ns(record)
                unpaid = [self._pay(each, start, end) for each in record.devices or ("",)]
                fractions[record.execution_id] = sum(unpaid) / len(unpaid) / max(length, 1)
        return [int(record.run_ns * fractions[record.execution_id]) for record in records]

    def _pay(self, device: str, start: int, end: int) -> int:
        edges = self._paid.setdefault(device, [])
        low, high = bisect.bisect_left(edges, start), bisect.bisect_right(edges, end)
        inside = [start] * (low % 2) + edges[low:high] + [end] * (high % 2)
        edges[low:high] = [start] * (1 - low % 2) + [end] * (1 - high % 2)
        if len(edges) > 2 * MAX_REMEMBERED_SPANS:
            del edges[1 : MAX_REMEMBERED_SPANS + 1]  # their gaps now count as paid for
        return end - start - sum(inside[1::2]) + sum(inside[::2])
