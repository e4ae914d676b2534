"""What plug-ins take from the runtime beyond `ifrt_py` and `ifrt_py.backend`.

A profiler reads the event stream. An instrumenter records the calls of another library's code.
docs/extending.md shows both. A `ClientState` is a client's `runtime`, and has its `backend`.
"""

from collections.abc import Callable, Sequence

from ifrt_py.backend import Launch
from ifrt_py.core.ambient import AMBIENT
from ifrt_py.core.errors import Code, code_of, error_from_code
from ifrt_py.core.events import (
    PROMPT_TOKENS_COUNTER,
    REMOTE_PLATFORM,
    REUSED_TOKENS_COUNTER,
    STARTUP_KEY,
    TOKENS_COUNTER,
    Compile,
    CompileKind,
    Event,
    RequestEnd,
    counts_as_loss,
)
from ifrt_py.core.outcomes import OUTCOMES, Outcome, error_text, outcome_of
from ifrt_py.core.record import Shapes, recorded_shapes
from ifrt_py.core.structure import Structure
from ifrt_py.extend.library import CURRENT_CALL, Library, LibraryBackend
from ifrt_py.extend.patches import Patches
from ifrt_py.runtime import lifetime
from ifrt_py.runtime.client import Client
from ifrt_py.runtime.compiles import explaining_compiles, note_compile
from ifrt_py.runtime.events.accounting import epoch_offset
from ifrt_py.runtime.events.delivery import Delivery
from ifrt_py.runtime.events.subscription import EventStream
from ifrt_py.runtime.execution.client_state import ClientState, open_clients
from ifrt_py.runtime.execution.foreign import ForeignLauncher
from ifrt_py.runtime.execution.inbox import LaunchHook
from ifrt_py.runtime.execution.state import Execution
from ifrt_py.runtime.ids import next_id
from ifrt_py.runtime.jitted_function import JittedFunction
from ifrt_py.runtime.lifetime import is_exiting, watch_clients
from ifrt_py.runtime.own_request import ensure_request
from ifrt_py.runtime.request import REQUEST, Request, watch_blocks

__all__ = [
    "AMBIENT",
    "CURRENT_CALL",
    "OUTCOMES",
    "PROMPT_TOKENS_COUNTER",
    "REMOTE_PLATFORM",
    "REQUEST",
    "REUSED_TOKENS_COUNTER",
    "STARTUP_KEY",
    "TOKENS_COUNTER",
    "ClientState",
    "Code",
    "Compile",
    "CompileKind",
    "Event",
    "EventStream",
    "ForeignLauncher",
    "JittedFunction",
    "LaunchHook",
    "Library",
    "LibraryBackend",
    "Outcome",
    "Patches",
    "RequestEnd",
    "Shapes",
    "Structure",
    "client_of",
    "code_of",
    "counts_as_loss",
    "ensure_request",
    "epoch_offset",
    "error_from_code",
    "error_text",
    "executable_of",
    "explaining_compiles",
    "is_exiting",
    "next_id",
    "note_compile",
    "open_clients",
    "outcome_of",
    "recorded_shapes",
    "requests_of",
    "subscribe",
    "watch_blocks",
    "watch_clients",
]


def subscribe(
    observer: Callable[[Sequence[Event]], object],
    client: Client | ClientState | None = None,
    on_launch: LaunchHook | None = None,
) -> EventStream:
    """Gives `observer` all later events, in batches of one type, on a thread of its own.

    With no `client` it covers every client of the process, also later ones, and it closes at exit.
    With one, it covers that client's work and the requests that used no client, and closes with it.
    A request's end comes after the records of all that it waited for.

    `on_launch(id, custom_options, request, launch)` is called just before each launch, in the
    caller's context; `request` is None for a plain call. For a request that is never launched, and
    for a request's end, it is called on the observer's thread, and `launch` is None.
    """
    runtime = client.runtime if isinstance(client, Client) else client
    delivery = Delivery(observer, on_launch, runtime, takes_events=True)
    if runtime is not None:
        return runtime.call("observe", EventStream, delivery)
    lifetime.watch_process()
    return EventStream(delivery)


def client_of(launch: Launch) -> ClientState:
    """The client of a launch that `on_launch` is given."""
    assert isinstance(launch, Execution)
    client: ClientState = launch.info.client()
    return client


def requests_of(launch: Launch) -> Sequence[Request]:
    """`launch.requests`, for a backend that passes them on and notes their time on the wire.

    A plain call that is observed becomes a request, so that its record has a `request_id` and
    observers get its end.
    """
    assert isinstance(launch, Execution)
    if launch.observed and launch.batch is None and launch.request is None:
        return [launch.become_request() or launch.requests[0]]
    return launch.requests


def executable_of(launch: Launch) -> str:
    """The name of what that launch runs."""
    assert isinstance(launch, Execution)
    return launch.info.name
