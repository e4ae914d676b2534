"""What `ifrt diff` says of two periods."""

import attrs

from ifrt_profiling.analysis.changes.comparison import TOLERANCE, Diff, compare
from ifrt_profiling.analysis.changes.period import Period
from ifrt_profiling.analysis.changes.steps import steps
from ifrt_profiling.analysis.requests import Requests
from ifrt_profiling.analysis.view import View
from ifrt_profiling.store.columns import Codes
from ifrt_profiling.store.schema import NO_END_NS
from ifrt_profiling.text import clock_text
from ifrt_py import InvalidArgumentError, NotFoundError


def diff(
    before: Requests, after: Requests, by: str = "tenant", tolerance: float = TOLERANCE
) -> Diff:
    """What changed from one ledger or trace to another.

    `by` is the option that names tenants. A difference counts as a change if noise cannot account
    for it, and the larger figure exceeds the smaller by at least the share `tolerance`.
    """
    if not (isinstance(before, Requests) and isinstance(after, Requests)):
        raise InvalidArgumentError("expected two ledgers or traces; read files with load(path)")
    if not isinstance(by, str):
        raise InvalidArgumentError(f"by should name a custom option, got {by!r}")
    names = Codes()
    sides = (served_period(View(side._books()), by, names) for side in (before, after))
    return of_periods(next(sides), next(sides), tolerance)


def served_period(view: View, by: str, names: Codes) -> Period:
    if not len(view.served):
        is_empty = not len(view.requests)
        raise NotFoundError(
            view.absence() if is_empty else "no request has ended but start-up work"
        )
    return Period.of(view, by, names)


def of_periods(before: Period, after: Period, tolerance: float) -> Diff:
    """A change that came late, or did not last, may be lost in the figures of a whole side."""
    whole = compare(before, after, tolerance)
    if whole.verdict != "no change" or not (found := steps(after, tolerance).found):
        return whole
    late = compare(before, after.between(found[-1].at_ns, NO_END_NS), tolerance)
    if late.verdict == "worse":
        note = f"After has a step at {clock_text(found[-1].at_ns)}; this is of the time since then."
        return attrs.evolve(late, notes=[note, *late.notes])
    return attrs.evolve(whole, notes=[*whole.notes, f"But after is not steady. {found[0].text()}"])
