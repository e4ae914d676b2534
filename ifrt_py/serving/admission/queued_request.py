"""A request in a `Queue` or an `Engine`, from its submission to its end."""

import abc
import enum
import logging
import math
import time
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ifrt_py.backend import Timing
from ifrt_py.core import checks, outcomes
from ifrt_py.core.custom_options import PROFILING_KEY
from ifrt_py.core.errors import DeadlineExceededError, Error, error_from_code
from ifrt_py.core.execute_options import ExecuteOptions
from ifrt_py.runtime.executable import LoadedExecutable
from ifrt_py.runtime.request import Request
from ifrt_py.system.latch import Latch

Result: TypeAlias = list[Any] | BaseException
"""A request's outputs or tokens, or else its error."""

Queued = TypeVar("Queued", bound="QueuedRequest")


class Stage(enum.Enum):
    """Where a request is. Until it is `LAUNCHED`, it can always be withdrawn."""

    HELD = "waiting for its inputs or for a compile"
    WAITING = "waiting"
    TAKEN = "about to be launched"
    LAUNCHED = "running"
    ENDED = "ended"


class Times(NamedTuple):
    """Where a request's time went, as its record has it.

    Attributes:
        queue_ns: From its submission until the device began: the record's `dispatch_ns` and
            `queue_ns`.
        run_ns: How long its execution ran, for the whole batch.
        batch_size: How many requests shared that.
    """

    queue_ns: int
    run_ns: int
    batch_size: int


class ResultSlot(Latch):
    """All that a ticket shares with its request. It opens once `value` is set.

    Attributes:
        waited: The seconds from submission to launch, once the request has been launched.
    """

    value: Result | None = None
    waited: float | None = None
    times: Times | None = None
    timing: Timing | None = None


class QueuedRequest(abc.ABC):
    """What admission knows of a request. Its caller makes it; it changes only under the lock.

    Args:
        exe: An executable of the client that will run it.
        name: What errors call the work.
        weight: Its claim on a shared execution, such as its number of rows.

    Attributes:
        rank: Its position in line: by priority, and then by age.
        shape: Equal for requests that take about equally long.
        can_stop: Whether it can be cancelled after its launch.
    """

    shape: Hashable = None
    can_stop = True

    def __init__(
        self,
        exe: LoadedExecutable,
        name: str,
        options: ExecuteOptions | None,
        timeout: float | None,
        priority: int,
        weight: int = 1,
    ) -> None:
        self.timeout = None if timeout is None else checks.seconds("timeout", timeout)
        self.priority = checks.integer("priority", priority)
        self.request = request = Request(options, weight)
        self.client = exe._shared.client
        self.id = request.id
        self.rank = (-self.priority, self.id)
        self.submitted = time.monotonic()
        self.deadline = math.inf if self.timeout is None else self.submitted + self.timeout
        request.hold(self.deadline, self.priority)
        request.note_client_used(self.client, exe.name)
        self.stage = Stage.WAITING
        self.result = ResultSlot()
        key = request.custom_options.get(PROFILING_KEY)
        self.label = name if key is None else f"{name} (profiling key {key!r})"

    def note_queued(self) -> None:
        """Tells observers that it has been admitted."""
        self.client.queued[self.id] = self.request

    def note_launched(self) -> None:
        """Ends its wait."""
        self.stage, self.result.waited = Stage.LAUNCHED, time.monotonic() - self.submitted

    def note_never_launched(self, exe: LoadedExecutable, error: BaseException) -> None:
        """Gives observers a record of it, as no execution will."""
        exe.record_failure(self.request, error)

    def note_ended(self, error: BaseException | None) -> None:
        """Tells observers that it has ended. Only the first call counts."""
        if self.client.queued.pop(self.id, None) is not None:
            self.request.end(error)

    def overdue(self) -> DeadlineExceededError:
        """The error for a deadline that passes now."""
        return DeadlineExceededError(
            f"{self.label} did not finish within {self.timeout:g} s; {self.progress()}"
        )

    @abc.abstractmethod
    def progress(self) -> str:
        """How far it got, as a clause for the error of a missed deadline."""

    @abc.abstractmethod
    def on_end(self, result: Result) -> None:
        """Called just before its caller is woken with `result`. It must bear being repeated."""


def shared_failures(requests: Iterable[Queued], error: BaseException) -> dict[Queued, Error]:
    """For an execution that served them all. The text may quote any one's data, so it is logged."""
    logging.getLogger("ifrt_py").error("an execution for several requests failed: %s", error)
    return {
        request: failure_like(
            error,
            f"{request.label} failed in an execution that it shared with other requests; "
            "the service's log has the cause",
        )
        for request in requests
    }


def failure_like(error: BaseException, message: str) -> Error:
    """An error with the same code, and nothing else of the original."""
    own = error_from_code(error.code if isinstance(error, Error) else "UNKNOWN", message)
    outcomes.note_acceptance(own, was_accepted=True)
    return own
