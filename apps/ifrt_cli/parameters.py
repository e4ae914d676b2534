"""The arguments and options that several commands take."""

import os
from collections.abc import Sequence
from pathlib import Path

import click

import ifrt_py as ifrt
from ifrt_cli.array_files import Given
from ifrt_py.backend import registry

program_argument = click.argument("path", metavar="PROGRAM", type=click.Path(path_type=Path))
input_option = click.option(
    "--input",
    "-i",
    "input_paths",
    multiple=True,
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A .npy file for the next input, or a .npz file for the next few. Repeat it as needed. "
    "Their shapes fix any sizes that StableHLO leaves open. An ONNX model's inputs go by name, "
    "if the arrays or the files have their names.",
)
backend_option = click.option(
    "--backend", "-b", metavar="NAME", help="By default IFRT_BACKEND, or the best for the program."
)


def backend_name(given: str | None, program: ifrt.Program) -> str:
    """The backend that `--backend` means. A named one is not started: it may need options first."""
    is_chosen = given is not None or os.environ.get("IFRT_BACKEND", "").strip()
    if program.payload.default_backend and not is_chosen:
        return program.payload.default_backend
    return jax_backend_name(given)


def jax_backend_name(given: str | None) -> str:
    """The same for a JAX function, which by default runs on the best device."""
    if given is not None:
        return registry.find(given).name
    with ifrt.get_client() as client:
        return client.name


def own_backend(given: str | None) -> str | None:
    """For a server with a socket: the backend that is named, if one is.

    Its workers' `IFRT_BACKEND=remote` may be set for it too, and would have it call itself.
    """
    if os.environ.get("IFRT_BACKEND", "").strip().lower() == "remote":
        del os.environ["IFRT_BACKEND"]
    named = given or os.environ.get("IFRT_BACKEND", "").strip()
    if (name := registry.find(named).name if named else None) == "remote":
        raise click.UsageError("--socket serves a device of its own; name another --backend.")
    return name


def load_program(path: Path, inputs: Sequence[Given]) -> ifrt.Program:
    """The program in `path`, with the sizes of `inputs` where it leaves them open."""
    from ifrt_py.frontends import trial

    trial.check(path)
    return ifrt.Program.load(path, *(given.array for given in inputs))


def check_output(output: Path, *sources: Path) -> None:
    """Refuses an output that has no folder or is one of `sources`, before the work is done."""
    if not output.parent.is_dir():
        raise ifrt.NotFoundError(f"cannot write {output}: there is no folder {output.parent}")
    if output.is_file() and any(output.samefile(source) for source in sources):
        raise ifrt.InvalidArgumentError(
            f"cannot write {output}: this command reads it; name another file"
        )
