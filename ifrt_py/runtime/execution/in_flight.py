"""Knows enough about a client's executions to wait for all of them."""

import threading
from collections.abc import Hashable, Sequence
from typing import TypeAlias

from ifrt_py.core.device import Device
from ifrt_py.runtime.execution.state import Execution

MAX_LANES = 1024

Lanes: TypeAlias = dict[Hashable, Execution]


class InFlight:
    """The last execution of each lane: one thread's calls on one stream and one set of devices.

    A lane runs in order, so it is empty once its last execution has finished.
    """

    def __init__(self) -> None:
        self._by_devices: dict[tuple[Device, ...], Lanes] = {}
        self._watched: dict[int, Execution] = {}
        self._latest: dict[tuple[str, ...], Execution] = {}

    def lanes(self, devices: Sequence[Device]) -> Lanes:
        """The table of lanes for executables on `devices`."""
        return self._by_devices.setdefault(tuple(devices), {})

    def add(self, lanes: Lanes, execution: Execution) -> Execution | None:
        """Makes `execution` the last of this thread's lane, and returns the one ahead of it."""
        thread, stream = threading.get_ident(), execution.options.execution_stream_id
        lane = (thread, stream) if stream else thread
        execution.lane = (id(lanes), lane)
        ahead, lanes[lane] = lanes.get(lane), execution
        if execution.completion is None:  # a backend's threads may report in any order
            self._watch(execution)
        if len(lanes) > MAX_LANES:
            for oldest in list(lanes)[: MAX_LANES // 8]:
                if (last := lanes.pop(oldest, None)) is not None:
                    self._watch(last)
        return ahead

    def swap_latest(self, execution: Execution) -> Execution | None:
        """The same for all threads' work on its devices, where that runs in one line."""
        ahead, self._latest[execution.info.devices] = (
            self._latest.get(execution.info.devices),
            execution,
        )
        return None if ahead is execution else ahead

    def last_of(self, thread: int, stream: int) -> list[Execution]:
        """The last execution of that lane on each set of devices."""
        lane = (thread, stream) if stream else thread
        return [last for lanes in list(self._by_devices.values()) if (last := lanes.get(lane))]

    def wait(self) -> None:
        """Waits for everything that was launched before this call."""
        last = [e for lanes in list(self._by_devices.values()) for e in list(lanes.values())]
        for execution in [*last, *self._watched.copy().values()]:
            if not execution.is_finished:
                execution.watch().wait()

    def clear(self) -> None:
        """Forgets all executions, as a forked child must. Launchers keep their tables of lanes."""
        self._watched, self._latest = {}, {}
        for lanes in self._by_devices.values():
            lanes.clear()

    def _watch(self, execution: Execution) -> None:
        self._watched[execution.id] = execution
        execution.watch().when_open(lambda: self._watched.pop(execution.id, None))
