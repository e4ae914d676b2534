"""The one thread that follows executions and requests to their end, and hands out the events."""

import contextlib
import functools
import logging
import os
import queue
import threading
from collections.abc import Iterator, Sequence

from ifrt_py.core.events import Event, RequestEnd
from ifrt_py.runtime.compiles import COMPILES, NotedCompile
from ifrt_py.runtime.events import accounting
from ifrt_py.runtime.events.collector import LAUNCH_ORDER, Collected, Collector
from ifrt_py.runtime.events.delivery import Delivery
from ifrt_py.runtime.events.endings import Endings, event_of
from ifrt_py.runtime.execution.client_state import ClientState, open_clients
from ifrt_py.runtime.request import ENDINGS, Ending
from ifrt_py.system.latch import Latch
from ifrt_py.system.threads import OwnThread

PERIOD_SECONDS = 0.02


class _FlushRequest(Latch):
    """Opens once the recorder's thread has handed out all that had ended when it was made.

    Attributes:
        client: Whose observers ask; None for those of the whole process.
        finalizes: Whether outcomes that could still change become final.
        in_progress: If it is a list, it gets the events of what has not ended.
    """

    def __init__(
        self,
        client: ClientState | None,
        *,
        finalizes: bool = False,
        in_progress: list[Event] | None = None,
    ) -> None:
        super().__init__()
        self.client, self.finalizes, self.in_progress = client, finalizes, in_progress


