"""An execution's times: from its backend's probe, or else as the host sees them."""

import logging
import operator
import time
from collections.abc import Sequence

from ifrt_py.backend import Timing
from ifrt_py.core.array import Array
from ifrt_py.runtime.execution.state import Execution

_UNKNOWN: Timing = (0, 0, None, ())
_NOT_YET = 2**63 - 1


def finish_timed(executions: Sequence[Execution]) -> None:
    """Turns probes into `finish`, for those that have seen an end. The oldest comes first.

    A probe sees the end a moment before the outputs are ready, so the newest of each lane is
    waited for. A lane runs in order, which settles the older ones with no further waiting.
    """
    settled = set()
    for execution in reversed(executions):
        # A status has users' callbacks, which belong on the thread that already waits for it.
        if execution.is_finished or execution.completion is None or execution.options.fill_status:
            continue
        if (timing := _reported(execution))[1]:
            if execution.lane in settled and getattr(execution.probe, "sees_failures", True):
                execution.finish(None, timing)
            else:
                execution.block()
                settled.add(execution.lane)


def best_timing(execution: Execution) -> tuple[Timing, bool]:
    """The times of a finished execution, and whether they are estimates."""
    start, end, counters, devices = timing = _reported(execution)
    if start and end:
        return timing, getattr(execution.probe, "is_estimate", False)
    assert execution.finished_ns is not None
    end = execution.finished_ns
    start = min(start or execution.started_ns or end, end)
    # A synchronous backend is timed round its `run`, which is exact.
    return (start, end, counters, devices), is_asynchronous(execution)


def timing_so_far(execution: Execution) -> Timing:
    """The times of an execution in flight, as if it ended now."""
    start, end, _, _ = _reported(execution)
    now = time.monotonic_ns()
    return min(start or execution.started_ns or now, now), end or now, None, ()


def is_asynchronous(execution: Execution) -> bool:
    """Whether it runs where the runtime cannot time it."""
    return execution.completion is not None or bool(execution.finishes_itself)


def estimate(
    execution: Execution, outputs: Sequence[Array], ahead: Execution | None, *, has_one_stream: bool
) -> None:
    """Takes it to start when it is dispatched, or when the execution `ahead` of it finishes.

    Its end is when a waiting thread wakes. Unless all work is in one stream, waits for other
    threads' work count as run time.
    """
    if (has_ended := execution.poll(outputs)) and not has_one_stream:
        execution.started_ns = execution.called_ns  # it ran inside the call
        return
    execution.started_ns = execution.dispatched_ns
    if ahead is not None and ahead.is_finished:
        _start_after(ahead, execution)
    elif ahead is not None:
        execution.started_ns = _NOT_YET  # its own end may be seen before the other's
        ahead.watch().when_open(lambda: _start_after(ahead, execution))
    if not has_ended:
        execution.watch()


def _start_after(ahead: Execution, execution: Execution) -> None:
    execution.started_ns = max(execution.dispatched_ns or 0, ahead.finished_ns or 0)


def _reported(execution: Execution) -> Timing:
    """What the backend has said so far. A failure is logged, as the asker must go on."""
    try:
        timing = execution.timing or (execution.probe.read() if execution.probe else _UNKNOWN)
        start, end, counters, devices = timing
        return operator.index(start), operator.index(end), counters, devices
    except BaseException:
        if "timing failed" not in execution.info.warned:
            execution.info.warned.add("timing failed")
            logging.getLogger("ifrt_py").exception("no timing from a backend; estimating instead")
        return _UNKNOWN
