"""The `compiler_options` of a jitted function, which its module carries as an attribute."""

import json
from typing import Any

NAME = "ifrt.xla_options"


def of(module: Any) -> dict[str, Any]:
    marks = module.operation.attributes
    return dict(json.loads(marks[NAME].value)) if NAME in marks else {}


def drop_paths(module: Any) -> None:
    """Takes out those whose value is an absolute path, which means nothing on another machine."""
    if given := of(module):
        kept = {name: value for name, value in given.items() if not str(value).startswith("/")}
        marks = module.operation.attributes
        marks[NAME] = type(marks[NAME]).get(json.dumps(kept, sort_keys=True), module.context)
