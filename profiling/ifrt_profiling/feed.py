"""All that the profiler takes from the runtime beyond its public API."""

from ifrt_py.core.ambient import AMBIENT, REQUEST
from ifrt_py.core.events import Compile, CompileKind, Event, RequestEnd, counts_as_loss
from ifrt_py.core.outcomes import OUTCOMES, Outcome, error_text
from ifrt_py.runtime.client import backend_of, feed_of
from ifrt_py.runtime.events.feed import Feed
from ifrt_py.runtime.execution.request_state import RequestState
from ifrt_py.runtime.request import end_as

STARTUP_KEY = "ifrt.startup"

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
