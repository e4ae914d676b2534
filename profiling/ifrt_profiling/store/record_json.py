"""Records, other events and ops as JSON values, in ledgers and traces alike."""

import math
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from ifrt_profiling.feed import COMPILE_KINDS, OUTCOMES, Compile, RequestEnd
from ifrt_profiling.store.file_marks import FileMark, Stored
from ifrt_py import CustomOptions, DeviceTime, ExecutionRecord, InvalidArgumentError, Op

VERSION = 3

_T = TypeVar("_T")
_TIMES = ("start_ns", "dispatch_ns", "queue_ns", "run_ns")
# Left out where they have these values, which keeps the usual line short.
_DEFAULTS = {
    "launch_id": 0,
    "estimated": False,
    "batch_size": 1,
    "shared_ns": 0,
    "process_index": 0,
    "first_run": False,
}
_KINDS: dict[str, Any] = {"request": RequestEnd, "compile": Compile, "file": FileMark}

# What reading a value of the wrong form can raise.
MALFORMED = (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError)


class NewerFormatError(InvalidArgumentError):
    """A file comes from a later release."""


def check_version(version: object) -> None:
    """Refuses what a later release wrote."""
    if _typed(version, int) > VERSION:
        raise NewerFormatError(
            f"has format version {version} and this release reads up to {VERSION}; upgrade ifrt-py"
        )


def record_to_json(record: ExecutionRecord) -> dict[str, Any]:
    """The inverse of `record_from_json`."""
    fields: dict[str, Any] = {
        "id": record.id,
        "execution_id": record.execution_id,
        "executable": record.executable,
        "custom_options": _encoded(record.custom_options),
    }
    fields |= {name: getattr(record, name) for name in _TIMES}
    fields |= {
        n: getattr(record, n) for n, usual in _DEFAULTS.items() if getattr(record, n) != usual
    }
    if record.request_id is not None:
        fields["request_id"] = record.request_id
    if record.devices:
        fields["devices"] = list(record.devices)
    if record.error is not None:
        fields["error"] = record.error
    if record.counters:
        fields["counters"] = _encoded(record.counters)
    if record.device_times:
        fields["device_times"] = [
            [time.device, time.start_ns, time.run_ns, time.collective_ns]
            for time in record.device_times
        ]
    return fields


def record_from_json(fields: Any) -> ExecutionRecord:
    """A record, checked. Raises one of `MALFORMED` for anything else."""
    execution_id, error = fields["execution_id"], fields.get("error")
    request_id = fields.get("request_id")
    counters = _decoded(fields.get("counters", {}))
    if not all(isinstance(amount, int | float) for amount in counters.values()):
        raise TypeError("a counter is not a number")
    plain: dict[str, Any] = {name: checked_time(fields[name]) for name in _TIMES}
    plain |= {n: _typed(fields.get(n, usual), type(usual)) for n, usual in _DEFAULTS.items()}
    checked_time(plain["shared_ns"])
    return ExecutionRecord(
        id=_typed(fields["id"], int),
        execution_id=None if execution_id is None else _typed(execution_id, int),
        executable=_typed(fields["executable"], str),
        custom_options=CustomOptions(_decoded(fields["custom_options"])),
        counters=counters,
        error=None if error is None else _typed(error, str),
        device_times=tuple(
            DeviceTime(
                _typed(device, str),
                checked_time(start),
                checked_time(run),
                checked_time(collective),
            )
            for device, start, run, collective in fields.get("device_times", ())
        ),
        request_id=None if request_id is None else checked_time(request_id),
        devices=tuple(_typed(device, str) for device in _typed(fields.get("devices", []), list)),
        **plain,
    )


def event_to_json(event: Stored) -> dict[str, Any]:
    """The inverse of `event_from_json`. All but records say which `event` they are."""
    if isinstance(event, ExecutionRecord):
        return record_to_json(event)
    usual = event._field_defaults
    fields = {n: v for n, v in event._asdict().items() if n not in usual or v != usual[n]}
    if not isinstance(event, RequestEnd):
        return {"event": "compile" if isinstance(event, Compile) else "file", **fields}
    return {"event": "request", **fields, "custom_options": _encoded(event.custom_options)}


def event_from_json(fields: Any) -> Stored:
    """An event, checked. Raises one of `MALFORMED` for anything else."""
    if "event" not in fields:
        return record_from_json(fields)
    kind = _KINDS[fields["event"]]
    given = kind._field_defaults | {name: fields[name] for name in kind._fields if name in fields}
    for name, value in given.items():
        if name == "custom_options":
            given[name] = CustomOptions(_decoded(value))
        elif name in ("executable", "error", "kind", "outcome", "cause", "name"):
            _typed("" if value is None and name == "error" else value, str)
        elif name.startswith("is_"):
            _typed(value, bool)
        else:
            may_be_none = name == ("request_id" if kind is Compile else "parent_id")
            checked_time(0 if value is None and may_be_none else value)
    if given.get("outcome", "ok") not in OUTCOMES or given.get("kind", "load") not in COMPILE_KINDS:
        raise ValueError("an unknown outcome or kind")
    event: Stored = kind(**given)
    return event


def op_to_json(op: Op) -> list[Any]:
    """The inverse of `op_from_json`."""
    return [
        op.name,
        op.source,
        op.device,
        op.start_ns,
        op.duration_ns,
        op.self_ns,
        op.location,
        op.kind,
    ]


def op_from_json(fields: Any) -> Op:
    """An op, checked. Raises one of `MALFORMED` for anything else."""
    name, source, device, start, duration, own, location, kind = fields
    name, source, device, location, kind = (
        sys.intern(text) for text in (name, source, device, location, kind)
    )
    return Op(
        name,
        source,
        device,
        checked_time(start),
        checked_time(duration),
        checked_time(own),
        location,
        kind,
    )


def _encoded(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so those become `{"float": "nan"}`."""
    return {
        name: {"float": str(v)} if type(v) is float and not math.isfinite(v) else v
        for name, v in values.items()
    }


def _decoded(values: Any) -> dict[str, Any]:
    return {name: float(v["float"]) if type(v) is dict else v for name, v in values.items()}


def checked_time(value: object) -> int:
    """`value`, if it is a number of nanoseconds."""
    if not 0 <= (nanoseconds := _typed(value, int)) < 2**63:
        raise ValueError(f"{nanoseconds} is not a time")
    return nanoseconds


def _typed(value: object, kind: type[_T]) -> _T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, got {type(value).__name__}")
    if isinstance(value, int) and abs(value) >= 2**63:
        raise ValueError("a number is out of range")
    return value
