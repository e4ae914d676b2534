"""A request, from its submission to the end of its ticket."""

import enum
import logging
import math
import time
from collections.abc import Callable, Iterable
from typing import Any

from ifrt_py.core import outcomes
from ifrt_py.core.custom_options import PROFILING_KEY
from ifrt_py.core.errors import DeadlineExceededError, Error, error_from_code
from ifrt_py.core.execute_options import ExecuteOptions
from ifrt_py.runtime.compiles import note_compile
from ifrt_py.runtime.executable import LoadedExecutable
from ifrt_py.runtime.request import Request
from ifrt_py.serving.layout import Bucket, Item
from ifrt_py.system.latch import Latch


class Stage(enum.Enum):
    """Where a job is. Until it is `LAUNCHED`, it can be withdrawn."""

    HELD = "waiting for its inputs or for a compile"
    WAITING = "waiting"
    TAKEN = "about to be launched"
    LAUNCHED = "running"
    ENDED = "ended"


class Outcome(Latch):
    """All that a ticket shares with its job. It opens once `value` is the outputs or the error."""

    value: list[Any] | BaseException | None = None
    waited: float | None = None


class Job:
    """The queue's side of a ticket. It is made by the caller, and changed only under the lock.

    Attributes:
        rank: Its place in line.
        alone: Whether it must not share an execution, having been in one that failed.
        has_run: Whether it was launched in a batch that failed.
        needs: A bucket that must be compiled before it can run.
        held_since_ns: Since when it has been waiting for that, on the monotonic clock; or 0.
        common: The options and the arguments that its batch must agree on.
        on_error: Once it is launched, stops its execution if no other member still wants that.
    """

    def __init__(
        self,
        exe: LoadedExecutable,
        item: Item,
        options: ExecuteOptions | None,
        timeout: float | None,
        priority: int,
    ) -> None:
        self.item, self.shape = item, frozenset(item.padded.items())
        self.request = Request(options, weight=math.prod(item.sizes.values()) or 1)
        self._client, self._name = exe._shared.client, exe.name
        self.id = self.request.id
        self.timeout = timeout
        self.priority = priority
        self.rank = (-priority, self.id)
        self.submitted = time.monotonic()
        self.deadline = math.inf if timeout is None else self.submitted + timeout
        self.request.hold(self.deadline, priority)
        self.request.note_client_used(self._client, exe.name)
        self.stage = Stage.WAITING
        self.alone = self.has_run = False
        self.held_since_ns = 0
        self.needs: Bucket | None = None
        self.common: object = None
        self.outcome = Outcome()
        self.can_stop = exe._shared.info.cancellable
        self.on_error: Callable[[], object] | None = None

        name, key = exe.name, self.request.custom_options.get(PROFILING_KEY)
        self.label = name if key is None else f"{name} (profiling key {key!r})"

    def note_queued(self) -> None:
        """Tells observers that it has a place in a queue."""
        self._client.queued[self.id] = self.request

    def note_ended(self, error: BaseException | None) -> None:
        """Tells them that its ticket has ended. Only the first call counts."""
        if self._client.queued.pop(self.id, None) is not None:
            self.request.end(error)

    def note_wait_for_compile(self) -> None:
        """Tells them of its wait for a bucket's compile, if it has been waiting for one."""
        if since := self.held_since_ns:
            self.held_since_ns = 0
            self.request.run(note_compile, "wait", self._name, since, self._client)

    def overdue(self) -> DeadlineExceededError:
        """The error for a deadline that passes at this stage."""
        fate = "it was never launched"
        if self.stage is Stage.LAUNCHED:
            fate = "it was stopped" if self.can_stop else "it is still running"
        elif self.has_run:
            fate = "its batch failed, and it was waiting to run again by itself"
        return DeadlineExceededError(
            f"{self.label} did not finish within {self.timeout:g} s; {fate}"
        )


def shared_failures(jobs: Iterable[Job], error: BaseException) -> dict[Job, Error]:
    """For an execution that served them all. The text may quote any one's data, so it is logged."""
    logging.getLogger("ifrt_py").error("an execution for several requests failed: %s", error)
    return {
        job: failure_like(
            error,
            f"{job.label} failed in an execution that it shared with other requests; "
            "the service's log has the cause",
        )
        for job in jobs
    }


def failure_like(error: BaseException, message: str) -> Error:
    """An error with the same code, and nothing else of the original."""
    own = error_from_code(error.code if isinstance(error, Error) else "UNKNOWN", message)
    outcomes.note_acceptance(own, was_accepted=True)
    return own
