"""Turns what callers saw into one `RequestEnd` for each request."""

import time
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from ifrt_py.core.events import RequestEnd
from ifrt_py.core.outcomes import Outcome
from ifrt_py.runtime.execution.request_state import RequestState

Ending: TypeAlias = tuple[RequestState, int, Outcome, str | None, bool]
"""A request, when it ended on the monotonic clock, how, the error, and whether that is final."""

MAX_UNDECIDED = 65_536
PATIENCE_NS = 10**9


class Endings:
    """Holds back an end that may change: the caller may wait again, or launch another step.

    It stands once the request has had no work for `PATIENCE_NS`. A later change is a revision.
    """

    def __init__(self, process_index: int) -> None:
        self._process_index = process_index
        self._undecided: dict[int, tuple[int, Ending]] = {}  # the longest idle first

    def __bool__(self) -> bool:
        return bool(self._undecided)

    def decide(self, news: Sequence[Ending], busy: Iterable[int], *, now: bool) -> list[Ending]:
        """The ends that stand; with `now`, all. `busy` has the requests with work in progress."""
        decided, undecided, moment = [], self._undecided, time.monotonic_ns()
        for ending in news:
            if undecided:
                undecided.pop(ending[0].id, None)
            if ending[4]:
                decided.append(ending)
            else:
                undecided[ending[0].id] = moment, ending
        for request_id in busy if undecided else ():
            if request_id in undecided:
                undecided[request_id] = moment, undecided.pop(request_id)[1]
        due: list[int] = []
        for request_id, (since, _) in undecided.items():
            is_full = len(undecided) - len(due) > MAX_UNDECIDED
            if not (now or is_full or moment - since > PATIENCE_NS):
                break
            due.append(request_id)
        return decided + [undecided.pop(request_id)[1] for request_id in due]

    def undecided(self) -> list[Ending]:
        return [ending for _, ending in self._undecided.values()]

    def event(self, ending: Ending, offset: int) -> RequestEnd:
        request, end_ns, outcome, error, _ = ending
        fields = (
            request.id,
            request.custom_options,
            request.start_ns + offset,
            end_ns - request.start_ns,
            outcome,
            error,
            request.executable,
            request.executions,
            request.is_scope,
            request.is_reported,
            self._process_index,
            request.parent_id,
        )
        return tuple.__new__(RequestEnd, fields)  # at half the cost of its constructor
