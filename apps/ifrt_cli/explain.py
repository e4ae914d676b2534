"""`ifrt explain`."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import click

from ifrt_cli.display import Progress, echo_json, echo_notes, json_option
from ifrt_cli.ledgers import expanded, view_options
from ifrt_profiling.analysis import explanation, requests
from ifrt_profiling.analysis.books import Books
from ifrt_profiling.analysis.explain import explain
from ifrt_profiling.analysis.moments import Moment
from ifrt_profiling.analysis.view import View
from ifrt_profiling.store import gaps, loading, rotation


@click.command("explain")
@click.argument("files", nargs=-1, metavar="[FILE]...", type=click.Path(path_type=Path))
@click.option("--key", help="Explain the latest request with this key. By default, the slowest.")
@click.option("--by", default="tenant", show_default=True, help="The option that names tenants.")
@view_options
@json_option
def command(
    files: Sequence[Path],
    key: str | None,
    by: str,
    since: Moment | None,
    until: Moment | None,
    where: list[tuple[str, str]],
    as_json: bool,
) -> None:
    """Say why one request was slow, from ledgers and traces.

    With no FILE, it reads what `ifrt record` has left in this folder.

    \b
    Examples:
      ifrt explain
      ifrt explain ledger.jsonl* --since 10m
      ifrt explain ledger.jsonl* samples.json --key req-42
    """
    files = expanded(files) or _recorded_here()
    echo_notes(rotation.remarks(files))  # first, as the key may be in one of those
    with Progress(f"reading {', '.join(map(str, files))}"):
        books = Books(loading.read(*files))
        view = View.of(books, since, until, where)
        if key is None:
            request = requests.slowest(view)
        else:
            request = requests.latest_with(view, requests.typed_key(books, key))
        why = explain(books, request, by)
    if as_json:  # an option may be NaN, which strict JSON has only as text
        echo_json(json.loads(json.dumps(explanation.to_json(why, by)), parse_constant=str))
    else:
        click.echo(why)
    echo_notes(gaps.remarks(books.gaps))


def _recorded_here() -> tuple[Path, ...]:
    """Each process's ledger, with its rotated copies and its samples."""
    is_recorded = re.compile(r"ledger(\.[\d-]+)?\.jsonl(\.\d+|\.samples\.json)?").fullmatch
    if not (found := sorted(path for path in Path().iterdir() if is_recorded(path.name))):
        raise click.UsageError(
            "this folder has no ledger.jsonl; name a ledger, or make one with: "
            "ifrt record -- python app.py"
        )
    return tuple(found)
