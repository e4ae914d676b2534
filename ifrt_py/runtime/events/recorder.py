"""Follows a client's executions to their end, off the callers' threads, and hands out records."""

import contextlib
import logging
import operator
import os
import queue
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ifrt_py.core.events import Compile, Event
from ifrt_py.core.record import ExecutionRecord
from ifrt_py.runtime.events import accounting
from ifrt_py.runtime.events.delivery import Delivery
from ifrt_py.runtime.events.endings import Ending, Endings
from ifrt_py.runtime.execution import timing
from ifrt_py.runtime.execution.client_state import ClientState, Hooks, LaunchHook
from ifrt_py.runtime.execution.info import ExecutableInfo
from ifrt_py.runtime.execution.member import Member, next_id, state_of
from ifrt_py.runtime.execution.request_state import OBSERVED
from ifrt_py.runtime.execution.state import Execution
from ifrt_py.system.latch import Latch
from ifrt_py.system.once import once
from ifrt_py.system.threads import OwnThread

MAX_PENDING = 262_144
PERIOD_SECONDS = 0.02

_LAUNCH_ORDER = operator.attrgetter("execution_id")
_Item = TypeVar("_Item")
_Delivery = TypeVar("_Delivery", bound=Delivery)


class _Question(Latch):
    """Opens once the recorder has looked.

    Attributes:
        decides: Whether ends that could still change are to stand.
        in_progress: If it is a list, it gets what has not ended.
    """

    decides = False
    in_progress: list[Event] | None = None


