"""Brings the ops of a worker's calls back from the server's profiler."""

import itertools
from collections.abc import Mapping, Sequence

from ifrt_py import Error, Op, backend
from ifrt_remote import messages
from ifrt_remote.link import Link


class RemoteTracer(backend.Tracer):
    """Each call says which trace wants it, so the server profiles only while such calls come.

    Args:
        running: The client's tracers. It is in this list until it stops.
    """

    def __init__(self, link: Link, running: list["RemoteTracer"]) -> None:
        self.number, self._link, self._running = next(link.numbers), link, running
        self._launch_ids: dict[int, int] = {}
        self._obstacles: dict[int, str] = {}
        running.append(self)

    def expect(self, call: int, launch_id: int, first: "RemoteTracer") -> None:
        """Notes a call that it wants. The ops go to the `first` of those that do."""
        if len(self._launch_ids) + len(self._obstacles) >= messages.MAX_TRACED_CALLS:
            self.dropped += 1
        elif first is self:
            self._launch_ids[call] = launch_id
        else:
            self._obstacles[launch_id] = "another trace of this client has its ops"

    def stop(self) -> Mapping[int, Sequence[Op]]:
        self._running.remove(self)
        if not (launch_ids := self._launch_ids):
            return {}
        try:
            found = self._link.connection.ask(
                messages.Collect(next(self._link.numbers), self.number)
            )
        except Error as error:
            self._obstacles |= dict.fromkeys(launch_ids.values(), str(error))
            return {}
        self.dropped += found.dropped
        self._obstacles |= {
            launch_ids[c]: why for c, why in found.obstacles.items() if c in launch_ids
        }
        return {
            launch_ids[call]: list(itertools.starmap(Op, ops))
            for call, ops in found.ops.items()
            if call in launch_ids
        }

    def obstacle(self, launch_id: int) -> str | None:
        return self._obstacles.get(launch_id)
