"""Elementwise ops of two operands."""

from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import special

from ifrt_py.testing.opinfos.core import (
    ALL,
    BITS,
    EVERY_EDGE,
    EXACT,
    FLOATS,
    INEXACT,
    INTEGERS,
    MATRICES,
    NUMBERS,
    REALS,
    WIDE_FLOATS,
    Large,
    Maker,
    OpInfo,
    Sample,
    Samples,
    also,
    elementwise,
    operands,
)

whole_range = Large("any_bits", [1025], lambda make, n: (make.any_bits(n), make.any_bits(n)))
anywhere = also(elementwise((-4, 4), (-4, 4)), whole_range, dtypes=INTEGERS)
any_bits = also(elementwise((-120, 120), (-120, 120)), whole_range, dtypes=INTEGERS)
# The specification leaves integer division by zero open, so the suite does not ask.
divisions = also(
    elementwise((-100, 100), (1, 9), extremes=False),
    Large("any_bits", [1025], lambda make, n: (make.any_bits(n), make(n, low=1, high=100))),
    dtypes=INTEGERS,
)


def broadcasts(make: Maker) -> Iterator[Sample | Large]:
    yield from anywhere(make)
    yield Sample("broadcast", make(4, 1, 3), make(5, 1))
    yield Large("broadcast", MATRICES, lambda make, m, n: (make(m, 1), make(n)))


def shifts(make: Maker) -> Iterator[Sample | Large]:
    yield from elementwise((-120, 120), (0, 7), extremes=False)(make)
    values = make.extremes()
    yield Sample("last_bit", values, make.of([8 * values.itemsize - 1] * len(values)))
    last_bit = 8 * values.itemsize - 1
    yield Large(
        "any_bits", [1025], lambda make, n: (make.any_bits(n), make(n, low=0, high=last_bit))
    )


def and_long(samples: Samples, call: Callable[..., tuple[Any, ...]]) -> Samples:
    """One large sample is enough for a function that takes hundreds of ops."""
    return also(samples, Large("vector", [1025], call), dtypes=["float32"])


def shift_right_as(kind: str) -> Any:
    def shift(x: Any, amount: Any) -> Any:
        dtype = f"{kind}{x.itemsize}"
        return np.asarray(x.view(dtype) >> amount.view(dtype)).view(x.dtype)

    return shift


binary_opinfos = [
    OpInfo(
        "add",
        jnp.add,
        np.add,
        ALL,
        also(broadcasts, Large("vector", EVERY_EDGE, operands((-4, 4), (-4, 4)))),
        quick="large_broadcast_259x257",
    ),
    OpInfo("and", lax.bitwise_and, np.bitwise_and, BITS, any_bits),
    OpInfo("atan2", lax.atan2, np.arctan2, FLOATS, anywhere),
    OpInfo(
        "complex",
        lax.complex,
        lambda x, y: x + 1j * y,
        WIDE_FLOATS,
        elementwise((-4, 4), (-4, 4), extremes=False),
        EXACT,
    ),
    OpInfo("copysign", jnp.copysign, np.copysign, FLOATS, anywhere, EXACT),
    OpInfo("divide", lax.div, np.divide, INEXACT, elementwise((-4, 4), (0.5, 4))),
    OpInfo("divide_floor", jnp.floor_divide, np.floor_divide, INTEGERS, divisions),
    OpInfo("divide_truncate", lax.div, lambda x, y: (x - np.fmod(x, y)) // y, INTEGERS, divisions),
    OpInfo("eq", lax.eq, np.equal, ALL, anywhere),
    OpInfo("ge", lax.ge, np.greater_equal, REALS, anywhere),
    OpInfo("gt", lax.gt, np.greater, REALS, anywhere),
    OpInfo("hypot", jnp.hypot, np.hypot, WIDE_FLOATS, anywhere),
    OpInfo(
        "igamma",
        lax.igamma,
        special.gammainc,
        WIDE_FLOATS,
        and_long(
            lambda make: [Sample("vector", make(9, low=0.5, high=6), make(9, low=0.1, high=9))],
            operands((0.5, 6), (0.1, 9)),
        ),
    ),
    OpInfo("le", lax.le, np.less_equal, REALS, anywhere),
    OpInfo("logaddexp", jnp.logaddexp, np.logaddexp, WIDE_FLOATS, anywhere),
    OpInfo("lt", lax.lt, np.less, (*REALS, "bool"), anywhere),
    OpInfo("max", lax.max, np.maximum, (*REALS, "bool"), anywhere, EXACT),
    OpInfo("min", lax.min, np.minimum, (*REALS, "bool"), anywhere, EXACT),
    OpInfo("modulo", jnp.mod, np.mod, INTEGERS, divisions),
    OpInfo("multiply", jnp.multiply, np.multiply, ALL, broadcasts),
    OpInfo("ne", lax.ne, np.not_equal, ALL, anywhere),
    OpInfo(
        "nextafter",
        lax.nextafter,
        np.nextafter,
        WIDE_FLOATS,
        elementwise((0.5, 4), (-4, 4), extremes=False),
        EXACT,
        widen=False,
    ),
    OpInfo("or", lax.bitwise_or, np.bitwise_or, BITS, any_bits),
    OpInfo(
        "polygamma",
        lax.polygamma,
        lambda n, x: special.polygamma(n.astype(int), x),
        WIDE_FLOATS,
        and_long(
            lambda make: [Sample("vector", make.of([0, 1, 2, 3]), make(4, low=0.5, high=6))],
            lambda make, n: (make.of(make.indices(n, below=4)), make(n, low=0.5, high=6)),
        ),
    ),
    OpInfo("pow", lax.pow, np.power, FLOATS, elementwise((0.2, 3), (-3, 3))),
    OpInfo(
        "pow_integers", jnp.power, np.power, INTEGERS, elementwise((-3, 3), (0, 4), extremes=False)
    ),
    OpInfo("remainder", lax.rem, np.fmod, REALS, divisions),
    OpInfo("shift_left", lax.shift_left, np.left_shift, INTEGERS, shifts),
    OpInfo(
        "shift_right_arithmetic", lax.shift_right_arithmetic, shift_right_as("i"), INTEGERS, shifts
    ),
    OpInfo("shift_right_logical", lax.shift_right_logical, shift_right_as("u"), INTEGERS, shifts),
    OpInfo("subtract", jnp.subtract, np.subtract, NUMBERS, broadcasts),
    OpInfo("xor", lax.bitwise_xor, np.bitwise_xor, BITS, any_bits),
    OpInfo(
        "zeta",
        lax.zeta,
        special.zeta,
        WIDE_FLOATS,
        and_long(
            lambda make: [Sample("vector", make(9, low=1.5, high=6), make(9, low=0.5, high=6))],
            operands((1.5, 6), (0.5, 6)),
        ),
    ),
]
