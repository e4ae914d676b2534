"""One execution, as its backend sees it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

from ifrt_py.backend.memory import Memory
from ifrt_py.backend.timing import Probe, Timing
from ifrt_py.core.custom_options import CustomOptions
from ifrt_py.core.execute_options import ExecuteOptions


class Completion(Protocol):
    """The end of an execution on a device with its own queue."""

    def block_until_ready(self) -> object:
        """Waits for the end, and raises if the execution failed."""


class RequestFacts(Protocol):
    """What a backend may know of a request that an execution serves."""

    @property
    def request_id(self) -> int:
        """Unique across processes, and the same for all executions of one request."""

    @property
    def custom_options(self) -> CustomOptions:
        """Its own, which in a batch may differ from the launch's."""

    @property
    def weight(self) -> int:
        """Its claim on the run time, such as its number of rows."""

    @property
    def deadline(self) -> float:
        """When its queue will give it up, on the clock of `time.monotonic`; or infinity."""

    @property
    def priority(self) -> int:
        """Its priority in its queue."""


@runtime_checkable
class Launch(Protocol):
    """The identity and options of one execution, and where its backend reports on it.

    Attributes:
        completion: May be set in place of calling `finish`. The runtime then calls `finish` when
            someone waits, so an execution that nobody waits for costs no thread.
        probe: Set it if the device can time itself.
    """

    completion: Completion | None = None
    probe: Probe | None = None

    @property
    def backend(self) -> Memory:
        """The backend that it runs on."""

    @property
    def id(self) -> int:
        """The runtime's number for this execution, unique in the process."""

    @property
    def options(self) -> ExecuteOptions:
        """The caller's options."""

    @property
    def custom_options(self) -> CustomOptions:
        """The call's own and the ambient custom options. For a batch, those that all agree on."""

    @property
    def observed(self) -> bool:
        """Whether a record will be made, so that measuring is worth its cost."""

    @property
    def members(self) -> tuple[CustomOptions, ...]:
        """The custom options of each request that this execution serves: one, unless a batch."""

    @property
    def requests(self) -> Sequence[RequestFacts]:
        """Those requests, for a backend that passes them on, as to a server."""

    @property
    def is_scheduled(self) -> bool:
        """Whether a queue has launched it, with `execute_for`, and may want to stop it."""

    def option(self, name: str) -> Any:
        """A backend option's value. All reads in one execution see one consistent set."""

    def op(
        self, name: str, *, source: str = "", location: str = "", kind: str = ""
    ) -> AbstractContextManager[None]:
        """Times the `with` block as an op of this execution. Nearly free while no trace runs."""

    def report(self, name: str, amount: int | float) -> None:
        """Adds `amount` to a counter in this execution's record."""

    def on_cancel(self, stop: Callable[[], object]) -> None:
        """Has `stop` called, on any thread, if the execution is cancelled or has been already.

        It must not block. Whatever `run` then returns or raises, the outcome is `CancelledError`.
        """

    def mark_queued(self) -> None:
        """Has the time from now count as queue time, for a `launch` that must wait."""

    def keep_until_done(self, value: object) -> None:
        """Holds a reference to `value` until the execution ends, even if its result is dropped."""

    # Its end

    def start(self) -> bool:
        """Says that the device begins on it now, which makes its times exact.

        False says not to run it: it was cancelled or interrupted, and has finished.
        """

    def finish(self, error: BaseException | None = None, timing: Timing | None = None) -> None:
        """Ends the execution. Any thread may call this, and only the first call counts."""

    def finish_later(self) -> Callable[..., None]:
        """Gives `finish`, for a device whose queue reports only the end.

        Without a `Timing`, the start is then estimated from the end of the execution ahead.
        """

    @property
    def finishes_itself(self) -> bool | None:
        """Whether `finish_later` has been called."""

    @property
    def is_finished(self) -> bool:
        """Whether it has ended, as far as the runtime has seen."""

    def wait(self) -> None:
        """Waits for its end, and raises its error."""
