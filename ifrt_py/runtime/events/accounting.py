"""Turns finished executions into records."""

import itertools
import time
from collections.abc import Mapping
from typing import Any

from ifrt_py.backend import Timing
from ifrt_py.core import native
from ifrt_py.core.outcomes import error_text, outcome_of
from ifrt_py.core.record import DeviceTime, ExecutionRecord
from ifrt_py.runtime.execution.info import ExecutableInfo
from ifrt_py.runtime.execution.state import Execution
from ifrt_py.runtime.execution.timing import best_timing, timing_so_far
from ifrt_py.runtime.outbox import MAX_PENDING
from ifrt_py.runtime.request import Request, Step


class _NoCounters(dict[str, int | float]):
    """One empty map for all records without counters."""

    def _refuse(self, *args: object, **kwargs: object) -> None:
        raise TypeError("a record's counters are read-only")

    __setitem__ = __ior__ = setdefault = update = _refuse  # type: ignore[assignment]


NO_COUNTERS = _NoCounters()


def plain_records(ready: list[ExecutionRecord]) -> Any:
    """A `PlainRecords` of cpp/records.cc that adds to `ready`, or None without the extension."""
    if (extension := native.extension()) is None:
        return None
    plain = extension.PlainRecords()
    plain.ready, plain.limit, plain.offset = ready, MAX_PENDING, epoch_offset()
    plain.no_counters, plain.ok = NO_COUNTERS, "ok"
    return plain


def epoch_offset() -> int:
    """What to add to a reading of the monotonic clock for nanoseconds since the Unix epoch."""
    # A thread switch between two readings would skew the answer, so take the closest pair.
    readings = [(time.monotonic_ns(), time.time_ns(), time.monotonic_ns()) for _ in range(3)]
    before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return wall - (before + after) // 2


def records_of(execution: Execution, offset: int, plain: Any = None) -> list[ExecutionRecord]:
    """One record for each request of a finished execution. `plain` is from cpp/records.cc."""
    timing = best_timing(execution)
    if plain is not None and (record := plain.make(execution, timing)):
        return [record]
    return _records(execution, timing, offset)


def records_so_far(execution: Execution, offset: int) -> list[ExecutionRecord]:
    """The same for one that is in flight, as if it ended now."""
    return _records(execution, timing_so_far(execution), offset)


def _records(execution: Execution, timing: Timing, offset: int) -> list[ExecutionRecord]:
    (start, end, counters, devices, estimated, _), info = timing, execution.info
    called, dispatched, run = execution.called_ns, execution.dispatched_ns or start, end - start
    counters = _sum(execution.counters, counters)
    error = None if execution.error is None else error_text(execution.error)
    outcome = outcome_of(execution.error)
    device_times = tuple(
        DeviceTime(device, began + offset, ended - began, collective)
        for device, (began, ended, collective) in zip(info.devices, devices, strict=False)
        if began and ended
    )

    def record_of(
        number: int,
        request: Request | Execution,
        whole: Request | None,
        waited: int,
        share: int,
        counters: Mapping[str, int | float],
    ) -> ExecutionRecord:
        return ExecutionRecord(
            id=number,
            execution_id=execution.id,
            executable=info.name,
            launch_id=request.options.launch_id,
            custom_options=request.custom_options,
            start_ns=called - waited + offset,
            # A small program runs inside the call, which is run time and not dispatch.
            dispatch_ns=min(dispatched, start) - called,
            queue_ns=max(start - dispatched, 0) + waited,
            run_ns=share,
            counters=counters,
            error=error,
            estimated=estimated,
            batch_size=len(execution.batch or (execution,)),
            shared_ns=run - share,
            device_times=device_times,
            process_index=info.process_index,
            request_id=whole.request_id if whole else None,
            devices=info.devices,
            first_run=info.first_id == execution.id,
            outcome=outcome,
            input_shapes=execution.input_shapes or (),
            held_ns=waited,
        )

    if (steps := execution.steps) is None:
        return [record_of(execution.id, execution, execution.request, 0, run, counters)]
    weights = [step.request.weight for step in steps]
    counted = {name: _shares(amount, weights) for name, amount in counters.items()}
    return [
        record_of(
            step.id,
            step.request,
            step.whole,
            max(called - step.waiting_since_ns, 0),
            share,
            _sum({name: shares[index] for name, shares in counted.items()}, step.counters),
        )
        for index, (step, share) in enumerate(zip(steps, _shares(run, weights), strict=True))
    ]


def _shares(amount: Any, weights: list[int]) -> list[Any]:
    totals = [0, *itertools.accumulate(weights)]
    if isinstance(amount, float):
        return [amount * (weight / totals[-1]) for weight in weights]
    # Differences of running totals, so that they add up exactly.
    edges = itertools.pairwise(amount * total // totals[-1] for total in totals)
    return [high - low for low, high in edges]


def record_of_failure(info: ExecutableInfo, step: Step, error: BaseException) -> ExecutionRecord:
    """The record of a request that was never launched."""
    waited = time.monotonic_ns() - step.waiting_since_ns
    return ExecutionRecord(
        id=step.id,
        execution_id=None,
        executable=info.name,
        launch_id=step.request.options.launch_id,
        custom_options=step.request.custom_options,
        start_ns=step.waiting_since_ns + epoch_offset(),
        dispatch_ns=0,
        queue_ns=waited,
        run_ns=0,
        counters=NO_COUNTERS,
        error=error_text(error),
        process_index=info.process_index,
        request_id=step.whole.request_id,
        devices=info.devices,
        outcome=outcome_of(error),
        held_ns=waited,
    )


def _sum(*parts: Mapping[str, int | float] | None) -> Mapping[str, int | float]:
    total: dict[str, int | float] = {}
    for name, amount in itertools.chain.from_iterable(part.items() for part in parts if part):
        total[name] = total.get(name, 0) + amount
    return total or NO_COUNTERS
