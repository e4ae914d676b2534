"""Tells the server's books which requests a call serves, and later what their callers saw."""

import sys
import threading
from collections.abc import Sequence
from typing import Literal

from ifrt_py import FailedPreconditionError, Request, extend
from ifrt_py.backend import Launch
from ifrt_remote import messages
from ifrt_remote.connection import Connection


class Ends:
    """It observes its client only from the first call that belongs to a request."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._open: set[int] = set()
        self._is_observing, self._lock = False, threading.RLock()

    def member(self, request: Request, launch: Launch) -> messages.Member:
        whole = request.whole
        return messages.Member(
            whole.request_id,
            whole.received_ns,
            request.custom_options,
            min(request.weight, 2**31),
            self._how_it_ends(whole, launch),
        )

    def _how_it_ends(
        self, whole: Request, launch: Launch
    ) -> Literal["when told", "with the call", "never"]:
        if whole.id == launch.id and not launch.observed:
            return "with the call"
        if whole.request_id in self._open:
            return "when told"
        if not whole.ends_here:  # as when a task has outlived its request
            return "never"
        if not self._is_observing and not self._observe(launch):
            return "with the call"
        if not (
            launch.observed or whole.is_held
        ):  # its end would be this call's, which nobody sees
            return "with the call"
        self._open.add(whole.request_id)
        return "when told"

    def _observe(self, launch: Launch) -> bool:
        with self._lock:
            try:
                if not self._is_observing:
                    self._subscribe(extend.client_of(launch))
            except FailedPreconditionError:  # the client has just begun to close
                return False
            self._is_observing = True
            return True

    def _subscribe(self, client: extend.ClientState) -> None:
        stream = extend.subscribe(self._take, client)
        # A child of multiprocessing leaves without the interpreter's own exit.
        util = sys.modules.get("multiprocessing.util")
        at_exit = util and util.Finalize(None, stream.settle, exitpriority=0)

        def leave_unfinished() -> None:
            if at_exit:
                at_exit.cancel()
            if self._open:
                self._connection.tell(messages.Unfinished(list(self._open)))

        stream.when_closed(leave_unfinished)

    def _take(self, events: Sequence[extend.Event]) -> None:
        ends = [
            event
            for event in events
            if type(event) is extend.RequestEnd
            and (event.request_id in self._open or (event.is_revision and event.executions))
        ]
        if ends:
            self._open.difference_update(end.request_id for end in ends)
            self._connection.tell(*map(_message, ends))


def _message(end: extend.RequestEnd) -> messages.Ended:
    fields = {name: getattr(end, name) for name in messages.Ended.__struct_fields__}
    fields["error"] = end.error and messages.as_text(end.error)
    fields["executable"] = messages.as_text(end.executable)
    return messages.Ended(**fields)
