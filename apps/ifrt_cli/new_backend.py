"""`ifrt new-backend`."""

import re
import shlex
import string
from importlib import resources
from pathlib import Path

import click

import ifrt_py as ifrt
from ifrt_cli.display import echo_json, json_option
from ifrt_py.backend import registry

# Each template, and where its text goes.
_FILES = {
    "pyproject.toml.in": "pyproject.toml",
    "README.md.in": "README.md",
    "backend.py.in": "src/$package/__init__.py",
    "test_backend.py.in": "tests/test_$package.py",
}
_TAKEN_PACKAGES = ("py", "xla", "profiling")


@click.command("new-backend")
@click.argument("name")
@click.option(
    "--directory",
    "-d",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder to make. By default, ifrt-NAME.",
)
@json_option
def command(name: str, directory: Path | None, as_json: bool) -> None:
    """Write an installable package for a new backend.

    It passes the conformance suite as it is: its matrix product is the place to begin, and NumPy
    stands in for every other op.
    """
    name = name.lower()
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise ifrt.InvalidArgumentError(
            f"a backend's name is a letter, then letters, digits, '-' or '_'; got {name!r}"
        )
    if name in (*registry.names(), *_TAKEN_PACKAGES):
        raise ifrt.InvalidArgumentError(f"the name {name!r} is taken; choose another")
    words = re.split(r"[-_]", name)
    fields = {
        "name": name,
        "distribution": "-".join(["ifrt", *words]),
        "package": "_".join(["ifrt", *words]),
        "backend_class": "".join(map(str.capitalize, words)) + "Backend",
    }
    directory = directory or Path(fields["distribution"])
    if directory.exists() and any(directory.iterdir()):
        raise ifrt.FailedPreconditionError(
            f"{directory} is not empty; name another with --directory"
        )

    written = []
    for template, destination in _FILES.items():
        text = resources.files("ifrt_cli").joinpath("template", template).read_text("utf-8")
        path = directory / string.Template(destination).substitute(fields)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(string.Template(text).substitute(fields), "utf-8")
        written.append(str(path))
    if as_json:
        echo_json({"name": name, "directory": str(directory), "files": written})
    else:
        install = shlex.join(["pip", "install", "-e", str(directory.absolute())])
        click.echo("\n".join(f"wrote {path}" for path in written))
        click.echo(f"\nNext:\n  {install}\n  ifrt conformance {name} --quick")
