"""Whether `ifrt diff` names what was planted, a report places it, and noise sets off neither."""

import collections
import random
from collections.abc import Iterator

import ifrt_profiling
from benchmarks.harness import Row
from benchmarks.simulation import KINDS, Regression, Service
from ifrt_profiling.analysis.view import View
from ifrt_profiling.report.figures import steps_of

TRIALS = 200
FIRST_SEED = 5000  # no threshold was chosen with these seeds


def rows() -> Iterator[Row]:
    unnamed, misplaced = collections.Counter[str](), collections.Counter[str]()
    alarms = false_steps = 0
    for seed in range(FIRST_SEED, FIRST_SEED + TRIALS):
        chance = random.Random(seed)
        regression = Regression.drawn(KINDS[seed % len(KINDS)], chance)
        # More traffic slows nothing on a device that is mostly idle.
        busy = chance.uniform(0.4 if regression.kind == "more traffic" else 0.1, 0.5)
        service = Service(chance.randrange(2000, 5000), busy, chance.uniform(0.1, 0.4))
        before, after = service.trace(5 * seed), service.trace(5 * seed + 1, regression)
        found = ifrt_profiling.diff(before, after)
        is_named = found.verdict == "worse" and any(map(regression.is_named_by, found.causes[:1]))
        unnamed[regression.kind] += not is_named
        share = chance.uniform(0.2, 0.8)
        misplaced[regression.kind] += not _is_placed(service, 5 * seed + 2, regression, share)

        calm = Service(chance.randrange(200, 5000), chance.uniform(0.1, 0.8), service.spread)
        days = calm.trace(5 * seed + 3), calm.trace(5 * seed + 4)
        alarms += ifrt_profiling.diff(*days).verdict != "no change"
        false_steps += bool(steps_of(View(days[0]._books()), "tenant").found)
    yield _row(f"the cause is named first, of {TRIALS} regressions of {len(KINDS)} kinds", unnamed)
    yield _row("the step is placed within 2% of the period", misplaced)
    yield Row(f"false alarms, of {TRIALS} pairs", str(alarms), "<= 2%", alarms <= 0.02 * TRIALS)
    yield Row(f"ledgers with a false step, of {TRIALS}", str(false_steps))


def _is_placed(service: Service, seed: int, regression: Regression, share: float) -> bool:
    """The first step that is reported must be the planted one."""
    view = View(service.trace(seed, regression, share)._books())
    (first, last), planted = view.period(), view.books.start[int(share * service.requests)]
    steps = steps_of(view, "tenant").found[:1]
    return any(abs(step.at_ns - planted) <= 0.02 * (last - first) for step in steps)


def _row(work: str, misses: collections.Counter[str]) -> Row:
    kinds = ", ".join(f"{kind} {count}" for kind, count in misses.most_common() if count)
    measured = f"{TRIALS - misses.total()}" + f"; missed: {kinds}" * bool(kinds)
    return Row(work, measured, ">= 95%", misses.total() <= 0.05 * TRIALS)
