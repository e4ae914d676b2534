"""Finds a checkpoint's chat template, and gives it what transformers gives it."""

import datetime
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

import ifrt_py as ifrt
from ifrt_server.models.config import Config, damaged
from ifrt_server.models.hub import Files

Messages: TypeAlias = Sequence[Mapping[str, str]]

_FILES = ("additional_chat_templates/default.jinja", "chat_template.jinja")  # the first wins


def load(
    files: Files, settings: Config, special_tokens: Mapping[str, str]
) -> Callable[[Messages], str]:
    """A function from messages to the prompt for the next reply."""
    file, source = _find(files, settings)
    # A template comes with the checkpoint, so it may be anyone's code.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    names = {"raise_exception": _refuse, "strftime_now": _now, "tools": None, "documents": None}
    try:
        template = environment.from_string(source, {**special_tokens, **names})
    except Exception as error:
        raise damaged(files.name, f"the chat template in {file}", error) from error

    def render(messages: Messages) -> str:
        try:
            return template.render(messages=messages, add_generation_prompt=True)
        except Exception as error:
            message = f"the model's template refuses these messages: {error}"
            raise ifrt.InvalidArgumentError(message) from error

    return render


def _find(files: Files, settings: Config) -> tuple[str, str]:
    for file in _FILES:
        if files.find(file):
            return file, files.text(file)
    given = settings.get("chat_template", str | list[dict[str, str]] | dict[str, str], {})
    if isinstance(given, list):
        given = {each.get("name"): each.get("template") for each in given}
    if source := given if isinstance(given, str) else given.get("default"):
        return settings.file, source
    raise files.lacks(
        "a default chat template",
        "choose a model that was tuned for chat, or write chat_template.jinja in its folder",
    )


class _Generation(jinja2.ext.Extension):
    """This tag marks the assistant's words for training, and adds nothing to them."""

    tags = {"generation"}  # noqa: RUF012 - as Jinja declares it

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter is for HTML: it escapes `<` and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _now(form: str) -> str:
    return datetime.datetime.now().strftime(form)
