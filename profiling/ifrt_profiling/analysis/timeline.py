"""Lays a trace out as tracks, slices and arrows, for both of Perfetto's formats."""

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from ifrt_profiling.analysis.hosts import joined_across_hosts
from ifrt_profiling.analysis.stragglers import straggler
from ifrt_profiling.store.store import Entry, Store
from ifrt_profiling.text import identity, option_text
from ifrt_py import ExecutionRecord

# Searching more tracks than this for a free one would make the layout quadratic.
_TRACKS_SEARCHED = 64


@attrs.define
class Slice:
    """A bar on a track. Arrows lead from slices to later slices with the same number."""

    name: str
    category: str
    start_ns: int
    end_ns: int
    args: Mapping[str, Any] = attrs.Factory(dict)
    arrows_out: list[int] = attrs.Factory(list)
    arrows_in: list[int] = attrs.Factory(list)


@attrs.frozen
class Track:
    """Slices in order of start, which either nest or do not touch, as Perfetto requires."""

    name: str
    slices: list[Slice]


@attrs.frozen
class Group:
    """The tracks of one key."""

    name: str
    tracks: list[Track]


def groups(store: Store) -> Iterator[Group]:
    """For each key: a track of its requests, and one of its ops on each device."""
    by_key: dict[str, list[Entry]] = collections.defaultdict(list)
    for entry in joined_across_hosts(store).entries():
        by_key[identity(entry.record.key)].append(entry)
    arrows = itertools.count(1)
    for entries in by_key.values():
        key = entries[0].record.key
        yield _group("(no key)" if key is None else option_text(key), entries, arrows)


def trace_events(store: Store) -> Iterator[dict[str, Any]]:
    """The same in the Trace Event format."""
    # Times are microseconds in a double, which keeps nanoseconds only near zero.
    origin = int(store.records.start_ns[0]) if store.records.size else 0
    numbers = itertools.count(1)
    for group in groups(store):
        pid = next(numbers)
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": group.name}}
        for track in group.tracks:
            place = {"pid": pid, "tid": next(numbers)}
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": track.name}}
            for bar in track.slices:
                at = {**place, "ts": (bar.start_ns - origin) / 1000}
                duration = (bar.end_ns - bar.start_ns) / 1000
                yield {
                    "ph": "X",
                    "name": bar.name,
                    "cat": bar.category,
                    **at,
                    "dur": duration,
                    "args": bar.args,
                }
                for arrow in bar.arrows_out:
                    yield {"ph": "s", "name": "launch", "cat": "flow", "id": arrow, **at}
                for arrow in bar.arrows_in:
                    yield {"ph": "f", "name": "launch", "cat": "flow", "id": arrow, "bp": "e", **at}


def _group(name: str, entries: list[Entry], arrows: Iterator[int]) -> Group:
    requests: list[list[Slice]] = []
    devices: dict[str, list[list[Slice]]] = collections.defaultdict(list)
    shown: set[int] = set()
    for record, ops in entries:
        requests.append(parts := _request(record))
        for time in () if ops else record.device_times:
            waited = {"collective_ns": time.collective_ns, "compute_ns": time.compute_ns}
            devices[time.device].append(
                [Slice("run", "device", time.start_ns, time.start_ns + time.run_ns, waited)]
            )
        reached: set[str] = set()
        for op in () if id(ops) in shown else ops:
            args = {"op": op.name, "kind": op.kind, "location": op.location, "device": op.device}
            devices[op.device].append([bar := Slice(op.source, "op", op.start_ns, op.end_ns, args)])
            if op.device not in reached and op.start_ns >= parts[1].start_ns:
                reached.add(op.device)
                parts[1].arrows_out.append(arrow := next(arrows))
                bar.arrows_in.append(arrow)
        shown.add(id(ops))

    slowest = straggler(entries[0].record) if len(entries) == 1 else None
    tracks = _tracks(f"{name} requests", requests, nest=False)
    for device, bars in sorted(devices.items()):
        label = name if len(devices) == 1 else f"{name} {device}"
        if slowest is not None and slowest.device == device:
            label += " (straggler)"
        tracks += _tracks(label, bars, nest=True)
    return Group(name, tracks)


def _request(record: ExecutionRecord) -> list[Slice]:
    """The whole request, then its dispatch and its other parts."""
    args: dict[str, Any] = {f"option.{k}": option_text(v) for k, v in record.custom_options.items()}
    args |= {f"counter.{name}": option_text(amount) for name, amount in record.counters.items()}
    args |= {"launch_id": record.launch_id, "estimated": record.estimated}
    if record.batch_size > 1:
        args |= {"batch_size": record.batch_size, "share_ns": record.run_ns}
    if record.error is not None:
        args["error"] = record.error
    if (slowest := straggler(record)) is not None:
        args["straggler"] = slowest.device
    start, end = record.start_ns, record.start_ns + record.total_ns
    queued, running = start + record.dispatch_ns, start + record.dispatch_ns + record.queue_ns
    parts = [("dispatch", start, queued), ("queue", queued, running), ("run", running, end)]
    return [
        Slice(record.executable, "request", start, end, args),
        *(Slice(part, "request", a, b) for part, a, b in parts if b > a or part == "dispatch"),
    ]


def _tracks(name: str, bundles: list[list[Slice]], *, nest: bool) -> list[Track]:
    """Puts each bundle, whose first slice spans it, on the first track with room."""
    tracks: list[tuple[Track, list[int]]] = []  # each with the ends of its open slices
    for bundle in sorted(bundles, key=lambda bundle: (bundle[0].start_ns, -bundle[0].end_ns)):
        outer = bundle[0]
        for track, open_ends in tracks[-_TRACKS_SEARCHED:]:  # noqa: B007 - used after the loop
            while open_ends and open_ends[-1] <= outer.start_ns:
                open_ends.pop()
            if not open_ends or (nest and outer.end_ns <= open_ends[-1]):
                break
        else:
            track, open_ends = Track(f"{name} ({len(tracks) + 1})" if tracks else name, []), []
            tracks.append((track, open_ends))
        track.slices.extend(bundle)
        open_ends.append(outer.end_ns)
    return [track for track, _ in tracks]
