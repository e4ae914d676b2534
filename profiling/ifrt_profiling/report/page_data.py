"""What the page shows. Its script draws and searches, and works out no figure of its own."""

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from ifrt_profiling.analysis.books import OK, STATES, UNFINISHED, Books
from ifrt_profiling.analysis.causes import CAUSES, Causes, Holders, Rivalry
from ifrt_profiling.analysis.compile_waits import compile_waits
from ifrt_profiling.analysis.host_causes import host_causes
from ifrt_profiling.analysis.labels import Labels
from ifrt_profiling.analysis.request_ops import RequestOps, slower_than_usual
from ifrt_profiling.analysis.requests import slowest
from ifrt_profiling.analysis.run_causes import RunCauses
from ifrt_profiling.analysis.stragglers import slowest_device
from ifrt_profiling.analysis.wording import Wording, generation_text
from ifrt_profiling.report import figures
from ifrt_profiling.store.columns import NONE, Column, totals
from ifrt_profiling.text import option_text
from ifrt_py import PROFILING_KEY

MAX_GROUPINGS, MAX_GROUPS, MAX_HOLDERS, MAX_OPS = 16, 100, 5, 100
MAX_TEXT = 2100
MAX_EXPLAINED = 300  # requests with the causes of their host time, their runs and their compiles
MAX_COMPARISONS = 3_000_000  # of a wait with a run, to find who was in front

# For each request that the page has room for:
_RUNS, _SAMPLES = 4, 1 / 50
_BINS = 48


