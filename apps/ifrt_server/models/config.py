"""One of a checkpoint's JSON files, whose errors name the file and the field."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeAlias

import attrs
import msgspec

import ifrt_py as ifrt

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=1)]
Positive: TypeAlias = Annotated[float, msgspec.Meta(gt=0)]

_REQUIRED = object()


@attrs.frozen
class Config:
    """A field that is null counts as left out.

    Attributes:
        model: The checkpoint's name on the hub, or its folder.
    """

    model: str
    file: str
    fields: Mapping[str, Any]

    def get(self, field: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """`kind` is a type that msgspec can check."""
        if (value := self.fields.get(field)) is None:
            if default is _REQUIRED:
                raise self.damaged(f"it lacks {field}")
            return default
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise self.damaged(f"{field}: {error}") from None

    def choice(self, field: str, known: Sequence[str], default: Any = _REQUIRED) -> str:
        if (value := self.get(field, str, default)) not in known:
            raise self.refusal(field, f"the server knows only {', '.join(known)}")
        return str(value)

    def require(self, neutral: Mapping[str, Any], remedy: str = "choose another model") -> None:
        """Refuses each of these fields unless it is empty or has its value in `neutral`."""
        for field, value in neutral.items():
            if self.fields.get(field) not in (None, [], {}, value):
                raise self.refusal(field, "the server does not compute that", remedy)

    def refusal(self, field: str, reason: str, remedy: str = "choose another model") -> ifrt.Error:
        value = msgspec.json.encode(self.fields.get(field)).decode()
        return ifrt.UnimplementedError(
            f"cannot serve {self.model}: {self.file} has {field}={value:.100}, and {reason}; "
            f"{remedy}"
        )

    def damaged(self, problem: str) -> ifrt.Error:
        return damaged(self.model, self.file, problem)


def damaged(model: str, file: str, problem: object) -> ifrt.Error:
    return ifrt.DataLossError(
        f"cannot serve {model}: cannot use {file} ({problem!s:.300}); correct it, or copy it again"
    )
