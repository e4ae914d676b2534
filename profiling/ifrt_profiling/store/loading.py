"""Reads ledgers and traces into a store."""

import hashlib
import itertools
import logging
import os
import re
from collections.abc import Iterable

from ifrt_profiling.store import ledger_lines, schema, trace_file
from ifrt_profiling.store.store import Store
from ifrt_py import DataLossError, InvalidArgumentError
from ifrt_py.extend.helpers import files

MAX_BYTES = 4 * 2**30


def read(*paths: files.FilePath) -> Store:
    """See `ifrt_profiling.load`."""
    store = Store()
    for path in paths:
        try:
            with files.explained(path, "read"):
                _add_file(store, path)
        except schema.NewerFormatError as error:
            raise InvalidArgumentError(f"{path} {error}") from None
    return store.finish()


def _add_file(store: Store, path: files.FilePath) -> None:
    """It goes through the file once, as that may be a pipe."""
    pieces = files.read_text(path, limit=MAX_BYTES)
    head = next(pieces, "")
    if ledger_lines.has_a_line(head) or not head.lstrip().startswith("{"):
        _add_ledger(store, head, pieces, path)
        return
    whole = [head, *pieces]
    if any(re.search(r'"traceEvents"\s*:\s*\[', piece) for piece in whole):
        _add_trace(store, "".join(whole), path)
    else:
        _add_ledger(store, head, whole[1:], path)


def _add_ledger(store: Store, head: str, rest: Iterable[str], path: files.FilePath) -> None:
    read = damaged = 0
    writer = _stand_in_writer(path)
    for piece in itertools.chain([head], rest):
        events, lost = ledger_lines.read_lines(piece.split("\n"))
        store.add(events, writer)
        read, damaged = read + len(events), damaged + lost
    if damaged and not read and not ledger_lines.begins_a_line(head):
        raise _unknown(path)
    if damaged:
        logging.getLogger("ifrt_profiling").warning("%s: skipped %d damaged lines", path, damaged)
    store.dropped += damaged


def _add_trace(store: Store, text: str, path: files.FilePath) -> None:
    try:
        contents = trace_file.read(text)
    except schema.NewerFormatError:
        raise
    except schema.MALFORMED as error:
        raise DataLossError(f"{path} is a trace that is damaged or cut short: {error}") from error
    if contents is None:
        raise _unknown(path)
    trace_file.add(store, contents, _stand_in_writer(path))


def _stand_in_writer(path: files.FilePath) -> int:
    """Files before version 3 name no writer. One is taken for each file, with its rotated copies.

    `ledger.jsonl.2.gz` belongs to `ledger.jsonl`.
    """
    name = re.sub(r"(\.\d{1,3})?(\.gz)?$", "", os.path.realpath(path), count=1)
    return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:6])


def _unknown(path: files.FilePath) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{path} is not a ledger or a trace of ifrt-py; "
        "make one with Ledger(client, path=...) or trace.save()"
    )
