"""All that a worker and its server say to each other.

The worker numbers its questions, and each gets one answer with that `id`. It also invents the
handles, so it need not wait for one before it uses it. A handle means nothing on another
connection. Times are on the monotonic clock, which the processes of a machine share.
"""

from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta

from ifrt_remote.tensors import Tensor

VERSIONS = (1, 1)
"""The oldest and the newest that this release speaks. `Hello` and `Failed` never change."""

INLINE_BYTES = 64 * 1024
"""An array up to this size travels inside a call or its answer."""
MAX_CALLS = 256
"""How many a worker has in flight. Its next `execute` waits."""
MAX_HANDLES = 2**18
"""Of one connection."""
MAX_TRACED_CALLS = 65_536
"""Of one connection, until their ops are collected."""
LONGEST_TEXT = 16_384

Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Options: TypeAlias = dict[str, str | bool | int | float | tuple[int, ...]]
Argument: TypeAlias = int | Tensor
"""A handle, or the values."""


class _Message(msgspec.Struct, tag=True, array_like=True, gc=False):
    pass


class Numbered(_Message):
    """A question, or its answer."""

    id: Count


# From a worker


class Hello(Numbered):
    """The first. With the `token` of a `Forked`, the connection begins with those handles."""

    versions: tuple[int, int]
    token: bytes | None = None


class Fork(Numbered):
    """Asks for a copy of all handles, for one new connection."""


class Put(Numbered):
    """`id` becomes the array's handle."""

    tensor: Tensor


class Fetch(Numbered):
    array: Count


class Compile(Numbered):
    """`id` becomes the executable's handle, as it does for the next two."""

    program: memoryview
    compiler_options: dict[str, str | bool | int | float]


class Open(Numbered):
    """Takes a model that the server has by name."""

    name: str


class Bind(Numbered):
    executable: Count
    arrays: list[Argument]
    packable: Count
    narrow: str | None = None


class Member(msgspec.Struct, array_like=True, gc=False):
    """A request that a call serves.

    Attributes:
        began_ns: When the whole request began.
        ends: When the server's books end it: at an `Ended`, with this call, or not again.
    """

    request_id: Count
    began_ns: Count
    custom_options: Options
    weight: Annotated[int, Meta(ge=1, le=2**62)]
    ends: Literal["when told", "with the call", "never"]


class Execute(Numbered):
    """Runs an executable on the arguments that follow its bound ones.

    Attributes:
        donated: The indices of the arguments whose memory the worker gives up.
        outputs: The handles that the outputs get.
        thread: With `stream`, it names the calls that stay in order.
        deadline: In seconds, or infinity.
        trace: The number of the trace that wants its ops, or 0.
    """

    executable: Count
    args: list[Argument]
    donated: list[int]
    outputs: list[Count]
    members: Annotated[list[Member], Meta(min_length=1, max_length=65_536)]
    launch_id: int
    thread: int
    stream: int
    deadline: float
    priority: int
    trace: Count
    sent_ns: Count


class Collect(Numbered):
    """Ends a trace, and asks for its ops."""

    trace: Count


class Measure(Numbered):
    """Asks for an executable's figures, or with no executable for the device's."""

    figures: Literal["cost_analysis", "memory_stats"]
    executable: Count | None = None


class Cancel(_Message):
    """Like the next three, it gets no answer."""

    call: Count


class Release(_Message):
    handles: list[Count]


class Unfinished(_Message):
    """These requests outlast their client, so the server will not hear how they end."""

    request_ids: list[Count]


class Ended(_Message):
    """What a request's caller saw, as the fields of a `RequestEnd`."""

    request_id: Count
    custom_options: Options
    start_ns: Count
    latency_ns: Annotated[int, Meta(ge=0, le=2**60)]
    outcome: Literal["ok", "failed", "refused", "cancelled", "deadline"]
    error: Annotated[str, Meta(max_length=LONGEST_TEXT)] | None
    executable: Annotated[str, Meta(max_length=LONGEST_TEXT)]
    is_scope: bool
    is_revision: bool
    parent_id: Count | None
    wire: Annotated[tuple[Annotated[int, Meta(ge=0, le=2**60)], ...], Meta(max_length=512)]


Question: TypeAlias = (
    Hello | Fork | Put | Fetch | Compile | Open | Bind | Execute | Collect | Measure
)
FromWorker: TypeAlias = Question | Cancel | Release | Unfinished | Ended


# From the server


class Failed(Numbered):
    """With the id 0, it says why the server hangs up."""

    code: str
    message: str


class Welcome(Numbered):
    version: int
    formats: tuple[str, ...]


class Forked(Numbered):
    token: bytes


class Made(Numbered):
    """The handle is ready. The rest is as in a `BaseExecutable`."""

    packed: tuple[int, ...] = ()
    unpacked: dict[int, str] = {}


class Opened(Numbered):
    """`signature` is in the form of served.py."""

    fingerprint: str
    signature: dict[str, Any]


class Fetched(Numbered):
    tensor: Tensor


class Timed(msgspec.Struct, array_like=True, gc=False):
    """The fields of a `Timing`."""

    start_ns: int
    end_ns: int
    counters: dict[str, int | float]
    is_estimate: bool


class Done(Numbered):
    """A call has succeeded. Of an output that is large, only the shape comes."""

    outputs: list[Tensor | dict[Literal["shape"], tuple[int, ...]]]
    timing: Timed
    arrived_ns: int
    answered_ns: int


class Collected(Numbered):
    """By each call's id: its ops as the fields of an `Op`, or else why it has none."""

    ops: dict[int, list[tuple[str, str, str, int, int, int, str, str]]]
    obstacles: dict[int, str]
    dropped: int


class Measured(Numbered):
    figures: dict[str, int | float]


Answer: TypeAlias = (
    Failed | Welcome | Forked | Made | Opened | Fetched | Done | Collected | Measured
)


def as_text(text: str) -> str:
    """`text` as a message can hold it: short enough, and with no half of a surrogate pair."""
    return text.encode(errors="backslashreplace").decode()[:LONGEST_TEXT]
