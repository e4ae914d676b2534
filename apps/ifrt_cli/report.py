"""`ifrt report`."""

from collections.abc import Sequence
from pathlib import Path

import click

import ifrt_profiling
import ifrt_py as ifrt
from ifrt_cli.display import Progress, echo_json, echo_notes, json_option
from ifrt_cli.ledgers import expanded, view_options
from ifrt_profiling.analysis import requests
from ifrt_profiling.analysis.changes.steps import Steps
from ifrt_profiling.analysis.moments import Moment
from ifrt_profiling.analysis.view import View
from ifrt_profiling.report import figures, page, table, terminal
from ifrt_profiling.store import gaps, rotation

_OUTPUT = click.Path(dir_okay=False, path_type=Path)


@click.command("report")
@click.argument(
    "files", nargs=-1, required=True, metavar="FILE...", type=click.Path(path_type=Path)
)
@click.option(
    "--by",
    default="tenant",
    show_default=True,
    help="What to group by: a custom option, executable, outcome or worker.",
)
@click.option(
    "--key", "keys", multiple=True, help="Show this request. Twice compares two keys' ops."
)
@click.option("--top", default=10, show_default=True, type=click.IntRange(1), help="Rows to show.")
@click.option(
    "--html",
    type=_OUTPUT,
    is_flag=False,
    flag_value="report.html",
    help="Also write a self-contained page, to report.html unless a file is named.",
)
@click.option("--csv", type=_OUTPUT, help="Also write every record to this CSV file.")
@click.option(
    "--requests-csv",
    type=_OUTPUT,
    help="Also write every request to this CSV file, with its outcome, latency, parts and cost.",
)
@view_options
@json_option
def command(
    files: Sequence[Path],
    by: str,
    keys: tuple[str, ...],
    top: int,
    html: Path | None,
    csv: Path | None,
    requests_csv: Path | None,
    since: Moment | None,
    until: Moment | None,
    where: list[tuple[str, str]],
    as_json: bool,
) -> None:
    """Show where the time went, and when that changed, from ledgers and traces."""
    if len(keys) > 2 or (keys and as_json):
        raise click.UsageError("--key is for one or two keys, and not with --json.")
    files, outputs = expanded(files), list(filter(None, (html, csv, requests_csv)))
    _check_outputs(outputs, files)
    with Progress(f"reading {', '.join(map(str, files))}") as progress:
        trace = ifrt_profiling.load(*files)
        view = View.of(books := trace._books(), since, until, where)
        if books.size and not view.has.any():
            raise ifrt.NotFoundError(view.absence())
        chosen = [requests.typed_key(books, text) for text in keys]
        shown = [requests.latest_with(view, key) for key in chosen]
        needs_steps = html is not None or not (as_json or keys)
        steps = figures.steps_of(view, by) if needs_steps else Steps([], False)
        progress.doing = "writing"
        if html is not None:
            page.write(view, steps, html, by, shown, list(map(str, files)))
        if csv is not None:
            table.write(table.records_table(view), csv)
        if requests_csv is not None:
            table.write(table.requests_table(view), requests_csv)
    if as_json:
        echo_json(list(map(figures.group_to_json, figures.groups(view, by, None)[0])))
    elif len(chosen) == 2 and all(map(trace.ops, chosen)):
        click.echo("\n".join(str(trace.compare(chosen[0], chosen[1])).splitlines()[: top + 2]))
    elif chosen:
        click.echo("\n\n".join(terminal.one_key(view, key, by, top) for key in chosen))
    else:
        click.echo(terminal.overview(view, steps, by, top))
    if as_json or chosen:  # the overview has these
        echo_notes(gaps.remarks(books.gaps))
    echo_notes(rotation.remarks(files))
    for output in outputs:
        click.echo(f"Wrote {output}", err=True)


def _check_outputs(outputs: Sequence[Path], files: Sequence[Path]) -> None:
    for output in outputs:
        is_read = output.exists() and any(map(output.samefile, filter(Path.exists, files)))
        if is_read or _holds_records(output):
            raise click.UsageError(f"{output} holds records; name another file to write.")
    if len({output.resolve() for output in outputs}) < len(outputs):
        raise click.UsageError("two outputs have one name; give each a file of its own.")


def _holds_records(path: Path) -> bool:
    """Guards against `--html a.jsonl b.jsonl`, where the first input would become the page."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(64)
    return b"ifrt_ledger" in head or b"traceEvents" in head or head.startswith(b"\x1f\x8b")
