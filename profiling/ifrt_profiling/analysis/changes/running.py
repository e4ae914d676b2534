"""Why executions took another time: the same work got slower, or their inputs grew."""

import math

import numpy as np

from ifrt_profiling.analysis.changes import noise
from ifrt_profiling.analysis.changes.finding import Finding, Pair
from ifrt_profiling.analysis.changes.mix import moved_shares
from ifrt_profiling.analysis.changes.period import Period, Rows
from ifrt_profiling.analysis.changes.same_work import (
    Excess,
    excess,
    expected_by_size,
    with_expected,
)
from ifrt_profiling.analysis.wording import shortened
from ifrt_profiling.store.columns import Column, commonest, grouped
from ifrt_profiling.text import duration_text, percent_text

MAX_EXECUTABLES = 64

_SCOPES = ("route", "tenant", "host")
_ALIKE = (("route",), ("tenant",), ("route", "tenant"), ("route", "tenant", "size"))
_SHARING_RATIO, _STANDS_OUT = 1.1, 3


class Running:
    """Looks at the costliest executables, one by one.

    Attributes:
        usual: For each examined request, before and after: how long its executions would have run
            at the speed of before, and on the inputs of before where those have changed.
    """

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        sides = pair.before, pair.after
        self.findings: list[Finding] = []
        usual = [side.runs["ns"].astype(float) for side in sides]
        runs = pair.after.runs
        for code in commonest(runs["executable"], MAX_EXECUTABLES, runs["ns"]):
            places = [np.flatnonzero(side.runs["executable"] == code) for side in sides]
            if min(map(len, places)) >= noise.FEWEST:
                own = pair.before.runs.where(places[0]), runs.where(places[1])
                usual[0][places[0]], usual[1][places[1]] = self._examine(code, *own)
        self.usual = list(map(Period.for_each_request, sides, usual))

    def _examine(self, code: int, before: Rows, after: Rows) -> tuple[Column, Column]:
        if not (before["size"].any() and after["size"].any()):  # old files have no shapes
            before, after = (side.plus(size=0 * side["size"]) for side in (before, after))
        before, after = (
            side.plus(
                **{
                    name: noise.without_stalls(side[name] / side["count"]) * side["count"]
                    for name in ("ns", "alone")
                }
            )
            for side in (before, after)
        )
        by_size = expected_by_size(before, after, "ns")
        before, after = with_expected(before, after, _ALIKE, by_size)
        found = excess(before, after, _SCOPES, self._pair.ratio, floor=0)
        self.findings.append(self._speed(code, found))
        before, after = (
            side.plus(by_size=each / side["count"])
            for side, each in zip((before, after), np.split(by_size, [len(before)]), strict=True)
        )
        if (inputs := self._inputs(code, before, after)) is None:
            return before["expected"], after["expected"]
        self.findings.append(inputs)
        mean = before["by_size"].mean()
        earlier, later = (side["expected"] * mean / side["by_size"] for side in (before, after))
        return earlier, later

    def _speed(self, code: int, found: Excess) -> Finding:
        pair, after = self._pair, found.after
        is_slower, steps = found.total_ns > 0, after["count"].sum()
        took, usual = after["ns"].sum() / steps, (after["ns"].sum() - found.total_ns) / steps
        scope = {**found.scope, **self._home(after)}
        where = f" ({pair.words(scope)})" * bool(scope)
        times = f"{duration_text(took)} for each run, not {duration_text(usual)}"
        is_mix = found.is_new and "host" not in found.scope
        opening = f"The same work got {'slower' if is_slower else 'faster'}:"
        if is_mix:
            opening = f"The mix changed: {pair.words(found.scope)} is new, and"
        text = f"{opening} {pair.name(code)}{where} took {times}."
        kind, name = "mix" if is_mix else "executable", pair.after.names[code]
        is_large = abs(found.shift.log_ratio) >= math.log(pair.ratio)  # samples are few and noisy
        if is_large and not is_mix and (op := self._op(code, took - usual)):
            kind, name, text = "op", op[0], f"{text} {op[1]}"
        alone = _alone_log_ratio(found) * (1 if is_slower else -1)
        overlaps = [
            side["ns"].sum() / max(side["alone"].sum(), 1) for side in (found.before, after)
        ]
        is_shared = bool(math.log(max(overlaps[1], 1) / max(overlaps[0], 1)) * found.total_ns > 0)
        is_contention = is_shared and alone < math.log(_SHARING_RATIO)
        if is_contention and abs(overlaps[1] - overlaps[0]) >= 0.1:
            text += f" On average {overlaps[1]:.1f} runs shared the device, not {overlaps[0]:.1f}."
        ns = found.total_ns / len(pair.after.examined)
        return Finding(
            *(kind, name, ns, text, found.is_clear(pair.ratio), found.shift.is_likely),
            is_same_work=not is_mix,
            scope=pair.scope({"executable": code, **scope}),
            is_incident=found.shift.is_incident,
            load=ns / pair.running_ns,
            is_contention=is_contention,
            is_confined=bool(found.scope),
        )

    def _home(self, runs: Rows) -> dict[str, int]:
        """The route or tenant that has nearly all of these runs, though not of all runs."""
        return {
            name: code
            for name in ("route", "tenant")
            for code in commonest(runs[name], 1)
            if (runs[name] == code).mean() > 0.9 > (self._pair.after.runs[name] == code).mean()
        }

    def _op(self, code: int, added_ns: float) -> tuple[str, str] | None:
        """The op that has most of the difference, if both sides have samples at one size."""
        ops = [side.ops for side in (self._pair.before, self._pair.after)]
        ops = [rows.where(rows["executable"] == code) for rows in ops]
        if not (sizes := commonest(ops[1]["size"][np.isin(ops[1]["size"], ops[0]["size"])], 1)):
            return None
        earlier, later = (_median_ops(rows.where(rows["size"] == sizes[0])) for rows in ops)
        sign = math.copysign(1, added_ns)
        added = {op: sign * (later.get(op, 0) - earlier.get(op, 0)) for op in earlier | later}
        op, total = max(added, key=added.__getitem__), sum(added.values())
        if total < abs(added_ns) / 4 or added[op] < total / 2:
            return None
        # Where all ops slowed alike, the largest has most of the difference, and is no cause.
        faster = earlier if sign > 0 else later
        own, rest = faster.get(op, 0), sum(faster.values()) - faster.get(op, 0)
        if added[op] * rest <= _STANDS_OUT * (total - added[op]) * own and rest:
            return None
        source, location = self._pair.after.names[op]
        times = f"{duration_text(later.get(op, 0))}, not {duration_text(earlier.get(op, 0))}"
        place = f" ({location})" * bool(location)
        return source, f"Most of that is the op {shortened(source)}{place}, which took {times}."

    def _inputs(self, code: int, before: Rows, after: Rows) -> Finding | None:
        pair = self._pair
        shift = noise.of_means(before["by_size"], after["by_size"])
        if not shift.is_likely:
            return None
        is_larger = bool(after["size"].mean() > before["size"].mean())
        times = f"{duration_text(shift.after)} for each run, not {duration_text(shift.before)}"
        # A larger batch has larger inputs too, but each of its members costs less.
        costs = [(side["by_size"] * side["share"]).mean() for side in (before, after)]
        batches = [side["batch"].mean() for side in (before, after)]
        is_batching = abs(batches[1] - batches[0]) > 0.1 and bool(
            math.log(costs[1] / costs[0]) / shift.log_ratio < 1 / 3
        )
        shares, said = moved_shares(pair, before, after, "by_size", ("route", "tenant"))
        if is_batching:
            what = f"ran in batches of {batches[1]:.1f}, not {batches[0]:.1f}"
        else:
            what = f"got {'larger' if is_larger else 'smaller'} inputs{self._shapes(before, after)}"
        ns = (shift.after - shift.before) * after["count"].sum() / len(pair.after.examined)
        is_felt = abs(ns) >= 0.05 * pair.before.examined["own"].mean()
        return Finding(
            *("inputs", pair.after.names[code], ns),
            text=f"The mix changed: {pair.name(code)} {what}, and took {times}.{said}",
            is_clear=bool(shift.direction(pair.ratio) and is_felt),
            is_likely=True,
            is_same_work=False,
            scope=pair.scope({"executable": code, **shares}),
            is_incident=shift.is_incident,
            load=ns / pair.running_ns,
            is_contention=is_batching,
        )

    def _shapes(self, before: Rows, after: Rows) -> str:
        """The argument that differs between the shapes that lost and that gained the most runs."""
        size = int(max(before["shapes"].max(), after["shapes"].max())) + 1
        earlier, later = (
            np.bincount(s["shapes"], minlength=size) / len(s) for s in (before, after)
        )
        lost, gained = int(np.argmin(later - earlier)), int(np.argmax(later - earlier))
        names = self._pair.after.names
        for old, new in zip(names[lost], names[gained], strict=False):
            if old != new:
                share = percent_text(later[gained])
                return f", such as {list(new)} in {share} of its runs, for {list(old)}"
        return ""


def _alone_log_ratio(found: Excess) -> float:
    """How the runs' times would have changed if each had had the device to itself."""
    before, after = found.before, found.after
    earlier, later = np.split(expected_by_size(before, after, "alone"), [len(before)])
    return noise.of_means(before["alone"], after["alone"], (earlier, later)).log_ratio


def _median_ops(rows: Rows) -> dict[int, float]:
    """An op that a sample lacks took no time there."""
    samples = len(np.unique(rows["sample"]))
    return {
        op: float(np.median(np.pad(rows["ns"][own], (0, samples - len(own)))))
        for op, own in grouped(rows["op"]).items()
    }
