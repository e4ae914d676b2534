"""What is known about an execution once it has ended."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import attrs

from ifrt_py.core import native
from ifrt_py.core.custom_options import PROFILING_KEY, CustomOptions, OptionValue
from ifrt_py.core.outcomes import Outcome

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

MAX_SHAPES = 16


def recorded_shapes(shapes: Iterable[Iterable[object]]) -> Shapes:
    """Shapes as a record keeps them. A size that is not known yet is -1.

    Of more than `MAX_SHAPES` arguments, which are mostly weights, it keeps the last distinct ones.
    """
    known = [tuple(size if type(size) is int else -1 for size in shape) for shape in shapes]
    if len(known) > MAX_SHAPES:
        known = list(dict.fromkeys(reversed(known)))[MAX_SHAPES - 1 :: -1]
    return tuple(known)


@attrs.frozen(weakref_slot=False)
class DeviceTime:
    """One device's part in an execution on several.

    Attributes:
        device: The device, as `cpu:2`.
        start_ns: When it began, in nanoseconds since the Unix epoch.
        run_ns: How long it took, collectives included.
        collective_ns: The part of that spent inside collectives, waiting or exchanging.
    """

    device: str
    start_ns: int
    run_ns: int
    collective_ns: int = 0

    @property
    def compute_ns(self) -> int:
        """The time that the device worked on its own."""
        return self.run_ns - self.collective_ns


@native.struct
@attrs.frozen(weakref_slot=False)
class ExecutionRecord:
    """One request's execution, successful or not.

    Attributes:
        id: The runtime's own number for the record, unique in its process.
        execution_id: The `Launch.id` that served it: the same as `id`, except for a request that
            was queued or batched. None if it was never launched.
        executable: The executable's name.
        launch_id: The caller's label.
        custom_options: The call's own and the ambient options, merged.
        start_ns: When the request was made, in nanoseconds since the Unix epoch.
        dispatch_ns: Time on the host, checking and launching.
        queue_ns: Time spent waiting for the device or for inputs.
        run_ns: Time on the device. A member of a batch gets its share.
        counters: What the backend and kernels reported. A member of a batch gets its share.
        error: The error's class and message, or None.
        estimated: Whether the times are the host's estimates, not the device's measurements.
        batch_size: How many requests shared the execution.
        shared_ns: Time that the execution ran on behalf of the other members of the batch.
        device_times: Each local device's part, if there were several devices.
        process_index: The process, in a job of several.
        request_id: The same for all records of one request, and unique across processes. None for
            a plain call, which is a request by itself.
        devices: The local devices that it ran on or waited for, as `cpu:0`.
        first_run: Whether it was the executable's first run, which sets up kernels and memory.
        outcome: "ok", or what `error` stands for: "failed", "refused", "cancelled" or "deadline".
        input_shapes: The shapes of its arguments, without the bound ones. For a batch, the whole's.
        held_ns: The part of `queue_ns` that came before the launch, as in a `serving.Queue`.
    """

    id: int
    execution_id: int | None
    executable: str
    launch_id: int
    custom_options: CustomOptions
    start_ns: int
    dispatch_ns: int
    queue_ns: int
    run_ns: int
    counters: Mapping[str, int | float] = attrs.field(factory=dict, hash=False)
    error: str | None = None
    estimated: bool = False
    batch_size: int = 1
    shared_ns: int = 0
    device_times: tuple[DeviceTime, ...] = ()
    process_index: int = 0
    request_id: int | None = None
    devices: tuple[str, ...] = ()
    first_run: bool = False
    outcome: Outcome = attrs.Factory(
        lambda self: "ok" if self.error is None else "failed", takes_self=True
    )
    input_shapes: Shapes = ()
    held_ns: int = 0

    @property
    def key(self) -> OptionValue | None:
        """The profiling key, or None."""
        return self.custom_options.get(PROFILING_KEY)

    @property
    def total_ns(self) -> int:
        """The time from the request to the end of its execution."""
        return self.dispatch_ns + self.queue_ns + self.run_ns + self.shared_ns
