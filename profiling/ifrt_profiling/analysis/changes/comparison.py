"""How latency, failures and cost moved between two periods, and why."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs
import numpy as np

from ifrt_profiling.analysis.changes import failures, mix, noise, ranking
from ifrt_profiling.analysis.changes.finding import Cause, Finding, Pair
from ifrt_profiling.analysis.changes.period import Period
from ifrt_profiling.analysis.summary import percentiles
from ifrt_profiling.store.columns import NONE
from ifrt_profiling.text import clock_text, counted, duration_text, percent_text, rate_text
from ifrt_py import InvalidArgumentError
from ifrt_py.extend.helpers import printable

TOLERANCE = 0.25
MAX_LISTED = 5

_TAIL_REQUESTS = 50  # for an incident to be told from one slow request
_RECURRING = 4  # blocks with a request that is slower than all of the other side
_STALL_RATIO, _FEW = 3, 100
_SHOWN_BY = {"worse": "rose", "better": "fell"}
_MOVES = {1: "rose", 0: "held", -1: "fell"}


@attrs.frozen
class Side:
    """The figures of one period, as `ifrt report` has them.

    Attributes:
        first_ns: When its first request began.
        last_ns: When its last request began.
        device_ns: What its requests cost together. Start-up work is left out.
    """

    first_ns: int
    last_ns: int
    requests: int
    requests_per_second: float
    failed: int
    device_ns: int
    latency_mean_ns: int
    latency_p50_ns: int
    latency_p95_ns: int
    latency_p99_ns: int

    @classmethod
    def of(cls, period: Period) -> "Side":
        rows = period.requests
        return cls(
            *(int(rows["start"][0]), int(rows["start"][-1]), len(rows)),
            1e9 * len(rows) / float(rows["gap"].sum()) if rows["gap"].any() else 0.0,
            int((rows["failure"] != NONE).sum()),
            int(rows["device"].sum()),
            round(rows["latency"].mean()),
            *percentiles(np.sort(rows["latency"])),
        )


@attrs.frozen(repr=False)
class Diff:
    """What changed between two periods. It prints as a few sentences.

    Attributes:
        verdict: `"worse"` if anything got worse, `"better"`, `"no change"`, or `"too few"` where a
            side has too few requests to tell.
        moves: For `"latency"`, `"failures"`, `"cost"` and `"traffic"`, whether it `"rose"`,
            `"fell"` or `"held"`.
        causes: The largest first.
        notes: What else a reader should know.
    """

    verdict: Literal["worse", "better", "no change", "too few"]
    before: Side
    after: Side
    moves: Mapping[str, str]
    causes: Sequence[Cause]
    notes: Sequence[str]

    def __repr__(self) -> str:
        return "\n".join(printable(line, 1500) for line in self._lines())

    def to_json(self) -> dict[str, Any]:
        return attrs.asdict(self)

    def sentences(self) -> dict[str, str]:
        """One for each of `moves`."""
        old, new = self.before, self.after
        measures = {
            "p50": (old.latency_p50_ns, new.latency_p50_ns),
            "p95": (old.latency_p95_ns, new.latency_p95_ns),
            "p99": (old.latency_p99_ns, new.latency_p99_ns),
            "mean": (old.latency_mean_ns, new.latency_mean_ns),
        }
        latencies = (
            f"{name} from {duration_text(first)} to {duration_text(second)}"
            for name, (first, second) in measures.items()
        )
        failed = (f"{s.failed:,} ({percent_text(s.failed, s.requests)})" for s in (old, new))
        costs = (duration_text(side.device_ns / side.requests) for side in (old, new))
        rates = (rate_text(side.requests_per_second) for side in (old, new))
        figures = {
            "latency": ", ".join(latencies),
            "failures": "from {} to {}".format(*failed),
            "cost": "from {} to {} of device time for each request".format(*costs),
            "traffic": "from {} to {} requests a second".format(*rates),
        }
        steady = "" if self.verdict == "too few" else " did not clearly move"
        verbs = {"rose": " rose", "fell": " fell", "held": steady}
        return {
            name: f"{name.capitalize()}{verbs[move]}: {figures[name]}."
            for name, move in self.moves.items()
        }

    def _lines(self) -> Iterator[str]:
        if self.verdict == "no change":
            yield "There is no change in latency, failures or cost, beyond noise."
        elif self.verdict == "too few":
            yield f"There are too few requests to tell; each side needs {noise.FEWEST}."
        elif _SHOWN_BY[self.verdict] not in map(self.moves.get, ("latency", "failures", "cost")):
            yield f"Some of the work got {self.verdict}, though the overall figures hide it."
        yield from self.sentences().values()
        if self.causes:
            yield from ("", "Why, the largest cause first:")
            yield from (f"{n}. {each.text}" for n, each in enumerate(self.causes[:MAX_LISTED], 1))
        if rest := self.causes[MAX_LISTED:]:
            yield f"... and {counted(len(rest), 'smaller cause')}"
        yield ""
        for name, side in (("Before", self.before), ("After", self.after)):
            period = f"from {clock_text(side.first_ns)} to {clock_text(side.last_ns)}"
            yield f"{name}: {counted(side.requests, 'request')} {period}."
        yield from self.notes


def compare(before: Period, after: Period, tolerance: float = TOLERANCE) -> Diff:
    """Each must have a request."""
    if not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
        raise InvalidArgumentError(f"tolerance should be a share such as 0.25, got {tolerance!r}")
    pair, sides = Pair(before, after, 1 + tolerance), (before.requests, after.requests)
    costs = [noise.without_stalls(side["device"]) for side in sides]
    cost = noise.of_means(costs[0], costs[1]).direction(pair.ratio)
    traffic = mix.traffic_shift(pair).direction(pair.ratio)
    found = ranking.findings(pair)
    directions = {
        "latency": _latency_direction(pair, {cost, traffic}, found),
        "failures": failures.failure_shift(pair).direction(pair.ratio),
        "cost": cost,
        "traffic": traffic,
    }
    causes = ranking.latency_causes(pair, found, directions["latency"] or directions["cost"])
    signs = [directions["latency"], directions["failures"], directions["cost"]]
    signs += [cause.ns for cause in causes]
    if directions["failures"]:
        cause, outcome = failures.failure_cause(pair, directions["failures"])
        # Slowness makes callers time out, give up or be turned away, and so comes before that.
        is_effect = outcome != "failed" and directions["latency"] == directions["failures"]
        is_lesser = is_effect or directions["failures"] < 0 < max(signs)
        causes.insert(int(is_lesser), cause)
    is_judged = min(map(len, sides)) >= noise.FEWEST
    return Diff(
        verdict=_verdict(signs) if is_judged else "too few",
        before=Side.of(before),
        after=Side.of(after),
        moves={name: _MOVES[direction] for name, direction in directions.items()},
        causes=causes,
        notes=list(_notes(pair, causes)),
    )


def _verdict(signs: Sequence[int]) -> Literal["worse", "better", "no change"]:
    return "worse" if max(signs) > 0 else "better" if min(signs) < 0 else "no change"


def _latency_direction(pair: Pair, loads: set[int], findings: Sequence[Finding]) -> int:
    """A rise in the typical, the mean or the slowest requests is a rise, whatever else fell.

    It takes less evidence to move in a direction in which the device's load has moved.
    """
    sides, ratio = (pair.before.requests, pair.after.requests), pair.ratio
    before, after = (side["latency"] + noise.HOST_JITTER_NS for side in sides)
    typical = noise.of_measure(before, after, lambda ns: math.exp(np.log(ns).mean()))
    tail = noise.of_measure(before, after, lambda ns: np.quantile(ns, 0.99, method="inverted_cdf"))
    slower, faster = (after, before) if tail.log_ratio > 0 else (before, after)
    if tail.is_incident and len(faster) >= _TAIL_REQUESTS:
        beyond = np.flatnonzero(slower > ratio * faster.max())
        times = len(np.unique(beyond * noise.BLOCKS // len(slower)))
        # One long run makes many wait, and any service has one now and then.
        has_cause = any(
            each.is_incident
            and not each.is_contention
            and each.load * tail.log_ratio >= 0
            and each.ns * tail.log_ratio >= 0
            for each in findings
        )
        if (len(beyond) >= noise.FEWEST and has_cause) or times >= _RECURRING:
            tail = tail._replace(score=1)
    found = [
        shift.direction(least, noise.LIKELY if np.sign(shift.log_ratio) in loads else 1)
        for shift, least in (
            (typical, ratio),
            (noise.of_means(noise.without_stalls(before), noise.without_stalls(after)), ratio),
            (tail, ratio**1.5),
        )
    ]
    return 1 if 1 in found else min(found)


def _notes(pair: Pair, causes: Sequence[Cause]) -> Iterator[str]:
    if not any(cause.kind in ("another version", "another host") for cause in causes):
        yield from (f"After ran {words}." for _, _, words in ranking.setting_changes(pair))
    fewest = min(len(pair.before.requests), len(pair.after.requests))
    if not causes and noise.FEWEST <= fewest < _FEW:
        yield "With so few requests, only a large change would show."
    latencies = pair.after.requests["latency"]
    stalls = latencies[latencies > _STALL_RATIO * pair.before.requests["latency"].max()]
    if len(stalls) and not causes:
        yield (
            f"After has {counted(len(stalls), 'request')} far slower than any before, up to "
            f"{duration_text(stalls.max())}. `ifrt explain` shows the slowest."
        )
    if causes and any(side.is_sampled for side in (pair.before, pair.after)):
        sizes = f"{len(pair.before.examined):,} and {len(pair.after.examined):,}"
        yield f"The figures are of all requests. The causes are from a sample of {sizes}."
