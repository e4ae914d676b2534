"""`ifrt compile`."""

from collections.abc import Sequence
from pathlib import Path

import click

import ifrt_py as ifrt
from ifrt_cli import array_files, parameters, trust
from ifrt_cli.display import Progress, echo_json, json_option
from ifrt_py.core.errors import not_found
from ifrt_py.runtime import archive


@click.command("compile")
@parameters.program_argument
@parameters.input_option
@parameters.backend_option
@click.option(
    "--option", "pairs", multiple=True, metavar="NAME=VALUE", help="Sets an option of the backend."
)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="By default, PROGRAM with the ending .BACKEND.ifrt.",
)
@trust.option
@json_option
def command(
    path: Path,
    input_paths: Sequence[Path],
    backend: str | None,
    pairs: Sequence[str],
    output: Path | None,
    is_trusted: bool,
    as_json: bool,
) -> None:
    """Compile a program, and save it for a fast start with client.load.

    PROGRAM is StableHLO, HLO, a jax.export, ONNX, or a saved program or executable.

    \b
    Example:
      ifrt compile model.mlir -b cpu -o model.ifrt
    """
    program = parameters.load_program(path, array_files.read(input_paths))
    if not is_trusted:
        trust.check(program, path)
    backend = parameters.backend_name(backend, program)
    output = output or path.with_suffix(f".{backend}.ifrt")
    # A saved executable may be compiled again in place: the new file holds its program too.
    parameters.check_output(output, *input_paths, *[path] * (not archive.is_archive(path)))
    _set_options(backend, pairs)
    with ifrt.get_client(backend) as client, Progress(f"compiling for {backend}"):
        executable = client.compile(program)
        executable.save(output)
    size = output.stat().st_size
    if as_json:
        facts = {"program": program.name, "backend": backend, "fingerprint": executable.fingerprint}
        echo_json({**facts, "path": str(output), "bytes": size})
    else:
        click.echo(f"saved {program.name} for {backend} in {output} ({size:,} bytes)")


def _set_options(backend: str, pairs: Sequence[str]) -> None:
    declared = {option.name: option for option in ifrt.describe_options(backend)}
    for pair in pairs:
        written, equals, text = pair.partition("=")
        if not equals:
            raise ifrt.InvalidArgumentError(f"--option should be NAME=VALUE, got {pair!r}")
        if (name := written.lower().removeprefix(f"{backend}.")) not in declared:
            raise not_found(f"option of backend {backend!r}", name, declared)
        ifrt.set_options(backend, {name: declared[name].parse(text, f"option {backend}.{name}")})
