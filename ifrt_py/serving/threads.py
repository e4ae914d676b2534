"""The threads of a queue. They do whatever can block, so that no caller has to."""

import atexit
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np

from ifrt_py.core.errors import Error, ExecutionError, ResourceExhaustedError
from ifrt_py.runtime.result import ExecuteResult
from ifrt_py.serving.job import Job
from ifrt_py.serving.layout import Bucket
from ifrt_py.serving.scheduler import Scheduler

_JOIN_SECONDS = 0.2


@attrs.frozen
class _Launched:
    jobs: Sequence[Job]
    bucket: Bucket
    result: ExecuteResult
    since: float


_Command: TypeAlias = Literal["close", "leave"]


class QueueThreads:
    """One launches, in order; one ends overdue jobs; one prepares; one awaits each result."""

    def __init__(self, scheduler: Scheduler, to_host: bool) -> None:
        self._scheduler = scheduler
        self._to_host = to_host
        self._launched: queue.SimpleQueue[_Launched | _Command] = queue.SimpleQueue()
        self._process = os.getpid()
        self._finishers = [_repeat("ifrt-queue-finish", self._finish_next)]
        atexit.register(self._at_exit)
        self._threads = [_start("ifrt-queue-time", scheduler.expire_deadlines)]
        self._threads.append(_repeat("ifrt-queue-prepare", self._prepare_next))
        self._launcher = _start("ifrt-queue-launch", self._launch_all)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, where the threads do not exist."""
        return os.getpid() != self._process

    def abandon(self) -> None:
        """Has the queue close. It takes no lock, as the collector may call it at any point."""
        self._launched.put("close")

    def join(self) -> None:
        """Waits for the threads to leave, but not for a device or a compile that holds one up."""
        self._launcher.join(_JOIN_SECONDS)

    def _launch_all(self) -> None:
        while self._launch_next():
            pass
        for _ in self._finishers:
            self._launched.put("leave")
        for thread in (*self._threads, *self._finishers):
            thread.join()
        atexit.unregister(self._at_exit)

    # Each step is a call of its own, so that an idle thread holds no request's data.

    def _launch_next(self) -> bool:
        if not (jobs := self._scheduler.take()):
            return False
        try:
            launched = self._launch(jobs)
        except BaseException as error:
            self._scheduler.release(jobs)
            self._scheduler.fail(jobs, _as_error(jobs, error))
            return True
        if launched is None:
            self._scheduler.release(jobs)
        else:
            self._launched.put(launched)
        return True

    def _launch(self, jobs: Sequence[Job]) -> _Launched | None:
        if len(self._finishers) < self._scheduler.in_flight:
            self._finishers.append(_repeat("ifrt-queue-finish", self._finish_next))
        model, items = self._scheduler.model, [job.item for job in jobs]
        bucket = model.layout.bucket_of(items)
        executable, args = model.executable(bucket), model.layout.pad(items, bucket)
        if not self._scheduler.commit(jobs):
            return None
        requests, now = [job.request for job in jobs], time.monotonic()
        try:
            result = executable.execute_for(requests, args)
        except Exception as error:
            for request in requests:
                executable.record_failure(request, error)
            raise
        if jobs[0].can_stop:
            self._scheduler.launched(jobs, result.cancel)
        return _Launched(jobs, bucket, result, now)

    def _finish_next(self) -> bool:
        message = self._launched.get()
        if isinstance(message, _Launched):
            self._finish(message)
        elif message == "close":
            self._scheduler.close()
        return message != "leave"

    def _finish(self, launched: _Launched) -> None:
        scheduler, jobs = self._scheduler, launched.jobs
        try:
            try:
                outputs = launched.result.wait()
            finally:
                scheduler.release(jobs, time.monotonic() - launched.since)
            parts = scheduler.model.layout.cut([job.item for job in jobs], launched.bucket, outputs)
            if self._to_host:
                parts = [list(map(_on_host, own)) for own in parts]
        except BaseException as error:
            scheduler.fail(jobs, _as_error(jobs, error))
        else:
            scheduler.deliver(jobs, parts)

    def _prepare_next(self) -> bool:
        if (job := self._scheduler.next_held()) is None:
            return False
        try:
            self._scheduler.model.fetch(job.item)
            if job.needs is not None:
                job.request.run(self._scheduler.model.executable, job.needs)
        except BaseException as error:
            # The bucket was its batch's. By itself, the job may need one that does compile.
            if job.alone or job.needs is None:
                self._scheduler.end(job, _as_error([job], error))
            job.alone = True
        self._scheduler.prepared(job)
        return True

    def _at_exit(self) -> None:
        """A thread that is inside the backend when the interpreter stops can abort the process."""
        if not self.is_inherited:
            self._scheduler.close(cancel=True)
            self._launcher.join()


def _on_host(output: Any) -> Any:
    """NumPy has no dtype for a typed PRNG key, so that stays where it is."""
    return np.asarray(output) if isinstance(output.dtype, np.dtype) else output


def _as_error(jobs: Sequence[Job], cause: BaseException) -> Error:
    if isinstance(cause, Error):
        return cause
    kind = ResourceExhaustedError if isinstance(cause, MemoryError) else ExecutionError
    error = kind(f"{jobs[0].label} failed: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


def _repeat(name: str, step: Callable[[], bool]) -> threading.Thread:
    def run() -> None:
        while step():
            pass

    return _start(name, run)


def _start(name: str, work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread
