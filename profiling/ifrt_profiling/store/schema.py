"""The events that ledgers and traces hold, and their form in JSON.

These types are the only description of the format. A field at its default is left out of a file,
so a new field needs a default that says "not known".
"""

import functools
import json
import math
import operator
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, cast

import msgspec
from msgspec import Meta

from ifrt_py import CustomOptions, DeviceTime, ExecutionRecord, InvalidArgumentError, Op, extend

VERSION = 3

MALFORMED = (msgspec.DecodeError, ValueError, RecursionError)
"""What `decode` raises for text that does not fit the schema."""

# Before version 3 a record had no outcome, and only the class of its error tells it.
_OLD_OUTCOMES: dict[str, extend.Outcome] = {
    "DeadlineExceededError": "deadline",
    "CancelledError": "cancelled",
}

NO_END_NS = 2**63 - 1
"""Later than any time that is stored."""

Int64: TypeAlias = Annotated[int, Meta(gt=-(2**63), le=2**63 - 1)]
Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_OptionInt: TypeAlias = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
StoredOp: TypeAlias = tuple[str, str, str, Count, Count, Count, str, str]
_Values: TypeAlias = Callable[[object], tuple[Any, ...]]
_Decoded = TypeVar("_Decoded")


class NewerFormatError(InvalidArgumentError):
    """A file comes from a later release."""


class _NonFinite(msgspec.Struct):
    """JSON has no NaN or infinity, so a file spells them out. `restore` makes floats of them."""

    float: Literal["nan", "inf", "-inf"]


_Options: TypeAlias = Annotated[
    dict[
        Annotated[str, Meta(min_length=1)],
        str | bool | _OptionInt | float | tuple[_OptionInt, ...] | _NonFinite,
    ],
    Meta(max_length=256),
]


class _Event(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """`ifrt_ledger` is the version of the line that the event was read from, if it was."""

    ifrt_ledger: Annotated[int, Meta(ge=1, le=VERSION)] | None = None


class Record(_Event):
    """An `ExecutionRecord`. It is the only kind of event without a tag."""

    id: Int64
    execution_id: Int64 | None
    executable: str
    custom_options: _Options
    start_ns: Count
    dispatch_ns: Count
    queue_ns: Count
    run_ns: Count
    launch_id: Int64 = 0
    estimated: bool = False
    batch_size: Int64 = 1
    shared_ns: Count = 0
    process_index: Count = 0
    first_run: bool = False
    request_id: Count | None = None
    devices: tuple[str, ...] = ()
    error: str | None = None
    outcome: extend.Outcome = "ok"
    input_shapes: tuple[tuple[Int64, ...], ...] = ()
    held_ns: Count = 0
    counters: dict[str, int | float | _NonFinite] = {}
    device_times: tuple[tuple[str, Count, Count, Count], ...] = ()
    writer: Count = 0
    event: None = None


class End(_Event, tag_field="event", tag="request"):
    """A `RequestEnd`."""

    request_id: Count
    custom_options: _Options
    start_ns: Count
    latency_ns: Count
    outcome: extend.Outcome = "ok"
    error: str | None = None
    executable: str = ""
    executions: Count = 0
    is_scope: bool = False
    is_revision: bool = False
    process_index: Count = 0
    parent_id: Count | None = None
    wire: Annotated[tuple[Count, ...], Meta(max_length=512)] = ()
    writer: Count = 0


class Compile(_Event, tag_field="event", tag="compile"):
    """A step in making an executable, or a wait for another request's."""

    request_id: Count | None
    kind: extend.CompileKind
    executable: str
    start_ns: Count
    duration_ns: Count
    process_index: Count = 0
    cause: str = ""


HostCauseName: TypeAlias = Literal[
    "computing",
    "blocked",
    "awaiting",
    "garbage collection",
    "waiting for a core",
    "waiting for the GIL",
    "blocked event loop",
]


class Look(msgspec.Struct, omit_defaults=True, gc=False):
    """What a late request was doing for a stretch of time, by a look at its stack at the end.

    Attributes:
        times: Its nanoseconds by cause.
        location: The user's `file:line` at which it stood, or "" if that is not known.
        inside: The function of a library that this line had called.
        blocker_location: The line that had its event loop or the GIL meanwhile.
        blocker_id: The request that ran that line, if one did.
        process_cpu_ns: How long all threads of the process had a core meanwhile.
        process_wait_ns: How long they waited for one.
    """

    start_ns: Count
    duration_ns: Count
    times: dict[HostCauseName, Count]
    location: str = ""
    inside: str = ""
    blocker_location: str = ""
    blocker_id: Count | None = None
    process_cpu_ns: Count = 0
    process_wait_ns: Count = 0


class Looks(_Event, tag_field="event", tag="looks"):
    """Some of the looks at one request. `cores` is how many the process may use."""

    request_id: Count
    looks: tuple[Look, ...]
    cores: Count = 0


class Sample(_Event, tag_field="event", tag="sample"):
    """The ops of the record with this `id` and `start_ns`, in a ledger."""

    id: Int64
    start_ns: Count
    ops: list[StoredOp]


class FileMark(_Event, tag_field="event", tag="file"):
    """A line that a ledger writes when it begins to write to a file, and when it stops.

    Attributes:
        number: Its place among that writer's marks. The last one says how the ledger stands.
        name: The name that the file had then. Rotation knows its own files by it.
        unwritten: The ledger's `unwritten` so far.
        removed_records: How many rotation has just deleted. That includes the counts in the marks
            that it deleted, so the marks that remain add up to all that ever went.
        removed_requests: The same for requests.
    """

    writer: Count
    number: Count
    name: str
    start_ns: Count
    is_closed: bool = False
    unwritten: Count = 0
    removed_records: Count = 0
    removed_requests: Count = 0


class Writer(_Event, tag_field="event", tag="writer"):
    """Who recorded some events: one ledger, trace or sampler, in one process.

    Attributes:
        writer: A random number, which its records and requests carry too.
        host: The machine's name.
        pid: The process's id.
        versions: Those of Python, of ifrt-py, and of the libraries that ran the programs.
        devices: For each device's label, such as `gpu:0`, the identity of the physical device.
    """

    writer: Count
    host: str
    pid: Count
    versions: dict[str, str] = {}
    devices: dict[str, str] = {}


Tagged: TypeAlias = End | Compile | Looks | Sample | FileMark | Writer
Stored: TypeAlias = Record | Tagged


def _fields(kind: type[_Event], *left_out: str) -> tuple[str, ...]:
    return tuple(name for name in kind.__struct_fields__ if name not in (*left_out, "ifrt_ledger"))


PLAIN_RECORD_FIELDS = _fields(Record, "counters", "device_times", "writer", "event")
_record_values: _Values = operator.attrgetter(*PLAIN_RECORD_FIELDS)
_end_values: _Values = operator.attrgetter(*_fields(End, "writer"))
_compile_values = operator.attrgetter(*_fields(Compile))
op_values: _Values = operator.attrgetter(
    "name", "source", "device", "start_ns", "duration_ns", "self_ns", "location", "kind"
)
device_time_values = operator.attrgetter("device", "start_ns", "run_ns", "collective_ns")


def stored(event: extend.Event | Looks | Sample, writer: int) -> Stored:
    """The stored form of one of the runtime's events. The profiler's own have it already."""
    if isinstance(event, ExecutionRecord):
        return stored_record(event, writer)
    if isinstance(event, extend.RequestEnd):
        end = End(*_end_values(event))
        end.writer = writer
        return end
    return Compile(*_compile_values(event)) if isinstance(event, extend.Compile) else event


def stored_record(record: ExecutionRecord, writer: int) -> Record:
    made = Record(*_record_values(record))
    made.counters, made.writer = dict(record.counters), writer
    made.device_times = tuple(map(device_time_values, record.device_times))
    return made


def execution_record(record: Record) -> ExecutionRecord:
    """The inverse of `stored_record`."""
    fields: dict[str, Any] = dict(zip(PLAIN_RECORD_FIELDS, _record_values(record), strict=True))
    fields["custom_options"] = CustomOptions(record.custom_options)
    fields["counters"] = record.counters
    fields["device_times"] = tuple(DeviceTime(*each) for each in record.device_times)
    return ExecutionRecord(**fields)


def op_of(values: StoredOp) -> Op:
    """The inverse of `op_values`. Ops repeat the same few names, so they share them."""
    shared: list[Any] = [sys.intern(value) if type(value) is str else value for value in values]
    return Op(*shared)


def encode(value: object) -> bytes:
    """The JSON of events that are `spelled_out`, or of anything that holds them."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # an error's text may have a lone surrogate, which msgspec refuses
        plain = msgspec.to_builtins(value)
        return json.dumps(plain, separators=(",", ":")).encode()


def decode(text: str, kind: type[_Decoded]) -> _Decoded:
    """The inverse of `encode`. Each event in the result must then go through `restore`."""
    try:
        decoded: _Decoded = _decoder(cast(Hashable, kind))(text)
        return decoded
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:  # it may only be such a surrogate
        return msgspec.convert(json.loads(text), kind)


def check_version(version: int) -> None:
    """Refuses what a later release wrote."""
    if version > VERSION:
        raise NewerFormatError(
            f"has format version {version} and this release reads up to {VERSION}; upgrade ifrt-py"
        )


def spelled_out(event: _Decoded) -> _Decoded:
    """`event`, or a copy of it in which JSON can hold every number."""
    if isinstance(event, (Record, End)) and float in map(type, event.custom_options.values()):
        event = msgspec.structs.replace(event, custom_options=_spelled_out(event.custom_options))
    if isinstance(event, Record) and event.counters:
        event = msgspec.structs.replace(event, counters=_spelled_out(event.counters))
    return event


def restore(event: Stored) -> None:
    """Undoes `spelled_out`, in an event that was just decoded, and fills in what old files lack.

    It also checks what the schema cannot: that the options are not too large, and are all text.
    """
    if isinstance(event, Record | End):
        event.custom_options = _restored(event.custom_options)
        CustomOptions(event.custom_options)
    if isinstance(event, Record) and event.counters:
        event.counters = _restored(event.counters)
    if isinstance(event, Record) and event.error is not None and event.outcome == "ok":
        event.outcome = _OLD_OUTCOMES.get(event.error.partition(":")[0], "failed")


@functools.cache
def _decoder(kind: Any) -> Callable[[str], Any]:
    return msgspec.json.Decoder(kind).decode


def _spelled_out(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: {"float": str(v)} if isinstance(v, float) and not math.isfinite(v) else v
        for name, v in values.items()
    }


def _restored(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: float(v.float) if type(v) is _NonFinite else v for name, v in values.items()}
