"""The thread that hands events to one observer."""

import collections
import contextvars
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ifrt_py.core.custom_options import CustomOptions
from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.core.events import Event, counts_as_loss
from ifrt_py.runtime.events.endings import concerns
from ifrt_py.runtime.execution.client_state import ClientState
from ifrt_py.runtime.execution.inbox import LaunchHook
from ifrt_py.runtime.ids import next_id
from ifrt_py.runtime.request import Request
from ifrt_py.system.threads import OwnThread

HookCall: TypeAlias = tuple[contextvars.Context, int, CustomOptions, Request]
"""A context to call the hook in, and its first three arguments."""
_Batch: TypeAlias = tuple[Sequence[Any], Sequence[HookCall], Callable[[Sequence[Any]], object]]
"""Events, the calls of the hook that come before them, and what takes them."""

MAX_BACKLOG = 262_144
CLOSE_SECONDS = 5.0


class Delivery:
    """The side of a `Subscription` that the recorder uses: a bounded backlog, and its thread.

    Attributes:
        client: The client that it observes, or None for the whole process.
        takes_events: Whether it gets compiles and the ends of requests too, and not only records.
        first_id: Executions with a lower id were there first, and are not delivered. A call reads
            the hooks before it takes its id, so each one that the hook hears of is delivered.
        started_ns: Nor are the ends of requests from before this moment.
        member: What `EventStream.find_peers` shows to other streams.
    """

    def __init__(
        self,
        observer: Callable[[Sequence[Any]], object],
        hook: LaunchHook | None,
        client: ClientState | None,
        *,
        takes_events: bool,
    ) -> None:
        if not callable(observer):
            raise InvalidArgumentError(
                f"observer should be callable, got {type(observer).__name__}"
            )
        self._observer, self.hook = observer, hook
        self.client, self.takes_events = client, takes_events
        self.errors = self.dropped = self._offered = self._delivered = 0
        self._stuck_at: int | None = None
        self.is_closed = False
        self.member: object = None
        self.on_close: Callable[[], object] = lambda: None
        self._on_idle: Callable[[], object] = lambda: None
        self._idle_seconds: float | None = None
        self._batches: collections.deque[_Batch] = collections.deque()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)

    def start(self, detach: Callable[["Delivery"], None]) -> None:
        """Starts its thread. `close` will call `detach`."""
        self.first_id, self.started_ns = next_id(), time.monotonic_ns()
        self._detach, self._process = detach, os.getpid()
        try:
            self._thread = OwnThread(self._serve, "ifrt-observe")
        except BaseException:  # Ctrl-C, perhaps once the thread has started
            with self._lock:
                self.is_closed = True
                self._changed.notify_all()
            raise

    @property
    def is_inherited(self) -> bool:
        """Whether it was open when this process was forked from the one that has its thread."""
        return not self.is_closed and self._process != os.getpid()

    def covers(self, clients: Sequence[object]) -> bool:
        """Whether it hears of work that has used these clients."""
        return concerns(clients, self.client)

    def when_idle(self, seconds: float, call: Callable[[], object]) -> None:
        with self._lock:
            self._idle_seconds, self._on_idle = seconds, call
            self._changed.notify_all()

    def wait(self, timeout: float | None) -> bool:
        """Whether the observer takes all that has been offered so far within `timeout` seconds."""
        if self._thread.is_current():
            return True
        with self._lock:
            goal = self._offered
            return self._changed.wait_for(
                lambda: self.is_closed or self._delivered >= goal, timeout
            )

    def wait_while_it_advances(self) -> bool:
        """The same, for as long as the observer is not stuck."""
        delivered, has_all = -1, False
        while not has_all and delivered < self._delivered:
            delivered = self._delivered
            has_all = self.wait(CLOSE_SECONDS)
        return has_all

    def wait_unless_stuck(self) -> None:
        """For a client that closes. Only the first of many waits for an observer that is stuck."""
        if self._stuck_at != self._delivered and not self.wait_while_it_advances():
            self._stuck_at = self._delivered

    def close(self) -> None:
        if self.is_closed or not self._thread.is_alive():
            return
        self._detach(self)
        has_all = self.wait_while_it_advances()
        with self._lock:
            self.is_closed = True
            self.count_dropped(sum(sum(map(counts_as_loss, each)) for each, *_ in self._batches))
            self._batches.clear()
            self._changed.notify_all()
        if has_all and not self._thread.is_current():
            self._thread.join(CLOSE_SECONDS)

    def offer(self, events: Sequence[Event], hook_calls: Sequence[HookCall] = ()) -> None:
        """Queues `events`. The hook is first called with `hook_calls`, one for each event."""
        if not events:
            return
        with self._lock:
            room = max(MAX_BACKLOG - (self._offered - self._delivered), 0)
            if taken := tuple(events[:room]):
                self._batches.append((taken, hook_calls[:room], self._observer))
                self._offered += len(taken)
                self._changed.notify_all()
        self.count_dropped(sum(map(counts_as_loss, events[room:])))

    def offer_call(self, call: Callable[[], object]) -> None:
        """Queues a call for its thread, as if it were one event."""
        with self._lock:
            if not self.is_closed:
                self._batches.append(([None], (), lambda _: call()))
                self._offered += 1
                self._changed.notify_all()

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

    def _serve(self) -> None:
        while self._deliver_next():
            pass
        self._call(self.on_close)

    def _deliver_next(self) -> bool:
        with self._lock:
            if not (self._batches or self.is_closed):
                self._changed.wait(self._idle_seconds)
            if self.is_closed:
                return False
            records, hook_calls, take = self._batches.popleft() if self._batches else ((), (), len)
        if not records:
            self._call(self._on_idle)
            return True
        for context, *facts in hook_calls if self.hook else ():
            self._call(context.copy().run, self.hook, *facts, None)
        self._call(take, records)
        with self._lock:
            self._delivered += len(records)
            self._changed.notify_all()
        return True

    def _call(self, users_code: Callable[..., object], *args: object) -> None:
        try:
            users_code(*args)
        except BaseException as error:
            self.count_error(error)
