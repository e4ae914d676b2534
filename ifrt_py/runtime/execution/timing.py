"""An execution's times: from its backend's probe, or else as the host sees them."""

import logging
import operator
import time
from collections.abc import Sequence

from ifrt_py.backend import Timing
from ifrt_py.core.array import Array
from ifrt_py.runtime.execution.state import Execution

_UNKNOWN = Timing(0, 0)
_SLACK_NS = 10**6  # by which a device's clock may be off, once it is set by the host's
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
        if (timing := _reported(execution)).end_ns:
            if execution.lane in settled and not timing.may_have_failed:
                execution.finish(None, timing)
            else:
                execution.block()
                settled.add(execution.lane)


def best_timing(execution: Execution) -> Timing:
    """The times of a finished execution. They lie between its call and about its end."""
    timing, called, finished = _reported(execution), execution.called_ns, execution.finished_ns
    assert finished is not None
    if timing.start_ns and timing.end_ns:
        if called <= timing.start_ns and timing.end_ns <= finished + _SLACK_NS:
            return timing
        return _within(timing, called, finished)
    start, is_estimate = timing.start_ns or execution.started_ns, is_asynchronous(execution)
    if not start and execution.error is None:  # its backend has not said when it began
        dispatched = execution.dispatched_ns or finished
        start, is_estimate = dispatched if dispatched < finished else called, True
    start = min(start or finished, finished)
    return Timing(start, finished, timing.counters, timing.devices, is_estimate)


def _within(timing: Timing, called: int, finished: int) -> Timing:
    """For times that cannot be true here. Of another clock's, only the duration can be used."""
    if called - _SLACK_NS <= timing.start_ns <= timing.end_ns <= finished + _SLACK_NS:
        return timing._replace(start_ns=called, end_ns=called + timing.end_ns - timing.start_ns)
    start = max(finished - max(timing.end_ns - timing.start_ns, 0), called)
    return Timing(start, finished, timing.counters, is_estimate=True)


def timing_so_far(execution: Execution) -> Timing:
    """The times of an execution in flight, as if it ended now."""
    timing, now = _reported(execution), time.monotonic_ns()
    start = min(max(timing.start_ns or execution.started_ns or now, execution.called_ns), now)
    return Timing(start, min(max(timing.end_ns or now, start), now), is_estimate=True)


def is_asynchronous(execution: Execution) -> bool:
    """Whether it runs where the runtime cannot time it."""
    return execution.completion is not None or bool(execution.finishes_itself)


def estimate(
    execution: Execution,
    outputs: Sequence[Array],
    before: Sequence[Execution],
    *,
    has_one_stream: bool,
) -> None:
    """Takes it to start when it is dispatched, or when the last of `before` finishes.

    Those are the execution ahead of it on its stream, and the ones that make its inputs. Its end is
    when a waiting thread wakes.
    """
    if (has_ended := execution.poll(outputs)) and not has_one_stream:
        execution.started_ns = execution.called_ns  # it ran inside the call
        return
    _start_after(before, execution)
    if not has_ended:
        execution.watch()


def _start_after(before: Sequence[Execution], execution: Execution) -> None:
    if (running := next((each for each in before if not each.is_finished), None)) is not None:
        execution.started_ns = _NOT_YET  # its own end may be seen before the other's
        running.watch().when_open(lambda: _start_after(before, execution))
    else:
        ends = [each.finished_ns or 0 for each in before]
        execution.started_ns = max([execution.dispatched_ns or 0, *ends])


def _reported(execution: Execution) -> Timing:
    """What the backend has said so far. A failure is logged, as the asker must go on."""
    try:
        timing = execution.timing or (execution.probe.read() if execution.probe else _UNKNOWN)
        start, end, *rest = timing  # a probe in C++ gives a plain tuple
        return Timing(operator.index(start), operator.index(end), *rest)  # type: ignore[arg-type]
    except BaseException:
        if "timing failed" not in execution.info.warned:
            execution.info.warned.add("timing failed")
            logging.getLogger("ifrt_py").exception("no timing from a backend; estimating instead")
        return _UNKNOWN
