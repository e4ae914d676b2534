"""Tells observers of the steps in making an executable, and whose request caused them."""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from ifrt_py.core.events import Compile, CompileKind
from ifrt_py.runtime.ids import next_id
from ifrt_py.runtime.outbox import Outbox
from ifrt_py.runtime.request import REQUEST


class NotedCompile(NamedTuple):
    """A `Compile` on its way to the observers of `clients`, or to all if there are none."""

    event: Compile
    clients: tuple[object, ...]
    id: int


COMPILES = Outbox[NotedCompile]()

_CAUSE: ContextVar[str] = ContextVar("ifrt_compile_cause", default="")


@contextlib.contextmanager
def explaining_compiles(cause: str) -> Iterator[None]:
    """Gives the steps that are reported in the block their cause."""
    token = _CAUSE.set(cause)
    try:
        yield
    finally:
        _CAUSE.reset(token)


def note_compile(
    kind: CompileKind, name: str, began_ns: int, client: object = None, until_ns: int | None = None
) -> None:
    """Reports a step that ends now or at `until_ns`, and bills it to the current request.

    Times are on the monotonic clock. `client` is the `ClientState`, if the step has one.
    """
    request, now = REQUEST.get(), time.monotonic_ns()
    if request is not None and client is not None:
        request.note_client_used(client, name)
    if not COMPILES.is_read or (request is None and client is None):
        return
    times = time.time_ns() - (now - began_ns), (until_ns or now) - began_ns
    request_id = None if request is None else request.request_id
    clients = request.clients if client is None and request is not None else (client,)
    event = Compile(request_id, kind, name, *times, cause=_CAUSE.get())
    COMPILES.add(NotedCompile(event, clients, next_id()), loss=0)