class Recorder:
    """Its thread runs while the process has observers.

    Only that thread takes anything from the inboxes, and no Ctrl-C reaches it, so none is lost.
    A method that takes a client takes None for the whole process.
    """

    def __init__(self) -> None:
        self._missed_by_parent = False
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()  # held to replace the two tuples, or the thread
        self._deliveries: tuple[Delivery, ...] = ()
        self._collectors: tuple[Collector, ...] = ()
        self._thread: OwnThread | None = None
        self._serving = threading.Lock()
        self._endings = Endings()
        self._asked: queue.SimpleQueue[_FlushRequest] = queue.SimpleQueue()
        ENDINGS.reset()
        COMPILES.reset()

    # Who observes what

    def add(self, delivery: Delivery) -> None:
        """Gives `delivery` the events of all later work that it covers."""
        clients, prepared = _clients(delivery.client), set()  # type: ignore[var-annotated]
        for client in clients:
            client.expect_observers(prepared)
        delivery.start(self._remove)
        try:
            with self._lock:
                self._set_deliveries(*self._deliveries, delivery)
            for client in _clients(delivery.client):
                client.expect_observers(prepared)  # what was compiled meanwhile
        except BaseException:  # the caller gets nothing that it could close
            delivery.close()
            raise

    def note_new_client(self, client: ClientState) -> None:
        with self._lock:
            self._set_deliveries(*self._deliveries)
            is_missed, self._missed_by_parent = self._missed_by_parent, False
        if is_missed and client.inbox is None:
            warn_of_fork()

    def close_all_of(self, client: ClientState | None) -> None:
        """Closes the subscriptions to just that client, or those to the whole process."""
        for delivery in self._deliveries:
            if delivery.client is client:
                delivery.close()
            elif client is not None and delivery.covers([client]):
                delivery.wait_unless_stuck()

    def find_peers(self, delivery: Delivery, member: object) -> list[object]:
        """See `EventStream.find_peers`."""
        with self._lock:
            delivery.member, own = member, delivery.client
            others = [each for each in self._deliveries if own is None or each.covers([own])]
            return [each.member for each in others if each is not delivery and each.member]

    def after_fork(self) -> None:
        """The child has none of the threads, and the subscriptions stay the parent's."""
        self._missed_by_parent |= any(delivery.client is None for delivery in self._deliveries)
        self._reset()

    def _remove(self, delivery: Delivery) -> None:
        self.finalize_outcomes(delivery.client)
        with self._lock:
            self._set_deliveries(*(other for other in self._deliveries if other is not delivery))

    def _set_deliveries(self, *deliveries: Delivery) -> None:
        self._deliveries = deliveries
        known = {collector.client(): collector for collector in self._collectors}
        for client in open_clients():
            if client not in known and any(each.covers([client]) for each in deliveries):
                known[client] = collector = Collector(client)
                self._collectors += (collector,)
        for collector in self._collectors:
            collector.attach([each for each in deliveries if each.covers([collector.client()])])
        self._collectors = tuple(each for each in self._collectors if each.deliveries)
        ENDINGS.is_read = COMPILES.is_read = any(each.takes_events for each in deliveries)
        if deliveries and self._thread is None:
            # gevent may have patched threads since the last was made, and a greenlet that waited
            # on a queue from before that would hold up its whole process.
            self._asked = queue.SimpleQueue()
            self._thread = OwnThread(self._serve, "ifrt-record")

    # Asking its thread

    def flush(self, client: ClientState | None) -> None:
        """Waits for the work in flight, and queues its events for the observers."""
        for each in _clients(client):
            each.wait()
        if client is not None and client.inbox is None:
            return
        self._ask(_FlushRequest(client))
        running = [e for collector in self._collectors_of(client) for e in collector.unfinished]
        for execution in running:
            execution.watch().wait()
        if running or self._endings:
            self.finalize_outcomes(client)

    def finalize_outcomes(self, client: ClientState | None) -> None:
        """Queues the events of what has ended. Outcomes that could still change become final."""
        self._ask(_FlushRequest(client, finalizes=True))

    def in_progress(self, client: ClientState | None) -> list[Event]:
        """Queues the events of what has ended, and gives those of the rest as they stand."""
        found: list[Event] = []
        self._ask(_FlushRequest(client, in_progress=found))
        return found

    def _ask(self, request: _FlushRequest) -> None:
        # Under the lock, the thread has either left or is sure to find the request.
        with self._lock:
            if (thread := self._thread) is not None:
                self._asked.put(request)
        if thread is not None and not thread.is_current():
            request.wait()

    # Its thread

    def _serve(self) -> None:
        with self._serving:  # Ctrl-C can hide that a thread has started, and a second follows
            self._serve_until_unobserved()

    def _serve_until_unobserved(self) -> None:
        is_last_round = False
        while not is_last_round:
            asked = []
            with contextlib.suppress(queue.Empty):
                asked.append(self._asked.get(timeout=PERIOD_SECONDS))
            # Never a wait: a signal handler or a finalizer may flush while its thread has the lock.
            if self._lock.acquire(blocking=False):
                asked += self._take_asked()
                self._collectors = tuple(each for each in self._collectors if not each.is_done)
                if is_last_round := not self._deliveries:
                    self._thread, self._endings = None, Endings()
                    ENDINGS.reset()
                    COMPILES.reset()
                self._lock.release()
            try:
                if not is_last_round:
                    self._publish(asked)
            except BaseException:  # whoever flushes later would wait for ever
                with contextlib.suppress(Exception):  # a handler of the log is anyone's code
                    for delivery in self._deliveries:
                        delivery.count_dropped(1)
                    logging.getLogger("ifrt_py").exception("the recorder lost some events")
            for request in asked:
                request.open()

    def _take_asked(self) -> list[_FlushRequest]:
        return [self._asked.get() for _ in range(self._asked.qsize())]

    def _publish(self, asked: Sequence[_FlushRequest]) -> None:
        offset = accounting.epoch_offset()
        # The ends first: all that a request waited for is then among the records.
        ends, compiles, lost_ends = ENDINGS.take(), COMPILES.take(), ENDINGS.take_dropped()
        collected = {collector: collector.collect(offset) for collector in self._collectors}
        endings = self._endings.final(
            [*(ending for found in collected.values() for ending in found.endings), *ends],
            busy=(number for collector in collected for number in collector.busy_requests()),
            at_once=[request.client for request in asked if request.finalizes],
        )
        events = [event_of(ending, offset, ending.request.note_reported()) for ending in endings]
        for delivery in self._deliveries:
            if delivery.takes_events:
                self._offer_compiles(delivery, compiles)
            own = [found for each, found in collected.items() if delivery in each.deliveries]
            _offer_records(delivery, own)
            if delivery.takes_events:
                self._offer_ends(delivery, endings, events)
                delivery.count_dropped(lost_ends)
        for request in asked:
            if request.in_progress is not None:
                request.in_progress += self._so_far(request.client, offset)

    def _offer_compiles(self, delivery: Delivery, compiles: Sequence[NotedCompile]) -> None:
        index = self._process_index(delivery.client)
        delivery.offer(
            [
                noted.event._replace(process_index=index)
                for noted in compiles
                if noted.id > delivery.first_id and delivery.covers(noted.clients)
            ]
        )

    def _offer_ends(
        self, delivery: Delivery, endings: Sequence[Ending], events: Sequence[RequestEnd]
    ) -> None:
        own = [
            (ending.request, event)
            for ending, event in zip(endings, events, strict=True)
            if ending.end_ns >= delivery.started_ns and delivery.covers(ending.request.clients)
        ]
        index = self._process_index(delivery.client)
        delivery.offer(
            [event._replace(process_index=index) if index else event for _, event in own],
            [(r.context, r.request_id, r.custom_options, r) for r, _ in own if delivery.hook],
        )

    def _so_far(self, client: ClientState | None, offset: int) -> Iterator[Event]:
        for collector in self._collectors_of(client):
            yield from collector.records_so_far(offset)
        for ending in self._endings.provisional(client):
            event = event_of(ending, offset, ending.request.is_reported)
            yield event._replace(process_index=self._process_index(client))

    def _collectors_of(self, client: ClientState | None) -> list[Collector]:
        return [each for each in self._collectors if client is None or each.client() is client]

    def _process_index(self, client: ClientState | None) -> int:
        return max((each.process_index for each in self._collectors_of(client)), default=0)


RECORDER = Recorder()


@functools.cache
def _warn_of_fork_once(process: int) -> None:
    logging.getLogger("ifrt_py").warning(
        "process %d was forked, and its parent's ledgers and exporters do not see its work; "
        "make its own after the fork, or run the program under ifrt record",
        process,
    )


def warn_of_fork() -> None:
    """A server that opens its ledger and then forks its workers would lose all in silence."""
    _warn_of_fork_once(os.getpid())


def _clients(client: ClientState | None) -> list[ClientState]:
    return open_clients() if client is None else [client]


def _offer_records(delivery: Delivery, collected: Sequence[Collected]) -> None:
    first, records = delivery.first_id, [r for found in collected for r in found.records]
    if len(collected) > 1:
        records.sort(key=LAUNCH_ORDER)
    if min(map(LAUNCH_ORDER, records), default=0) <= first:
        records = [record for record in records if LAUNCH_ORDER(record) > first]
    delivery.offer(records)
    own = [each for found in collected for each in found.unlaunched if each.id > first]
    delivery.offer(
        [record for _, record, _ in own],
        [(s.request.context, s.id, s.request.custom_options, s.whole) for _, _, s in own],
    )
    delivery.count_dropped(sum(found.dropped for found in collected))