class Recorder:
    """Exists while a client has observers. Only its own thread, which no Ctrl-C reaches, takes
    anything from its lists.

    Attributes:
        pending: Executions that have been launched. Their callers append them.
        plain_records: Where the fast path leaves the records of what finished inside its call.
    """

    __slots__ = ("__dict__", "hooks", "plain_records")  # those that the fast path reads

    def __init__(self, client: ClientState) -> None:
        self.pending: list[Execution] = []
        self.hooks: Hooks = ()
        self._client = client
        self._deliveries: tuple[Delivery, ...] = ()
        self._ready: list[ExecutionRecord] = []
        self._unlaunched: list[tuple[int, ExecutionRecord, Member]] = []
        self._unfinished: list[Execution] = []
        self._ends: list[Ending] = []
        self._compiles: list[Compile] = []
        self._endings = Endings(client.backend.process_index)
        self._asked: queue.SimpleQueue[_Question] = queue.SimpleQueue()
        self._stopped = False
        self.plain_records = accounting.plain_records(self._ready, MAX_PENDING)
        self._thread = OwnThread(self._serve, "ifrt-record")
        _watch_forks()

    @staticmethod
    def subscribe(
        client: ClientState,
        kind: type[_Delivery],
        observer: Callable[[Any], object],
        hook: LaunchHook | None,
    ) -> _Delivery:
        """See `Client.observe`."""
        if kind.takes_events and (earlier := client.recorder) is not None:
            earlier.collect()  # ends carry no id that would show them to be older
        with client.lock:
            self = client.recorder if isinstance(client.recorder, Recorder) else Recorder(client)
            delivery = kind(observer, hook, client, self._unsubscribe)
            self._set_deliveries(*self._deliveries, delivery)
        return delivery

    def has_room(self, count: int) -> bool:
        """Whether `count` more records can wait. If not, they are counted as dropped."""
        if len(self.pending) + len(self._unlaunched) < MAX_PENDING:
            return True
        for delivery in self._deliveries:
            delivery.count_dropped(count)
        return False

    def add_unlaunched(self, info: ExecutableInfo, request: Member, error: BaseException) -> None:
        """See `LoadedExecutable.record_failure`. It runs no user's code, so a lock may be held."""
        if self.has_room(1):
            record = accounting.record_of_failure(info, request, error)
            self._unlaunched.append((next_id(), record, request))

    def add_end(self, ending: Ending) -> None:
        if len(self._ends) < MAX_PENDING:
            self._ends.append(ending)
        elif not ending[0].executions:
            for delivery in self._deliveries:
                delivery.count_dropped(int(delivery.takes_events))

    def add_compile(self, event: Compile) -> None:
        if len(self._compiles) < MAX_PENDING:
            self._compiles.append(event._replace(process_index=self._client.backend.process_index))

    def in_progress(self) -> list[Event]:
        """Queues what has finished, and gives the events of the rest as they stand."""
        question = _Question()
        question.in_progress = found = list[Event]()
        self._ask(question)
        return found

    def collect(self, *, wait: bool = False) -> None:
        """Queues the records of what has finished; with `wait`, of all that was launched."""
        self._ask(_Question())
        if wait:
            running = self._unfinished
            for execution in running:
                execution.watch().wait()
            if running or self._endings:
                self.decide()

    def close(self) -> None:
        for delivery in self._deliveries:
            delivery.close()

    def decide(self) -> None:
        """Queues what has finished, and lets the ends that could still change stand."""
        question = _Question()
        question.decides = True
        self._ask(question)

    def _ask(self, question: _Question) -> None:
        self._asked.put(question)
        if not self._stopped and not self._thread.is_current():
            question.wait()

    def _unsubscribe(self, delivery: Delivery) -> None:
        self.decide()
        with self._client.lock:
            self._set_deliveries(*(other for other in self._deliveries if other is not delivery))

    def _set_deliveries(self, *deliveries: Delivery) -> None:
        self._deliveries = deliveries
        self.hooks = tuple((d.hook, d.count_error) for d in deliveries if d.hook is not None)
        if deliveries or self._client.recorder is self:
            self._client.recorder = self if deliveries else None
            if any(delivery.takes_events for delivery in deliveries):
                OBSERVED[self._client] = None
            else:
                OBSERVED.pop(self._client, None)

    def _serve(self) -> None:
        while not self._stopped:
            asked = []
            with contextlib.suppress(queue.Empty):
                asked.append(self._asked.get(timeout=PERIOD_SECONDS))
            with self._client.lock:
                self._stopped = self._client.recorder is not self
            asked += [self._asked.get() for _ in range(self._asked.qsize())]
            self._publish(asked)
            for question in asked:
                question.open()

    def _publish(self, asked: list[_Question]) -> None:
        offset = accounting.epoch_offset()
        if self.plain_records is not None:
            self.plain_records.offset = offset
        # The ends first: all that a request waited for is then among the records.
        ends, compiles, steps = _drain(self._ends), _drain(self._compiles), list[Ending]()
        records, unlaunched = _drain(self._ready), _drain(self._unlaunched)
        if executions := [*self._unfinished, *_drain(self.pending)]:
            records += self._records_of(executions, offset, steps)
            records.sort(key=_LAUNCH_ORDER)
        oldest = min(map(_LAUNCH_ORDER, records), default=0)
        for delivery in self._deliveries:
            first = delivery.first_id
            delivery.offer(compiles if delivery.takes_events else ())
            delivery.offer(
                records if oldest > first else [r for r in records if _LAUNCH_ORDER(r) > first]
            )
            own = [(record, member) for number, record, member in unlaunched if number > first]
            delivery.offer(
                [record for record, _ in own],
                [(m.context, m.id, m.custom_options, state_of(m)) for _, m in own],
            )
        decides = any(question.decides for question in asked)
        self._publish_ends(self._endings.decide(steps + ends, self._busy(), now=decides), offset)
        for question in asked:
            if question.in_progress is not None:
                question.in_progress += self._so_far(offset)

    def _publish_ends(self, endings: list[Ending], offset: int) -> None:
        events = []
        for ending in endings:
            events.append(self._endings.event(ending, offset))
            ending[0].is_reported = not ending[0].is_scope  # a scope ends once, for all clients
        for delivery in self._deliveries:
            if delivery.takes_events:
                requests = [ending[0] for ending in endings] if delivery.hook else []
                delivery.offer(events, [(r.context, r.id, r.custom_options, r) for r in requests])

    def _records_of(
        self, executions: list[Execution], offset: int, steps: list[Ending]
    ) -> list[ExecutionRecord]:
        """Adds to `steps` the ends of the requests that have no other."""
        records: list[ExecutionRecord] = []
        unfinished = []
        timing.finish_timed(executions)
        for execution in executions:
            try:
                if not execution.is_finished:
                    unfinished.append(execution)
                    execution.watch()  # a probe never tells of a failure
                    continue
                records += (own := accounting.records_of(execution, offset, self.plain_records))
                for member in execution.requests or ():
                    if not (request := state_of(member)).is_held:
                        end, error = own[0].start_ns + own[0].total_ns - offset, own[0].error
                        steps.append((request, end, "failed" if error else "ok", error, False))
            except Exception:  # a backend's nonsense must not stop the records of the others
                logging.getLogger("ifrt_py").exception("%r has no record", execution)
                for delivery in self._deliveries:
                    delivery.count_dropped(len(execution.members))
        self._unfinished = unfinished
        return records

    def _busy(self) -> Iterator[int]:
        """The requests that have work in a queue or in flight."""
        yield from (state_of(member).id for member in self._client.queued.copy().values())
        for execution in self._unfinished:
            yield execution.request.id if execution.request else 0
            yield from (state_of(member).id for member in execution.requests or ())

    def _so_far(self, offset: int) -> Iterator[Event]:
        for execution in self._unfinished:
            with contextlib.suppress(Exception):  # it is logged when it ends
                yield from accounting.records_so_far(execution, offset)
        yield from (self._endings.event(ending, offset) for ending in self._endings.undecided())


@once
def _watch_forks() -> None:
    """A child has no recorder's thread, so the ends of its requests would only pile up."""
    os.register_at_fork(after_in_child=OBSERVED.clear)


def _drain(items: list[_Item]) -> list[_Item]:
    """Takes what a list holds now, while other threads append to it."""
    taken = items[:]
    del items[: len(taken)]
    return taken
