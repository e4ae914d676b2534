"""Profiles the calls that workers' traces want. XLA has one profiler, so they all share it."""

import collections
import threading
from collections.abc import Callable

import attrs

import ifrt_py as ifrt
from ifrt_profiling.collect.sampler import MAX_OPS
from ifrt_profiling.collect.sampling import Sampling
from ifrt_profiling.store.schema import op_values
from ifrt_py import extend
from ifrt_py.backend import Launch
from ifrt_remote import messages

_PATIENCE_SECONDS = 0.5  # for other workers' calls, which a stop would leave with half their ops


@attrs.define(eq=False)
class _Wanted:
    """One call. In the end it has `ops` or an `obstacle`, unless it never ran."""

    traces: "Traces"
    record_id: int
    launch_id: int | None = None
    has_ended: bool = False
    ops: tuple[ifrt.Op, ...] = ()
    obstacle: str | None = None


class Profiler:
    """It runs from the launch of a wanted call until a worker collects, or a sampler's limit."""

    def __init__(self) -> None:
        self._changed, self._stopping = threading.Condition(), threading.Lock()
        self._wanted: dict[int, _Wanted] = {}  # by record id, until they are launched
        self._launched: list[_Wanted] = []
        self._sampling: Sampling | None = None
        self._stream: extend.EventStream | None = None

    def want(self, wanted: _Wanted) -> None:
        with self._changed:
            self._stream = self._stream or extend.subscribe(lambda _: None, None, self._consider)
            self._wanted[wanted.record_id] = wanted

    def note_end(self, wanted: _Wanted) -> None:
        with self._changed:
            wanted.has_ended = True
            self._wanted.pop(wanted.record_id, None)
            self._changed.notify_all()

    def stop(self, only: Sampling | None = None) -> None:
        """Gives each call that has been profiled its ops. With `only`, it stops no other."""
        with self._stopping:  # so that nobody returns while another thread reads its ops
            with self._changed:
                if (sampling := self._sampling) is None or only not in (None, sampling):
                    return
                if sampling.reason is None:
                    self._changed.wait_for(self._have_all_ended, _PATIENCE_SECONDS)
                launched, self._launched, self._sampling = self._launched, [], None
                whole = [wanted for wanted in launched if wanted.has_ended]
                sampling.is_over.set()
                sampling.session.stop()
            reason = sampling.reason or "another trace stopped the profiler while it ran"
            for wanted in set(launched).difference(whole):
                wanted.obstacle = f"on the server, {reason}"
            _hand_out(whole, sampling.session.take_ops(), sampling.session.why_no_ops)

    def close(self) -> None:
        self.stop()
        if self._stream is not None:
            self._stream.close()

    def _have_all_ended(self) -> bool:
        return all(wanted.has_ended for wanted in self._launched)

    def _consider(
        self, record_id: int, options: object, request: object, launch: Launch | None
    ) -> None:
        if launch is None or record_id not in self._wanted:
            return
        client = extend.client_of(launch)
        with self._changed:
            if (wanted := self._wanted.pop(record_id, None)) is None:
                return
            sampling, wanted.obstacle = (
                self._sampling or Sampling(),
                client.backend.obstacle_to_sampling(),
            )
            try:
                if wanted.obstacle is None:
                    sampling.session.cover(client)
            except ifrt.Error as error:
                wanted.obstacle = str(error)
            if wanted.obstacle is None:
                wanted.launch_id = launch.id
                sampling.launches.add(launch.id)
                self._launched.append(wanted)
                if self._sampling is None:
                    self._sampling = sampling
                    sampling.watch(self.stop)


class Traces:
    """One worker's wanted calls, until it collects them.

    Attributes:
        held_ops: How many ops they have.
    """

    def __init__(self, profiler: Profiler) -> None:
        self._profiler, self.held_ops = profiler, 0
        self._calls: dict[int, _Wanted] = {}
        self._traces = collections.defaultdict[int, list[int]](list)
        self._dropped = 0

    def want(self, trace: int, call: int, request: ifrt.Request) -> None:
        if len(self._calls) >= messages.MAX_TRACED_CALLS or call in self._calls:
            self._dropped += 1
            return
        self._calls[call] = wanted = _Wanted(self, request.id)
        self._traces[trace].append(call)
        self._profiler.want(wanted)

    def note_end(self, call: int) -> None:
        if (wanted := self._calls.get(call)) is not None:
            self._profiler.note_end(wanted)

    def take(self, trace: int, number: int) -> Callable[[], messages.Collected]:
        """Gives the slow rest of the work, which needs no lock. `number` is the question's."""
        calls = {call: self._calls.pop(call) for call in self._traces.pop(trace, ())}
        for wanted in calls.values():
            if not wanted.has_ended:
                wanted.obstacle = "the trace was stopped before it had ended"
                self._profiler.note_end(wanted)
        dropped, self._dropped = self._dropped, 0

        def collect() -> messages.Collected:
            self._profiler.stop()
            self.held_ops -= sum(len(wanted.ops) for wanted in calls.values())
            ops = {call: list(map(op_values, w.ops)) for call, w in calls.items() if w.ops}
            obstacles = {call: w.obstacle for call, w in calls.items() if w.obstacle}
            return messages.Collected(number, ops, obstacles, dropped)

        return collect

    def __bool__(self) -> bool:
        return bool(self._calls)


def _hand_out(
    calls: list[_Wanted],
    ops_of: Callable[[int | None], tuple[ifrt.Op, ...]],
    why_no_ops: Callable[[int], str | None],
) -> None:
    for wanted in calls:
        if wanted.obstacle is not None:
            continue
        if not (ops := ops_of(wanted.launch_id)):
            wanted.obstacle = why_no_ops(wanted.launch_id or 0)
        elif wanted.traces.held_ops + len(ops) > MAX_OPS:
            wanted.obstacle = f"the server holds {MAX_OPS:,} ops for this client; trace less"
        else:
            wanted.ops = ops
            wanted.traces.held_ops += len(ops)
