"""Gathers the causes of a change in latency, and puts the largest first."""

import math
from collections.abc import Sequence

import attrs

from ifrt_profiling.analysis.causes import CAUSES
from ifrt_profiling.analysis.changes import mix, noise
from ifrt_profiling.analysis.changes.finding import Cause, Finding, Pair
from ifrt_profiling.analysis.changes.parts import Parts
from ifrt_profiling.analysis.changes.running import Running
from ifrt_profiling.analysis.wording import LISTED, shortened
from ifrt_profiling.store.schema import Writer
from ifrt_profiling.text import duration_text

_LEAST_SHARE = 0.15  # of the largest cause, for one that is only likely
_MOST_WORK = 0.75  # of all running, that must have slowed for a version or a host to be blamed


def findings(pair: Pair) -> list[Finding]:
    """Every difference that was examined, however small."""
    if min(len(pair.before.examined), len(pair.after.examined)) < noise.FEWEST:
        return []
    running, parts = Running(pair), Parts(pair)
    found = [*running.findings, *parts.findings, mix.traffic(pair)]
    return [*found, mix.mix(pair, running.usual, parts.usual)]


def latency_causes(pair: Pair, found: list[Finding], direction: int) -> list[Cause]:
    """`direction` says how the overall figures moved. If they did not, only clear causes count."""
    found = _blame_the_load(pair, found)
    clear = [each for each in found if each.is_clear]
    if not (found and (direction or clear)):
        return []
    sign = direction or (1 if any(each.total_ns > 0 for each in clear) else -1)
    found.sort(key=lambda each: -sign * each.total_ns)
    likely = [each for each in found if each.is_likely and sign * each.total_ns > 0]
    if any(sign * each.total_ns > 0 for each in clear):  # a chance backlog must not outrank that
        likely = [f for f in likely if f.is_clear or (direction and not f.is_contention)]
    if not likely and sign * found[0].total_ns > 0:
        likely = [found[0]]
        found[0].text += " That is the largest difference, but noise could account for it."
    if any(each.kind != "nested" for each in likely):  # the inner requests show the real cause
        found = [each for each in found if each.kind != "nested"]
    least = _LEAST_SHARE * abs(likely[0].total_ns) if likely else math.inf
    kept = [f for f in found if f.is_clear or (f in likely and abs(f.total_ns) >= least)]
    kept = sorted(_blame_the_setting(pair, kept), key=lambda each: -sign * each.total_ns)
    return list(map(_cause, kept))


def setting_changes(pair: Pair) -> list[tuple[str, str, str]]:
    """The kind, the name and the words of each difference in where and with what the two ran."""
    before, after = pair.before.main_writers(), pair.after.main_writers()
    found = []
    libraries = dict.fromkeys(name for writer in after for name in writer.versions)
    versions = {name: (_versions(before, name), _versions(after, name)) for name in libraries}
    if changed := [(name, *both) for name, both in versions.items() if "" != both[0] != both[1]]:
        words = "; ".join(f"{shortened(n)} {new}, not {old}" for n, old, new in changed[:8])
        found.append(("another version", changed[0][0], f"with another version: {words}"))
    hosts = [{writer.host for writer in side} for side in (before, after)]
    if all(hosts) and not hosts[0] & hosts[1]:
        words = f"on another host: {_listed(hosts[1])}, not {_listed(hosts[0])}"
        found.append(("another host", min(hosts[1]), words))
    return found


def _blame_the_load(pair: Pair, found: list[Finding]) -> list[Finding]:
    """Puts waiting down to what raised the load, in proportion, if that can account for it."""
    effects = [each for each in found if each.is_contention]
    ns = sum(each.ns for each in effects)
    loads = [f for f in found if f.is_likely and not f.is_contention and f.load * ns > 0]
    total = sum(each.load for each in loads)
    if not loads or not (any(each.is_incident for each in loads) or _can_explain(pair, total)):
        return found
    for each in loads:
        each.waiting_ns = ns * each.load / total
    max(loads, key=lambda each: abs(each.load)).is_clear |= any(e.is_clear for e in effects)
    return [each for each in found if not each.is_contention]


def _can_explain(pair: Pair, load: float) -> bool:
    """A queue's wait grows as busy / (1 - busy). The factor 6 leaves room for all other queues."""
    sides = pair.before, pair.after
    busy = max(s.requests["device"].sum() / max(s.requests["gap"].sum(), 1) for s in sides)
    floor = pair.before.examined["own"].mean() / 4 + 1
    waits = [s.examined["parts"][:, CAUSES.index("waiting")].mean() + floor for s in sides]
    return bool(6 * abs(load) / (1 - min(busy, 0.95)) >= abs(math.log(waits[1] / waits[0])))


def _blame_the_setting(pair: Pair, found: list[Finding]) -> list[Finding]:
    """Where nearly all work changed its speed along with a version or a host, that is the cause."""
    speeds = [f for f in found if f.kind in ("executable", "op") and f.ns * found[0].total_ns > 0]
    speeds = [each for each in speeds if not each.is_confined]
    codes = {pair.after.names.find(each.scope["executable"]) for each in speeds}
    runs = pair.before.runs
    covered = sum(runs["ns"][runs["executable"] == code].sum() for code in codes)
    if not (changes := setting_changes(pair)) or covered <= _MOST_WORK * runs["ns"].sum():
        return found
    where = ", and ".join(words for _, _, words in changes)
    opening = speeds[0].text.partition(":")[0]
    times = (each.text.removeprefix(f"{opening}: ") for each in speeds[:LISTED])
    text = " ".join([f"{opening} {where}.", *times])
    whole = attrs.evolve(
        speeds[0],
        kind=changes[0][0],
        name=changes[0][1],
        ns=sum(each.ns for each in speeds),
        waiting_ns=sum(each.waiting_ns for each in speeds),
        scope={},
        text=text + f" So did {len(speeds) - LISTED} more." * (len(speeds) > LISTED),
    )
    return [whole, *(each for each in found if each not in speeds)]


def _cause(found: Finding) -> Cause:
    ns, waiting_ns = abs(found.total_ns), abs(found.waiting_ns)
    effect = f"adds about {duration_text(ns)} to"
    if found.total_ns < 0:
        effect = f"takes about {duration_text(ns)} off"
    text = f"{found.text} That {effect} the mean latency"
    if waiting_ns >= ns / 20:
        text += ", all" if not found.ns else f", {duration_text(waiting_ns)} of it"
        text += " as waiting"
    return Cause(
        found.kind, found.name, round(found.total_ns), found.is_same_work, found.scope, f"{text}."
    )


def _versions(writers: Sequence[Writer], library: str) -> str:
    return _listed({each.versions[library] for each in writers if library in each.versions})


def _listed(texts: set[str]) -> str:
    more = f" and {len(texts) - LISTED} more" * (len(texts) > LISTED)
    return " and ".join(map(shortened, sorted(texts)[:LISTED])) + more
