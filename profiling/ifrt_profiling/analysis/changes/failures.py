"""Which failures became more common, or less, and for whom."""

import numpy as np

from ifrt_profiling.analysis.changes import noise
from ifrt_profiling.analysis.changes.finding import Cause, Pair
from ifrt_profiling.analysis.changes.period import SCOPES
from ifrt_profiling.store.columns import NONE, commonest
from ifrt_profiling.text import percent_text

_VERBS = {
    "failed": "failed",
    "refused": "were refused",
    "cancelled": "were cancelled",
    "deadline": "missed their deadline",
}


def failure_shift(pair: Pair) -> noise.Shift:
    return noise.of_shares(*(s.requests["failure"] != NONE for s in (pair.before, pair.after)))


def failure_cause(pair: Pair, direction: int) -> tuple[Cause, str]:
    """The kind of failure that has moved the most in that direction, and its outcome."""
    sides = pair.before.requests, pair.after.requests
    size = int(max(side["failure"].max() for side in sides)) + 2
    shares = [np.bincount(side["failure"] + 1, minlength=size)[1:] / len(side) for side in sides]
    kind = int(np.argmax(direction * (shares[1] - shares[0])))
    worse = pair.after if direction > 0 else pair.before
    failed = worse.requests.where(worse.requests["failure"] == kind)
    scope = {
        name: code
        for name in SCOPES
        for code in commonest(failed[name], 1)
        if (share := (failed[name] == code).mean()) >= 0.7
        and share > (worse.requests[name] == code).mean() + 0.2
    }
    outcome, error_class = pair.after.names[kind]
    text = (
        f"{'More' if direction > 0 else 'Fewer'} requests {_VERBS[outcome]}: "
        f"{percent_text(shares[1][kind])}, not {percent_text(shares[0][kind])}."
    )
    text += f" Most of them are of {pair.words(scope)}." * bool(scope)
    text += f" One got {worse.errors[kind][:200]}" * bool(worse.errors[kind])
    return Cause("failures", error_class, 0, False, pair.scope(scope), text), outcome
