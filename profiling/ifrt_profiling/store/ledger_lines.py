"""A ledger's format: JSON Lines, where every line stands alone and carries the version."""

import json
import re
from collections.abc import Iterable

from ifrt_profiling.store import record_json
from ifrt_profiling.store.file_marks import Stored

MARK = "ifrt_ledger"
_LINE_START = f'{{"{MARK}":'
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def line_of(event: Stored) -> bytes:
    fields = {MARK: record_json.VERSION, **record_json.event_to_json(event)}
    return _ENCODER.encode(fields).encode() + b"\n"


def has_a_line(text: str) -> bool:
    """Whether any line of `text` starts as a ledger's do."""
    return re.search(rf'^[\ufeff\0 \t]*\{{ ?"{MARK}"', text, re.MULTILINE) is not None


def begins_a_line(text: str) -> bool:
    """Whether `text` could be what a kill left of a ledger's first line."""
    return _LINE_START.startswith(text.strip()[: len(_LINE_START)])


def read_lines(lines: Iterable[str]) -> tuple[list[Stored], int]:
    """The events, and how many lines were damaged."""
    events, damaged = [], 0
    for line in lines:
        if line := line.strip().lstrip("\ufeff\0"):
            try:
                fields = json.loads(line)
                record_json.check_version(fields[MARK])
                events.append(record_json.event_from_json(fields))
            except record_json.NewerFormatError:
                raise
            except record_json.MALFORMED:
                damaged += 1
    return events, damaged
