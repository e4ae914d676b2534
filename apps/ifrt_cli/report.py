"""`ifrt report`."""

from pathlib import Path

import click

import ifrt_profiling
from ifrt_cli.display import Progress, echo_json, echo_notes, json_option
from ifrt_profiling.analysis import requests
from ifrt_profiling.report import figures, page, terminal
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
    help="What to group by: a custom option, executable or outcome.",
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
@json_option
def command(
    files: tuple[Path, ...],
    by: str,
    keys: tuple[str, ...],
    top: int,
    html: Path | None,
    csv: Path | None,
    as_json: bool,
) -> None:
    """Show where the time went, from ledgers and traces."""
    if len(keys) > 2 or (keys and as_json):
        raise click.UsageError("--key is for one or two keys, and not with --json.")
    for output in filter(None, (html, csv)):
        if (
            output.exists() and any(map(output.samefile, filter(Path.exists, files)))
        ) or _holds_records(output):
            raise click.UsageError(f"{output} holds records; name another file to write.")
    with Progress(f"reading {', '.join(map(str, files))}") as progress:
        trace = ifrt_profiling.load(*files)
        books = trace._books()
        chosen = [requests.typed_key(books, text) for text in keys]
        shown = [requests.latest_with(books, key) for key in chosen]
        progress.doing = "writing"
        if html is not None:
            page.write(books, html, by, shown)
        if csv is not None:
            ifrt_profiling.write_csv(trace, csv)
    if as_json:
        echo_json(list(map(figures.group_to_json, figures.groups(books, by, None)[0])))
    elif len(chosen) == 2 and all(map(trace.ops, chosen)):
        click.echo("\n".join(str(trace.compare(chosen[0], chosen[1])).splitlines()[: top + 2]))
    elif chosen:
        click.echo("\n\n".join(terminal.one_key(books, key, by, top) for key in chosen))
    else:
        click.echo(terminal.overview(books, by, top))
    if as_json or chosen:  # the overview has these
        echo_notes(gaps.remarks(books.gaps))
    echo_notes(rotation.remarks(files))
    for output in filter(None, (html, csv)):
        click.echo(f"Wrote {output}", err=True)


def _holds_records(path: Path) -> bool:
    """Guards against `--html a.jsonl b.jsonl`, where the first input would become the page."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(64)
    return b"ifrt_ledger" in head or b"traceEvents" in head or head.startswith(b"\x1f\x8b")
