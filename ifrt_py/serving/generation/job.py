"""One request for tokens, and the line in which it waits for a slot."""

import time
from collections.abc import Collection, Sequence

import attrs
import numpy as np
import numpy.typing as npt

from ifrt_py.core.errors import CancelledError, DeadlineExceededError, Error, ExecutionError
from ifrt_py.core.execute_options import ExecuteOptions
from ifrt_py.runtime.executable import LoadedExecutable
from ifrt_py.serving.job import Job, Stage, failure_like
from ifrt_py.serving.layout import Item
from ifrt_py.serving.scheduler import Scheduler
from ifrt_py.system.latch import Latch


@attrs.frozen(eq=False)
class Order:
    """What was asked for, checked."""

    prompt: npt.NDArray[np.int32]
    max_tokens: int
    stop: Collection[int]
    temperature: float
    top_p: float
    seed: int


class Generation(Job):
    """The engine's side of a `Stream`.

    Attributes:
        tokens: Those that its reader may have. The list only grows.
        news: Opens at the next token, and is then replaced; or at the end.
        position: How many tokens of its prompt and its own are in work that has been launched.
        times: When the first and the latest token came, on the monotonic clock.
    """

    def __init__(
        self,
        exe: LoadedExecutable,
        order: Order,
        options: ExecuteOptions | None,
        timeout: float | None,
        priority: int,
    ) -> None:
        super().__init__(exe, Item([], {}, {}), options, timeout, priority)
        self.order, self.position, self.has_slot = order, 0, False
        self.label = "generation" + self.label.removeprefix(exe.name)
        self.tokens: list[int] = []
        self.news = Latch()
        self.times: tuple[float, float] | None = None
        self.finish_reason: str | None = None

    @property
    def needs_steps(self) -> bool:
        """Whether it wants more than has been launched. Its last token is never read."""
        last = len(self.order.prompt) + self.order.max_tokens - 1
        return self.stage is not Stage.ENDED and self.position < last

    def failure(self, error: BaseException) -> Error:
        """For an execution that served it alone."""
        cause = error.__cause__ or error
        gist = str(cause).strip().rpartition("\n")[2]
        own = failure_like(error, f"{self.label} failed: {type(cause).__name__}: {gist}")
        own.__cause__ = cause
        return own

    def overdue(self) -> DeadlineExceededError:
        if self.stage is not Stage.LAUNCHED:
            return super().overdue()
        return DeadlineExceededError(
            f"{self.label} did not finish within {self.timeout:g} s; "
            f"it was stopped after {len(self.tokens)} tokens"
        )


class Line(Scheduler):
    """A scheduler whose places are slots. A job can be ended while it has one."""

    def seat(self) -> Generation | None:
        """Gives a free slot to the next job, if there are both."""
        with self._lock:
            self._expire()
            jobs, patience = self._choose()
            if not jobs or patience > 0:
                return None
            (job,) = jobs
            assert isinstance(job, Generation)
            self.backlog.discard(job)
            self.in_flight, job.has_slot = self.in_flight + 1, True
            job.stage, job.outcome.waited = Stage.LAUNCHED, time.monotonic() - job.submitted
            return job

    def vacate(self, job: Generation) -> None:
        """It needs no more launches. Only the first call counts."""
        with self._lock:
            self.in_flight, job.has_slot = self.in_flight - job.has_slot, False

    def start_paying(self, jobs: Sequence[Generation]) -> Sequence[Job]:
        """Has the tenants of `jobs` pay for an execution. Give `stop_paying` what this returns."""
        with self._lock:
            if payers := [job for job in jobs if job.stage is not Stage.ENDED]:
                self.backlog.note_launch(payers)
            return payers

    def stop_paying(self, payers: Sequence[Job]) -> None:
        with self._lock:
            if payers:
                self.backlog.note_release(payers)

    def give(self, jobs: Sequence[Generation], tokens: Sequence[int]) -> None:
        """Gives each job its next token, and ends those for which that is the last."""
        now = time.monotonic()
        with self._lock:
            self._expire()
            for job, token in zip(jobs, tokens, strict=False):  # the rest are rows of padding
                if job.stage is not Stage.ENDED:
                    self._give(job, token, now)

    def cancel(self, job_id: int, reason: str = "by its caller") -> bool:
        with self._lock:
            if (job := self._open.get(job_id)) is not None:
                self.end(job, CancelledError(f"{job.label} was cancelled {reason}"))
            return job is not None

    def _give(self, job: Generation, token: int, now: float) -> None:
        if token < 0:
            where = f"after {len(job.tokens)} tokens"
            self.end(job, ExecutionError(f"{job.label} failed: its logits had a NaN {where}"))
        elif token in job.order.stop:
            job.finish_reason = "stop"
        else:
            job.tokens.append(token)
            job.times = (job.times[0] if job.times else now), now
            job.finish_reason = "length" if len(job.tokens) == job.order.max_tokens else None
            news, job.news = job.news, Latch()
            news.open()
        if job.finish_reason:
            self.end(job, job.tokens)

    def _settle(self, job: Job, outcome: list[int] | BaseException) -> None:
        assert isinstance(job, Generation)
        self.vacate(job)
        super()._settle(job, outcome)
        job.news.open()
