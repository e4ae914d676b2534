"""What a run of the suite found."""

import collections
import enum
import shlex
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import attrs

from ifrt_py.backend import Gap


class CaseId(NamedTuple):
    """A test: `add/float32/matrix` for an op, or a name alone for a runtime test."""

    name: str
    dtype: str = ""
    sample: str = ""

    def __str__(self) -> str:
        return "/".join(filter(None, self))


class Status(enum.StrEnum):
    """How a test ended."""

    PASSED = "passed"
    FAILED = "failed"
    GAP = "gap"
    """It failed, as the backend declares."""
    CLOSED_GAP = "closed gap"
    """It passed, although the backend declares that it fails."""
    NOT_TAKEN = "not taken"
    """It belongs to an optional part that the backend has not opted into."""


@attrs.frozen
class Outcome:
    """One test's status, with what went wrong or the reason of its gap.

    Attributes:
        size: For an op's case, how many elements its operands have.
        rerun_with: The ops whose cases must run with it, if it does not fail alone.
    """

    test: CaseId
    status: Status
    detail: str = ""
    size: int = 0
    rerun_with: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the test went as the backend declares."""
        return self.status not in (Status.FAILED, Status.CLOSED_GAP)


def judge(test: CaseId, failure: Exception | None, gap: Gap | None) -> Outcome:
    """The outcome of a test that ended in `failure`. An `AssertionError` is a wrong result."""
    if failure is None:
        if gap is None:
            return Outcome(test, Status.PASSED)
        return Outcome(test, Status.CLOSED_GAP, f"it passes now; narrow or remove: {gap.reason}")
    is_wrong = isinstance(failure, AssertionError)
    if gap is not None and (gap.wrong_values or not is_wrong):
        return Outcome(test, Status.GAP, gap.reason)
    lines = [str(failure) if is_wrong else f"{type(failure).__name__}: {failure}"]
    lines += getattr(failure, "__notes__", [])
    if gap is not None:
        lines.append("Its gap excuses an error, and this is a wrong result.")
    return Outcome(test, Status.FAILED, "\n".join(lines))


def smallest_failures(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """For each op or other test that failed, the failure with the fewest elements."""
    failed = _grouped((o.test.name, o) for o in outcomes if o.status is Status.FAILED)
    return [min(own, key=lambda outcome: outcome.size) for own in failed.values()]


@attrs.frozen(repr=False)
class Report:
    """The outcomes of one run. `str` gives the text that `ifrt conformance` prints."""

    backend: str
    outcomes: tuple[Outcome, ...]
    quick: bool = False

    @property
    def ok(self) -> bool:
        """Whether nothing failed and every declared gap is still one."""
        return all(outcome.ok for outcome in self.outcomes)

    def with_status(self, status: Status) -> list[Outcome]:
        """The outcomes of one kind."""
        return [outcome for outcome in self.outcomes if outcome.status is status]

    def command(self, test: CaseId) -> str:
        """The shell command that repeats one test."""
        others = next((o.rerun_with for o in self.outcomes if o.test == test), ())
        words = ["ifrt", "conformance", self.backend]
        if self.quick and (others or not test.dtype):  # It chooses the cases, or random examples.
            words.append("--quick")
        for pattern in others or [str(test)]:
            words += ["--only", pattern]
        return shlex.join(words)

    def to_json(self) -> dict[str, Any]:
        """The report in JSON's types."""
        return {
            "backend": self.backend,
            "ok": self.ok,
            "counts": {str(status): len(self.with_status(status)) for status in Status},
            "tests": [
                {**o.test._asdict(), "status": str(o.status), "detail": o.detail}
                | ({} if o.ok else {"command": self.command(o.test)})
                for o in self.outcomes
            ],
        }

    def text(self, *, every_op: bool = False) -> str:
        """The failures, the gaps and the counts. Ops that passed whole are listed on request."""
        sections = (self._failures(), self._by_op(every_op), self._gaps(), self._by_dtype())
        blocks = ("\n".join(section) for section in sections)
        return "\n\n".join([*filter(None, blocks), f"{self.backend}: {_counts(self.outcomes)}"])

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<Report on {self.backend!r}: {_counts(self.outcomes)}>"

    def _failures(self) -> Iterator[str]:
        failed = collections.Counter(o.test.name for o in self.with_status(Status.FAILED))
        for outcome in (*smallest_failures(self.outcomes), *self.with_status(Status.CLOSED_GAP)):
            count = failed[outcome.test.name] if outcome.status is Status.FAILED else 1
            among = f", the smallest of {count} that fail" if count > 1 else ""
            yield f"{outcome.status.upper()} {outcome.test}{among}"
            yield textwrap.indent(f"{outcome.detail}\n$ {self.command(outcome.test)}", "    ")

    def _by_op(self, every_op: bool) -> Iterator[str]:
        for name, outcomes in _grouped((o.test.name, o) for o in self.outcomes).items():
            if every_op or any(outcome.status is not Status.PASSED for outcome in outcomes):
                cells = collections.defaultdict(list)
                for dtype, group in _grouped((o.test.dtype, o) for o in outcomes).items():
                    cells[_counts(group)].append(dtype)
                listed = (
                    f"{' '.join(names)}: {counts}".lstrip(": ") for counts, names in cells.items()
                )
                yield f"{name:<24} {'; '.join(listed)}"

    def _gaps(self) -> Iterator[str]:
        for reason, outcomes in _grouped(
            (o.detail, o) for o in self.with_status(Status.GAP)
        ).items():
            names = ", ".join(dict.fromkeys(outcome.test.name for outcome in outcomes))
            yield f"gap: {reason} ({names})"

    def _by_dtype(self) -> Iterator[str]:
        for dtype, outcomes in _grouped((o.test.dtype, o) for o in self.outcomes).items():
            yield f"{dtype or 'runtime':<10} {_counts(outcomes)}"


def _grouped(pairs: Iterable[tuple[str, Outcome]]) -> dict[str, list[Outcome]]:
    groups = collections.defaultdict(list)
    for key, outcome in pairs:
        groups[key].append(outcome)
    return groups


def _counts(outcomes: Iterable[Outcome]) -> str:
    counts = collections.Counter(outcome.status for outcome in outcomes)
    return ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
