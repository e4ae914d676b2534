"""Finds the run id of each device op in XLA's profile.

On CPU, each op's event carries it. On GPU a kernel carries only a correlation id, which it shares
with the call to the driver that launched it.
"""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from ifrt_py.extend.helpers import once
from ifrt_xla.tracing import driver_calls

# The event that we put round each of our launches while any profiler runs.
ANNOUNCEMENT = "ifrt execute"


class Event(NamedTuple):
    """One op of one run, with times since the Unix epoch.

    Its `name` is that of its instruction, or in a GPU's graph that of its kernel.
    """

    run_id: int
    module: str
    name: str
    device: int
    start_ns: int
    end_ns: int
    is_in_graph: bool = False


def device_events(profile: Any) -> Iterator[Event]:
    """Every device op in a `jax.profiler.ProfileData` whose run is known."""
    _keep_iterator_types()
    planes = list(profile.planes)
    origin = _origin(planes)
    hosts = [plane for plane in planes if plane.name.startswith("/host:")]
    for plane in hosts:
        yield from _host_ops(plane, origin)
    if devices := [plane for plane in planes if plane.name.startswith("/device:")]:
        launches = driver_calls.run_ids(line for plane in hosts for line in plane.lines)
        for plane in devices:
            yield from _accelerator_ops(plane, origin, launches)


def _origin(planes: list[Any]) -> int:
    # Not every plane: a GPU's profile has one with a nameless stat for each op.
    stats = dict(stat for p in planes if p.name == "Task Environment" for stat in p.stats)
    return int(stats.get("profile_start_time", 0))


@once
def _keep_iterator_types() -> list[type]:
    """jaxlib 0.11 and 0.12 make these types on demand, again after each collection, and warn
    each time. Where warnings are errors, that aborts the process."""
    profile = jax.profiler.ProfileData.from_text_proto("planes { lines { events {} } }")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        plane = next(planes := iter(profile.planes))
        line = next(lines := iter(plane.lines))
        event = next(events := iter(line.events))
        return [type(it) for it in (planes, lines, events, iter(plane.stats), iter(event.stats))]


def _host_ops(plane: Any, origin: int) -> Iterator[Event]:
    """An op that hands its work to other threads ends with a later event, linked by an id.

    The thread that finishes such an op first runs the ops that waited for it, inside an event of
    the executor, and marks the end only then. So the op really ended where that event began.
    """
    begun: list[tuple[Any, Event]] = []
    ends: dict[int, int] = {}
    for line in plane.lines:
        executing: list[tuple[float, float]] = []
        for event in line.events:
            name, resumed_ns = event.name, None
            while executing and executing[-1][1] <= event.start_ns:
                resumed_ns = origin + int(executing.pop()[0])
            if name == "ThunkExecutor::Execute":
                executing.append((event.start_ns, event.end_ns))
            if name.startswith(("Threadpool", "CommonPjRt")):
                continue
            stats = dict(event.stats)
            end = origin + int(event.end_ns)
            if "hlo_op" in stats and "run_id" in stats:
                start, device = origin + int(event.start_ns), int(stats.get("device_ordinal", 0))
                op = Event(int(stats["run_id"]), str(stats["hlo_module"]), name, device, start, end)
                begun.append((stats.get("_p"), op))
            elif name.startswith("end: ") and "_c" in stats:
                ends[stats["_c"]] = end if resumed_ns is None else resumed_ns
    for link, op in begun:
        yield op._replace(end_ns=max(op.end_ns, ends.get(link, 0)))


def _accelerator_ops(plane: Any, origin: int, launches: dict[int, int]) -> Iterator[Event]:
    ordinal = plane.name.rpartition(":")[2]
    for line in plane.lines:
        for event in line.events:
            stats = dict(event.stats)
            run_id = launches.get(int(stats.get("correlation_id", -1)), stats.get("run_id"))
            if run_id is not None:
                # Kernels of a graph all have the op "command_buffer"; their names say more.
                kernel = event.name.removesuffix(".kd")  # ROCm's mark of a kernel's descriptor
                op = str(stats.get("hlo_op", "command_buffer"))
                yield Event(
                    int(run_id),
                    str(stats.get("hlo_module", "")),
                    kernel if op.startswith("command_buffer") else op,
                    int(ordinal) if ordinal.isdigit() else 0,
                    origin + int(event.start_ns),
                    origin + int(event.end_ns),
                    op.startswith("command_buffer"),
                )
