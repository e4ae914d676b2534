"""The model files of `ifrt serve`, and the names by which they are served."""

import re
from collections.abc import Sequence
from pathlib import Path

import click

_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


def paths_by_name(models: Sequence[str]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for given in models:
        name, equals, file = given.partition("=")
        if not equals or Path(given).is_file():
            name, file = Path(given.removesuffix(".gz")).stem, given
        if not _NAME.fullmatch(name) or name == "stats":  # which is a route of the protocol's
            raise click.UsageError(
                f"a model cannot be named {name!r}; write NAME={file} with letters and digits."
            )
        if name in paths:
            raise click.UsageError(f"two models are named {name}; write OTHER={file}.")
        paths[name] = Path(file)
    return paths
