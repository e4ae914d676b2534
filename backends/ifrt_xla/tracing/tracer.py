"""A profiler session, and the executions that were launched during it."""

import collections
import contextlib
import functools
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import jax

from ifrt_py import PROFILING_KEY, Op
from ifrt_py.backend import Launch, Tracer, device_label
from ifrt_xla import jaxlib_api, probes, run_id
from ifrt_xla.tracing import events, hlo_text, schedule

MODULE_PREFIX = "ifrt_"
MAX_LAUNCHES = 1_000_000
MAX_OPS = 2_000_000

# Ops that only run others. Any other op that spans a second merely ran beside it.
_CONTAINERS = ("while", "conditional", "call")

_UNANNOUNCED = contextlib.nullcontext()
_running: list["XlaTracer"] = []


class Traced(Protocol):
    """What a trace needs of an `XlaCode`."""

    local_devices: Sequence[Any]
    module_prefix: str
    module: hlo_text.Module

    def memory_stats(self) -> Mapping[str, int]: ...


class XlaTracer(Tracer):
    """One session of XLA's profiler. Its `foreign_ops` are plain JAX's."""

    def __init__(self) -> None:
        self.dropped = self.foreign_ops = 0
        self._launches: dict[int, tuple[int, Traced]] = {}
        self._executables: set[Traced] = set()
        self._by_launch: dict[int, Traced] = {}
        self._stop_profiler = jaxlib_api.start_profiler()
        _running.append(self)

    def stop(self) -> Mapping[int, Sequence[Op]]:
        _running.remove(self)
        return _Found(self, self._stop_profiler())

    @property
    def buffer_bytes(self) -> int:
        """The memory that the programs launched so far may take: one run's, and the next's."""
        sizes = [each.memory_stats() for each in self._executables.copy()]
        return 2 * sum(s["temp_size_in_bytes"] + s["output_size_in_bytes"] for s in sizes)

    def should_have_ops(self, launch_id: int) -> bool:
        """Whether a launch that succeeded and has no ops shows a fault of the profiler's."""
        return launch_id in self._by_launch and self._by_launch[launch_id].module.schedule.computes

    def _note(self, executable: Traced, launch: Launch, number: int) -> None:
        if len(self._launches) < MAX_LAUNCHES:
            self._launches[number] = (launch.id, executable)
            self._executables.add(executable)
            self._by_launch[launch.id] = executable
        else:
            self.dropped += 1


class _Found(Mapping[int, Sequence[Op]]):
    """Reads the profile on first use, so that the next session need not wait for that."""

    def __init__(self, tracer: XlaTracer, profile: Any) -> None:
        self._tracer = tracer
        self._profile = profile

    def __getitem__(self, launch_id: int) -> Sequence[Op]:
        return _ops(*self._by_launch[launch_id])

    def __iter__(self) -> Iterator[int]:
        return iter(self._by_launch)

    def __len__(self) -> int:
        return len(self._by_launch)

    @functools.cached_property
    def _by_launch(self) -> dict[int, tuple[Traced, list[events.Event]]]:
        launches = self._tracer._launches
        by_run: dict[int, list[events.Event]] = collections.defaultdict(list)
        count = 0
        for event in events.device_events(self._profile):
            # The run ids of plain jax.jit calls are arbitrary, so one could equal one of ours.
            launch = launches.get(event.run_id)
            if launch and (event.module.startswith(launch[1].module_prefix) or not event.module):
                count += 1
                if count <= MAX_OPS:
                    by_run[event.run_id].append(event)
            elif event.module and not event.module.startswith(MODULE_PREFIX):
                self._tracer.foreign_ops += not run_id.may_be_ours(event.run_id)
        self._tracer.dropped += max(count - MAX_OPS, 0)
        self._profile = None
        return {launches[run][0]: (launches[run][1], found) for run, found in by_run.items()}


def announced(executable: Traced, launch: Launch, number: int) -> AbstractContextManager[Any]:
    """Makes a launch known to our tracer, and its keys findable in anyone's profile."""
    if not jaxlib_api.is_profiling():
        return _UNANNOUNCED
    for tracer in tuple(_running):
        tracer._note(executable, launch, number)
    # The profiler rewrites values ("007" becomes 7) and cuts names at "#", so keys go in the name.
    keys = [str(member[PROFILING_KEY]) for member in launch.members if PROFILING_KEY in member]
    escaped = ("".join(urllib.parse.quote(c) if c in "#%\0" else c for c in key) for key in keys)
    name = " ".join([events.ANNOUNCEMENT, *escaped])
    return jax.profiler.TraceAnnotation(name, run_id=number)  # type: ignore[no-any-return]


def _ops(executable: Traced, found: list[events.Event]) -> list[Op]:
    labels = _labels(executable.local_devices, {event.device for event in found})
    only = device_label(executable.local_devices[0])
    found.sort(key=lambda event: (event.start_ns, -event.end_ns))
    described = list(zip(found, _sources(executable.module, found), strict=True))
    described = [pair for pair in described if not pair[1].kind.startswith(probes.PREFIX)]
    return [
        Op(
            name=event.name,
            source=source.name or event.name,
            device=labels.get(event.device, only),
            start_ns=event.start_ns,
            duration_ns=event.end_ns - event.start_ns,
            self_ns=own,
            location=source.location,
            kind=source.kind,
        )
        for (event, source), own in zip(described, _self_times(described), strict=True)
    ]


def _sources(module: hlo_text.Module, found: Sequence[events.Event]) -> list[hlo_text.Source]:
    sources = [module.sources.get(event.name, hlo_text.Source()) for event in found]
    for device in {event.device for event in found if event.is_in_graph}:
        own = {n: event for n, event in enumerate(found) if event.device == device}
        launches = (schedule.Launch(e.name, "" if e.is_in_graph else e.name) for e in own.values())
        for (index, event), names in zip(
            own.items(), module.schedule.sources(tuple(launches)), strict=True
        ):
            if event.is_in_graph:
                sources[index] = hlo_text.one_of(event.name, [module.sources[n] for n in names])
    return sources


def _labels(devices: Sequence[Any], numbers: set[int]) -> dict[int, str]:
    """ROCm's profiler counts from the first GPU that was busy, so go by order where possible."""
    labels = {jaxlib_api.ordinal(device): device_label(device) for device in devices}
    if len(numbers) != len(labels):
        return labels
    return {n: labels[own] for n, own in zip(sorted(numbers), sorted(labels), strict=True)}


def _self_times(described: Sequence[tuple[events.Event, hlo_text.Source]]) -> list[int]:
    """Each duration, less the time for which the ops inside a container cover it."""
    own = [event.end_ns - event.start_ns for event, _ in described]
    # For each device, the open containers: [index, end, how far its children have covered it].
    stacks: dict[int, list[list[int]]] = collections.defaultdict(list)
    for index, (event, source) in enumerate(described):
        stack = stacks[event.device]
        stack[:] = [entry for entry in stack if entry[1] > event.start_ns]
        for entry in stack:
            parent, end, covered = entry
            if event.end_ns <= end:
                own[parent] -= max(event.end_ns - max(event.start_ns, covered), 0)
                entry[2] = max(covered, event.end_ns)
        if source.kind in _CONTAINERS:
            stack.append([index, event.end_ns, event.start_ns])
    return own
