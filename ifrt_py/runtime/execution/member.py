"""What an execution knows of a request that it serves."""

import contextvars
import itertools
import time
from collections.abc import Mapping, Sequence

from ifrt_py.core.ambient import REQUEST
from ifrt_py.core.custom_options import CustomOptions
from ifrt_py.core.execute_options import ExecuteOptions
from ifrt_py.runtime.execution.request_state import RequestState

# Requests and executions share one sequence, so an id also says which of two came first.
IDS = itertools.count(1)
next_id = IDS.__next__


class Member:
    """The fields of a `Request`."""

    __slots__ = (
        *("_counters", "_is_new", "_state"),
        *("context", "custom_options", "id", "options", "received_ns", "weight"),
    )

    context: contextvars.Context
    custom_options: CustomOptions
    id: int
    options: ExecuteOptions
    received_ns: int
    weight: int
    _counters: Mapping[str, int]  # for its record alone. Most members never get any.
    _is_new: bool  # whether it has no record yet
    _state: RequestState | None

    def _next_step(self) -> "Member":
        """The member of one more execution. Only the first has this one's id, and its wait."""
        state, is_new, self._is_new = state_of(self), self._is_new, False
        # A scope's own code has been working, not waiting.
        if is_new and not (state.context is self.context and state is REQUEST.get()):
            return self
        step = Member()
        step.context, step.custom_options = self.context, self.custom_options
        step.options, step.weight, step._state = self.options, self.weight, state
        step.id, step.received_ns = self.id if is_new else next_id(), time.monotonic_ns()
        return step


def state_of(member: Member) -> RequestState:
    """The request that `member` is, or is a part of."""
    if (state := member._state) is None:
        state = RequestState(member.id, member.custom_options, member.received_ns, member.context)
        member._state = state
    return state


def set_counters(member: Member, counters: Mapping[str, int]) -> None:
    """For the record of its first execution."""
    member._counters = counters


def counters_of(member: Member) -> Mapping[str, int] | None:
    return getattr(member, "_counters", None)


def steps_of(members: Sequence[Member]) -> tuple[Member, ...]:
    """A member for the next record of each."""
    return tuple([member._next_step() for member in members])


def mark_new(members: Sequence[Member], is_new: bool) -> None:
    """Says whether the next record of each is its first."""
    for member in members:
        member._is_new = is_new
