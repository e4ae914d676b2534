"""Option values as they are shown and typed, so that 42 can be told from "42"."""

import contextlib
import json
from typing import Any

from ifrt_profiling.store.columns import Codes
from ifrt_profiling.text import option_text, plain_key
from ifrt_py import InvalidArgumentError

NO_VALUE = "(none)"


class Labels:
    """A text is put in quotes only where it could be mistaken for another value that occurs."""

    def __init__(self, codes: Codes) -> None:
        self._codes = codes

    def of(self, value: Any) -> str:
        if not isinstance(value, str):
            return NO_VALUE if value is None else option_text(value)
        other = _parsed(value)
        is_unclear = value in ("", NO_VALUE) or value != value.strip()
        if is_unclear or (other is not None and self._codes.find(other) is not None):
            return json.dumps(value, ensure_ascii=False)
        return value

    def meanings(self, typed: str) -> list[Any]:
        """The values that `typed` may stand for, the likeliest first."""
        values = [value for text in (typed, typed.strip()) for value in (text, _parsed(text))]
        return sorted((v for v in values if v is not None), key=lambda v: self.of(v) != typed)


def _parsed(text: str) -> Any:
    """The value that is written as `text` in JSON, if that could be an option's."""
    if not text or text[0] not in '0123456789-"[tfNI':
        return None
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    with contextlib.suppress(InvalidArgumentError):
        return plain_key(value)
    return None
