"""The options of `ifrt serve` for OpenAI's routes."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import click

from ifrt_py.backend.packing import NARROW
from ifrt_server.openai.settings import BATCH_SIZES, Checkpoints, default_cache

# The models of which each option needs one.
_NEEDS = {
    "slots": ["chat"],
    "context": ["chat"],
    "batch_sizes": ["embeddings"],
    "lengths": ["embeddings"],
    "prefix_cache": ["chat"],
    "kv_type": ["chat"],
    "pack": ["chat", "embeddings"],
    "cache": ["chat", "embeddings"],
}


def _sizes(text: str) -> list[int]:
    sizes = [size.strip() for size in text.split(",")]
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise ValueError("write numbers above 0 with commas between them, as in 1,4,16")
    return list(map(int, sizes))


def options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives `command` all of them as the one argument `checkpoints`."""

    @click.option("--chat", metavar="MODEL", help="A name on the Hugging Face hub, or a folder.")
    @click.option("--slots", default=8, type=click.IntRange(1, 1024), help="Chats at once.")
    @click.option(
        "--context", default=2048, type=click.IntRange(16), help="A chat's most tokens, in 16s."
    )
    @click.option(
        "--prefix-cache",
        default=256,
        type=click.IntRange(0),
        metavar="MIB",
        help="Keeps ended chats, so that a tenant's next turn is not read from its start.",
    )
    @click.option(
        "--kv-type",
        type=click.Choice(["float16", "float32"], case_sensitive=False),
        show_default="float16 for weights of 16 bits",
        help="That in which a chat's keys and values are kept.",
    )
    @click.option("--embeddings", metavar="MODEL", help="A name on that hub, or a folder.")
    @click.option(
        "--batch-sizes",
        type=_sizes,
        metavar="N,N...",
        default=",".join(map(str, BATCH_SIZES)),
        help="Those to compile for embeddings.",
    )
    @click.option("--lengths", type=_sizes, metavar="N,N...", help="The same, in tokens.")
    @click.option(
        "--pack",
        type=click.Choice(NARROW, case_sensitive=False),
        help="On a CPU, multiply in this narrower type, which changes answers a little.",
    )
    @click.option(
        "--cache",
        type=click.Path(file_okay=False, path_type=Path),
        default=default_cache,
        show_default="~/.cache/ifrt-py",
        help="Keeps what is compiled for --chat and --embeddings.",
    )
    @functools.wraps(command)
    def with_checkpoints(**given: Any) -> None:
        own = {name: given.pop(name) for name in attrs.fields_dict(Checkpoints)}
        source = click.get_current_context().get_parameter_source
        for name, models in _NEEDS.items():
            is_given = source(name) is click.core.ParameterSource.COMMANDLINE
            if is_given and all(own[model] is None for model in models):
                needed = " or ".join(f"--{model} MODEL" for model in models)
                raise click.UsageError(f"--{name.replace('_', '-')} needs {needed}.")
        if (checkpoints := Checkpoints(**own)) and given["http"] is None:
            raise click.UsageError("OpenAI's routes are served over HTTP: add --http 8000.")
        command(checkpoints=checkpoints, **given)

    return with_checkpoints


def show_progress(done: int, total: int) -> None:
    click.echo(f"{done} of {total} shapes ready", err=True)
