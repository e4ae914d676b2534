"""The line in front of a device: its bound, deadlines, priorities, fairness and closing."""

import contextlib
import itertools
import math
import queue
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, Literal

from ifrt_py.core import outcomes
from ifrt_py.core.device import device_label
from ifrt_py.core.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    ResourceExhaustedError,
)
from ifrt_py.runtime.executable import LoadedExecutable
from ifrt_py.serving.admission.backlog import Backlog, SortedRequests
from ifrt_py.serving.admission.fair_share import FairShare
from ifrt_py.serving.admission.queued_request import Queued, Result, Stage
from ifrt_py.serving.admission.tenants import Tenants

YIELD_SECONDS = 0.001
"""How long to leave the device to another queue before looking again."""

# Under overload, waking for each deadline by itself would take the processor from the model.
_TICK_SECONDS = 0.004
_LONGEST_SLEEP_SECONDS = 3600  # a wait takes no infinite timeout


class Admission(Generic[Queued]):
    """Admits requests, says which is next, and ends each exactly once. It launches nothing.

    Attributes:
        executable: Requests that are never launched are recorded under its name.
        max_in_flight: How many places the device has. A queue's execution takes one, and so does
            an engine's request.
        places: Whatever holds a place now.
        lock: Guards all this, and the requests.
        launchable: Notified when a request may be able to go, and when the work is over.
        has_held: Notified when a request is `HELD`, and when the work is over.
    """

    def __init__(
        self,
        executable: LoadedExecutable,
        max_in_flight: int,
        max_waiting: int,
        fair: FairShare | None,
    ) -> None:
        self.executable = executable
        self.max_in_flight, self.max_waiting = max_in_flight, max_waiting
        self.backlog = Backlog[Queued]()
        self.places: set[Hashable] = set()
        self.refused, self.closed = 0, False
        self.lock = threading.RLock()
        # Never `notify`: Ctrl-C inside it leaves a dead waiter, which swallows the next one.
        self.launchable, self.has_held, self._emptied = (
            threading.Condition(self.lock) for _ in range(3)
        )
        devices = list(map(device_label, executable.devices))
        self._tenants = None if fair is None else Tenants[Queued](fair, devices)
        self._open: dict[int, Queued] = {}
        self._deadlines = SortedRequests[Queued](lambda request: (request.deadline, request.id))
        self._next_check = math.inf
        self._to_timer: queue.SimpleQueue[Literal["look", "close"]] = queue.SimpleQueue()

    # These take the lock.

    def add(self, request: Queued, stage: Stage = Stage.WAITING) -> None:
        """Admits a request, or raises because the queue is closed or full."""
        with self.lock:
            if self.closed:
                raise FailedPreconditionError(f"{request.label}: the queue is closed")
            try:
                if self._tenants is not None:
                    self._tenants.open(request)
                self._make_room(request)
            except BaseException:
                if self._tenants is not None:
                    self._tenants.close(request)
                raise
            try:
                self._open[request.id] = request
                request.note_queued()
                if request.timeout is not None:
                    self._deadlines.add(request)
                    if request.deadline < self._next_check:
                        self._to_timer.put("look")
                        self._next_check = request.deadline
                self.enqueue(request, stage)
            except BaseException:  # Ctrl-C: an open request that is in no line would never end
                self.cancel(request.id, "by an interruption")
                raise

    def cancel(self, request_id: int, reason: str = "by its caller") -> bool:
        """Says whether the request was still open, and could be stopped."""
        with self.lock:
            request = self._open.get(request_id)
            if request is None or (request.stage is Stage.LAUNCHED and not request.can_stop):
                return False
            self.end(request, CancelledError(f"{request.label} was cancelled {reason}"))
            return True

    def end(self, request: Queued, result: Result) -> None:
        """Gives a request its result. Only the first call counts."""
        with self.lock:
            if request.stage is Stage.ENDED:
                return
            error = result if isinstance(result, BaseException) else None
            stage, request.stage = request.stage, Stage.ENDED
            del self._open[request.id]
            try:
                if stage is not Stage.LAUNCHED and error is not None:
                    request.note_never_launched(self.executable, error)
                request.note_ended(error)
                self._settle(request, result)
            except BaseException:  # Ctrl-C: a request that has half ended would hold up the rest
                request.note_ended(error)
                self._settle(request, result)
                raise

    def close(self, *, cancel: bool = False) -> None:
        """Refuses new requests. The work is over once the open ones have ended."""
        with self.lock:
            self.closed = True
            for request_id in list(self._open) if cancel else ():
                self.cancel(request_id, "as the queue was closed")
            self._wake_all()

    def drain(self, timeout: float | None) -> None:
        """Waits for the open requests, and ends those that outlast `timeout`."""
        with self.lock:
            if not self._emptied.wait_for(lambda: not self._open, timeout):
                self.close(cancel=True)
                for request in list(self._open.values()):
                    message = f"{request.label} was still running when the queue stopped waiting"
                    self.end(request, DeadlineExceededError(message))

    def close_soon(self) -> None:
        """Has the timer's thread call `close`. It takes no lock, so the collector may call it."""
        self._to_timer.put("close")

    def run_timer(self) -> None:
        """Ends each request at its deadline, whatever the device does, until the work is over."""
        while (patience := self._plan_next_check()) is not None:
            with contextlib.suppress(queue.Empty):
                if self._to_timer.get(timeout=patience) == "close":
                    self.close()

    # These are for a scheduler that holds the lock.

    @property
    def is_over(self) -> bool:
        """Whether it is closed, and every request has ended."""
        return self.closed and not self._open

    def next_in_line(self, now: float) -> tuple[Queued | None, Iterator[Queued]]:
        """The request to launch next, if one can go now, and the others in their order."""
        backlog = self.backlog
        if len(self.places) >= self.max_in_flight or not backlog:
            return None, iter(())
        if self._tenants is None:
            others = backlog.candidates(now)
        else:
            lines = (backlog.candidates(now, line) for line in self._tenants.lines())
            others = itertools.chain.from_iterable(lines)
        first = next(others, None)
        # Behind running work it would spend the time that it has. By then there may be a better.
        if first is not None and self.places and backlog.may_be_late(first, now):
            return None, iter(())
        return first, others

    def should_yield(self, request: Queued) -> bool:
        """Whether fairness gives the device to another queue for `YIELD_SECONDS`."""
        return self._tenants is not None and self._tenants.is_ahead(request)

    def enqueue(self, request: Queued, stage: Stage) -> None:
        """Puts an open request in line, or back in line. One that is `TAKEN` wakes nobody."""
        request.stage = stage
        self.backlog.add(request)
        if self._tenants is not None:
            self._tenants.add(request)
        if stage is Stage.HELD:
            self.has_held.notify_all()
        elif stage is Stage.WAITING and len(self.places) < self.max_in_flight:
            self.launchable.notify_all()

    def dequeue(self, request: Queued) -> None:
        """Takes a request out of the line, if it is in it."""
        self.backlog.discard(request)
        if self._tenants is not None:
            self._tenants.discard(request)

    def begin_charge(self, requests: Sequence[Queued]) -> None:
        """Starts to charge the tenants of these open requests for one execution."""
        if self._tenants is not None:
            self._tenants.begin_charge(requests)

    def end_charge(self, requests: Sequence[Queued]) -> None:
        """Takes the very list that `begin_charge` was given."""
        if self._tenants is not None:
            self._tenants.end_charge(requests)

    def expire(self) -> None:
        """Ends the requests whose deadlines have passed."""
        now = time.monotonic()
        while (request := self._deadlines.first()) is not None and request.deadline <= now:
            self.backlog.note_expiry(request, now)
            self.end(request, request.overdue())

    def _plan_next_check(self) -> float | None:
        """The seconds for which the timer may sleep, or None if the work is over."""
        with self.lock:
            self.expire()
            now, first = time.monotonic(), self._deadlines.first()
            self._next_check = max(first.deadline if first else math.inf, now + _TICK_SECONDS)
            return None if self.is_over else min(self._next_check - now, _LONGEST_SLEEP_SECONDS)

    def _make_room(self, request: Queued) -> None:
        # A request with a free place on the device is only passing through.
        if len(self.backlog) < self.max_waiting + self.max_in_flight - len(self.places):
            return
        self.refused += 1
        full = f"the queue is full, with max_waiting={self.max_waiting}"
        if self._tenants is None or (other := self._tenants.to_displace(request)) is None:
            raise ResourceExhaustedError(
                f"{request.label}: {full}; try again later, or raise the bound"
            )
        error = ResourceExhaustedError(
            f"{other.label}: {full}, and its place went to a tenant that had fewer; try again later"
        )
        outcomes.note_acceptance(error, was_accepted=False)
        self.end(other, error)

    def _settle(self, request: Queued, result: Result) -> None:
        """Each step can be repeated."""
        self.dequeue(request)
        if self._tenants is not None:
            self._tenants.close(request)
        self._deadlines.discard(request)
        self.places.discard(request)
        request.result.value = result
        request.on_end(result)
        request.result.open()
        if self.is_over:
            self._wake_all()

    def _wake_all(self) -> None:
        for condition in (self.launchable, self.has_held, self._emptied):
            condition.notify_all()
        self._to_timer.put("look")
