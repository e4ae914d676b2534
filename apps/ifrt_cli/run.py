"""`ifrt run`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

import ifrt_py as ifrt
from ifrt_cli import array_files, parameters, trust
from ifrt_cli.display import Progress, echo_json, json_option
from ifrt_py.core import arguments
from ifrt_py.core.array import HostArray, type_text
from ifrt_py.core.errors import not_found
from ifrt_py.runtime import archive

_MOST_VALUES_IN_JSON = 10_000


@click.command("run")
@parameters.program_argument
@parameters.input_option
@parameters.backend_option
@click.option(
    "--option",
    "pairs",
    multiple=True,
    metavar="KEY=VALUE",
    help="Sets the backend's option KEY, if it has one. Any other key is a custom option, "
    "whose value is text; write KEY:=VALUE for a number, a boolean or a list in JSON.",
)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save the outputs in this .npz file, as out0, out1 and so on, or the one in a .npy file.",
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
    """Run a program once, and show its outputs and times.

    PROGRAM is StableHLO, HLO, a jax.export, ONNX, or a saved program or executable. A saved
    executable's program is compiled again, unless you add --trust.

    \b
    Example:
      ifrt run model.mlir -i x.npy -b reference --option tenant=acme -o out.npz
    """
    program = parameters.load_program(path, arrays := array_files.read(input_paths))
    if not is_trusted:
        trust.check(program, path)
    inputs = array_files.as_inputs(program, arrays)
    if output is not None:
        parameters.check_output(output, path, *input_paths)
        _check_destination(output, program)
    backend = parameters.backend_name(backend, program)
    options = ifrt.ExecuteOptions(custom_options=_apply_options(backend, pairs))

    records: list[ifrt.ExecutionRecord] = []
    with ifrt.get_client(backend) as client, Progress(f"compiling for {backend}") as progress:
        takes_its_code = is_trusted and archive.is_archive(path)
        executable = client.load(path) if takes_its_code else client.compile(program)
        client.observe(records.extend)
        progress.doing = f"running on {backend}"
        outputs = list(map(arguments.to_host, executable.execute(inputs, options).wait()))
    if output is not None:
        array_files.write_outputs(output, outputs)
    (_echo_json if as_json else _echo_text)(backend, program, outputs, records[0])


def _check_destination(output: Path, program: ifrt.Program) -> None:
    for spec in program.outputs:
        if spec.dtype.kind == "O":
            raise ifrt.InvalidArgumentError(
                f"{program.name}: a NumPy file cannot hold the output {spec.path}, which is a "
                "sequence, a map or optional; use --json"
            )
    if array_files.is_single_array(output) and len(program.outputs) != 1:
        raise ifrt.InvalidArgumentError(
            f"{program.name} has {len(program.outputs)} outputs; name a .npz file to hold them"
        )


def _apply_options(backend: str, pairs: Sequence[str]) -> dict[str, Any]:
    """Sets the backend's options among `pairs`, and returns the rest."""
    declared = {option.name: option for option in ifrt.describe_options(backend)}
    settings, custom = {}, {}
    for pair in pairs:
        written, equals, text = pair.partition("=")
        if not equals:
            raise ifrt.InvalidArgumentError(f"--option should be KEY=VALUE, got {pair!r}")
        key = written.removesuffix(":")
        name = key.lower().removeprefix(f"{backend}.")
        if name in declared:
            settings[name] = declared[name].parse(text, f"option {backend}.{name}")
        elif name != key.lower():
            raise not_found(f"option of backend {backend!r}", name, declared)
        else:
            custom[key] = text if key == written else _from_json(key, text)
    ifrt.set_options(backend, settings)
    return custom


def _from_json(key: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ifrt.InvalidArgumentError(
            f"--option {key}:= should be followed by JSON, got {text!r}; for text, write {key}=..."
        ) from None


def _echo_text(
    backend: str, program: ifrt.Program, outputs: Sequence[HostArray], record: ifrt.ExecutionRecord
) -> None:
    for index, (spec, array) in enumerate(zip(program.outputs, outputs, strict=True)):
        name = f" ({spec.path})" if program.signature.takes_names else ""
        click.echo(f"out{index}{name}: {type_text(array.shape, array.dtype)}")
        click.echo(np.array2string(array, threshold=64))
    tags = "".join(f", {key}={value!r}" for key, value in record.custom_options.items())
    click.echo(f"{program.name} ran on {backend} in {record.run_ns / 1e6:.3f} ms{tags}")


def _echo_json(
    backend: str, program: ifrt.Program, outputs: Sequence[HostArray], record: ifrt.ExecutionRecord
) -> None:
    described = [
        {
            "shape": array.shape,
            "dtype": str(array.dtype),
            "values": _plain(array.tolist()) if array.size <= _MOST_VALUES_IN_JSON else None,
        }
        for array in outputs
    ]
    echo_json(
        {
            "program": program.name,
            "backend": backend,
            "outputs": described,
            "custom_options": {key: _plain(value) for key, value in record.custom_options.items()},
            "counters": {key: _plain(value) for key, value in record.counters.items()},
            **{time: getattr(record, time) for time in ("dispatch_ns", "queue_ns", "run_ns")},
        }
    )


def _plain(value: Any) -> Any:
    """JSON has no complex numbers, NaN or infinities, so these become strings."""
    if isinstance(value, np.ndarray):
        return _plain(value.tolist())
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    is_foreign = isinstance(value, complex) or (isinstance(value, float) and not np.isfinite(value))
    return str(value) if is_foreign else value
