"""Classes for protocol buffers, and a scanner for edits that must not copy a model's weights."""

from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

_NUMBER, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def classes(descriptor: Path) -> Any:
    """The messages and enums in a file that tools/schemas.py wrote, as attributes by name.

    A descriptor, unlike generated code, works with every version of protobuf.
    """
    from google.protobuf import descriptor_pool, message_factory  # 12 ms that few programs need

    file = descriptor_pool.DescriptorPool().AddSerializedFile(descriptor.read_bytes())
    messages = file.message_types_by_name.items()
    return SimpleNamespace(
        **{name: message_factory.GetMessageClass(message) for name, message in messages},
        **{
            name: SimpleNamespace(**{value.name: value.number for value in enum.values})
            for name, enum in file.enum_types_by_name.items()
        },
    )


class Field(NamedTuple):
    """A field of a serialized message. `value` is empty unless the field has a length."""

    number: int
    value: memoryview
    whole: memoryview


def fields(message: bytes | memoryview) -> Iterator[Field]:
    """Each field in order, as views of `message`. Raises `ValueError` if that is damaged."""
    data, end = memoryview(message), 0
    while end < len(data):
        try:
            tag, content = _read_number(data, start := end)
            if (kind := tag & 7) in _FIXED_SIZES:
                content = end = content + _FIXED_SIZES[kind]
            else:
                number, content = _read_number(data, content)
                end = content + number if kind == _BYTES else content
        except IndexError:
            raise ValueError("it is cut short") from None
        if end > len(data):
            raise ValueError("it is cut short")
        if tag >> 3 == 0 or kind not in (_NUMBER, _BYTES, *_FIXED_SIZES):
            raise ValueError("it is damaged")
        yield Field(tag >> 3, data[content:end], data[start:end])


def field(number: int, value: bytes | memoryview) -> bytes:
    """A serialized field that holds bytes, text or a message."""
    return _number(number << 3 | _BYTES) + _number(len(value)) + value


def _number(number: int) -> bytes:
    *low, high = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(part | 0x80 for part in low), high])


def _read_number(data: memoryview, position: int) -> tuple[int, int]:
    if (number := data[position]) < 0x80:
        return number, position + 1
    number = shift = 0
    while (byte := data[position]) & 0x80:
        number, shift, position = number | (byte & 0x7F) << shift, shift + 7, position + 1
        if shift > 63:
            raise ValueError("it is damaged")
    return number | byte << shift, position + 1
