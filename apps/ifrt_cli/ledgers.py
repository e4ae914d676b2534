"""What `report`, `explain` and `diff` have in common: their files, and which requests count."""

import glob
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click

import ifrt_py as ifrt
from ifrt_profiling.analysis import moments

_Command = TypeVar("_Command", bound=Callable[..., Any])


def view_options(command: _Command) -> _Command:
    """Adds `--since`, `--until` and `--where`."""
    since = click.option(
        "--since",
        metavar="TIME",
        callback=_moment,
        help="Only the requests that began from then on: 14:05 or '2027-01-15 14:05:30' in UTC, "
        "or 10m for ten minutes before the last request ended.",
    )
    until = click.option(
        "--until", metavar="TIME", callback=_moment, help="Only those that began before then."
    )
    where = click.option(
        "--where",
        metavar="NAME=VALUE",
        multiple=True,
        callback=_conditions,
        help="Only those with this value of a custom option, or of executable, outcome, worker "
        "or key. Repeat it as needed.",
    )
    return since(until(where(command)))


def expanded(patterns: Iterable[str | Path]) -> list[Path]:
    """The files that the names stand for. One that no file has may be a glob that was quoted."""
    found: list[Path] = []
    for pattern in map(str, patterns):
        if os.path.lexists(pattern) or glob.escape(pattern) == pattern:
            found.append(Path(pattern))
        elif matches := glob.glob(os.path.expanduser(pattern)):  # noqa: PTH111, PTH207 - it may be absolute
            found += sorted(map(Path, matches))
        else:
            raise ifrt.NotFoundError(f"no file matches {pattern}; name a ledger or a trace")
    return found


def _moment(context: click.Context, option: object, text: str | None) -> moments.Moment | None:
    try:
        return None if text is None else moments.parse(text)
    except ifrt.InvalidArgumentError as error:
        raise click.BadParameter(str(error)) from None


def _conditions(context: click.Context, option: object, texts: Iterable[str]) -> list[Any]:
    found = []
    for text in texts:
        name, is_pair, value = text.partition("=")
        if not (is_pair and name.strip()):
            raise click.BadParameter(f"expected NAME=VALUE, such as tenant=acme, got {text!r}")
        found.append((name.strip(), value.strip()))
    return found
