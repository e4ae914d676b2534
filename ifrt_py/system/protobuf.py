"""Reads and writes the fields of a serialized protocol buffer, with no classes for it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

_NUMBER, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Field(NamedTuple):
    """`value` is an int or a view of bytes. `whole` is the field as it was serialized."""

    number: int
    value: Any
    whole: memoryview


class Message:
    """A message, whose fields are views of its bytes. Damaged ones raise `ValueError`."""

    __slots__ = ("_data", "_values")

    def __init__(self, data: bytes | memoryview) -> None:
        self._data = memoryview(data)
        self._values: dict[int, list[Any]] = {}
        try:
            for number, value, _, _ in _fields(self._data):
                self._values.setdefault(number, []).append(value)
        except IndexError:
            raise ValueError("it is cut short") from None

    @property
    def fields(self) -> list[Field]:
        """All of them, in order."""
        data = self._data
        return [
            Field(number, value, data[start:end]) for number, value, start, end in _fields(data)
        ]

    def all(self, number: int) -> Sequence[Any]:
        return self._values.get(number, ())

    def one(self, number: int, default: Any = 0) -> Any:
        return self._values[number][-1] if number in self._values else default

    def child(self, number: int) -> "Message":
        return Message(self.one(number, b""))

    def children(self, number: int) -> list["Message"]:
        return list(map(Message, self.all(number)))

    def text(self, number: int) -> str:
        return str(self.one(number, b""), errors="replace")

    def numbers(self, number: int) -> list[int]:
        """A repeated field of integers, packed or not."""
        found = []
        for data in self.all(number):
            if isinstance(data, int):
                found.append(data)
                continue
            position = 0
            while position < len(data):
                value, position = _read_number(data, position)
                found.append(value)
        return found

    def without(self, *numbers: int) -> bytes:
        return b"".join(field.whole for field in self.fields if field.number not in numbers)


def field(number: int, value: int | str | bytes | memoryview) -> bytes:
    """A field, which is added to a message by appending it."""
    if isinstance(value, int):
        return packed([number << 3 | _NUMBER, value])
    data = value.encode() if isinstance(value, str) else value
    return packed([number << 3 | _BYTES, len(data)]) + data


def packed(numbers: Iterable[int]) -> bytes:
    data = bytearray()
    for number in numbers:
        *low, high = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
        data += bytes([*(part | 0x80 for part in low), high])
    return bytes(data)


def _fields(data: memoryview) -> Iterator[tuple[int, Any, int, int]]:
    """The number, value, start and end of each."""
    end = 0
    while end < len(data):
        tag, position = _read_number(data, start := end)
        value: Any
        if tag & 7 in _FIXED_SIZES:
            value = data[position : (end := position + _FIXED_SIZES[tag & 7])]
        else:
            value, end = _read_number(data, position)
            if tag & 7 == _BYTES:
                value, end = data[end : end + value], end + value
        if end > len(data):
            raise IndexError
        if tag >> 3 == 0 or tag & 7 not in (_NUMBER, _BYTES, *_FIXED_SIZES):
            raise ValueError("it is damaged")
        yield tag >> 3, value, start, end


def _read_number(data: memoryview, position: int) -> tuple[int, int]:
    if (number := data[position]) < 0x80:
        return number, position + 1
    number = shift = 0
    while (byte := data[position]) & 0x80:
        number, shift, position = number | (byte & 0x7F) << shift, shift + 7, position + 1
        if shift > 63:
            raise ValueError("it is damaged")
    return number | byte << shift, position + 1
