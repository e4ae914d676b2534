"""How a backend tells which ops each execution ran."""

import abc
import collections
import threading
from collections.abc import Container, Mapping, Sequence
from typing import Any

from ifrt_py.core.op import Op

MAX_OPS = 2_000_000


class Tracer(abc.ABC):
    """A running trace, from `Backend.start_trace`. Only `stop` is required.

    Attributes:
        dropped: How many ops did not fit.
        foreign_ops: Once its ops have been read, how many more belonged to no execution of ours.
        only: If a sampler sets it, the ids of the executions that it wants. The others' ops are
            thrown away, so a tracer may spare those executions the cost.
    """

    dropped: int = 0
    foreign_ops: int = 0
    only: Container[int] | None = None

    @abc.abstractmethod
    def stop(self) -> Mapping[int, Sequence[Op]]:
        """Ends the trace, and gives each execution's ops by its `Launch.id`."""

    @property
    def buffer_bytes(self) -> int:
        """The memory that the traced programs may take. A sampler does not blame the trace."""
        return 0

    def should_have_ops(self, launch_id: int) -> bool:
        """Whether a blank profile of this execution shows that the profiler failed in silence."""
        return False

    def obstacle(self, launch_id: int) -> str | None:
        """Why it did not try to get this execution's ops, if it did not."""
        return None

    def wants(self, launch_id: int) -> bool:
        """Whether this execution's ops will be kept."""
        return self.only is None or launch_id in self.only


def with_defaults(tracer: Any) -> Tracer:
    """`tracer` as a `Tracer`. A backend may give any object that has some of the members."""
    return tracer if isinstance(tracer, Tracer) else _WithDefaults(tracer)


class _WithDefaults(Tracer):
    def __init__(self, tracer: Any) -> None:
        self._tracer = tracer

    def stop(self) -> Mapping[int, Sequence[Op]]:
        raise NotImplementedError  # the tracer has its own

    def __getattribute__(self, name: str) -> Any:
        tracer = super().__getattribute__("_tracer")
        is_its_own = not name.startswith("_") and hasattr(tracer, name)
        return getattr(tracer, name) if is_its_own else super().__getattribute__(name)


class ReportedOps(Tracer):
    """The default `Tracer`: it gathers what `Launch.op` reports, up to `MAX_OPS`."""

    def __init__(self, running: list["ReportedOps"]) -> None:
        self.dropped = 0
        self._ops: dict[int, list[Op]] = collections.defaultdict(list)
        self._count = 0
        self._lock = threading.Lock()
        self._running = running
        running.append(self)

    def add(self, launch_id: int, op: Op) -> None:
        with self._lock:
            if self._count < MAX_OPS:
                self._ops[launch_id].append(op)
                self._count += 1
            else:
                self.dropped += 1

    def stop(self) -> Mapping[int, Sequence[Op]]:
        self._running.remove(self)
        with self._lock:
            return {
                launch_id: sorted(ops, key=lambda op: op.start_ns)
                for launch_id, ops in self._ops.items()
            }
