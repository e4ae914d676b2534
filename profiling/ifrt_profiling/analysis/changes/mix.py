"""Whether other work came, or more of it."""

from collections.abc import Sequence

import numpy as np

from ifrt_profiling.analysis.changes import noise
from ifrt_profiling.analysis.changes.finding import Finding, Pair
from ifrt_profiling.analysis.changes.period import Rows
from ifrt_profiling.store.columns import NONE, Column, commonest
from ifrt_profiling.text import duration_text, percent_text, rate_text

_SCOPES = ("route", "tenant", "executable")


def mix(pair: Pair, running: Sequence[Column], other: Sequence[Column]) -> Finding:
    """The arguments have, for each side's requests, the times that such requests took before."""
    before, after = (
        side.examined.plus(usual=running[n] + other[n])
        for n, side in enumerate((pair.before, pair.after))
    )
    shift = noise.of_means(before["usual"], after["usual"])
    scope, said = moved_shares(pair, before, after, "usual", _SCOPES)
    added_running = float(running[1].mean() - running[0].mean())
    if not scope:
        scope, said = _runs_for_each_request(pair, added_running)
    times = f"{duration_text(shift.after)}, not {duration_text(shift.before)}"
    named = pair.scope(scope)
    return Finding(
        *("mix", next(iter(named.values()), ""), shift.after - shift.before),
        text=f"The mix changed: at the same speed, the mean request takes {times}.{said}",
        is_clear=bool(shift.direction(pair.ratio)),
        is_likely=shift.is_likely,
        is_same_work=False,
        scope=named,
        is_incident=shift.is_incident,
        load=added_running / pair.running_ns,
    )


def traffic_shift(pair: Pair) -> noise.Shift:
    """In requests a second."""
    gaps = pair.before.requests["gap"], pair.after.requests["gap"]
    return noise.of_means(np.full(len(gaps[0]), 1e9), np.full(len(gaps[1]), 1e9), per=gaps)


def traffic(pair: Pair) -> Finding:
    """More requests take no longer by themselves. They only make each other wait."""
    shift, before, after = traffic_shift(pair), pair.before.requests, pair.after.requests
    added, scope = shift.after - shift.before, {}
    for name in _SCOPES[:2] if added else ():
        for code in commonest((after if added > 0 else before)[name], 8):
            earlier, later = ((side[name] == code).mean() for side in (before, after))
            own = (later * shift.after - earlier * shift.before) / added
            if own > 0.7 and own > min(earlier, later) + 0.3:
                scope[name] = code
    rates = f"{rate_text(shift.after)} requests a second, not {rate_text(shift.before)}"
    text = f"There was {'more' if added > 0 else 'less'} traffic: {rates}."
    return Finding(
        *("traffic", next(iter(pair.scope(scope).values()), ""), 0),
        text=text + f" Most of the difference is of {pair.words(scope)}." * bool(scope),
        is_clear=False,
        is_likely=shift.is_likely,
        is_same_work=False,
        scope=pair.scope(scope),
        is_incident=shift.is_incident,
        load=added / shift.before,
    )


def moved_shares(
    pair: Pair, before: Rows, after: Rows, weight: str, scopes: Sequence[str]
) -> tuple[dict[str, int], str]:
    """The heavy values whose shares explain most of a change in the mean `weight`; and in words."""
    total, found, said = after[weight].mean() - before[weight].mean(), {}, ""
    for name in scopes if total else ():
        size = int(max(before[name].max(), after[name].max())) + 2
        counts = [np.bincount(side[name] + 1, minlength=size) for side in (before, after)]
        sums = [np.bincount(side[name] + 1, side[weight], size) for side in (before, after)]
        is_known = counts[0] >= noise.FEWEST
        own = np.where(is_known, sums[0], sums[1]) / np.maximum(np.where(is_known, *counts), 1)
        others = (sums[0].sum() - sums[0]) / np.maximum(len(before) - counts[0], 1)
        earlier, later = counts[0] / len(before), counts[1] / len(after)
        explained = (later - earlier) * np.maximum(own - others, 0) / total
        explained[NONE + 1] = 0
        explained[counts[0] == len(before)] = 0  # it has no others to be heavier than
        if explained[best := int(np.argmax(explained))] >= 0.5:
            found[name] = best - 1
            shares = f"{percent_text(later[best])}, not {percent_text(earlier[best])}"
            said += f" The share of {pair.words({name: best - 1})} is {shares}."
    return found, said


def _runs_for_each_request(pair: Pair, added_ns: float) -> tuple[dict[str, int], str]:
    """The executable that requests now run more often, or less often."""
    sides = pair.before, pair.after
    size = int(max(side.runs["executable"].max(initial=NONE) for side in sides)) + 2
    counts, times = (
        [np.bincount(s.runs["executable"] + 1, s.runs[name], size) / len(s.examined) for s in sides]
        for name in ("count", "ns")
    )
    each = np.where(counts[0], *times) / np.maximum(np.where(counts[0], *counts), 1e-9)
    explained = (counts[1] - counts[0]) * each / (added_ns or 1)
    if explained[best := int(np.argmax(explained))] < 0.5 or best - 1 == NONE:
        return {}, ""
    runs = f"{counts[1][best]:,.2f} runs or tokens of {pair.name(best - 1)}"
    return {"executable": best - 1}, f" It has {runs}, not {counts[0][best]:,.2f}."
