"""`ifrt compare`."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path

import attrs
import click
import numpy as np

import ifrt_py as ifrt
from ifrt_cli import array_files, parameters, trust
from ifrt_cli.display import Progress, echo_json, json_option
from ifrt_py.core import dimensions
from ifrt_py.core.array import HostArray
from ifrt_py.testing.comparison import Compile, compile_plainly, first_difference

_OPEN_SIZE = 3  # Of random inputs. A size of 1 would hide mistakes in strides and broadcasts.


@click.command("compare")
@parameters.program_argument
@click.option(
    "--backend",
    "-b",
    "backends",
    multiple=True,
    required=True,
    metavar="NAME",
    help="Give it twice, or once to compare with 'reference' (ONNX: plain 'onnxruntime').",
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
    program = parameters.load_program(path, arrays := array_files.read(input_paths))
    if not is_trusted:
        trust.check(program, path)
    oracle = program.payload.default_backend or "reference"
    names = [*backends, oracle][:2]
    inputs = array_files.as_inputs(program, arrays) if input_paths else _random(program, seed)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(ifrt.get_client(name)) for name in names]
        first: Compile = clients[0].compile
        second: Compile = clients[1].compile
        labels = list(names)
        if oracle == "onnxruntime" and len(backends) == 1:
            second, labels[1] = functools.partial(compile_plainly, clients[1]), f"plain {names[1]}"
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
        click.echo(f"{labels[0]} and {labels[1]} {verdict}")
    context.exit(0 if found is None else 1)


def _random(program: ifrt.Program, seed: int) -> list[HostArray]:
    """Normal floats, and integers that are small enough to serve as indices or masks."""
    random = np.random.default_rng(seed)

    # ONNX refuses an index that StableHLO would clamp, and BERT has two token types.
    integers = 2 if program.payload.checks_indices else 4

    def draw(spec: ifrt.ArraySpec) -> HostArray:
        if spec.shape == dimensions.ANY_RANK or spec.dtype.kind in "OT":
            raise ifrt.InvalidArgumentError(
                f"{program.name}: cannot make random values for {spec}; give them with --input"
            )
        shape = [size if isinstance(size, int) else _OPEN_SIZE for size in spec.shape]
        if "float" in spec.dtype.name:
            return random.standard_normal(shape)
        if spec.dtype.kind == "c":
            return random.standard_normal(shape) + 1j * random.standard_normal(shape)
        return random.integers(0, 2 if spec.dtype.kind == "b" else integers, shape)

    return [np.asarray(draw(spec)).astype(spec.dtype) for spec in program.inputs]
