"""What each format gives the comparison: a program that returns some of its inner values."""

from collections.abc import Sequence
from typing import NamedTuple

from ifrt_py import Program

MOST_OPS = 128
"""One stage exposes the results of at most this many ops."""


class Value(NamedTuple):
    """One result of one op. The first three fields are those of a `Difference`."""

    op: str
    position: int
    source: str
    result: int


class Stage(NamedTuple):
    """A program with the original's inputs, whose outputs are `values`."""

    program: Program
    values: Sequence[Value]
    op_count: int
    """How many ops the whole original has."""
