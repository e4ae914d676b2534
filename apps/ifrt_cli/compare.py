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
from ifrt_py.backend.packing import NARROW
from ifrt_py.core import dimensions
from ifrt_py.core.array import HostArray
from ifrt_py.core.tables import printable, table_text
from ifrt_py.testing.comparison import Compile, compile_plainly, first_difference
from ifrt_py.testing.packing_cost import Loss, packing_cost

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
@click.option(
    "--pack",
    type=click.Choice(NARROW, case_sensitive=False),
    help="Show what this packing costs in accuracy on one backend, after each product.",
)
@click.option(
    "--weights",
    type=click.IntRange(1),
    metavar="N",
    help="For --pack: how many inputs are weights. By default, those of the first argument.",
)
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
    pack: str | None,
    weights: int | None,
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
    if (pack is None and weights is not None) or (pack is not None and len(backends) > 1):
        raise click.UsageError("--weights needs --pack, and that takes one --backend.")
    program = parameters.load_program(path, arrays := array_files.read(input_paths))
    if not is_trusted:
        trust.check(program, path)
    oracle = program.payload.default_backend or "reference"
    names = [*backends, oracle][:2]
    inputs = array_files.as_inputs(program, arrays) if input_paths else _random(program, seed)
    if pack is not None:
        first_argument = sum(each.size for each in program.signature.parameters[:1])
        with ifrt.get_client(backends[0]) as client, Progress("comparing the products"):
            cost = packing_cost(client, program, inputs, weights or first_argument, pack)
        _show_cost(*cost, as_json=as_json)
        return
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


def _show_cost(outputs: Sequence[Loss], products: Sequence[Loss], *, as_json: bool) -> None:
    errors = [0, *(loss.error for loss in products)]
    worst = products[int(np.argmax(np.diff(errors)))].place if products else None
    if as_json:
        outputs_and_products = {"outputs": outputs, "products": products}
        listed = {name: list(map(attrs.asdict, own)) for name, own in outputs_and_products.items()}
        echo_json({**listed, "largest_rise": worst})
        return
    rows = [
        [loss.place, f"{loss.error:.2%}", f"{loss.cosine:.6f}"] for loss in (*products, *outputs)
    ]
    click.echo(table_text([["after", "error", "cosine"], *rows], left=1))
    if worst is not None:
        click.echo(f"The error rises most at {printable(worst, 300)}.")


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
