"""Which device held the others up."""

from collections.abc import Iterable, Sequence

from ifrt_py import DeviceTime, ExecutionRecord


def straggler(records: ExecutionRecord | Iterable[ExecutionRecord]) -> DeviceTime | None:
    """The device that the others waited for, or None if there was only one.

    Pass one record, or one execution's records from several hosts. Collectives make all devices
    end together, so it is the one that was slowest outside them, by a late start or by its work.
    """
    listed = [records] if isinstance(records, ExecutionRecord) else records
    return slowest_device([time for record in listed for time in record.device_times])


def slowest_device(times: Sequence[DeviceTime]) -> DeviceTime | None:
    """The same, among the parts of one execution."""
    return max(times, key=lambda time: time.start_ns + time.compute_ns) if len(times) > 1 else None
