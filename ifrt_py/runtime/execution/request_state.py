"""The state of one request, which may span many executions."""

import contextvars
import os
import secrets
import time
from typing import Any, Self

from ifrt_py.core import outcomes
from ifrt_py.core.custom_options import CustomOptions
from ifrt_py.system.once import once

OBSERVED: dict[Any, None] = {}
"""The `ClientState`s whose observers want the ends of requests."""


class RequestState:
    """Counts a request's executions, and tells the clients that it used how it ended.

    Attributes:
        id: Unique across processes too, as their ledgers may be read together.
        client: The latest of `clients`. The fast path calls `meet` only for another.
        is_held: Whether someone will end it. If not, it ends with its latest execution.
        is_given_up: Whether its caller has stopped waiting, and may yet come back.
        gave_up_on: For a member of `execute_for`, the id of the execution that it waited for.
        is_reported: Whether observers have had an end of it.
    """

    __slots__ = (
        *("client", "clients", "context", "custom_options", "executable", "executions", "id"),
        *("gave_up_on", "is_given_up", "is_held", "is_reported", "is_scope", "parent_id"),
        *("has_ended", "start_ns"),
    )

    def __init__(
        self, number: int, options: CustomOptions, start_ns: int, context: contextvars.Context
    ) -> None:
        self.id = (_origin or _first_origin()) + number
        self.custom_options, self.start_ns, self.context = options, start_ns, context
        self.client: Any = None
        self.clients: tuple[Any, ...] = ()
        self.executable, self.executions = "", 0
        self.parent_id: int | None = None
        self.gave_up_on, self.has_ended = 0, False
        self.is_held = self.is_given_up = self.is_reported = self.is_scope = False

    def meet(self, client: Any, executable: str) -> None:
        self.client, self.executable = client, self.executable or executable
        if client not in self.clients:
            self.clients += (client,)

    def join(self, client: Any, executable: str) -> Self:
        """Counts one more execution."""
        self.meet(client, executable)
        self.executions += 1
        return self

    def audience(self) -> tuple[Any, ...]:
        """The clients that it has used. If there are none, any observer may want to know."""
        return self.clients or tuple(OBSERVED)

    def end(self, error: BaseException | None, is_final: bool = True) -> None:
        """Its caller has the answer, or `error`."""
        if error is None:
            self.end_as("ok", None, is_final)
        else:
            self.end_as(outcomes.outcome_of(error), outcomes.error_text(error), is_final)

    def end_as(self, outcome: outcomes.Outcome, text: str | None, is_final: bool = True) -> None:
        """For a block, only the first call counts."""
        if self.is_scope and self.has_ended:
            return
        self.is_held, self.has_ended, self.is_given_up = True, True, not is_final
        ending = (self, time.monotonic_ns(), outcome, text, is_final)
        for client in self.clients or self.audience():
            if (recorder := client.recorder) is not None:
                recorder.add_end(ending)

    def give_up(self, error: BaseException) -> None:
        """Its caller has stopped waiting. That is the outcome, unless `end` follows."""
        self.end(error, is_final=False)


_origin = 0


@once
def _first_origin() -> int:
    os.register_at_fork(after_in_child=_new_origin)
    return _new_origin()


def _new_origin() -> int:
    global _origin
    _origin = secrets.randbits(52)  # JSON's readers keep 53 bits
    return _origin
