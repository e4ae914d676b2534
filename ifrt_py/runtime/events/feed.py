"""The profiler's subscription: all events, and a look at what is still in progress."""

import threading
import time
from collections.abc import Sequence

from ifrt_py.backend import Launch
from ifrt_py.core.custom_options import CustomOptions
from ifrt_py.core.events import Event
from ifrt_py.runtime.events.delivery import Delivery
from ifrt_py.runtime.execution.member import state_of


class Feed(Delivery):
    """Its observer gets each `Event`: a request's records as they end, and then its end.
    Each batch has events of one type.

    Its hook takes an id, the options, the request or None, and the `Launch`. The last is
    None where the hook is called for what was never launched, or for a request's end.
    """

    takes_events = True

    def catch_up(self) -> Sequence[Event]:
        """Delivers what has ended, with no wait for the device, and gives the rest as it stands."""
        if self.is_closed or (recorder := self._client.recorder) is None:
            return ()
        in_progress = recorder.in_progress()
        self._wait_for_observer(None)
        return in_progress

    def settle(self) -> None:
        """The same, and ends that could still change stand."""
        if not self.is_closed and (recorder := self._client.recorder) is not None:
            recorder.decide()
            self._wait_for_observer(None)

    def queued(self) -> list[tuple[int, CustomOptions]]:
        """The id and the options of each request that a queue holds."""
        members = self._client.queued.copy().values()
        return [(state_of(member).id, member.custom_options) for member in members]

    def wait_for_turn(self, launch: Launch, seconds: float) -> None:
        """From the hook: waits at most `seconds` for this thread's work ahead of `launch`."""
        deadline, stream = time.monotonic() + seconds, launch.options.execution_stream_id
        for ahead in self._client.in_flight.last_of(threading.get_ident(), stream):
            if not ahead.is_finished:
                launch.mark_queued()
                ahead.watch().wait(max(deadline - time.monotonic(), 0))
