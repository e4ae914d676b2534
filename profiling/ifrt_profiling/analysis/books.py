"""Joins records, ends and compiles into requests. Every figure about a request comes from here."""

import collections
import functools
import itertools
from collections.abc import Iterable, Mapping

import attrs
import numpy as np

from ifrt_profiling.analysis import billing
from ifrt_profiling.analysis.generation import Generation, Generations
from ifrt_profiling.analysis.hosts import joined_across_hosts
from ifrt_profiling.store.columns import NONE, Column, ranges, totals
from ifrt_profiling.store.gaps import gaps_of
from ifrt_profiling.store.schema import Compile, Looks
from ifrt_profiling.store.store import Store
from ifrt_py import PROFILING_KEY, CustomOptions, OptionValue
from ifrt_py.extend import OUTCOMES, STARTUP_KEY

STATES = (*OUTCOMES, "unfinished")
OK, UNFINISHED = STATES.index("ok"), STATES.index("unfinished")


@attrs.frozen
class RequestSummary:
    """One request, from its caller's side.

    Attributes:
        custom_options: Its own and the ambient options, merged.
        start_ns: When it began, in nanoseconds since the Unix epoch.
        latency_ns: How long its caller had to wait for the outcome.
        executions: How many it launched, or was a member of.
        outcome: `"ok"`, `"failed"`, `"refused"`, `"cancelled"` or `"deadline"`.
        error: The class and message of what its caller got, or None.
        device_ns: Its share of the device. Batches and overlapping runs are split.
        compile_ns: The time of the traces, compiles, loads and warm-ups that it caused.
        generation: If an `Engine` served it, its `prompt_tokens`, `tokens`, `slot_wait_ns`,
            `first_token_ns`, `token_ns`, `steps` and `longest_gap_ns`.
        executable: The first that it ran or asked for, or "".
        parts: Its nanoseconds by cause, as in an `Explanation`. They add up to its latency.
        is_counted: Whether it is in counts and percentiles. Start-up work is not.
    """

    custom_options: CustomOptions
    start_ns: int
    latency_ns: int
    executions: int
    outcome: str
    error: str | None
    device_ns: int
    compile_ns: int
    generation: Generation | None = None
    executable: str = ""
    parts: Mapping[str, int] = attrs.field(factory=dict, hash=False)
    is_counted: bool = True

    @property
    def key(self) -> OptionValue | None:
        """The profiling key, or None."""
        return self.custom_options.get(PROFILING_KEY)


