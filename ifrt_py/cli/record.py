"""`ifrt record`."""

import os
import shutil
import signal
from pathlib import Path

import click

from ifrt_profiling.ledger_file import LedgerFile
from ifrt_py.cli import recording


@click.command("record", context_settings={"allow_interspersed_args": False})
@click.option(
    "--ledger",
    type=click.Path(dir_okay=False, path_type=Path),
    default="ledger.jsonl",
    show_default=True,
    help="The file to append to. Other processes add their id to its name.",
)
@click.argument("program", nargs=-1, required=True, metavar="-- COMMAND...")
def command(ledger: Path, program: tuple[str, ...]) -> None:
    """Run a Python program as it is, and keep a ledger of all that JAX executes in it.

    \b
    Examples:
      ifrt record -- python app.py
      ifrt record --ledger service.jsonl -- uvicorn app:app --workers 2
    """
    if shutil.which(program[0]) is None:
        remedy = (
            f"; write: ifrt record -- python {program[0]}" if program[0].endswith(".py") else ""
        )
        raise click.UsageError(f"cannot run {program[0]}, which is not a command{remedy}.")
    ledger, is_new = ledger.absolute(), not os.path.lexists(ledger)
    LedgerFile(ledger).close()  # so that a bad path shows now, and not in the program
    if is_new:
        ledger.unlink()
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    added = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), recording.LEDGER: str(ledger)}
    # This process becomes the program, so its id, signals and status are the program's own.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and others inherit it
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(program[0], program, {**os.environ, **added, recording.FIRST: ""})
