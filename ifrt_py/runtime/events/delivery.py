"""The thread that hands records to one observer."""

import collections
import contextvars
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ifrt_py.core.custom_options import CustomOptions
from ifrt_py.core.errors import DeadlineExceededError
from ifrt_py.core.events import Event, counts_as_loss
from ifrt_py.core.record import ExecutionRecord
from ifrt_py.runtime.events.subscription import Subscription
from ifrt_py.runtime.execution.client_state import ClientState, LaunchHook
from ifrt_py.runtime.execution.member import next_id
from ifrt_py.runtime.execution.request_state import RequestState
from ifrt_py.system.threads import OwnThread

Observer: TypeAlias = Callable[[Sequence[ExecutionRecord]], object]
Unlaunched: TypeAlias = tuple[contextvars.Context, int, CustomOptions, RequestState]
"""A context to call the hook in, and its first three arguments."""
_Batch: TypeAlias = tuple[Sequence[Any], Sequence[Unlaunched]]

MAX_BACKLOG = 262_144
CLOSE_SECONDS = 5.0


class Delivery(Subscription):
    """A `Subscription`, with the side that the recorder uses.

    Attributes:
        first_id: Executions with a lower id were there first, and are not delivered. A call reads
            the hooks before it takes its id, so each one that the hook hears of is delivered.
    """

    takes_events = False

    def __init__(
        self,
        observer: Callable[[Sequence[Any]], object],
        hook: LaunchHook | None,
        client: ClientState,
        detach: Callable[["Delivery"], None],
    ) -> None:
        self.errors = self.dropped = 0
        self.hook, self.first_id = hook, next_id()
        self._observer, self._client, self._detach = observer, client, detach
        self._batches: collections.deque[_Batch] = collections.deque()
        self._offered = self._delivered = 0
        self.is_closed = False
        self._idle_seconds: float | None = None
        self._on_idle: Callable[[], object] = lambda: None
        self._on_close: Callable[[], object] = lambda: None
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._thread = OwnThread(self._serve, "ifrt-observe")

    def when_idle(self, seconds: float, call: Callable[[], object]) -> None:
        """Has the observer's thread make `call` whenever it has had nothing for so long."""
        with self._lock:
            self._idle_seconds, self._on_idle = seconds, call
            self._changed.notify_all()

    def when_closed(self, call: Callable[[], object]) -> None:
        """Has it make `call` as the last thing that it does. `close` waits for that."""
        self._on_close = call

    def flush(self, timeout: float | None = None) -> None:
        if not self.is_closed:
            self._client.flush()
        if not self._wait_for_observer(timeout):
            raise DeadlineExceededError(f"{self!r} did not take its records within {timeout} s")

    def close(self) -> None:
        if self.is_closed or not self._thread.is_alive():
            return
        self._detach(self)
        delivered, has_all = -1, False
        while not has_all and delivered < self._delivered:
            delivered = self._delivered
            has_all = self._wait_for_observer(CLOSE_SECONDS)
        with self._lock:
            self.is_closed = True
            self.count_dropped(sum(sum(map(counts_as_loss, each)) for each, _ in self._batches))
            self._batches.clear()
            self._changed.notify_all()
        if has_all and not self._thread.is_current():
            self._thread.join(CLOSE_SECONDS)

    def offer(self, events: Sequence[Event], unlaunched: Sequence[Unlaunched] = ()) -> None:
        """Queues `events`. The hook first hears of the `unlaunched`, one for each event."""
        with self._lock:
            room = max(MAX_BACKLOG - (self._offered - self._delivered), 0)
            if taken := tuple(events[:room]):
                self._batches.append((taken, unlaunched[:room]))
                self._offered += len(taken)
                self._changed.notify_all()
        self.count_dropped(sum(map(counts_as_loss, events[room:])))

    def count_dropped(self, count: int) -> None:
        with self._lock:
            is_first, self.dropped = count and not self.dropped, self.dropped + count
        if is_first:
            logging.getLogger("ifrt_py").warning("%r is behind; counting the drops", self)

    def count_error(self, error: BaseException) -> None:
        with self._lock:
            is_first, self.errors = not self.errors, self.errors + 1
        if is_first:
            message = "%r raised; later errors are only counted"
            logging.getLogger("ifrt_py").error(message, self, exc_info=error)

    def __repr__(self) -> str:
        name = getattr(self._observer, "__qualname__", type(self._observer).__name__)
        return f"<Subscription of {name}: {self.errors} errors, {self.dropped} dropped>"

    def _wait_for_observer(self, timeout: float | None) -> bool:
        if self._thread.is_current():
            return True
        with self._lock:
            goal = self._offered
            return self._changed.wait_for(
                lambda: self.is_closed or self._delivered >= goal, timeout
            )

    def _serve(self) -> None:
        while self._deliver_next():
            pass
        self._call(self._on_close)

    def _deliver_next(self) -> bool:
        with self._lock:
            if not (self._batches or self.is_closed):
                self._changed.wait(self._idle_seconds)
            if self.is_closed:
                return False
            records, unlaunched = self._batches.popleft() if self._batches else ((), ())
        if not records:
            self._call(self._on_idle)
            return True
        for context, *facts in unlaunched if self.hook else ():
            self._call(context.copy().run, self.hook, *facts, None)
        self._call(self._observer, records)
        with self._lock:
            self._delivered += len(records)
            self._changed.notify_all()
        return True

    def _call(self, users_code: Callable[..., object], *args: object) -> None:
        try:
            users_code(*args)
        except BaseException as error:
            self.count_error(error)
