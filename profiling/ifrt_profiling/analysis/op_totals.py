"""Ops as people think of them: added up by name, scope or line."""

import collections
import re
from collections.abc import Callable, Iterable, Mapping

import attrs

from ifrt_profiling.text import duration_text
from ifrt_py import InvalidArgumentError, Op
from ifrt_py.extend.helpers import table_text

# Steps that JAX puts in an op's name for control flow and einsum, and that no user named.
_NOT_A_SCOPE = re.compile(r"while|body|cond|branch_\d+_fun|.*->.*")


def totals(ops: Iterable[Op], by: str = "op", depth: int | None = None) -> dict[str, int]:
    """See `Trace.totals`."""
    labels: dict[str, Callable[[Op], str]] = {
        "op": lambda op: op.source,
        "scope": lambda op: scope_of(op, depth),
        "location": lambda op: op.location,
        "device": lambda op: op.device,
    }
    if by not in labels:
        raise InvalidArgumentError(f"by should be one of {', '.join(labels)}, got {by!r}")
    sums: collections.Counter[str] = collections.Counter()
    for op in ops:
        sums[labels[by](op)] += op.self_ns
    return dict(sums.most_common())


def busy_ns(ops: Iterable[Op]) -> int:
    """For how long any of `ops` ran, added over the devices."""
    total = 0
    covered: dict[str, int] = {}
    for op in sorted(ops, key=lambda op: op.start_ns):
        reached = max(covered.get(op.device, op.start_ns), op.start_ns)
        total += max(op.end_ns - reached, 0)
        covered[op.device] = max(reached, op.end_ns)
    return total


@attrs.frozen(repr=False)
class Comparison:
    """Two keys' totals side by side. It prints as a table.

    Attributes:
        keys: The two keys.
        rows: Each name's nanoseconds under the two keys, the greatest difference first.
    """

    keys: tuple[object, object]
    rows: Mapping[str, tuple[int, int]]

    def __repr__(self) -> str:
        whole = sum(a for a, _ in self.rows.values()), sum(b for _, b in self.rows.values())
        rows = [
            [
                name,
                duration_text(a),
                duration_text(b),
                ("+" if b > a else "") + duration_text(b - a),
            ]
            for name, (a, b) in [("(all)", whole), *self.rows.items()]
        ]
        return table_text([["", *self.keys, "change"], *rows], left=1)


def compare(
    keys: tuple[object, object], first: Mapping[str, int], second: Mapping[str, int]
) -> Comparison:
    """Pairs up two results of `totals`."""
    rows = {name: (first.get(name, 0), second.get(name, 0)) for name in {**first, **second}}
    return Comparison(keys, dict(sorted(rows.items(), key=lambda row: -abs(row[1][1] - row[1][0]))))


def scope_of(op: Op, depth: int | None = None) -> str:
    """The named scopes round an op, down to `depth`, or "" if there are none."""
    steps = op.source.split("/")[:-1]
    return "/".join([step for step in steps if not _NOT_A_SCOPE.fullmatch(step)][:depth])
