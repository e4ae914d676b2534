"""A ledger's format: JSON Lines, where every line stands alone and carries the version."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from ifrt_profiling.store import schema

MARK = "ifrt_ledger"
_LINE_START = f'{{"{MARK}":'
_PREFIX = f"{_LINE_START}{schema.VERSION},".encode()
_SHORT_LINE = 8192  # too short to hold more custom options than are allowed
_TAGGED: Any = schema.Tagged


class _AnyVersion(msgspec.Struct):
    ifrt_ledger: int


def line_of(event: schema.Stored) -> bytes:
    return _PREFIX + schema.encode(schema.spelled_out(event))[1:] + b"\n"


def has_a_line(text: str) -> bool:
    """Whether any line of `text` starts as a ledger's do."""
    return re.search(rf'^[\ufeff\0 \t]*\{{ ?"{MARK}"', text, re.MULTILINE) is not None


def begins_a_line(text: str) -> bool:
    """Whether `text` could be what a kill left of a ledger's first line."""
    return _LINE_START.startswith(text.strip()[: len(_LINE_START)])


def read_lines(lines: Iterable[str]) -> tuple[list[schema.Stored], int]:
    """The events, and how many lines were damaged."""
    events, damaged = [], 0
    for line in lines:
        if line := line.strip().lstrip("\ufeff\0"):
            try:
                events.append(_event(line))
            except schema.MALFORMED:
                _check_version(line)
                damaged += 1
    return events, damaged


def _event(line: str) -> schema.Stored:
    event: schema.Stored
    try:
        event = schema.decode(line, schema.Record)
    except msgspec.ValidationError:
        event = schema.decode(line, _TAGGED)
    if event.ifrt_ledger is None:
        raise ValueError("a line has no version")
    event.ifrt_ledger = None
    # This costs more than the decoding, and has nothing to do for a short line of plain values.
    if len(line) > _SHORT_LINE or '"float"' in line or '"error"' in line or "\\u" in line:
        schema.restore(event)
    return event


def _check_version(line: str) -> None:
    version = 0
    with contextlib.suppress(*schema.MALFORMED):
        version = schema.decode(line, _AnyVersion).ifrt_ledger
    schema.check_version(version)
