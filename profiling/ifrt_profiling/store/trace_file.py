"""Traces on disk: the Trace Event JSON that Perfetto opens, with our data in its `metadata`."""

import contextlib
import gzip
from collections.abc import Iterable
from typing import Any

import msgspec

from ifrt_profiling.store import schema
from ifrt_profiling.store.schema import Count
from ifrt_profiling.store.store import Store
from ifrt_py.extend.helpers import files


class _Version(msgspec.Struct):
    version: int


class Contents(_Version):
    """`metadata.ifrt_trace`. Each of `requests` has an index into `executions`, which are ops."""

    dropped: Count
    requests: list[tuple[schema.Record, Count]]
    executions: list[list[schema.StoredOp]]
    foreign_ops: Count = 0
    clock_errors_ns: list[tuple[Count, Count]] = []
    events: list[schema.Tagged] = []


class _Metadata(msgspec.Struct):
    ifrt_trace: Any = None


class _File(msgspec.Struct):
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


def write(store: Store, timeline: Iterable[object], path: files.FilePath) -> None:
    """`timeline` has the events that Perfetto shows."""
    ours = encode(store)
    with files.replacing(path) as raw, contextlib.ExitStack() as stack:
        packed = str(path).lower().endswith(".gz")
        file = stack.enter_context(gzip.GzipFile("", "wb", fileobj=raw)) if packed else raw
        file.write(b'{"displayTimeUnit":"ns","traceEvents":[')
        for index, event in enumerate(timeline):
            file.write((b",\n" if index else b"\n") + schema.encode(event))
        file.write(b'\n],"metadata":{"ifrt_trace":' + ours + b"}}\n")


def encode(store: Store) -> bytes:
    """The JSON of a store's `Contents`. The members of a batch refer to one list of ops."""
    ops = list(map(store.ops, range(store.records.size)))
    executions = {id(each): each for each in ops}
    indices = {identity: index for index, identity in enumerate(executions)}
    records = map(schema.spelled_out, store.stored_records())
    contents = Contents(
        version=schema.VERSION,
        dropped=store.dropped,
        requests=[(record, indices[id(own)]) for record, own in zip(records, ops, strict=True)],
        executions=[list(map(schema.op_values, each)) for each in executions.values()],
        foreign_ops=store.foreign_ops,
        clock_errors_ns=list(store.clock_errors_ns.items()),
        events=list(map(schema.spelled_out, store.other_events())),
    )
    return schema.encode(contents)


def read(text: str) -> Contents | None:
    """Our part of a file, or None if it has none. Raises one of `schema.MALFORMED`."""
    ours = schema.decode(text, _File).metadata.ifrt_trace
    return None if ours is None else checked(ours)


def checked(ours: object) -> Contents:
    """The inverse of `encode`, from the JSON's values."""
    schema.check_version(msgspec.convert(ours, _Version).version)
    contents = msgspec.convert(ours, Contents)
    if any(index >= len(contents.executions) for _, index in contents.requests):
        raise ValueError("a record refers to ops that are not there")
    for event in (*(record for record, _ in contents.requests), *contents.events):
        schema.restore(event)
    return contents


def add(store: Store, contents: Contents, writer: int = 0) -> None:
    """`writer` stands in where an old file names none."""
    executions = [tuple(map(schema.op_of, each)) for each in contents.executions]
    records = [record for record, _ in contents.requests]
    store.add_records(records, [executions[n] for _, n in contents.requests], writer=writer)
    store.add(contents.events, writer)
    store.dropped += contents.dropped
    store.foreign_ops += contents.foreign_ops
    store.clock_errors_ns |= contents.clock_errors_ns
