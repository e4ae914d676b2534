"""The requests that the page lists, each with all that its detail and the timeline show."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ifrt_profiling.analysis.causes import Causes, Holders
from ifrt_profiling.analysis.compile_waits import compile_waits
from ifrt_profiling.analysis.host_causes import host_causes
from ifrt_profiling.analysis.idle import idle_waits, matters
from ifrt_profiling.analysis.labels import Labels
from ifrt_profiling.analysis.request_ops import RequestOps, slower_than_usual
from ifrt_profiling.analysis.requests import slowest
from ifrt_profiling.analysis.run_causes import RunCauses
from ifrt_profiling.analysis.stragglers import slowest_device
from ifrt_profiling.analysis.view import View
from ifrt_profiling.analysis.wording import Wording, generation_text, process_text, unnamed_work
from ifrt_profiling.report.all_requests import MAX_TEXT, Lanes
from ifrt_profiling.report.rivals import find_rivals, joined
from ifrt_profiling.store.columns import NONE, Column, totals
from ifrt_profiling.store.merged_steps import STEPS
from ifrt_profiling.text import option_text
from ifrt_py import PROFILING_KEY

MAX_HOLDERS, MAX_COMPILES, MAX_OPS = 5, 8, 100
MAX_EXPLAINED = 300  # requests with the causes of their host time, their runs and their compiles

# For each request that the page has room for:
_RUNS, _SAMPLES = 4, 1 / 50


class PageData:
    """A request's `place` is its position among the listed ones, or `NONE`."""

    def __init__(self, view: View, by: str, origin_ns: int, lanes: Lanes) -> None:
        self._view, self._by, self._origin, self._lanes = view, by, origin_ns, lanes
        self._books = books = view.books
        self._causes, self._labels, self._ops = (
            Causes(books),
            Labels(books.codes),
            RequestOps(books),
        )
        self._run_causes = RunCauses(books, self._causes)
        self._words = Wording(books, self._causes, by)
        self._texts: dict[str, int] = {}
        detailed = np.unique(books.owner[books.records.detail != NONE])
        self._detailed = detailed[view.has[detailed]]

    def of(self, chosen: Sequence[int], count: int) -> dict[str, Any]:
        """With about `count` requests, and each text stored once."""
        books, view, self._texts = self._books, self._view, {}
        chosen = [request for request in chosen if view.has[request]]
        opening = chosen or ([slowest(view)] if view.has.any() else [])
        wanted, holders, is_thinned = self._with_blockers(self._by_interest(opening, count), count)
        kept = np.sort(wanted)
        place = np.full(books.size, NONE)
        place[kept] = np.arange(len(kept))
        elsewhere, is_also_thinned = find_rivals(self._causes, wanted, self._by, "other processes")
        streams = wanted[books.generations.has_prompt[wanted]]
        prefills, are_stalls_thinned = find_rivals(self._causes, streams, self._by, "prefills")
        detailed = wanted[np.isin(wanted, self._detailed)].tolist()
        samples, explained = int(count * _SAMPLES) + 1, self._explained(wanted, opening)
        data = {
            "opening": int(place[opening[0]]) if opening else None,
            "isChosen": bool(chosen),
            "requests": self._requests(kept),
            "behind": self._listed(wanted, holders.while_waiting(), place),
            "shared": self._listed(wanted, holders.while_running(), place),
            "beside": self._listed(wanted, elsewhere, place),
            "stalls": self._listed(streams, prefills, place),
            "nested": self._listed(wanted, self._nested(wanted), place),
            "thinned": {
                "behind": place[wanted[is_thinned]].tolist(),
                "beside": place[wanted[is_also_thinned]].tolist(),
                "stalls": place[streams[are_stalls_thinned]].tolist(),
            },
            "streams": {
                int(place[request]): self._text(generation_text(generation))
                for request in streams.tolist()
                if (generation := books.generation(request))
            },
            "reasons": {int(place[request]): self._reasons(request) for request in explained},
            "runs": self._runs(wanted, place, count * _RUNS),
            "wire": self._wire(kept),
            "compiles": self._compiles(place, explained),
            "details": {
                int(place[request]): self._detail(request) for request in detailed[:samples]
            },
            "withoutDetails": place[detailed[samples:]].tolist(),
        }
        return data | {"texts": list(self._texts)}

    def _by_interest(self, chosen: Sequence[int], count: int) -> Column:
        books, requests = self._books, self._view.requests
        latest = requests[::-1]
        by_latency = requests[np.argsort(-books.latency[requests], kind="stable")]
        quotas = [
            by_latency[: count // 100 + 1],
            latest[books.is_failure[latest]][: count // 2],
            self._slowest_throughout(requests, count // 10 + 1),
            self._detailed[::-1][: count // 10],
            by_latency[: count // 10],
        ]
        return _distinct(np.concatenate([np.array(chosen, np.int64), *quotas, latest[:count]]))

    def _slowest_throughout(self, requests: Column, count: int) -> Column:
        """The slowest of each of `count` stretches, so that any period has some in its list."""
        size = max(len(requests) // count, 1)
        stretches = requests[: len(requests) // size * size].reshape(-1, size)
        found: Column = stretches[
            np.arange(len(stretches)), np.argmax(self._books.latency[stretches], axis=1)
        ]
        return found

    def _with_blockers(self, wanted: Column, count: int) -> tuple[Column, Holders, Column]:
        """Those that the first waited for, or made, take the places of the last."""
        first = wanted[: count * 3 // 4 + 1]
        holders, is_thinned = find_rivals(self._causes, first, self._by, "same process")
        others = np.concatenate(
            [h.request[_ranks(h.position) < MAX_HOLDERS] for h in (self._nested(first), holders)]
        )
        wanted = _distinct(np.concatenate([first, others[self._view.has[others]], wanted]))[:count]
        more, are_more_thinned = find_rivals(
            self._causes, wanted[len(first) :], self._by, "same process"
        )
        more = more._replace(position=more.position + len(first))
        return wanted, joined([holders, more]), np.append(is_thinned, are_more_thinned)

    def _nested(self, requests: Column) -> Holders:
        inner, position = self._books.inside(requests)
        return Holders(position, inner, self._books.latency[inner], 0 * inner).in_order()

    def _listed(self, asked: Column, holders: Holders, place: Column) -> dict[int, Any]:
        """For a request: how many others, the first few, the first few tenants, and all time."""
        books, (position, others, ns, _) = self._books, holders
        tenants, owners = books.option(self._by)[others], place[asked]
        counts, whole = (
            np.bincount(position, minlength=len(asked)),
            totals(position, ns, len(asked)),
        )
        found: dict[int, Any] = {
            int(owners[each]): [int(counts[each]), [], [], int(whole[each])]
            for each in np.flatnonzero(counts)
        }
        first = _ranks(position) < MAX_HOLDERS
        rows = (
            place[others[first]].tolist(),
            self._names(others[first]),
            self._coded(tenants[first]),
        )
        for owner, *row in zip(
            owners[position[first]].tolist(), *rows, ns[first].tolist(), strict=True
        ):
            found[owner][1] += row
        pairs, inverse = np.unique(position << 32 | tenants + 1, return_inverse=True)
        sums = totals(inverse, ns, len(pairs))
        order = np.lexsort((-sums, pairs >> 32))
        position = pairs[order] >> 32
        order = order[(_ranks(position) < MAX_HOLDERS) & (counts[position] > 1)]
        names = self._coded((pairs[order] & 0xFFFFFFFF) - 1)
        for owner, *row in zip(
            owners[pairs[order] >> 32].tolist(), names, sums[order].tolist(), strict=True
        ):
            found[owner][2] += row
        return found

    def _names(self, requests: Column) -> list[int]:
        books = self._books
        names = np.array(self._coded(books.option(PROFILING_KEY)[requests]), np.int64)
        keyless = books.executable[requests[names == NONE]]
        names[names == NONE] = self._coded(keyless, unnamed_work)
        return list(names.tolist())

    def _explained(self, wanted: Column, opening: Sequence[int]) -> list[int]:
        """The slowest, as the others' causes matter less."""
        slowest_first = wanted[np.argsort(-self._books.latency[wanted], kind="stable")]
        first = np.concatenate([wanted[np.isin(wanted, opening)], slowest_first])
        return list(_distinct(first)[:MAX_EXPLAINED].tolist())

    def _reasons(self, request: int) -> dict[str, list[int]]:
        """The sentences that `explain` has under each of these parts."""
        books, words = self._books, self._words
        found = {
            "host": words.host_time(request, host_causes(books, self._causes, request)),
            "running": words.run_time(self._run_causes.of(request)),
            "compile": words.compile_waits(compile_waits(books, request)),
        }
        return {part: texts for part, own in found.items() if (texts := list(map(self._text, own)))}

    def _requests(self, kept: Column) -> dict[str, Any]:
        books, key = self._books, self._books.codes.find(PROFILING_KEY)
        owners, names, values = books.store.options.pairs(books.options[kept])
        owners, names, values = (each[names != key] for each in (owners, names, values))
        idle = idle_waits(books, self._causes, kept)
        processes = {n: self._text(process_text(w)) for n, w in books.store.writers.items()}
        return {
            "index": np.searchsorted(self._view.requests, kept).tolist(),
            "key": self._coded(books.option(PROFILING_KEY)[kept]),
            "executable": self._coded(books.executable[kept], str),
            "error": self._coded(books.error[kept], str),
            "process": [processes.get(writer, NONE) for writer in books.writer[kept].tolist()],
            "start": (books.start[kept] - self._origin).tolist(),
            "latency": books.latency[kept].tolist(),
            "device": books.device[kept].tolist(),
            "executions": books.executions[kept].tolist(),
            "parts": self._causes.parts(kept).T.tolist(),
            "idle": (idle * matters(idle, books.latency[kept])).tolist(),
            "optionStarts": np.searchsorted(owners, np.arange(len(kept) + 1)).tolist(),
            "optionNames": self._coded(names, str),
            "optionValues": self._coded(values),
        }

    def _runs(self, wanted: Column, place: Column, most: int) -> dict[str, Any]:
        books, records = self._books, self._books.records
        rows, _ = books.rows_of(wanted)
        rows, left_out = rows[:most], rows[most:]
        rows = rows[np.argsort(books.run_start[rows], kind="stable")]
        is_merged = books.generations.steps[rows] > 1
        flags = books.launched, records.error != NONE, records.estimated, records.first_run
        # A merged record's waits are the pauses between its steps, and came at no one time.
        start = np.where(is_merged, records.start_ns[rows], books.run_start[rows])
        return {
            "request": place[books.owner[rows]].tolist(),
            "start": (start - self._origin).tolist(),
            "length": (books.run_end[rows] - start).tolist(),
            "queue": (records.queue_ns[rows] * ~is_merged).tolist(),
            "billed": books.billed[rows].tolist(),
            "batch": records.batch_size[rows].tolist(),
            "flags": np.dot([1, 2, 4, 8, 16], [*(f[rows] for f in flags), is_merged]).tolist(),
            "lanes": self._lanes.of(records.writer[rows], records.devices[rows]).tolist(),
            "leftOut": len(left_out),
            "incomplete": place[np.unique(books.owner[left_out])].tolist(),
        }

    def _wire(self, kept: Column) -> dict[int, list[list[int]]]:
        """For a remote request: when it was on its way to the server, or back."""
        found: dict[int, list[list[int]]] = {}
        places, starts, ends = self._books.on_wire(kept)
        for place, *span in np.transpose([places, starts - self._origin, ends - starts]).tolist():
            found.setdefault(place, []).append(span)
        return found

    def _compiles(self, place: Column, explained: Sequence[int]) -> dict[int, Any]:
        """For the timeline its longest steps, and for its detail what `explain` says of them."""
        found, words = {}, self._words
        for request, events in self._books.compiles.items():
            if request != NONE and place[request] != NONE:
                is_quick = any(event.kind != "wait" for event in events)
                steps = words.compile_steps(request) if is_quick or request in explained else []
                longest = sorted(events, key=lambda event: -event.duration_ns)[:MAX_OPS]
                found[int(place[request])] = {
                    "spans": [[e.start_ns - self._origin, e.duration_ns] for e in longest],
                    "steps": [[self._text(name), ns] for name, ns in steps[:MAX_COMPILES]],
                    "rest": [len(steps[MAX_COMPILES:]), sum(n for _, n in steps[MAX_COMPILES:])],
                    "causes": list(map(self._text, words.compile_causes(request))),
                }
        return found

    def _detail(self, request: int) -> dict[str, Any]:
        books = self._books
        rows, _ = books.rows_of(np.array([request]))
        rows = rows[books.records.detail[rows] != NONE]
        details = list(map(books.store.detail, rows))
        counters: dict[str, Any] = {}
        for name, amount in itertools.chain(*(detail.counters.items() for detail in details)):
            counters[name] = counters.get(name, 0) + amount
        if STEPS in counters and (generation := books.generation(request)):
            counters[STEPS] = generation.steps  # a step that was not merged has no such counter
        longest = details[np.argmax(books.run_end[rows] - books.records.start_ns[rows])]
        ops, scopes = self._ops.totals(request), dict[str, list[int]]()
        for op in ops:
            count, ns = scopes.get(op.scope, (0, 0))
            scopes[op.scope] = [count + op.count, ns + op.ns]
        first = min((time.start_ns for time in longest.device_times), default=0)
        straggler = slowest_device(longest.device_times)
        return {
            "counters": [[name, option_text(amount)] for name, amount in counters.items()],
            "devices": [
                [t.device, t.start_ns - first, t.compute_ns, t.collective_ns, t is straggler]
                for t in longest.device_times
            ],
            "opsNs": sum(op.ns for op in ops),
            "counts": {"op": len(ops), "scope": len(scopes)},
            "op": [
                [self._text(op.source), self._text(op.location), op.count, op.ns]
                for op in ops[:MAX_OPS]
            ],
            "scope": [
                [self._text(scope or "(no scope)"), self._text(""), *sums]
                for scope, sums in sorted(scopes.items(), key=lambda pair: -pair[1][1])[:MAX_OPS]
            ],
            "slow": [
                [self._text(op.source), self._text(op.location), op.ns, op.usual_ns]
                for op in slower_than_usual(ops)[:MAX_HOLDERS]
            ],
        }

    def _coded(self, codes: Column, label: Callable[[Any], str] | None = None) -> list[int]:
        """The numbers of the values' labels among the texts, or `NONE`."""
        distinct, inverse = np.unique(codes, return_inverse=True)
        values = map(self._books.codes.__getitem__, distinct.tolist())
        label = label or self._labels.of
        texts = [NONE if value is None else self._text(label(value)) for value in values]
        return list(np.array(texts, np.int64)[inverse].tolist())

    def _text(self, text: str) -> int:
        return self._texts.setdefault(text[:MAX_TEXT], len(self._texts))


def _distinct(numbers: Column) -> Column:
    """Each once, in order of first appearance."""
    return numbers[np.sort(np.unique(numbers, return_index=True)[1])]


def _ranks(ascending: Column) -> Column:
    """How many equal numbers come before each."""
    ranks: Column = np.arange(len(ascending)) - np.searchsorted(ascending, ascending)
    return ranks
