"""Turns what callers saw into one `RequestEnd` for each request."""

import time
from collections.abc import Iterable, Sequence

from ifrt_py.core.events import RequestEnd
from ifrt_py.runtime.request import Ending

MAX_PROVISIONAL = 65_536
PATIENCE_NS = 10**9


class Endings:
    """Holds back an end that may change: the caller may wait again, or launch another step.

    The end becomes final once the request has had no work for `PATIENCE_NS`. A change after that
    is a revision. Holding it here spares every exporter a table of its own.
    """

    def __init__(self) -> None:
        self._provisional: dict[int, tuple[int, Ending]] = {}  # the longest idle first

    def __bool__(self) -> bool:
        return bool(self._provisional)

    def final(
        self, news: Sequence[Ending], *, busy: Iterable[int], at_once: Sequence[object]
    ) -> list[Ending]:
        """Takes the latest ends, and gives those that are final.

        `busy` has the requests with work in progress. `at_once` has the clients whose requests'
        ends must not be held back any longer; None among them stands for all.
        """
        final, held, now = [], self._provisional, time.monotonic_ns()
        for ending in news:
            earlier = held.pop(ending.request.request_id, None) if held else None
            if ending.is_final:
                final.append(ending)
            else:  # callers and executions report separately, so the news is not in order
                latest = earlier[1] if earlier and earlier[1].end_ns > ending.end_ns else ending
                held[ending.request.request_id] = now, latest
        for request_id in busy if held else ():
            if request_id in held:
                held[request_id] = now, held.pop(request_id)[1]
        due: dict[int, None] = {}
        for request_id, (since, _) in held.items():
            if len(held) - len(due) <= MAX_PROVISIONAL and now - since <= PATIENCE_NS:
                break
            due[request_id] = None
        for client in at_once:
            due |= dict.fromkeys(ending.request.request_id for ending in self.provisional(client))
        return final + [held.pop(request_id)[1] for request_id in due]

    def provisional(self, client: object) -> list[Ending]:
        """The ends that are held back, of the requests that concern `client`, or of all."""
        return [e for _, e in self._provisional.values() if concerns(e.request.clients, client)]


def concerns(used: Sequence[object], client: object) -> bool:
    """Whether the observers of `client` hear of work that has used these clients.

    Work that has used none may matter to anyone, and those of the whole process hear of all.
    """
    return client is None or not used or client in used


def event_of(ending: Ending, offset: int, is_revision: bool) -> RequestEnd:
    """`offset` leads from the monotonic clock to the Unix epoch."""
    request, end_ns, outcome, error, _ = ending
    fields = (
        request.request_id,
        request.custom_options,
        request.received_ns + offset,
        end_ns - request.received_ns,
        outcome,
        error,
        request.executable,
        request.executions,
        request.is_scope,
        is_revision,
        0,  # the process, which depends on who observes
        request.parent_id,
        request.wire,
    )
    return tuple.__new__(RequestEnd, fields)  # at half the cost of its constructor
