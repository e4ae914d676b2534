"""Why the parts of latency other than running took another time."""

from collections.abc import Iterator

import numpy as np

from ifrt_profiling.analysis.causes import CAUSES
from ifrt_profiling.analysis.changes import mix, noise
from ifrt_profiling.analysis.changes.finding import Finding, Pair
from ifrt_profiling.analysis.changes.period import SCOPES, SIZE_CLASSES, Period, Rows
from ifrt_profiling.analysis.changes.same_work import (
    Excess,
    excess,
    expected_by_size,
    with_expected,
)
from ifrt_profiling.analysis.wording import shortened
from ifrt_profiling.store.columns import Column, commonest
from ifrt_profiling.text import counted, duration_text

IDLE = "idle"

_ALIKE = (("executable",), ("executable", "route"), ("executable", "route", "tenant"))
_FLOOR_SHARE = 0.1
_CONTENDED = ("waiting for a core", "waiting for the GIL")
_WORDS = {
    "host": "on the host",
    "compile": "on compiling and loading",
    "nested": "in other requests that it made",
    "wire": "on the way to its server and back",
    "unrecorded": "on the host, or in executions whose records are not here",
    "waiting": "waiting for the device behind other work",
    IDLE: "waiting while the device was idle, as for a batch to fill or for inputs",
}


class Parts:
    """Waiting counts as two parts: behind other work, and while the device was idle.

    Attributes:
        usual: For each examined request, before and after: what the parts other than waiting
            behind others took before, for requests like it.
    """

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        sides = _with_size(pair.before), _with_size(pair.after)
        self.findings: list[Finding] = []
        self.usual = [np.zeros(len(side)) for side in sides]
        own_ns = float(np.median(sides[0]["own"]))
        for (part, earlier), (_, later) in zip(*map(times_by_part, sides), strict=True):
            earlier, later = noise.without_stalls(earlier), noise.without_stalls(later)
            if not (earlier.any() or later.any()):
                continue
            before, after = (
                side.plus(ns=times) for side, times in zip(sides, (earlier, later), strict=True)
            )
            if part == "waiting":  # that depends on the other requests, and not on its own kind
                mean = np.full(len(before) + len(after), earlier.mean())
                before, after = with_expected(before, after, (), mean)
            else:
                by_size = expected_by_size(before, after, "ns", power=1)
                before, after = with_expected(before, after, _ALIKE, by_size)
            floor = max(own_ns * (1 if part == "waiting" else _FLOOR_SHARE), noise.HOST_JITTER_NS)
            self.findings.append(
                self._finding(part, excess(before, after, SCOPES, pair.ratio, floor))
            )
            if part != "waiting":
                self.usual[0] += before["expected"]
                self.usual[1] += after["expected"]

    def _finding(self, part: str, found: Excess) -> Finding:
        pair, took = self._pair, found.after["ns"].mean()
        usual, is_slower = max(took - found.total_ns / len(found.after), 0), found.total_ns > 0
        is_mix = found.is_new and "host" not in found.scope and part != "waiting"
        opening = f"The same work got {'slower' if is_slower else 'faster'}:"
        if is_mix:
            opening = f"The mix changed: {pair.words(found.scope)} is new, and"
        elif part == "waiting":
            opening = f"Requests waited {'longer' if is_slower else 'less'}:"
        who = "a request" + f" ({pair.words(found.scope)})" * bool(found.scope)
        doing = _WORDS.get(part, f"in the part {part}")
        text = f"{opening} {who} spent {duration_text(took)} {doing}, not {duration_text(usual)}."
        name, detail, is_contention = "", "", part == "waiting"
        if part == "host":
            name, cause = self._line(took - usual)
            if cause:
                where = f" at {shortened(name)}" * bool(name)
                verb = "is" if is_slower else "was"
                detail = f"In the late ones, the main cause {verb} {cause}{where}."
            has_followed = mix.traffic_shift(pair).direction(pair.ratio) * found.total_ns > 0
            is_contention = cause in _CONTENDED and has_followed
        elif part == "compile":
            name, detail = self._compiled(is_slower)
        elif part == "waiting":
            sides = pair.before.requests, pair.after.requests
            at_once = [side["latency"].sum() / max(side["gap"].sum(), 1) for side in sides]
            detail = f"On average {at_once[1]:.1f} requests were open, not {at_once[0]:.1f}."
        ns = found.total_ns / len(pair.after.examined)
        return Finding(
            kind="mix" if is_mix else "waiting" if part == IDLE else part,
            name=name,
            ns=ns,
            text=f"{text} {detail}".strip(),
            is_clear=found.is_clear(pair.ratio),
            is_likely=found.shift.is_likely,
            is_same_work=not is_mix and part != "waiting",
            scope=pair.scope(found.scope),
            is_incident=found.shift.is_incident,
            load=ns / pair.running_ns if part == "compile" else 0,  # a queue stands still for one
            is_contention=is_contention,
        )

    def _line(self, added_ns: float) -> tuple[str, str]:
        """The line, with its cause, that the watcher saw most on the slower side alone.

        It looks only at late requests, so what it saw cannot be scaled up to all of them.
        """
        sides = self._pair.before.lines, self._pair.after.lines
        faster, slower = sides if added_ns > 0 else sides[::-1]
        if not len(slower):
            return "", ""
        size = int(max(side["location"].max(initial=0) for side in sides)) + 1
        seen = [
            np.bincount(side["location"], side["ns"], size) / max(len(np.unique(side["start"])), 1)
            for side in (faster, slower)
        ]
        location = int(np.argmax(added := seen[1] - seen[0]))
        if added[location] < abs(added_ns) / 4:
            return "", ""
        there = slower.where(slower["location"] == location)
        names = self._pair.after.names
        return names[location], names[commonest(there["cause"], 1, there["ns"])[0]]

    def _compiled(self, is_slower: bool) -> tuple[str, str]:
        pair = self._pair
        steps = (pair.after if is_slower else pair.before).compiles
        if not (costliest := commonest(steps["executable"], 1, steps["ns"])):
            return "", ""
        sides = (side.compiles for side in (pair.before, pair.after))
        earlier, later = (
            len(np.unique(s["start"][s["executable"] == costliest[0]])) for s in sides
        )
        text = f"{counted(later, 'request')} compiled {pair.name(costliest[0])}, not {earlier:,}"
        codes = commonest(steps["cause"][steps["executable"] == costliest[0]], 2)
        causes = [cause for code in codes if (cause := pair.after.names[code])]
        return pair.after.names[costliest[0]], text + (
            f", as when {causes[0][:200]}." if causes else "."
        )


def _with_size(period: Period) -> Rows:
    """The host works for each execution and each token, so their number is a request's size."""
    steps = np.maximum(period.for_each_request(period.runs["count"]), 1)
    return period.examined.plus(
        size=np.round(SIZE_CLASSES * np.log2(steps)), count=np.ones(len(steps))
    )


def times_by_part(examined: Rows) -> Iterator[tuple[str, Column]]:
    for part, times in zip(CAUSES, examined["parts"].T, strict=True):
        if part != "running":
            yield part, times - examined["idle"] if part == "waiting" else times
    yield IDLE, examined["idle"]
