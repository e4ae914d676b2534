"""What serving tells observers of the requests that it holds."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from ifrt_py.core.ambient import REQUEST
from ifrt_py.core.events import note_compile
from ifrt_py.core.execute_options import ExecuteOptions
from ifrt_py.runtime.executable import LoadedExecutable, client_of
from ifrt_py.runtime.execution.member import counters_of, set_counters, state_of
from ifrt_py.runtime.request import Request

_Result = TypeVar("_Result")


class HeldRequest:
    """A ticket's request. Inside an `ifrt.request` it is a part of that, which has the outcome."""

    __slots__ = ("_client", "_id", "_is_part", "_name", "_state", "request")

    def __init__(self, exe: LoadedExecutable, options: ExecuteOptions | None, weight: int) -> None:
        self.request = Request(options, weight)
        self._id, self._client, self._name = self.request.id, client_of(exe), exe.name
        self._is_part, self._state = REQUEST.get() is not None, state_of(self.request)
        self._state.is_held = True
        self._state.meet(self._client, self._name)

    def open(self) -> None:
        """It has a place in a queue."""
        self._client.queued[self._id] = self.request

    def wait_again(self) -> None:
        """Starts the wait for a second attempt."""
        self.request = self.run(Request, self.request.options, self.request.weight)

    def next_step(self, counters: Mapping[str, int]) -> Request:
        """Its member for one of many executions, whose record gets `counters`."""
        if counters_of(self.request) is not None:
            self.wait_again()
        set_counters(self.request, counters)
        return self.request

    def run(self, work: Callable[..., _Result], *args: Any) -> _Result:
        """Calls `work` on its behalf, from any thread."""
        context = self.request.context.copy()
        context.run(REQUEST.set, self._state)
        return context.run(work, *args)

    def waited_for_compile(self, since_ns: int) -> None:
        self.run(note_compile, "wait", self._name, since_ns, self._client)

    def end(self, error: BaseException | None) -> None:
        """Its ticket has ended. Only the first call counts."""
        was_open = self._client.queued.pop(self._id, None) is not None
        if was_open and not self._is_part and not self._state.is_given_up:
            self._state.end(error)

    def give_up(self, error: BaseException) -> None:
        """Its caller has stopped waiting for the ticket."""
        if not self._is_part:
            self._state.give_up(error)

    def answer(self, error: BaseException | None) -> None:
        """Its caller has what the ticket ended in."""
        if not self._is_part and self._state.is_given_up:
            self._state.end(error)


@contextlib.contextmanager
def as_one_request(exe: LoadedExecutable, options: object) -> Iterator[None]:
    """Makes a call that may compile or wait a request, unless it is inside one."""
    client = client_of(exe)
    if client.recorder is None or REQUEST.get() is not None:
        yield
        return
    state = state_of(Request(options if isinstance(options, ExecuteOptions) else None))
    state.is_held = True
    state.meet(client, exe.name)
    token = REQUEST.set(state)
    try:
        yield
    except BaseException as error:
        state.end(error)
        raise
    else:
        state.end(None)
    finally:
        REQUEST.reset(token)
