"""`ifrt options`."""

import json
from pathlib import Path
from typing import Any

import click

import ifrt_py as ifrt
from ifrt_cli.display import echo_json, json_option
from ifrt_py.backend import registry


@click.command("options")
@click.argument("backends", metavar="[BACKEND]...", nargs=-1)
@click.option(
    "--file",
    type=click.Path(path_type=Path),
    help="Check this TOML file, and show the values that it gives.",
)
@json_option
def command(backends: tuple[str, ...], file: Path | None, as_json: bool) -> None:
    """Show backend options and their current values.

    Set them with IFRT_OPTIONS, which holds BACKEND.NAME=VALUE pairs or the path of a TOML file.
    """
    if file is not None:
        ifrt.load_options(file)
    listed = {name: _options_of(name) for name in backends or _importable()}
    if as_json:
        echo_json(listed)
        return
    for backend, options in listed.items():
        if not options:
            click.echo(f"{backend} has no options")
        for name, option in options.items():
            value = json.dumps(option["value"], ensure_ascii=False)
            click.echo(f"{backend}.{name} = {value}  ({_terms(option)})\n    {option['help']}")


def _importable() -> list[str]:
    names = []
    for name in registry.names():
        try:
            ifrt.describe_options(name)
        except ifrt.Error as error:
            click.echo(f"ifrt: leaving out {name}: {error}", err=True)
        else:
            names.append(name)
    return names


def _options_of(backend: str) -> dict[str, dict[str, Any]]:
    values = ifrt.get_options(backend)
    fields = ("default", "help", "applies_to", "per_call", "choices", "minimum", "maximum")
    return {
        option.name: {"value": values[option.name], "type": option.type.__name__}
        | {field: getattr(option, field) for field in fields}
        for option in ifrt.describe_options(backend)
    }


def _terms(option: dict[str, Any]) -> str:
    terms = [" or ".join(map(str, option["choices"])) or option["type"]]
    terms += [f"{end} {option[end]}" for end in ("minimum", "maximum") if option[end] is not None]
    if option["value"] != option["default"]:
        terms.append(f"default {json.dumps(option['default'])}")
    terms.append("per call" if option["per_call"] else f"read for each {option['applies_to']}")
    return ", ".join(terms)
