"""`ifrt inspect`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ifrt_cli import array_files, parameters, trust
from ifrt_cli.display import echo_json, echo_notes, echo_table, json_option
from ifrt_py import ArraySpec, Program
from ifrt_py.frontends.stablehlo.errors import IncompleteError


@click.command("inspect")
@parameters.program_argument
@parameters.input_option
@click.option("--text", is_flag=True, help="Print the program itself.")
@click.option("--platform", metavar="NAME", help="Show the program that this platform would run.")
@json_option
def command(
    path: Path, input_paths: Sequence[Path], text: bool, platform: str | None, as_json: bool
) -> None:
    """Show a program's inputs, outputs and ops.

    PROGRAM is StableHLO, HLO, a jax.export, ONNX, or a saved program or executable.
    """
    try:
        program = parameters.load_program(path, array_files.read(input_paths))
        program = program if platform is None else program.for_platform(platform.lower())
        facts = _facts(program)
        listing = program.text if text else ""
    except IncompleteError as error:
        facts, listing = _facts_of_incomplete(error), str(error.module) if text else ""
    facts["native_code"], facts["other_platforms"] = trust.other_sections(path)
    if platform is None:
        others = facts["other_platforms"]
        echo_notes(f"{name} runs another program; see --platform {name}" for name in others)
    if as_json:
        echo_json(facts | ({"text": listing} if text else {}))
    elif text:
        click.echo(listing)
    else:
        echo_table(_rows(facts))


def _facts(program: Program) -> dict[str, Any]:
    def described(specs: Sequence[ArraySpec]) -> list[dict[str, Any]]:
        return [
            {
                "shape": ["..." if size is ... else size for size in spec.shape],
                "dtype": str(spec).partition("[")[0],
                "path": spec.path,
            }
            for spec in specs
        ]

    return {
        "name": program.name,
        "fingerprint": program.fingerprint,
        "device_count": program.device_count,
        "inputs": described(program.inputs),
        "outputs": described(program.outputs),
        "donated_inputs": list(program.donated_inputs),
        "custom_calls": sorted(program.custom_calls),
        "ops": program.payload.op_counts(),
    }


def _facts_of_incomplete(error: IncompleteError) -> dict[str, Any]:
    """Those of a module that lacks sizes or weights. An open size is None."""
    from ifrt_py.frontends.stablehlo import entry, modules, signature

    def described(type_: Any) -> dict[str, Any]:
        dtype = modules.dtype_of(element := getattr(type_, "element_type", type_)) or element
        shape = [size if size >= 0 else None for size in getattr(type_, "shape", ())]
        return {"shape": shape, "dtype": str(dtype), "path": ""}

    name, main = signature.name_of(error.module), entry.normalize_entry(error.module)
    return {
        "name": name,
        "fingerprint": None,
        "device_count": signature.device_count(error.module),
        "cannot_run": str(error),
        "inputs": list(map(described, main.type.inputs)),
        "outputs": list(map(described, main.type.results)),
        "donated_inputs": list(entry.donated_arguments(main)),
        "custom_calls": sorted(signature.custom_calls(error.module)),
        "ops": modules.op_counts(error.module),
    }


def _rows(facts: dict[str, Any]) -> list[tuple[str, Any]]:
    keys = ("name", "fingerprint", "device_count", "cannot_run")
    rows = [(key.replace("_", " "), facts[key]) for key in keys if facts.get(key) is not None]
    for role in ("input", "output"):
        for index, spec in enumerate(facts[f"{role}s"]):
            sizes = ",".join("?" if size is None else str(size) for size in spec["shape"])
            donated = " (donated)" * (role == "input" and index in facts["donated_inputs"])
            rows.append((f"{role} {index}", f"{spec['dtype']}[{sizes}]{donated} {spec['path']}"))
    rows += [("custom call", target) for target in facts["custom_calls"]]
    rows += [("native code", "not shown, and run only with --trust")] * facts["native_code"]
    return [*rows, *facts["ops"].items()]
