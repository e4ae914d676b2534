"""All that the profiler takes from the runtime beyond its public API."""

from collections.abc import Callable, Sequence

from ifrt_py import Client, extend
from ifrt_py import Request as RequestState
from ifrt_py.backend import Backend
from ifrt_py.extend import (
    AMBIENT,
    OUTCOMES,
    REQUEST,
    STARTUP_KEY,
    Compile,
    CompileKind,
    Event,
    Outcome,
    RequestEnd,
    counts_as_loss,
    error_text,
)
from ifrt_py.extend import EventStream as Feed

end_as = RequestState.end_as


def backend_of(client: Client) -> Backend:
    return client.runtime.backend


def feed_of(
    client: Client,
    observer: Callable[[Sequence[Event]], object],
    hook: extend.LaunchHook | None = None,
) -> Feed:
    return extend.subscribe(observer, client, hook)


__all__ = [
    "AMBIENT",
    "OUTCOMES",
    "REQUEST",
    "STARTUP_KEY",
    "Compile",
    "CompileKind",
    "Event",
    "Feed",
    "Outcome",
    "RequestEnd",
    "RequestState",
    "backend_of",
    "counts_as_loss",
    "end_as",
    "error_text",
    "feed_of",
]
