"""The state of a queue: every change of a job's stage, under one lock."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from ifrt_py.core import outcomes
from ifrt_py.core.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    ResourceExhaustedError,
)
from ifrt_py.serving.backlog import Backlog, SortedJobs
from ifrt_py.serving.batching import Batching, gather
from ifrt_py.serving.isolation.subject import has_side_effects
from ifrt_py.serving.job import Job, Stage, shared_failures
from ifrt_py.serving.model import Model

# Under overload, waking for each deadline by itself would take the processor from the model.
_TICK_SECONDS = 0.004
_GIVE_WAY_SECONDS = 0.001


class Scheduler:
    """Takes jobs from callers and hands them to the `QueueThreads`, which does whatever can block.

    Attributes:
        model: Replaced, never changed, so one reading has one set of weights.
        in_flight: The executions that were taken and have not ended, whatever their tickets say.
    """

    def __init__(
        self,
        model: Model,
        backlog: Backlog,
        batching: Batching | None,
        max_in_flight: int,
        max_waiting: int,
    ) -> None:
        self.model = model
        self.batching = batching
        self.max_in_flight, self.max_waiting = max_in_flight, max_waiting
        self.backlog = backlog
        self.in_flight = self.refused = 0
        self.closed = False
        self._open: dict[int, Job] = {}
        self._deadlines = SortedJobs(lambda job: (job.deadline, job.id))
        self._next_check = math.inf
        self._lock = threading.RLock()
        # Never `notify`: Ctrl-C inside it leaves a dead waiter, which swallows the next one.
        self._launchable, self._held, self._sooner, self._emptied = (
            threading.Condition(self._lock) for _ in range(4)
        )

    # For callers

    def add(self, job: Job, *, held: bool) -> None:
        with self._lock:
            if self.closed:
                raise FailedPreconditionError(f"{job.label}: the queue is closed")
            try:
                self.backlog.open(job)
                self._make_room(job)
            except BaseException:
                self.backlog.close(job)
                raise
            try:
                self._open[job.id] = job
                job.note_queued()
                if job.timeout is not None:
                    self._deadlines.add(job)
                    if job.deadline < self._next_check:
                        self._sooner.notify_all()
                self._enqueue(job, Stage.HELD if held else Stage.WAITING)
            except BaseException:  # Ctrl-C: an open job that is in no line would never end
                self.cancel(job.id, "by an interruption")
                raise

    def cancel(self, job_id: int, reason: str = "by its caller") -> bool:
        with self._lock:
            job = self._open.get(job_id)
            if job is None or (job.stage is Stage.LAUNCHED and not job.can_stop):
                return False
            self.end(job, CancelledError(f"{job.label} was cancelled {reason}"))
            return True

    def close(self, *, cancel: bool = False) -> None:
        """Refuses new jobs. The threads leave once the open ones have ended."""
        with self._lock:
            self.closed = True
            for job_id in list(self._open) if cancel else ():
                self.cancel(job_id, "as the queue was closed")
            self._wake_all()

    def drain(self, timeout: float | None) -> None:
        """Waits for the open jobs, and ends those that outlast `timeout`."""
        with self._lock:
            if not self._emptied.wait_for(lambda: not self._open, timeout):
                self.close(cancel=True)
                for job in list(self._open.values()):
                    message = f"{job.label} was still running when the queue stopped waiting"
                    self.end(job, DeadlineExceededError(message))

    # For the threads

    def take(self) -> list[Job]:
        """Waits for a place on the device and jobs to fill it. Empty when the work is over."""
        with self._lock:
            while not self._is_over():
                jobs, patience = self._choose()
                if not jobs or patience > 0:
                    self._launchable.wait(patience if jobs else None)
                    jobs = []  # they may be gone by now
                    continue
                bucket = self.model.layout.bucket_of([job.item for job in jobs])
                for job in jobs:
                    self.backlog.discard(job)
                    job.stage = Stage.TAKEN
                    if not self.model.is_ready(bucket):
                        job.needs, job.held_since_ns = bucket, time.monotonic_ns()
                        self._enqueue(job, Stage.HELD)
                if jobs[0].stage is Stage.TAKEN:
                    self.in_flight += 1
                    self.backlog.note_launch(jobs)
                    return jobs
            return []

    def commit(self, jobs: Sequence[Job]) -> bool:
        """The point of no return. If a job was withdrawn meanwhile, the others go back in line."""
        with self._lock:
            self._expire()
            staying = [job for job in jobs if job.stage is Stage.TAKEN]
            whole = len(staying) == len(jobs)
            for job in staying:
                if whole:
                    job.stage = Stage.LAUNCHED
                    job.outcome.waited = time.monotonic() - job.submitted
                else:
                    self._enqueue(job, Stage.WAITING)
            return whole

    def launched(self, jobs: Sequence[Job], stop: Callable[[], object]) -> None:
        """Has `stop` called once all of `jobs` have ended without their outputs."""

        def stop_if_unwanted() -> None:
            if all(job.stage is Stage.ENDED for job in jobs):
                stop()

        with self._lock:
            for job in jobs:
                job.on_error = stop_if_unwanted if job.stage is Stage.LAUNCHED else None
            stop_if_unwanted()

    def release(self, jobs: Sequence[Job], duration: float | None = None) -> None:
        """Frees the place of what `take` gave, which ran for `duration` seconds if it ran."""
        with self._lock:
            self.in_flight -= 1
            self.backlog.note_release(jobs)
            if duration is not None:
                self.backlog.note_execution(jobs, duration, time.monotonic())
            if self.backlog:
                self._launchable.notify_all()

    def deliver(self, jobs: Sequence[Job], outputs: Sequence[list[Any]]) -> None:
        """Gives each job its outputs, if they are in time."""
        with self._lock:
            self._expire()
            for job, own in zip(jobs, outputs, strict=True):
                self.end(job, own)

    def fail(self, jobs: Sequence[Job], error: BaseException) -> None:
        """Ends a lone job. The members of a batch try again one by one, to find the culprit.

        If that would repeat a side effect, they all end, without the text, which may be another's.
        """
        is_final = len(jobs) > 1 and has_side_effects(self.model.sample.program)
        final = shared_failures(jobs, error) if is_final else {}
        with self._lock:
            for job in jobs:
                if len(jobs) == 1:
                    self.end(job, error)
                elif final and job.stage is Stage.LAUNCHED:
                    self.end(job, final[job])
                elif job.stage is not Stage.ENDED:
                    job.alone = True
                    if job.stage is Stage.LAUNCHED:
                        job.has_run = True
                        job.request.wait_again()
                    self._enqueue(job, Stage.WAITING)

    def next_held(self) -> Job | None:
        """Waits for a job that needs preparing. None when the work is over."""
        with self._lock:
            while (job := next(self.backlog.at(Stage.HELD), None)) is None and not self._is_over():
                self._held.wait()
            return job

    def prepared(self, job: Job) -> None:
        with self._lock:
            if job.stage is Stage.HELD:
                job.stage = Stage.WAITING
                job.note_wait_for_compile()
                self._launchable.notify_all()

    def expire_deadlines(self) -> None:
        """Ends each job at its deadline, whatever the device does, until the work is over."""
        with self._lock:
            while not self._is_over():
                soonest = next((job.deadline for job in self._deadlines), math.inf)
                self._next_check = max(soonest, time.monotonic() + _TICK_SECONDS)
                self._sooner.wait(min(self._next_check - time.monotonic(), threading.TIMEOUT_MAX))
                self._expire()

    def end(self, job: Job, outcome: list[Any] | BaseException) -> None:
        """Ends a ticket. Only the first call counts."""
        with self._lock:
            if job.stage is Stage.ENDED:
                return
            error = outcome if isinstance(outcome, BaseException) else None
            stage, job.stage = job.stage, Stage.ENDED
            del self._open[job.id]
            try:
                if stage is not Stage.LAUNCHED and error is not None:
                    job.note_wait_for_compile()
                    self.model.sample.record_failure(job.request, error)
                job.note_ended(error)
                self._settle(job, outcome)
            except BaseException:  # Ctrl-C: a job that has half ended would hold up the rest
                job.note_ended(error)
                self._settle(job, outcome)
                raise

    def _make_room(self, job: Job) -> None:
        # A job with a free place on the device is only passing through.
        if len(self.backlog) < self.max_waiting + self.max_in_flight - self.in_flight:
            return
        self.refused += 1
        full = f"the queue is full, with max_waiting={self.max_waiting}"
        if (other := self.backlog.to_displace(job)) is None:
            raise ResourceExhaustedError(
                f"{job.label}: {full}; try again later, or raise the bound"
            )
        error = ResourceExhaustedError(
            f"{other.label}: {full}, and its place went to a tenant that had fewer; try again later"
        )
        outcomes.note_acceptance(error, was_accepted=False)
        self.end(other, error)

    def _settle(self, job: Job, outcome: list[Any] | BaseException) -> None:
        self.backlog.close(job)
        self._deadlines.discard(job)
        job.outcome.value = outcome
        on_error, job.on_error = job.on_error, None
        if on_error is not None and isinstance(outcome, BaseException):
            on_error()
        job.outcome.open()
        if self._is_over():
            self._wake_all()

    def _choose(self) -> tuple[list[Job], float]:
        """The best next execution, and for how long it should still wait for others to join it."""
        if self.in_flight >= self.max_in_flight or not self.backlog:
            return [], 0
        now = time.monotonic()
        candidates = self.backlog.candidates(now)
        head = next(candidates, None)
        # Behind running work it would spend the time that it has. By then there may be a better.
        if head is None or (self.in_flight and self.backlog.may_be_late(head, now)):
            return [], 0
        if self.backlog.gives_way(head):
            return [head], _GIVE_WAY_SECONDS
        if self.batching is None or (len(self.backlog) == 1 and not self.in_flight):
            return [head], 0
        jobs, full = gather(head, candidates, self.model, self.batching)
        if full or not self.in_flight or self.closed:
            return jobs, 0
        return jobs, min(job.submitted for job in jobs) + self.batching.max_delay - now

    def _enqueue(self, job: Job, stage: Stage) -> None:
        job.stage = stage
        self.backlog.add(job)
        if stage is Stage.HELD:
            self._held.notify_all()
        elif self.in_flight < self.max_in_flight:
            self._launchable.notify_all()

    def _expire(self) -> None:
        now = time.monotonic()
        while (job := self._deadlines.first()) is not None and job.deadline <= now:
            self.backlog.note_expiry(job, now)
            self.end(job, job.overdue())

    def _is_over(self) -> bool:
        return self.closed and not self._open

    def _wake_all(self) -> None:
        for condition in (self._launchable, self._held, self._sooner, self._emptied):
            condition.notify_all()
