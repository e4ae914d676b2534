"""Takes one client's finished executions out of its inbox, as records."""

import contextlib
import logging
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ifrt_py.core.record import ExecutionRecord
from ifrt_py.runtime.events import accounting
from ifrt_py.runtime.events.delivery import Delivery
from ifrt_py.runtime.execution import timing
from ifrt_py.runtime.execution.client_state import ClientState, Phase
from ifrt_py.runtime.execution.inbox import Inbox, Unlaunched
from ifrt_py.runtime.execution.state import Execution
from ifrt_py.runtime.request import Ending

LAUNCH_ORDER = operator.attrgetter("execution_id")


class Collected(NamedTuple):
    """What one round found.

    Attributes:
        endings: For the requests that end with their latest execution.
        dropped: How many records were lost since the last round.
    """

    records: list[ExecutionRecord]
    unlaunched: list[Unlaunched]
    endings: list[Ending]
    dropped: int


class Collector:
    """The recorder has one for each observed client. It does not keep the client alive.

    Attributes:
        deliveries: Those that get its records.
        unfinished: The executions that were in flight at the last round.
        is_done: Whether the client is gone or closed, and all its records have been taken.
    """

    def __init__(self, client: ClientState) -> None:
        self.client, self.process_index = weakref.ref(client), client.backend.process_index
        self.deliveries: Sequence[Delivery] = ()
        self.unfinished: list[Execution] = []
        self.is_done = False
        self._inbox = Inbox()
        self._inbox.plain_records = accounting.plain_records(self._inbox.records.items)

    def attach(self, deliveries: Sequence[Delivery]) -> None:
        """Has the client's calls observed for these, or not at all if there are none."""
        self.deliveries = deliveries
        self._inbox.hooks = tuple((d.hook, d.count_error) for d in deliveries if d.hook is not None)
        if (client := self.client()) is not None:
            client.inbox = self._inbox if deliveries else None

    def collect(self, offset: int) -> Collected:
        """`offset` leads from the monotonic clock to the Unix epoch."""
        inbox, client = self._inbox, self.client()
        is_last = client is None or (client.phase is Phase.CLOSED and not client.queued)
        if inbox.plain_records is not None:
            inbox.plain_records.offset = offset
        records, unlaunched, endings = inbox.records.take(), inbox.unlaunched.take(), list[Ending]()
        dropped = inbox.launched.take_dropped() + inbox.unlaunched.take_dropped()
        executions, unfinished = [*self.unfinished, *inbox.launched.take()], []
        timing.finish_timed(executions)
        inbox.producers.forget_finished()
        for execution in executions:
            try:
                if execution.is_finished:
                    records += (
                        own := accounting.records_of(execution, offset, inbox.plain_records)
                    )
                    if execution.steps:
                        endings += _endings(execution, own[0], offset)
                    elif (request := execution.request) and request.ends_with_call(execution.id):
                        end = execution.finished_ns or 0
                        endings.append(Ending(request, end, own[0].outcome, own[0].error, True))
                else:
                    unfinished.append(execution)
                    execution.watch()  # a probe never tells of a failure
            except Exception:  # a backend's nonsense must not stop the records of the others
                logging.getLogger("ifrt_py").exception("%r has no record", execution)
                dropped += len(execution.members)
        if executions:
            records.sort(key=LAUNCH_ORDER)
        self.unfinished, self.is_done = unfinished, is_last and not unfinished
        if self.is_done and client is not None:
            client.inbox = None
        return Collected(records, unlaunched, endings, dropped)

    def busy_requests(self) -> Iterator[int]:
        """The `request_id` of each request that has work in a queue or in flight."""
        if (client := self.client()) is not None:
            yield from (request.request_id for request in client.queued.copy().values())
        for execution in self.unfinished:
            if execution.request is not None:
                yield execution.request.request_id
            yield from (request.request_id for request in execution.batch or ())

    def records_so_far(self, offset: int) -> Iterator[ExecutionRecord]:
        """Those of the executions in flight, as if they ended now."""
        for execution in self.unfinished:
            with contextlib.suppress(Exception):  # it is logged when it ends
                yield from accounting.records_so_far(execution, offset)


def _endings(execution: Execution, record: ExecutionRecord, offset: int) -> Iterator[Ending]:
    end = record.start_ns + record.total_ns - offset
    for step in execution.steps or ():
        if step.whole.ends_with(step):
            yield Ending(step.whole, end, record.outcome, record.error, is_final=False)
