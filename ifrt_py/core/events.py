"""What the profiler learns besides records: the ends of requests, and compiles."""

from typing import Literal, NamedTuple, TypeAlias

from ifrt_py.core.custom_options import CustomOptions
from ifrt_py.core.outcomes import Outcome
from ifrt_py.core.record import ExecutionRecord

CompileKind: TypeAlias = Literal["trace", "compile", "load", "warm-up", "wait"]

STARTUP_KEY = "ifrt.startup"
"""A custom option that is True on the requests that the runtime makes to start a service."""
REMOTE_PLATFORM = "remote"
"""The platform of a device that stands for a server's, whose own books have its executions too."""
TOKENS_COUNTER = "engine.tokens"
"""The counter in a record of an `Engine` that has the tokens generated."""
PROMPT_TOKENS_COUNTER = "engine.prompt_tokens"
"""The one that has the tokens of the prompt that were read."""
REUSED_TOKENS_COUNTER = "engine.reused_tokens"
"""And the one for those that came from a cache of prefixes."""


class RequestEnd(NamedTuple):
    """What a request's caller saw. A plain call has none, as its record says it all.

    Attributes:
        request_id: As in its records.
        executable: The first that it asked for, or "".
        executions: How many it had launched by then.
        is_scope: Whether it was an `ifrt.request`.
        is_revision: Whether it replaces an earlier end, as when a caller waits again after all.
        parent_id: For a block, the request that it was entered in.
        wire: When its data was on its way to a server or back: the start and the end of each of
            the first 256 stretches, in turn, in nanoseconds since `start_ns`.
    """

    request_id: int
    custom_options: CustomOptions
    start_ns: int
    latency_ns: int
    outcome: Outcome = "ok"
    error: str | None = None
    executable: str = ""
    executions: int = 0
    is_scope: bool = False
    is_revision: bool = False
    process_index: int = 0
    parent_id: int | None = None
    wire: tuple[int, ...] = ()


class Compile(NamedTuple):
    """A step in making an executable, or a wait for another request's.

    Attributes:
        request_id: The request that caused it, if one did.
        cause: For a jitted function, what was new about the call.
    """

    request_id: int | None
    kind: CompileKind
    executable: str
    start_ns: int
    duration_ns: int
    process_index: int = 0
    cause: str = ""


Event: TypeAlias = ExecutionRecord | RequestEnd | Compile


def counts_as_loss(event: Event) -> bool:
    """Whether `dropped` and `unwritten` count it: a record, or all there is of a request."""
    return type(event) is ExecutionRecord or (type(event) is RequestEnd and not event.executions)
