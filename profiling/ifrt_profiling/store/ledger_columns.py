"""Reads a ledger's lines into columns, with no object for each."""

import contextlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

from ifrt_profiling.feed import OUTCOMES
from ifrt_profiling.store import ledger_lines, record_json
from ifrt_profiling.store.columns import Columns

_LONGEST_LINE = 8192  # a longer one might hold more custom options than is allowed
_REQUIRED = object()
_NULL = type(None)

# Each field's default, and its types.
_COMMON: dict[str, tuple[Any, set[type]]] = {
    "start_ns": (_REQUIRED, {int}),
    "process_index": (0, {int}),
    "error": (None, {str, _NULL}),
    "custom_options": (_REQUIRED, {dict}),
}
_RECORD: dict[str, Any] = _COMMON | {
    **dict.fromkeys(("id", "dispatch_ns", "queue_ns", "run_ns"), (_REQUIRED, {int})),
    **dict.fromkeys(("shared_ns", "launch_id"), (0, {int})),
    **dict.fromkeys(("estimated", "first_run"), (False, {bool})),
    "execution_id": (_REQUIRED, {int, _NULL}),
    "request_id": (None, {int, _NULL}),
    "batch_size": (1, {int}),
    "executable": (_REQUIRED, {str}),
    "devices": ([], {list}),
}
_END: dict[str, Any] = _COMMON | {
    **dict.fromkeys(("request_id", "latency_ns"), (_REQUIRED, {int})),
    **dict.fromkeys(("is_scope", "is_revision"), (False, {bool})),
    "executions": (0, {int}),
    "parent_id": (None, {int, _NULL}),
    "executable": ("", {str}),
    "outcome": ("ok", {str}),
}


def add(columns: Columns, lines: Sequence[str]) -> int:
    """Adds what `ledger_lines.read_lines` would give, and says how many lines were damaged.

    Only lines that are all plainly right take the short way; that function judges any others.
    """
    plain = None
    with contextlib.suppress(*record_json.MALFORMED):
        plain = _plain(lines)
    if plain is None:
        events, damaged = ledger_lines.read_lines(lines)
    else:
        records, ends, other_lines = plain
        columns.add_records(records)
        columns.add_ends(ends)
        events, damaged = ledger_lines.read_lines(other_lines)
    columns.add_events(events)
    return damaged


def _plain(lines: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    records, ends, others = [], [], []
    for line, fields in zip(lines, json.loads(f"[{','.join(lines)}]"), strict=True):
        kind, version = fields.get("event", _REQUIRED), fields[ledger_lines.MARK]
        if type(version) is not int or version > record_json.VERSION or len(line) > _LONGEST_LINE:
            others.append(line)
        elif kind is _REQUIRED and "counters" not in fields and "device_times" not in fields:
            records.append(fields)
        elif kind == "request":
            ends.append(fields)
        else:
            others.append(line)
    found = _fields(records, _RECORD), _fields(ends, _END)
    _require(_types(itertools.chain.from_iterable(found[0]["devices"])) <= {str})
    _require(set(found[1]["outcome"]) <= set(OUTCOMES))
    return *found, others


def _fields(lines: Sequence[Any], kinds: dict[str, tuple[Any, set[type]]]) -> dict[str, Any]:
    fields, present = dict[str, Any](), set[str]().union(*lines)
    for name, (default, types) in kinds.items():
        same = itertools.repeat(name), itertools.repeat(default)
        values: list[Any] = list(map(dict.get, lines, *same)) if name in present else [default]
        found = _types(values)
        _require(not lines or found <= types)
        if int in found:
            numbers = values if len(found) == 1 else [v for v in values if v is not None]
            _require(max(numbers) < 2**63 and min(numbers) >= -(2**31 - 1) * (name == "launch_id"))
        fields[name] = values if name in present else values * len(lines)
    maps = fields["custom_options"]
    names = set().union(*maps)
    values = list(itertools.chain.from_iterable(map(dict.values, maps)))
    _require((found := _types(values)) <= {str, int, bool, float} and "" not in names)
    _require(max(map(len, maps), default=0) <= 256)
    if found != {str}:
        _require(all(abs(value) < 2**63 for value in values if type(value) is int))
        values = [value for value in values if type(value) is str]
    "".join([*names, *values]).encode()  # which refuses surrogates
    return fields


def _types(values: Any) -> set[type]:
    return set(map(type, values))


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("not plainly right")
