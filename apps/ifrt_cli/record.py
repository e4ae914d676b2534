"""`ifrt record`."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import click

from ifrt_cli import recording
from ifrt_cli.display import echo_notes
from ifrt_profiling.instrumenters import web
from ifrt_profiling.store import ledger_file

_PYTHON = r"(?:\S*/)?python[\d.]*"
_HAS_HOOK = "import sys; sys.exit('_ifrt_record' not in sys.modules)"


@click.command("record", context_settings={"allow_interspersed_args": False})
@click.option(
    "--ledger",
    type=click.Path(dir_okay=False, path_type=Path),
    default="ledger.jsonl",
    show_default=True,
    help="The file to append to. Other processes add their id to its name, as any does that finds "
    "it in use.",
)
@click.option(
    "--tenant-header",
    metavar="NAME",
    help="The HTTP header that says which tenant a request is for, such as X-Tenant.",
)
@click.argument("program", nargs=-1, required=True, metavar="-- COMMAND...")
def command(ledger: Path, tenant_header: str | None, program: tuple[str, ...]) -> None:
    """Run a Python program as it is, and keep a ledger of its requests.

    It covers JAX, PyTorch and ONNX Runtime, and Starlette, FastAPI, Flask and Django.

    \b
    Examples:
      ifrt record -- python app.py
      ifrt record --tenant-header X-Tenant -- uvicorn app:app --workers 2
    """
    if (executable := shutil.which(program[0])) is None:
        remedy = (
            f"; write: ifrt record -- python {program[0]}" if program[0].endswith(".py") else ""
        )
        raise click.UsageError(f"cannot run {program[0]}, which is not a command{remedy}.")
    ledger_file.check(ledger)  # so that a bad path shows now, and not in the program
    variables = {**os.environ, recording.LEDGER: str(ledger.absolute()), recording.FIRST: ""}
    variables[recording.TENANT] = "" if tenant_header is None else web.checked_header(tenant_header)
    # It is no error, as that Python may only be a launcher's.
    if not _is_recorded(python := _python_of(executable), variables):
        remedy = "install ifrt-py there, or install it again"
        echo_notes([f"what runs in {python} itself is not recorded; {remedy}"])
    # This process becomes the program, so its id, signals and status are the program's own.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and others inherit it
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(program[0], program, variables)


def _python_of(executable: str) -> str:
    """The interpreter that a command is or names in its first line, or else our own."""
    if re.fullmatch(_PYTHON, Path(executable).name):
        return executable
    with contextlib.suppress(OSError), Path(executable).open("rb") as file:
        if named := re.match(rf"#! ?(?:\S*/env +)?({_PYTHON})\s", os.fsdecode(file.readline(4096))):
            return shutil.which(named[1]) or sys.executable
    return sys.executable


def _is_recorded(python: str, variables: dict[str, str]) -> bool:
    quiet = subprocess.DEVNULL
    command = [python, "-c", _HAS_HOOK]
    return subprocess.call(command, env=variables, stdin=quiet, stdout=quiet, stderr=quiet) == 0
