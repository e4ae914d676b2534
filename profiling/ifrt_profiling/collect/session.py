"""One run of the profilers, for a trace or for a sampler."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence

from ifrt_profiling.store.store import Entry
from ifrt_py import ExecutionRecord, Op, extend
from ifrt_py.backend import Tracer

BLANK = (
    "the profiler gave no ops for work that ran, so it did not start; see the errors that XLA "
    "logged. On a GPU, check that CUPTI is installed and that no other tool is using it"
)


class Session:
    """Runs a tracer for each client that it is told to cover, and joins their ops to records.

    `trace` takes all that runs. A sampler takes only its own requests, and gives the ids of their
    executions as `only`.

    Attributes:
        stopped_ns: When it was stopped, since the Unix epoch; or 0.
    """

    def __init__(self, only: Container[int] | None = None) -> None:
        self.stopped_ns, self._only = 0, only
        self._tracers: dict[Hashable, Tracer] = {}
        self._found: list[Mapping[int, Sequence[Op]]] = []
        self._lock = threading.Lock()

    def cover(self, client: extend.ClientState) -> None:
        """Traces the client's later executions too. Raises what its `start_trace` does."""
        with self._lock:
            if not self.stopped_ns and client.backend.trace_scope not in self._tracers:
                tracer = client.start_trace()
                tracer.only = self._only
                self._tracers = self._tracers | {client.backend.trace_scope: tracer}

    @property
    def tracers(self) -> list[Tracer]:
        return list(self._tracers.values())

    def stop(self) -> None:
        """Only the first call counts. Reading the ops, which is slow, is left for `take`."""
        with self._lock, contextlib.ExitStack() as each_even_if_one_raises:
            if not self.stopped_ns:
                self.stopped_ns = time.time_ns()
                for tracer in self.tracers:
                    each_even_if_one_raises.callback(self._stop_one, tracer)

    def take(self, records: Iterable[ExecutionRecord]) -> list[Entry]:
        """The records with their ops. It lets go of all other ops."""
        ops_of = self.take_ops()
        return [Entry(record, ops_of(record.execution_id)) for record in records]

    def take_ops(self) -> Callable[[int | None], tuple[Op, ...]]:
        """A function that gives an execution's ops by its id. Only that holds them from now on."""
        # A tracer may count what it dropped only as it reads, which `len` makes it do.
        found, self._found = [ops for ops in self._found if len(ops)], []

        @functools.cache
        def ops_of(execution_id: int | None) -> tuple[Op, ...]:
            return tuple(op for ops in found for op in ops.get(execution_id or 0, ()))

        return ops_of

    def why_blank(self, entry: Entry) -> str | None:
        """If it lacks ops that it should have: a tracer's obstacle, or else `BLANK`."""
        record = entry.record
        if entry.ops or record.error or (number := record.execution_id) is None:
            return None
        return self.why_no_ops(number)

    def why_no_ops(self, number: int) -> str | None:
        """The same for an execution that has succeeded and has no ops, by its id."""
        if any(tracer.should_have_ops(number) for tracer in self.tracers):
            return BLANK
        return next(filter(None, (tracer.obstacle(number) for tracer in self.tracers)), None)

    def _stop_one(self, tracer: Tracer) -> None:
        self._found.append(tracer.stop())
