"""`ifrt diff`."""

import math
from collections.abc import Sequence
from pathlib import Path

import attrs
import click

import ifrt_py as ifrt
from ifrt_cli.display import Progress, echo_json, echo_notes, json_option
from ifrt_cli.ledgers import expanded, view_options
from ifrt_profiling.analysis.books import Books
from ifrt_profiling.analysis.changes import diff
from ifrt_profiling.analysis.changes.comparison import TOLERANCE
from ifrt_profiling.analysis.changes.period import Period
from ifrt_profiling.analysis.moments import Moment
from ifrt_profiling.analysis.view import View
from ifrt_profiling.store import gaps, loading, rotation
from ifrt_profiling.store.columns import Codes
from ifrt_profiling.store.schema import NO_END_NS
from ifrt_profiling.text import clock_text

WORSE = 3
"""The exit status for `--check`. An error has 1 or 2, so a script can tell them apart."""


@click.command("diff")
@click.argument("sides", nargs=-1, required=True, metavar="BEFORE AFTER")
@view_options
@click.option(
    "--rest",
    is_flag=True,
    help="Read any number of files as one, and compare the period of --since and --until with the "
    "rest. That is the default for a single file.",
)
@click.option("--by", default="tenant", show_default=True, help="The option that names tenants.")
@click.option(
    "--tolerance",
    default=f"{TOLERANCE:.0%}",
    show_default=True,
    metavar="PERCENT",
    callback=lambda context, option, text: _share(text),
    help="A smaller difference is no change, however certain it is.",
)
@click.option("--check", is_flag=True, help=f"Exit with the status {WORSE} if anything got worse.")
@json_option
def command(
    sides: tuple[str, ...],
    since: Moment | None,
    until: Moment | None,
    where: list[tuple[str, str]],
    rest: bool,
    by: str,
    tolerance: float,
    check: bool,
    as_json: bool,
) -> int:
    """Say how latency, failures and cost moved, and why.

    Each side is a ledger, a trace, or a glob in quotes.

    \b
    Examples:
      ifrt diff 'yesterday/ledger*' 'today/ledger*'
      ifrt diff old.jsonl new.jsonl --check
      ifrt diff ledger* --rest --since 10m
    """
    if len(sides) > 2 and not rest:
        raise click.UsageError(
            f"expected BEFORE and AFTER, got {len(sides)} files; put each glob in quotes, as in: "
            "ifrt diff 'old/ledger*' 'new/ledger*'"
        )
    files, has_period = [expanded([side]) for side in sides], bool(since or until)
    if (rest or len(sides) == 1) and not has_period:
        raise click.UsageError("name two sides, or a period to compare with the rest: --since 10m")
    reader = _Reader(since, until, where, by)
    resolved = [{path.resolve() for path in side} for side in files]
    with Progress(f"reading {' and '.join(sides)}"):
        if rest or (has_period and resolved[0] == resolved[-1]):
            paths = dict.fromkeys(path for side in files for path in side)
            before, after = reader.rest_and_period(list(paths))
        else:
            before, after = reader.side("BEFORE", files[0]), reader.side("AFTER", files[1])
            if shared := resolved[0] & resolved[1]:
                reader.notes.append(f"Both sides have {min(shared)}, which hides differences")
        found = diff.of_periods(before, after, tolerance)
    if as_json:
        echo_json(found.to_json())
    else:
        click.echo(found)
    echo_notes(reader.notes)
    if check and found.verdict == "too few":
        raise ifrt.FailedPreconditionError("there are too few requests to check; record some more")
    return WORSE if check and found.verdict == "worse" else 0


class _Reader:
    """It has one side's books in memory at a time."""

    def __init__(
        self, since: Moment | None, until: Moment | None, where: list[tuple[str, str]], by: str
    ) -> None:
        self._choice, self._by, self._names = (since, until, where), by, Codes()
        self.notes: list[str] = []

    def side(self, name: str, files: Sequence[Path]) -> Period:
        try:
            return diff.served_period(self._view(files, f"{name}: "), self._by, self._names)
        except (ifrt.NotFoundError, ifrt.InvalidArgumentError) as error:
            raise type(error)(f"{name}: {error}") from None

    def rest_and_period(self, files: Sequence[Path]) -> tuple[Period, Period]:
        view = self._view(files, "")
        whole = attrs.evolve(view, since_ns=None, until_ns=None)
        if not len(view.served):
            raise ifrt.NotFoundError(view.absence())
        if len(view.served) == len(whole.served):
            first, last = map(clock_text, whole.period())
            raise ifrt.InvalidArgumentError(
                f"that period has all the requests, which go from {first} to {last}; "
                "choose a shorter one"
            )
        period = diff.served_period(whole, self._by, self._names)
        bounds = view.since_ns or 0, view.until_ns or NO_END_NS
        return period.outside(*bounds), period.between(*bounds)

    def _view(self, files: Sequence[Path], prefix: str) -> View:
        books = Books(loading.read(*files))
        remarks = [*gaps.remarks(books.gaps), *rotation.remarks(files)]
        self.notes += [prefix + remark for remark in remarks]
        return View.of(books, *self._choice)


def _share(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    # Without the sign, 0.1 could mean 10% as well as 0.1%.
    if not 0 <= percent < math.inf or (0 < percent < 1 and "%" not in text):
        raise click.BadParameter(f"expected a percentage such as 10%, got {text!r}")
    return percent / 100
