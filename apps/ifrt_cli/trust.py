"""What a file holds besides the program that `ifrt inspect` shows. None of it acts by default."""

from pathlib import Path

import click

from ifrt_py import FailedPreconditionError, Program
from ifrt_py.core.compile_options import reaches_other_files
from ifrt_py.runtime import archive

option = click.option(
    "--trust",
    "is_trusted",
    is_flag=True,
    help="Let the file bring native code, and compiler options that read or write other files. "
    "Such a file can do anything that you can.",
)


def check(program: Program, path: Path) -> None:
    """Refuses a program whose own compiler options would have XLA use other files."""
    if names := list(filter(reaches_other_files, _own_options(program))):
        raise FailedPreconditionError(
            f"{path} sets the compiler option {names[0]}, which reads or writes other files; "
            "if you trust the file, add --trust"
        )


def other_sections(path: Path) -> tuple[bool, list[str]]:
    """Whether the file has native code, and the platforms for which it has another program."""
    names = (
        archive.Archive.read(path).sections if path.is_file() and archive.is_archive(path) else ()
    )
    prefix = archive.VARIANT
    return "native" in names, [n.removeprefix(prefix) for n in names if n.startswith(prefix)]


def _own_options(program: Program) -> list[str]:
    """The names of the `compiler_options` of the jitted function that it was made from."""
    with archive.malformed_as_damaged(program.name):
        return list(map(str, program.payload.compiler_options()))
