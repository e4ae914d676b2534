"""`ifrt compare`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import attrs
import click
import numpy as np

import ifrt_py as ifrt
from ifrt_cli import array_files, parameters, trust
from ifrt_cli.display import Progress, echo_json, json_option
from ifrt_py.core.array import HostArray


@click.command("compare")
@parameters.program_argument
@click.option(
    "--backend",
    "-b",
    "backends",
    multiple=True,
    required=True,
    metavar="NAME",
    help="Give it twice, or once to compare with 'reference'.",
)
@parameters.input_option
@click.option("--seed", type=click.IntRange(0), default=0, help="For the inputs, if none is given.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="The relative and absolute difference to allow in floats. By default, 1e-4 in float32.",
)
@click.option("--every-op", is_flag=True, help="Compare the ops even if the outputs agree.")
@trust.option
@json_option
@click.pass_context
def command(
    context: click.Context,
    path: Path,
    backends: Sequence[str],
    input_paths: Sequence[Path],
    seed: int,
    tolerance: float | None,
    every_op: bool,
    is_trusted: bool,
    as_json: bool,
) -> None:
    """Name the first op on which two backends differ.

    The status is 1 if there is one. Without --input, the inputs are random.

    \b
    Example:
      ifrt compare model.mlir --backend iree --backend reference
    """
    if len(backends) > 2:
        raise click.UsageError(f"--backend names two backends, got {len(backends)}")
    names = (*backends, "reference")[:2]
    program = parameters.load_program(path, arrays := array_files.read(input_paths))
    if not is_trusted:
        trust.check(program, path)
    from ifrt_py.frontends.stablehlo.payload import StableHloPayload

    if not isinstance(program.payload, StableHloPayload):
        raise ifrt.UnimplementedError(
            f"{program.name} is ONNX, and compare takes only StableHLO; use ifrt run instead"
        )
    from ifrt_py.testing.comparison import first_difference

    inputs = array_files.as_inputs(program, arrays) if input_paths else _random(program, seed)
    with contextlib.ExitStack() as stack:
        first, second = (stack.enter_context(ifrt.get_client(name)) for name in names)
        progress = stack.enter_context(Progress("comparing the outputs"))

        def show(done: int, total: int) -> None:
            progress.doing = f"comparing ops: {done} of {total}"

        found = first_difference(
            program, inputs, first, second, tolerance=tolerance, every_op=every_op, progress=show
        )
    if as_json:
        difference = attrs.asdict(found) if found else None
        echo_json({"backends": names, "agree": found is None, "first_difference": difference})
    else:
        verdict = f"differ at {found}" if found else f"agree on {program.name}"
        click.echo(f"{names[0]} and {names[1]} {verdict}")
    context.exit(0 if found is None else 1)


def _random(program: ifrt.Program, seed: int) -> list[HostArray]:
    """Normal floats, and integers that are small enough to serve as indices or masks."""
    random = np.random.default_rng(seed)

    def draw(spec: ifrt.ArraySpec) -> HostArray:
        if "float" in spec.dtype.name:
            return random.standard_normal(spec.shape)
        if spec.dtype.kind == "c":
            return random.standard_normal(spec.shape) + 1j * random.standard_normal(spec.shape)
        return random.integers(0, 2 if spec.dtype.kind == "b" else 4, spec.shape)

    return [np.asarray(draw(spec)).astype(spec.dtype) for spec in program.inputs]
