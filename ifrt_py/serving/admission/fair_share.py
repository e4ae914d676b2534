"""Shares a device's time between the values of a custom option."""

import math
import numbers
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from ifrt_py.core.custom_options import CustomOptions
from ifrt_py.core.errors import InvalidArgumentError

MAX_IDLE_ACCOUNTS = 65_536

_FIRST_GUESS_SECONDS = 0.001
_LEAD_SECONDS = 0.02  # how far one queue may get ahead of another
_PAUSE_SECONDS = 0.002  # a queue that is idle for less is still taken to be busy


class FairShare:
    """Has queues share the device's time, and their places to wait, between tenants.

    Of the tenants that are waiting, the one that has had the least time for its weight goes next.
    Priorities order each tenant's own requests. Several queues can use one `FairShare`.

    Args:
        by: The custom option that names the tenant. Requests without it are one tenant.
        weights: For some of its values, a share other than 1.
    """

    def __init__(self, by: str = "tenant", weights: Mapping[Any, float] | None = None) -> None:
        if not isinstance(by, str) or not by:
            raise InvalidArgumentError(f"by should name a custom option, got {by!r}")
        if not isinstance(weights, Mapping | None):
            raise InvalidArgumentError(f"weights should be a dict or None, got {weights!r}")
        checked: dict[str, float] = {}
        for value, weight in (weights or {}).items():
            if not isinstance(weight, numbers.Real) or not 0 < float(weight) < math.inf:
                raise InvalidArgumentError(
                    f"the weight of {value!r} should be a number above 0, got {weight!r}"
                )
            checked[repr(None if value is None else CustomOptions({by: value})[by])] = float(weight)
        self._accounts = Accounts(by, checked)

    def __repr__(self) -> str:
        return f"<FairShare by {self._accounts.by!r}, {len(self._accounts.weights)} weights>"


def checked_fair(fair: FairShare | None) -> FairShare | None:
    """A caller's argument `fair`."""
    if not isinstance(fair, FairShare | None):
        raise InvalidArgumentError(f"fair should be a serving.FairShare() or None, got {fair!r}")
    return fair


@attrs.define(eq=False)
class Account:
    """One tenant.

    Attributes:
        used: Its device seconds over its weight, counted from where the others stood when it came.
        open: How many of its requests have not ended.
        guess: The seconds of its last execution.
    """

    name: str
    weight: float
    used: float = 0.0
    open: int = 0
    guess: float = _FIRST_GUESS_SECONDS


@attrs.define(eq=False)
class _Run:
    """An execution in flight. Its tenants pay a guess at once, or they would get every place."""

    shares: Sequence[tuple[Account, float]]
    measured: float = 0.0
    paid: float = 0.0

    def pay(self, seconds: float) -> None:
        for account, share in self.shares:
            account.used += (seconds - self.paid) * share / account.weight
        self.paid = seconds


@attrs.define(eq=False)
class Lane:
    """One queue's executions in flight, the oldest first, and the rank of each tenant's next."""

    devices: frozenset[str]
    runs: dict[object, _Run] = attrs.Factory(dict)
    waiting: dict[Account, Any] = attrs.Factory(dict)
    latest: Sequence[tuple[Account, float]] = ()
    idle_since: float = 0.0


class Accounts:
    """Start-time fair queuing. A queue's lock is always taken before this one's."""

    def __init__(self, by: str, weights: Mapping[str, float]) -> None:
        self.by, self.weights = by, weights
        self._active: dict[str, Account] = {}
        self._idle: dict[str, Account] = {}
        self._lanes: set[Lane] = set()  # those that are busy, or just were
        self._level = 0.0  # where the tenant that is being served stood
        self._measured_until = 0.0
        self._lock = threading.RLock()

    def open(self, options: CustomOptions) -> Account:
        """The account of a new request. A tenant saves nothing up while it is away."""
        name = repr(options.get(self.by))
        with self._lock:
            if (account := self._active.get(name)) is None:
                account = self._idle.pop(name, None) or Account(name, self.weights.get(name, 1.0))
                account.used = max(account.used, self._level)
                self._active[name] = account
            account.open += 1
            return account

    def close(self, account: Account) -> None:
        with self._lock:
            account.open -= 1
            if not account.open:
                self._idle[account.name] = self._active.pop(account.name)
                if len(self._idle) > MAX_IDLE_ACCOUNTS:
                    self._idle = dict(list(self._idle.items())[MAX_IDLE_ACCOUNTS // 2 :])

    def is_ahead(self, lane: Lane, account: Account) -> bool:
        """Whether another queue is using these devices for a tenant that has had less."""

        def lead(other: Lane, rival: Account) -> float:
            # A tenant's next turn is kept for the queue that has its first request.
            rank = other.waiting.get(account)
            is_owed = rival is not account and rank is not None and rank < lane.waiting[account]
            return -_LEAD_SECONDS if is_owed else _LEAD_SECONDS

        with self._lock:
            self._measure()
            return any(
                (account.used - rival.used) * min(account.weight, rival.weight) > lead(other, rival)
                for other in self._lanes
                if other is not lane and other.devices & lane.devices
                for rival, _ in other.latest
            )

    def launch(self, lane: Lane, name: object, sizes: Sequence[tuple[Account, int]]) -> None:
        """Starts to measure an execution, which its members pay for in proportion to `sizes`."""
        whole, first = sum(size for _, size in sizes), sizes[0][0]
        with self._lock:
            self._measure()
            lane.latest = [(account, size / whole) for account, size in sizes]
            lane.runs[name] = run = _Run(lane.latest)
            self._lanes.add(lane)
            self._level = first.used
            run.pay(first.guess)

    def finish(self, lane: Lane, name: object) -> None:
        with self._lock:
            lane.idle_since = self._measure()
            run = lane.runs.pop(name)
            run.pay(run.measured)
            first = run.shares[0][0]
            first.guess = run.measured or first.guess
            if first.open > 1:
                self._level = min(self._level, first.used)

    def _measure(self) -> float:
        """Gives the time since the last call to the execution that each queue has running."""
        now = time.monotonic()
        elapsed, self._measured_until = now - self._measured_until, now
        self._lanes = {e for e in self._lanes if e.runs or now - e.idle_since < _PAUSE_SECONDS}
        busy = [lane for lane in self._lanes if lane.runs]
        for lane in busy:
            run = next(iter(lane.runs.values()))
            run.measured += elapsed / sum(bool(lane.devices & other.devices) for other in busy)
            if run.measured > run.paid:
                run.pay(run.measured)
        return now
