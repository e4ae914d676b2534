"""Real executions on made-up data, for what a symbolic run cannot see into."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from ifrt_py.core import arguments
from ifrt_py.core.array import HostArray
from ifrt_py.core.errors import Error
from ifrt_py.core.events import STARTUP_KEY
from ifrt_py.runtime.request import request
from ifrt_py.serving.isolation.cuts import Cut, cut_out
from ifrt_py.serving.isolation.subject import Sizes, Subject
from ifrt_py.serving.isolation.values import DType
from ifrt_py.serving.padded import Padded

KEY = "isolation check"
"""The profiling key of their executions."""

# The ranges of floats and of integers. The integers are small, as they may be indices.
_DRAWS = (((-1, 1), (0, 2)), ((-9, -1), (1, 2)), ((1, 9), (1, 4)), ((-1000, 1000), (0, 7)))
_POSITIVE = 2
# Only for neighbours, as rounding would make too much of these. The last is NaN.
_WILD = (((-1e9, 1e9), (0, 200)), ((0, 0), (0, 30)))

Weights = Mapping[int, Any]
"""Real arrays for inputs that do not vary, by their index. Any others are made up too."""

_P = ParamSpec("_P")
_T = TypeVar("_T")
# A program may well fail on made-up data, which then shows nothing.
_unless_refused = contextlib.suppress(Error)


def _as_own_request(probe: Callable[_P, _T]) -> Callable[_P, _T]:
    """Apart from the caller's request and options, so that no tenant pays for it."""

    @functools.wraps(probe)
    def apart(*args: _P.args, **named: _P.kwargs) -> _T:
        def run() -> _T:
            with request(KEY, **{STARTUP_KEY: True}):
                return probe(*args, **named)

        return contextvars.Context().run(run)

    return apart


@_as_own_request
def keeps_rows_apart(
    subject: Subject,
    sizes: Sizes,
    rows: Sequence[str],
    axes: Sequence[int | None],
    weights: Weights,
) -> bool:
    """Whether a row's outputs stay, bit for bit, beside other rows; and elsewhere, up to rounding.

    Args:
        rows: The dimensions that count rows. They have one size.
        axes: That of the rows in each output.
    """
    count = sizes[rows[0]]
    verdicts: list[bool] = []
    inputs = [
        next((a for a, name in enumerate(each.shape) if name in rows), None) if each else None
        for each in subject.inputs
    ]

    def taken(arrays: Sequence[Any], own: Sequence[int | None], places: Any) -> list[Any]:
        return [x if a is None else x.take(places, a) for x, a in zip(arrays, own, strict=True)]

    for number in range(1, len(_DRAWS) + len(_WILD)):
        own = (number - 1) % len(_DRAWS)
        mine, theirs = (_made_up(subject, sizes, weights, n) for n in (own, number))
        both = [
            x if a is None else np.concatenate([x, y], a)
            for x, y, a in zip(mine, theirs, inputs, strict=True)
        ]
        with _unless_refused:
            usual, every = _executed(subject, sizes, mine), np.arange(count)
            for kept in every[::2], every[1::2]:
                places = np.where(np.isin(every, kept), every, every + count)
                beside = _executed(subject, sizes, taken(both, inputs, places))
                verdicts += map(_same, taken(usual, axes, kept), taken(beside, axes, kept))
            moved = _executed(subject, sizes, taken(mine, inputs, every - 1))
            verdicts += map(are_close, taken(usual, axes, every - 1), moved)
    return bool(verdicts) and all(verdicts)


@_as_own_request
def ignores_padding(
    subject: Subject, real: Sizes, bucket: Sizes, cuts: Sequence[Cut], weights: Weights
) -> bool | None:
    """Whether requests get the same in `bucket` as at their own sizes, up to rounding.

    None if the program fails on all that is made up.
    """
    verdicts: list[bool] = []
    for number in range(len(_DRAWS)):
        args = _made_up(subject, real, weights, number, least=1)  # a mask must not hide all
        with _unless_refused:
            alone = _executed(subject, real, args)
            verdicts.append(False)  # if it fails only with the padding
            padded = _executed(subject, bucket, _padded(subject, args, bucket))
            verdicts[-1] = all(map(_agree, alone, padded, cuts))
    return all(verdicts) if verdicts else None


@_as_own_request
def stays_finite(
    subject: Subject, real: Sizes, bucket: Sizes, cuts: Sequence[Cut], weights: Weights
) -> bool:
    """A mask that multiplies or adds does not hide NaN, which only the weights can rule out."""

    def is_finite(outputs: Sequence[HostArray]) -> bool:
        return all(np.isfinite(x).all() for x in outputs if arguments.kind_of(x.dtype) == "f")

    with _unless_refused:
        args = _padded(subject, _made_up(subject, real, weights, _POSITIVE), bucket)
        if not is_finite(list(map(cut_out, _executed(subject, bucket, args), cuts))):
            args = _made_up(subject, bucket, weights, _POSITIVE)
            return not is_finite(_executed(subject, bucket, args))
    return True


def _executed(subject: Subject, sizes: Sizes, args: list[Any]) -> list[HostArray]:
    return list(map(arguments.to_host, subject.execute(sizes, args)))


def _made_up(
    subject: Subject, sizes: Sizes, weights: Weights, number: int, least: int = 0
) -> list[Any]:
    chance, specs = np.random.default_rng(number), subject.specs
    return [
        weights[index] if index in weights else _array(chance, shape, spec.dtype, number, least)
        for index, (spec, shape) in enumerate(zip(specs, subject.shapes(sizes), strict=True))
    ]


def _array(chance: Any, shape: Sequence[int], dtype: DType, number: int, least: int) -> HostArray:
    (low, high), integers = (*_DRAWS, *_WILD)[number]
    if arguments.kind_of(dtype) not in "fc":
        return np.asarray(chance.integers(*integers, shape).clip(least)).astype(dtype)
    with np.errstate(over="ignore"):
        drawn = chance.uniform(low, high, shape) if low < high else np.full(shape, np.nan)
        return np.asarray(drawn).astype(dtype)


def _padded(subject: Subject, args: Sequence[Any], bucket: Sizes) -> list[Any]:
    def grown(arg: Any, declared: Padded, shape: Sequence[int]) -> HostArray:
        whole = np.full(shape, declared.fill, arg.dtype)
        whole[tuple(map(slice, arg.shape))] = arg
        return whole

    each = zip(args, subject.inputs, subject.shapes(bucket), strict=True)
    return [grown(arg, declared, shape) if declared else arg for arg, declared, shape in each]


def _agree(alone: HostArray, padded: HostArray, cut: Cut) -> bool:
    if not alone.ndim == padded.ndim == len(cut):
        return False
    # An engine's state has the other slots too, even for a row alone.
    own = tuple(part if type(part) is slice else slice(None) for part in cut)
    return are_close(alone[own], cut_out(padded, cut))


def _same(first: HostArray, second: HostArray) -> bool:
    return np.array_equal(first, second, equal_nan=arguments.kind_of(first.dtype) in "fc")


def are_close(first: HostArray, second: HostArray) -> bool:
    """Whether they are equal up to rounding."""
    if arguments.kind_of(first.dtype) not in "fc" or first.shape != second.shape:
        return _same(first, second)
    tolerance = 1e-4 if first.dtype.itemsize >= 4 else 3e-2
    first, second = first.astype(complex), second.astype(complex)
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, tolerance, tolerance * scale, equal_nan=True)
