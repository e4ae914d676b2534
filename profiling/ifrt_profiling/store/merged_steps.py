"""Keeps a generation's steps from flooding a ledger."""

import itertools
import operator
import threading
import time
from collections.abc import Callable, Sequence

import attrs

from ifrt_py import ExecutionRecord
from ifrt_py.extend import TOKENS_COUNTER, Event, RequestEnd

STEPS = "engine.steps"  # how many executions a record stands for

LONGEST_NS, SHORT_NS = 10**10, 10**6
MAX_OPEN, MAX_ENDED = 64, 4096
JITTER_NS = 20_000_000


@attrs.define
class _Stretch:
    """The records so far, one for each member, and how long the first step waited.

    A step's gap is the time from the end of its stream's previous execution to its own end.
    """

    records: list[ExecutionRecord]
    first_wait_ns: int
    shortest_gap_ns: int
    longest_gap_ns: int
    held_since: float = attrs.Factory(time.monotonic)

    def takes(self, record: ExecutionRecord, gap_ns: int, *, is_next: bool) -> bool:
        """`is_next` says that no other execution was launched between them."""
        held = self.records[0]
        is_alike = (held.executable, held.estimated) == (record.executable, record.estimated)
        # Time on the host goes before the wait, and must not move a real one from when it was.
        may_pause = is_next and min(self.first_wait_ns, _host_time(held, record)) <= SHORT_NS
        is_near = may_pause or _pause(held, record) <= SHORT_NS
        # A step that froze keeps a record of its own, or it would vanish in the others' mean.
        shortest, longest = min(self.shortest_gap_ns, gap_ns), max(self.longest_gap_ns, gap_ns)
        is_steady = longest <= 2 * shortest + JITTER_NS
        has_room = held.run_ns + held.shared_ns < LONGEST_NS
        return is_alike and is_near and is_steady and has_room and _is_step(record)

    def add(self, step: Sequence[ExecutionRecord], gap_ns: int) -> None:
        self.records = list(map(_joined, self.records, step))
        self.shortest_gap_ns = min(self.shortest_gap_ns, gap_ns)
        self.longest_gap_ns = max(self.longest_gap_ns, gap_ns)


class StepMerger:
    """An observer that passes events on, with one record for each member of a row of steps.

    Steps are merged only while they have the same members, come at a steady pace, and nothing else
    has had the device between them. So a merged record still is one stretch of the device's time,
    with shares that add up exactly. It ends when the last step did, and has their pauses as its
    dispatch and its wait.
    """

    def __init__(self, observer: Callable[[Sequence[Event]], object]) -> None:
        self._observer, self.__qualname__ = observer, observer.__qualname__
        self._open: dict[tuple[int | None, ...], _Stretch] = {}
        self._ended: dict[int | None, None] = {}
        self._latest: object = None
        self._last_ends: dict[int | None, int] = {}  # of each stream's latest execution
        self._has_seen_steps = False
        self._lock = threading.RLock()

    def __call__(self, events: Sequence[Event]) -> None:
        with self._lock:
            records = [event for event in events if type(event) is ExecutionRecord]
            self._has_seen_steps = self._has_seen_steps or any(r.counters for r in records)
            if self._has_seen_steps and records:
                self._pass(self._merged(records))
                return
            if self._has_seen_steps and isinstance(events[0], RequestEnd):
                self._ended |= dict.fromkeys(event.request_id for event in events)
                if len(self._ended) > 2 * MAX_ENDED:
                    self._ended = dict.fromkeys(list(self._ended)[-MAX_ENDED:])
                self._pass(self._take_ended())
            self._pass(events)

    def release(self, seconds: float = 0) -> None:
        """Passes on the records that it has held for more steps, for at least `seconds`."""
        if self._open:  # or it need not wait for an observer that is stuck
            with self._lock:
                limit = time.monotonic() - seconds
                self._pass(self._take([k for k, s in self._open.items() if s.held_since <= limit]))

    def _merged(self, records: Sequence[ExecutionRecord]) -> list[ExecutionRecord]:
        ready: list[ExecutionRecord] = []
        for _, group in itertools.groupby(records, operator.attrgetter("execution_id")):
            step = list(group)
            members = tuple(record.request_id for record in step)
            is_next, self._latest = members == self._latest, members
            gap_ns = self._note_gap(step)
            if (held := self._open.get(members)) and held.takes(step[0], gap_ns, is_next=is_next):
                held.add(step, gap_ns)
                continue
            ready += self._take([others for others in self._open if set(others) & set(members)])
            if _is_step(step[0]) and len(self._open) < MAX_OPEN:
                self._open[members] = _Stretch(step, step[0].queue_ns, gap_ns, gap_ns)
            else:
                ready += step
        return ready + self._take_ended()

    def _note_gap(self, step: Sequence[ExecutionRecord]) -> int:
        """The longest gap among the members of an execution."""
        longest = 0
        for record in step:
            if record.counters:
                end = record.start_ns + record.total_ns
                longest = max(
                    longest, end - self._last_ends.pop(record.request_id, record.start_ns)
                )
                self._last_ends[record.request_id] = end
        if len(self._last_ends) > 2 * MAX_ENDED:
            self._last_ends = dict(list(self._last_ends.items())[-MAX_ENDED:])
        return longest

    def _take_ended(self) -> list[ExecutionRecord]:
        return self._take([held for held in self._open if self._ended.keys() & held])

    def _take(self, keys: Sequence[tuple[int | None, ...]]) -> list[ExecutionRecord]:
        return [record for key in keys for record in self._open.pop(key).records]

    def _pass(self, events: Sequence[Event]) -> None:
        if events:
            self._observer(events)


def _is_step(record: ExecutionRecord) -> bool:
    is_plain = not (record.error or record.first_run or record.device_times)
    return is_plain and TOKENS_COUNTER in record.counters and record.request_id is not None


def _pause(held: ExecutionRecord, record: ExecutionRecord) -> int:
    return record.start_ns + record.dispatch_ns + record.queue_ns - held.start_ns - held.total_ns


def _host_time(held: ExecutionRecord, record: ExecutionRecord) -> int:
    """The part of the pause before `record` had been launched."""
    return max(_pause(held, record) - record.queue_ns, 0)


def _joined(held: ExecutionRecord, record: ExecutionRecord) -> ExecutionRecord:
    counters = {STEPS: 1, **held.counters}
    for name, amount in {STEPS: 1, **record.counters}.items():
        counters[name] = counters.get(name, 0) + amount
    return attrs.evolve(
        held,
        dispatch_ns=held.dispatch_ns + (host := _host_time(held, record)),
        queue_ns=max(held.queue_ns + _pause(held, record) - host, 0),
        run_ns=held.run_ns + record.run_ns,
        shared_ns=held.shared_ns + record.shared_ns,
        counters=counters,
    )
