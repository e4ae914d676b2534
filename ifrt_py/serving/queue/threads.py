"""The threads of a queue. They do whatever can block, so that no caller has to."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from ifrt_py.core.errors import Error, ExecutionError, ResourceExhaustedError
from ifrt_py.runtime.request import CALLER_WAITS
from ifrt_py.runtime.result import ExecuteResult
from ifrt_py.serving.admission.lifetime import start_thread
from ifrt_py.serving.admission.queued_request import Times
from ifrt_py.serving.buckets.layout import Bucket
from ifrt_py.serving.queue.call import Call
from ifrt_py.serving.queue.scheduler import BatchScheduler


@attrs.frozen
class _Launched:
    calls: Sequence[Call]
    bucket: Bucket
    result: ExecuteResult
    since: float


class QueueThreads:
    """One launches, in order; one fetches inputs and compiles; one awaits each result in flight."""

    def __init__(self, scheduler: BatchScheduler, to_host: bool) -> None:
        self._scheduler = scheduler
        self._to_host = to_host
        self._launched: queue.SimpleQueue[_Launched | None] = queue.SimpleQueue()
        self._finishers = [_repeat("ifrt-queue-finish", self._finish_next)]
        self._preparer = _repeat("ifrt-queue-prepare", self._prepare_next)

    def launch_all(self) -> None:
        """The launching thread's work. It returns when that is over and the others have left."""
        while self._launch_next():
            pass
        for _ in self._finishers:
            self._launched.put(None)
        for thread in (self._preparer, *self._finishers):
            thread.join()

    def launch_here(self, calls: Sequence[Call]) -> None:
        """On the caller's thread, which also finishes them if they ran inside the launch."""
        token = CALLER_WAITS.set(True)
        try:
            self._launch_or_fail(calls)
        finally:
            CALLER_WAITS.reset(token)

    # Each step is a call of its own, so that an idle thread holds no request's data.

    def _launch_next(self) -> bool:
        if calls := self._scheduler.take():
            self._launch_or_fail(calls)
        return bool(calls)

    def _launch_or_fail(self, calls: Sequence[Call]) -> None:
        try:
            launched = self._launch(calls)
        except BaseException as error:
            self._scheduler.release(calls)
            self._scheduler.fail(calls, _as_error(calls, error))
            return
        if launched is None:
            self._scheduler.release(calls)
        elif CALLER_WAITS.get() and launched.result.done():
            self._finish(launched)
        else:
            self._launched.put(launched)

    def _launch(self, calls: Sequence[Call]) -> _Launched | None:
        if len(self._finishers) < len(self._scheduler.admission.places):
            self._finishers.append(_repeat("ifrt-queue-finish", self._finish_next))
        model, items = self._scheduler.model, [call.item for call in calls]
        bucket = model.layout.bucket_of(items)
        executable, args = model.executable(bucket), model.layout.pad(items, bucket)
        if not self._scheduler.commit(calls):
            return None
        requests, now = [each for call in calls for each in call.members], time.monotonic()
        try:
            result = executable.execute_for(requests, args)
        except Exception as error:
            for request in requests:
                executable.record_failure(request, error)
            raise
        if calls[0].can_stop:
            self._scheduler.stop_when_unwanted(calls, result.cancel)
        return _Launched(calls, bucket, result, now)

    def _finish_next(self) -> bool:
        if (launched := self._launched.get()) is not None:
            self._finish(launched)
        return launched is not None

    def _finish(self, launched: _Launched) -> None:
        scheduler, calls = self._scheduler, launched.calls
        try:
            try:
                outputs = launched.result.wait()
            finally:
                scheduler.release(calls, time.monotonic() - launched.since)
            parts = scheduler.model.layout.cut(
                [call.item for call in calls], launched.bucket, outputs
            )
            if self._to_host:
                parts = [list(map(_on_host, own)) for own in parts]
        except BaseException as error:
            scheduler.fail(calls, _as_error(calls, error))
        else:
            if (timing := launched.result.timing) is not None:
                start, end = timing[:2]
                for call in calls:
                    call.result.timing = timing
                    call.result.times = Times(
                        start - call.request.received_ns, end - start, len(calls)
                    )
            scheduler.deliver(calls, parts)

    def _prepare_next(self) -> bool:
        if (call := self._scheduler.next_held()) is None:
            return False
        try:
            self._scheduler.model.fetch(call.item)
            if call.needs is not None:
                call.request.run(self._scheduler.model.executable, call.needs)
        except BaseException as error:
            # The bucket was its batch's. By itself, the call may need one that does compile.
            if call.alone or call.needs is None:
                self._scheduler.admission.end(call, _as_error([call], error))
            call.alone = True
        self._scheduler.prepared(call)
        return True


def _on_host(output: Any) -> Any:
    """NumPy has no dtype for a typed PRNG key, so that stays where it is."""
    return np.asarray(output) if isinstance(output.dtype, np.dtype) else output


def _as_error(calls: Sequence[Call], cause: BaseException) -> Error:
    if isinstance(cause, Error):
        return cause
    kind = ResourceExhaustedError if isinstance(cause, MemoryError) else ExecutionError
    error = kind(f"{calls[0].label} failed: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


def _repeat(name: str, step: Callable[[], bool]) -> threading.Thread:
    def run() -> None:
        while step():
            pass

    return start_thread(name, run)