class PageData:
    """The figures are of all requests. The lists and the timeline have as many as fit."""

    def __init__(self, books: Books, by: str) -> None:
        self._books, self._by, self._causes = books, by, Causes(books)
        self._labels, self._ops = Labels(books.codes), RequestOps(books)
        self._run_causes, self._words = (
            RunCauses(books, self._causes),
            Wording(books, self._causes, by),
        )
        self._origin = int(books.start[0]) // 10**9 * 10**9 if books.size else 0
        self._texts: dict[str, int] = {}
        self._detailed = np.unique(books.owner[books.records.detail != NONE])
        self._whole = self._figures()

    def of(self, chosen: Sequence[int], count: int) -> dict[str, Any]:
        """With about `count` requests, and each text stored once."""
        books, self._texts = self._books, {}
        opening = chosen or ([slowest(books)] if books.size else [])
        wanted = self._by_interest(opening, count)[:count]
        examined, holders = self._holders(wanted, "same process")
        compared, elsewhere = self._holders(examined, "other processes")
        # Those that the first had to wait for take the places of the last.
        blockers = holders.request[_ranks(holders.position) < MAX_HOLDERS][: count // 4]
        wanted = _distinct(np.concatenate([wanted[: count * 3 // 4 + 1], blockers, wanted]))[:count]
        kept = np.sort(wanted)
        place = np.full(books.size, NONE)
        place[kept] = np.arange(len(kept))
        runs, missing_runs = self._runs(wanted, place, count * _RUNS)
        detailed = wanted[np.isin(wanted, self._detailed)].tolist()
        samples = int(count * _SAMPLES) + 1
        data = {
            "opening": int(place[opening[0]]) if opening else None,
            "isChosen": bool(chosen),
            "requests": self._requests(kept),
            "behind": self._listed(examined, holders.while_waiting(), place),
            "shared": self._listed(examined, holders.while_running(), place),
            "beside": self._listed(compared, elsewhere, place),
            "streams": self._streams(kept, examined, place),
            "unexamined": place[np.setdiff1d(kept, compared)].tolist(),
            "reasons": {int(place[r]): self._reasons(r) for r in self._explained(wanted, opening)},
            "runs": runs,
            "compiles": self._compiles(place),
            "details": {
                int(place[request]): self._detail(request) for request in detailed[:samples]
            },
            "withoutDetails": place[detailed[samples:]].tolist(),
            "leftOut": {
                "requests": books.size - len(kept),
                "failures": int(self._is_failure(np.flatnonzero(place == NONE)).sum()),
                "runs": missing_runs,
            },
        }
        return self._whole | data | {"texts": list(self._texts)}

    def _figures(self) -> dict[str, Any]:
        books, groupings = self._books, []
        options = books.store.options.commonest(MAX_GROUPINGS + 1)
        names = [name for name in options if name != PROFILING_KEY][:MAX_GROUPINGS]
        for name in dict.fromkeys([self._by, *names, "executable", "outcome"]):
            groups, count = figures.groups(books, name, MAX_GROUPS)
            labels = [self._labels.of(group.value)[:200] for group in groups]
            rows = [attrs.asdict(g) | {"value": v} for g, v in zip(groups, labels, strict=True)]
            groupings.append({"name": name, "groups": rows, "count": count})
        powers = np.log10(np.maximum(books.latency[books.is_served], 1))
        span = (powers.min() - 0.1, powers.max() + 0.1) if len(powers) else (0.0, 1.0)
        return {
            "originSeconds": self._origin // 10**9,
            "by": self._by,
            "states": STATES,
            "causes": CAUSES,
            "remarks": [figures.period(books), *figures.remarks(books)] if books.size else [],
            "overall": attrs.asdict(figures.overall(books)),
            "groupings": groupings,
            "latencies": {"powers": span, "counts": np.histogram(powers, _BINS, span)[0].tolist()},
        }

    def _by_interest(self, chosen: Sequence[int], count: int) -> Column:
        books, latest = self._books, np.arange(self._books.size)[::-1]
        by_latency = np.argsort(-books.latency, kind="stable")
        quotas = [
            by_latency[: count // 100 + 1],
            latest[self._is_failure(latest)][: count // 2],
            self._detailed[::-1][: count // 10],
            by_latency[: count // 10],
        ]
        return _distinct(np.concatenate([np.array(chosen, np.int64), *quotas, latest[:count]]))

    def _is_failure(self, requests: Column) -> Column:
        return ~np.isin(self._books.state[requests], (OK, UNFINISHED))

    def _holders(self, wanted: Column, rivalry: Rivalry) -> tuple[Column, Holders]:
        """For the first of `wanted`, and for any that are quick to look into."""
        effort = self._causes.effort(wanted, rivalry)
        is_cheap = effort <= MAX_COMPARISONS // max(len(wanted), 1)
        is_first = np.cumsum(effort * ~is_cheap) <= MAX_COMPARISONS
        is_first[:1] = True
        examined, effort = wanted[is_cheap | is_first], effort[is_cheap | is_first]
        # A few at a time, for the memory.
        starts = np.flatnonzero(np.diff(np.cumsum(effort) // 250_000, prepend=-1))
        parts = []
        for start, stop in itertools.pairwise([0, *starts[1:], len(examined)]):
            found = self._causes.holders(examined[start:stop], self._by, rivalry)
            parts.append(found._replace(position=found.position + start))
        return examined, Holders(*map(np.concatenate, zip(*parts, strict=True)))

    def _listed(self, examined: Column, holders: Holders, place: Column) -> dict[int, Any]:
        """For a request: how many held its device, the first few, and the first few tenants."""
        books, (position, others, ns, _) = self._books, holders
        keys, tenants = books.option(PROFILING_KEY)[others], books.option(self._by)[others]
        counts, owners = np.bincount(position, minlength=len(examined)), place[examined]
        found: dict[int, Any] = {
            int(owners[each]): [int(counts[each]), [], []] for each in np.flatnonzero(counts)
        }
        first = (_ranks(position) < MAX_HOLDERS) & (owners[position] != NONE)
        rows = place[others[first]].tolist(), self._coded(keys[first]), self._coded(tenants[first])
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
        found.pop(NONE, None)
        return found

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

    def _streams(self, kept: Column, examined: Column, place: Column) -> dict[int, Any]:
        """For an engine's request: its times in words, and the first prefills that stalled it."""
        books, made = self._books, self._books.generations.has_prompt
        found: dict[int, Any] = {
            int(place[request]): [self._text(generation_text(generation)), []]
            for request in kept[made[kept]].tolist()
            if (generation := books.generation(request))
        }
        streams = examined[made[examined] & (place[examined] != NONE)]
        position, others, ns, _ = self._holders(streams, "prefills")[1]
        first = _ranks(position) < MAX_HOLDERS
        owners, others = place[streams[position[first]]].tolist(), others[first]
        names = (self._coded(books.option(name)[others]) for name in (PROFILING_KEY, self._by))
        rows = zip(place[others].tolist(), *names, ns[first].tolist(), strict=True)
        for owner, row in zip(owners, rows, strict=True):
            found[owner][1] += row
        return found

    def _requests(self, kept: Column) -> dict[str, Any]:
        books, key = self._books, self._books.codes.find(PROFILING_KEY)
        owners, names, values = books.store.options.pairs(books.options[kept])
        owners, names, values = (each[names != key] for each in (owners, names, values))
        return {
            "key": self._coded(books.option(PROFILING_KEY)[kept]),
            "executable": self._coded(books.executable[kept], plain=True),
            "error": self._coded(books.error[kept], plain=True),
            "state": books.state[kept].tolist(),
            "start": (books.start[kept] - self._origin).tolist(),
            "latency": books.latency[kept].tolist(),
            "device": books.device[kept].tolist(),
            "executions": books.executions[kept].tolist(),
            "parts": self._causes.parts(kept).T.tolist(),
            "optionStarts": np.searchsorted(owners, np.arange(len(kept) + 1)).tolist(),
            "optionNames": self._coded(names, plain=True),
            "optionValues": self._coded(values),
        }

    def _runs(self, wanted: Column, place: Column, most: int) -> tuple[dict[str, Any], int]:
        books, records = self._books, self._books.records
        rows, _ = books.rows_of(wanted)
        rows, missing = rows[:most], max(len(rows) - most, 0)
        rows = rows[np.argsort(books.run_start[rows], kind="stable")]
        sets, inverse = np.unique(records.devices[rows], return_inverse=True)
        flags = books.launched, records.error != NONE, records.estimated, records.first_run
        return {
            "request": place[books.owner[rows]].tolist(),
            "start": (books.run_start[rows] - self._origin).tolist(),
            "length": (books.run_end[rows] - books.run_start[rows]).tolist(),
            "queue": records.queue_ns[rows].tolist(),
            "batch": records.batch_size[rows].tolist(),
            "flags": np.dot([1, 2, 4, 8], [flag[rows] for flag in flags]).tolist(),
            "devices": inverse.tolist(),
            "deviceSets": [books.codes[code] or ("device",) for code in sets],
        }, missing

    def _compiles(self, place: Column) -> dict[int, Any]:
        return {
            int(place[request]): [
                [
                    e.kind,
                    self._text(e.executable),
                    e.start_ns - self._origin,
                    e.duration_ns,
                    self._text(e.cause),
                ]
                for e in sorted(events, key=lambda e: -e.duration_ns)[:MAX_OPS]
            ]
            for request, events in self._books.compiles.items()
            if request != NONE and place[request] != NONE
        }

    def _detail(self, request: int) -> dict[str, Any]:
        books = self._books
        rows, _ = books.rows_of(np.array([request]))
        rows = rows[books.records.detail[rows] != NONE]
        details = list(map(books.store.detail, rows))
        counters: dict[str, Any] = {}
        for name, amount in itertools.chain(*(detail.counters.items() for detail in details)):
            counters[name] = counters.get(name, 0) + amount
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
            "opCount": len(ops),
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

    def _coded(self, codes: Column, *, plain: bool = False) -> list[int]:
        """The numbers of the values' labels among the texts, or `NONE`."""
        distinct, inverse = np.unique(codes, return_inverse=True)
        values = map(self._books.codes.__getitem__, distinct.tolist())
        label = str if plain else self._labels.of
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