class Books:
    """Columns for requests, in order of start, beside those of their records.

    Attributes:
        state: An index into `STATES`. A request that has records but no end is unfinished.
        options: The number of its map in `store.options`.
        writer: Who recorded it.
        is_served: Whether it has ended and was not start-up work. Only those requests are in
            counts and percentiles.
        is_failure: Whether it is served, and had any outcome but "ok".
        missing: How many of its executions have no record here.
        owner: For each record, its request.
        billed: For each record, its share of the device.
    """

    start: Column
    latency: Column
    state: Column
    error: Column
    executable: Column
    options: Column
    executions: Column
    writer: Column
    _parent_ids: Column
    _wire: Column

    def __init__(self, store: Store) -> None:
        self.store = store = joined_across_hosts(store)
        self.codes, self.records, self.gaps = store.codes, store.records, gaps_of(store.marks)
        self.run_start, self.run_end, self.billed = billing.bill(store)
        self.launched = store.records.execution_id != NONE

        self.owner, self._ids = self._join()
        self.size = len(self.start)
        self.generations = Generations(store, self.owner, self.run_end, self.size)
        recorded = totals(self.owner, self.generations.steps * self.launched, self.size)
        self.missing = np.maximum(self.executions - recorded, 0)
        self.executions = np.maximum(self.executions, recorded)
        self._name_by_first_record()
        self.device = totals(self.owner, self.billed, self.size)
        self._option_columns: dict[str, Column] = {}
        self.is_startup = self.option(STARTUP_KEY) != NONE
        self.is_served = (self.state != UNFINISHED) & ~self.is_startup
        self.is_failure: Column = self.is_served & (self.state != OK)

    def option(self, name: str) -> Column:
        """For each request, the code of its value for a custom option."""
        if name not in self._option_columns:
            self._option_columns[name] = self.store.options.column(name)[self.options]
        return self._option_columns[name]

    def with_key(self, key: OptionValue | None) -> Column:
        return np.flatnonzero(self.option(PROFILING_KEY) == self.store.key_code(key))

    def rows_of(self, requests: Column) -> tuple[Column, Column]:
        """The records of `requests`, and for each the position of its request among them."""
        order, edges = self._by_owner
        places, positions = ranges(edges[requests], edges[requests + 1])
        return order[places], positions

    def inside(self, requests: Column) -> tuple[Column, Column]:
        """The blocks that were entered within `requests`, and for each the position of its own."""
        inner = np.flatnonzero(self._parent_ids != NONE)
        inner = inner[np.argsort(self._parent_ids[inner])]
        parents, ids = self._parent_ids[inner], self._ids[requests]
        places, positions = ranges(parents.searchsorted(ids), parents.searchsorted(ids, "right"))
        return inner[places], positions

    def on_wire(self, requests: Column) -> tuple[Column, Column, Column]:
        """For each stretch that `requests` spent on the wire: its request's position, and times."""
        codes = self._wire[requests]
        positions = np.flatnonzero((codes != NONE) & (codes != self.codes.find(())))
        edges = [own[: len(own) // 2 * 2] for own in self.codes.decode(codes[positions])]
        positions = np.repeat(positions, [len(own) // 2 for own in edges])
        offsets = np.fromiter(itertools.chain.from_iterable(edges), np.int64).reshape(-1, 2)
        starts, ends = np.sort(offsets).T + self.start[requests[positions]]
        return positions, starts, ends

    @functools.cached_property
    def compiles(self) -> dict[int, list[Compile]]:
        """Each request's, in order. Those that no request caused are under `NONE`."""
        events = sorted(self.store.compiles, key=lambda event: event.start_ns)
        requests = {None: NONE, **self.with_ids(event.request_id for event in events)}
        found = collections.defaultdict(list)
        for event in events:
            if event.request_id in requests:
                found[requests[event.request_id]].append(event)
        return dict(found)

    @functools.cached_property
    def looks(self) -> dict[int, list[Looks]]:
        """The watcher's looks at each request that was late."""
        requests = self.with_ids(event.request_id for event in self.store.looks)
        found = collections.defaultdict(list)
        for event in self.store.looks:
            if event.request_id in requests:
                found[requests[event.request_id]].append(event)
        return dict(found)

    def with_ids(self, ids: Iterable[int | None]) -> dict[int | None, int]:
        """For each of these `request_id`s that occurs, its request."""
        found = np.flatnonzero(np.isin(self._ids, list(filter(None, ids))))
        return dict(zip(self._ids[found].tolist(), found.tolist(), strict=True))

    def compile_ns(self, request: int) -> int:
        total = reached = 0
        for event in self.compiles.get(request, ()):
            if event.kind != "wait":  # and those that ran side by side count once
                end = event.start_ns + event.duration_ns
                total += max(end - max(event.start_ns, reached), 0)
                reached = max(reached, end)
        return total

    def summary(self, request: int, parts: Mapping[str, int]) -> RequestSummary:
        return RequestSummary(
            custom_options=self.store.options[self.options[request]],
            start_ns=int(self.start[request]),
            latency_ns=int(self.latency[request]),
            executions=int(self.executions[request]),
            outcome=STATES[self.state[request]],
            error=self.codes[self.error[request]],
            device_ns=int(self.device[request]),
            compile_ns=self.compile_ns(request),
            generation=self.generation(request),
            executable=self.codes[self.executable[request]],
            parts=parts,
            is_counted=bool(self.is_served[request]),
        )

    def generation(self, request: int) -> Generation | None:
        if not self.generations.has_prompt[request]:
            return None
        rows, _ = self.rows_of(np.array([request]))
        return self.generations.of(request, rows, int(self.start[request]))

    @functools.cached_property
    def _by_owner(self) -> tuple[Column, Column]:
        order = np.argsort(self.owner, kind="stable")
        return order, np.searchsorted(self.owner[order], np.arange(self.size + 1))

    def _join(self) -> tuple[Column, Column]:
        """Makes the requests' columns. Gives each record's request, and each request's id."""
        records, ends = self.records, self.store.ends
        # Requests are numbered first by their ends, and then by their first records.
        place = np.searchsorted(ends.request_id, records.request_id)
        has_end = np.append(ends.request_id, NONE - 1)[place] == records.request_id
        rest = np.flatnonzero(~has_end)
        is_alone = records.request_id[rest] == NONE
        ids = np.where(is_alone, -1 - rest, records.request_id[rest])
        _, firsts, groups = np.unique(ids, return_index=True, return_inverse=True)
        place[rest], first = ends.size + groups, rest[firsts]
        last_end = np.zeros(len(first), np.int64)
        np.maximum.at(last_end, groups, self.run_end[rest])
        is_whole = is_alone[firsts] & ~records.is_open[first]

        own_state = np.where(is_whole, self._states(records.outcome[first]), UNFINISHED)
        joined = {
            "start": (ends.start_ns, records.start_ns[first]),
            "latency": (ends.latency_ns, last_end - records.start_ns[first]),
            "state": (self._states(ends.outcome), own_state),
            "error": (ends.error, np.where(is_whole, records.error[first], NONE)),
            "executable": (ends.executable, records.executable[first]),
            "options": (ends.custom_options, records.custom_options[first]),
            "writer": (ends.writer, records.writer[first]),
            "_parent_ids": (ends.parent_id, np.full(len(first), NONE)),
            "_wire": (ends.wire, np.full(len(first), NONE)),
            "executions": (ends.executions, np.zeros(len(first), np.int64)),
        }
        order = np.argsort(np.concatenate(joined["start"]), kind="stable")
        for name, parts in joined.items():
            setattr(self, name, np.concatenate(parts)[order])
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order))
        self.writer[ranks[place]] = records.writer  # where it ran, if another file has its end
        return ranks[place], np.concatenate([ends.request_id, records.request_id[first]])[order]

    def _name_by_first_record(self) -> None:
        """An end names what a request first asked for, and a stream asks for its step first."""
        first = np.full(self.size, self.records.size)
        np.minimum.at(first, self.owner, np.arange(self.records.size))
        is_known = (first < self.records.size) & (self.missing == 0)
        self.executable[is_known] = self.records.executable[first[is_known]]

    def _states(self, outcomes: Column) -> Column:
        states = np.zeros(len(outcomes), np.int8)
        for state, outcome in enumerate(OUTCOMES):
            states[outcomes == self.codes.find(outcome)] = state
        return states
