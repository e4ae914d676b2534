"""An observer's link to a client, or to the whole process."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

from ifrt_py.backend import Launch
from ifrt_py.core.custom_options import CustomOptions
from ifrt_py.core.errors import DeadlineExceededError, FailedPreconditionError
from ifrt_py.core.events import Event
from ifrt_py.runtime.events.delivery import Delivery
from ifrt_py.runtime.events.recorder import RECORDER
from ifrt_py.runtime.execution.client_state import open_clients
from ifrt_py.runtime.execution.state import FORKED, Execution
from ifrt_py.runtime.request import Request


class Subscription:
    """Delivers records to one observer, on a thread of its own. Made by `Client.observe`.

    An observer that raises or blocks harms no execution and no other observer.
    """

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        RECORDER.add(delivery)

    @property
    def errors(self) -> int:
        """How many of the observer's calls raised. The first is logged."""
        return self._delivery.errors

    @property
    def dropped(self) -> int:
        """How many records it missed by falling too far behind. The first is logged."""
        return self._delivery.dropped

    def flush(self, timeout: float | None = None) -> None:
        """Waits for the work in flight, then at most `timeout` for the observer to take it all."""
        if self._delivery.is_inherited:
            raise FailedPreconditionError(FORKED)
        if not self._delivery.is_closed:
            RECORDER.flush(self._delivery.client)
        self._wait(timeout)

    def _wait(self, timeout: float | None) -> None:
        if not self._delivery.wait(timeout):
            raise DeadlineExceededError(f"{self!r} did not take its records within {timeout} s")

    def close(self) -> None:
        """Delivers the records of what has ended, and detaches. Gives up on a stuck observer."""
        self._delivery.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._delivery)


class EventStream(Subscription):
    """A subscription to every `Event`, with a look at what is in progress. Made by `subscribe`."""

    @property
    def is_closed(self) -> bool:
        """Whether it delivers no more. In a forked child, it does not."""
        return self._delivery.is_closed or self._delivery.is_inherited

    def catch_up(self) -> Sequence[Event]:
        """Delivers what has ended, with no wait for a device, and gives the rest as it stands."""
        in_progress = self.in_progress()
        self.wait()
        return in_progress

    def in_progress(self) -> Sequence[Event]:
        """The same, but it only queues what has ended, and does not wait for the observer."""
        return () if self.is_closed else RECORDER.in_progress(self._delivery.client)

    def call_in_turn(self, call: Callable[[], object]) -> None:
        """Has the observer's thread make `call` after the events that are queued now."""
        self._delivery.offer_call(call)

    def covers(self, request: Request) -> bool:
        """Whether it hears of that request, by the clients that it has used so far."""
        return self._delivery.covers(request.clients)

    def offer(self, event: Any) -> None:
        """Queues an event of the plug-in's own for the observer."""
        self._delivery.offer([event])

    def wait(self, timeout: float | None = None) -> None:
        """Waits at most `timeout` for the observer to take the events and calls that are queued."""
        if not self.is_closed:
            self._wait(timeout)

    def count_error(self, error: BaseException) -> None:
        """Adds to `errors`, for an observer that has caught one and goes on."""
        self._delivery.count_error(error)

    def find_peers(self, member: object) -> list[object]:
        """Shows `member` to later streams of the same work, and gives those of the open ones."""
        return RECORDER.find_peers(self._delivery, member)

    def settle(self) -> None:
        """Delivers what has ended. Outcomes that could still change become final."""
        if not self.is_closed:
            RECORDER.finalize_outcomes(self._delivery.client)
            self._delivery.wait(None)

    def queued(self) -> list[tuple[int, CustomOptions]]:
        """The `request_id` and the options of each request that a queue holds."""
        clients = [client for client in open_clients() if self._delivery.covers([client])]
        requests = [request for client in clients for request in client.queued.copy().values()]
        return [(request.request_id, request.custom_options) for request in requests]

    def wait_for_turn(self, launch: Launch, seconds: float) -> None:
        """From `on_launch`: waits at most `seconds` for this thread's work ahead of `launch`."""
        assert isinstance(launch, Execution)
        deadline, stream = time.monotonic() + seconds, launch.options.execution_stream_id
        for ahead in launch.info.client().in_flight.last_of(threading.get_ident(), stream):
            if not ahead.is_finished:
                launch.mark_queued()
                ahead.watch().wait(max(deadline - time.monotonic(), 0))

    def when_idle(self, seconds: float, call: Callable[[], object]) -> None:
        """Has the observer's thread make `call` whenever it has had nothing for so long."""
        self._delivery.when_idle(seconds, call)

    def when_closed(self, call: Callable[[], object]) -> None:
        """Has it make `call` as the last thing that it does. `close` waits for that."""
        self._delivery.on_close = call
