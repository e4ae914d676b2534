"""Elementwise ops of one operand."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import special

from ifrt_py.testing.opinfos.core import (
    BITS,
    COMPLEX,
    EVERY_EDGE,
    EXACT,
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    SIGNED,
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

anywhere = elementwise((-4, 4))
finite = elementwise((-4, 4), extremes=False)
positive = elementwise((0.1, 8))
inside_unit = elementwise((-0.9, 0.9))
any_bits = also(
    elementwise((-120, 120)),
    Large("any_bits", [1025], lambda make, n: (make.any_bits(n),)),
    dtypes=INTEGERS,
)
every_length = also(anywhere, Large("vector", EVERY_EDGE, operands((-4, 4))), dtypes=["float32"])


def and_far(samples: Samples, low: float, high: float) -> Samples:
    """Adds arguments far from zero, where a short polynomial or an inner `exp` goes wrong."""
    return also(samples, Large("far", [1025], operands((low, high))), dtypes=["float32"])


def halves(make: Maker) -> Iterator[Sample | Large]:
    yield from anywhere(make)
    yield Sample("ties", make.of([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5]))


def gamma_arguments(make: Maker) -> Iterator[Sample | Large]:
    yield from elementwise((0.1, 8), extremes=False)(make)
    yield Sample("negative", make.of([-0.25, -1.25, -2.75, np.nan]))


def count_leading_zeros(x: Any) -> Any:
    bits = x.view(f"u{x.itemsize}")
    return 8 * x.itemsize - np.vectorize(lambda n: int(n).bit_length(), otypes=[int])(bits)


def gelu_tanh(x: Any) -> Any:
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


unary_opinfos = [
    OpInfo("abs", lax.abs, np.abs, INEXACT + SIGNED, anywhere),
    OpInfo("acos", lax.acos, np.arccos, FLOATS, inside_unit),
    OpInfo("acosh", lax.acosh, np.arccosh, FLOATS, elementwise((1.1, 8))),
    OpInfo("asin", lax.asin, np.arcsin, FLOATS, inside_unit),
    OpInfo("asinh", lax.asinh, np.arcsinh, FLOATS, anywhere),
    OpInfo("atan", lax.atan, np.arctan, FLOATS, anywhere),
    OpInfo("atanh", lax.atanh, np.arctanh, FLOATS, inside_unit),
    OpInfo("bessel_i0e", lax.bessel_i0e, special.i0e, WIDE_FLOATS, elementwise((-30, 30))),
    OpInfo("bessel_i1e", lax.bessel_i1e, special.i1e, WIDE_FLOATS, elementwise((-30, 30))),
    OpInfo("cbrt", lax.cbrt, np.cbrt, FLOATS, anywhere),
    OpInfo("ceil", lax.ceil, np.ceil, FLOATS, anywhere, EXACT),
    OpInfo("clz", lax.clz, count_leading_zeros, INTEGERS, any_bits),
    OpInfo("conj", jnp.conj, np.conj, COMPLEX, anywhere, EXACT),
    OpInfo("cos", lax.cos, np.cos, INEXACT, and_far(anywhere, -1e4, 1e4)),
    OpInfo("cosh", lax.cosh, np.cosh, FLOATS, anywhere),
    OpInfo("digamma", lax.digamma, special.digamma, WIDE_FLOATS, gamma_arguments),
    OpInfo("erf", lax.erf, special.erf, FLOATS, and_far(anywhere, -100, 100)),
    OpInfo("erf_inv", lax.erf_inv, special.erfinv, FLOATS, inside_unit),
    OpInfo("erfc", lax.erfc, special.erfc, FLOATS, anywhere),
    OpInfo(
        "exp", lax.exp, np.exp, INEXACT, and_far(every_length, -80, 80), quick="large_vector_65537"
    ),
    OpInfo("exp2", lax.exp2, np.exp2, FLOATS, anywhere),
    OpInfo("expm1", lax.expm1, np.expm1, FLOATS, anywhere),
    OpInfo("floor", lax.floor, np.floor, FLOATS, and_far(anywhere, -1e10, 1e10), EXACT),
    OpInfo(
        "gelu",
        lambda x: jax.nn.gelu(x, approximate=False),
        lambda x: x * special.ndtr(x),
        FLOATS,
        finite,
    ),
    OpInfo("gelu_tanh", jax.nn.gelu, gelu_tanh, FLOATS, finite),
    OpInfo("imag", lax.imag, np.imag, COMPLEX, anywhere, EXACT),
    OpInfo("integer_pow", lambda x: lax.integer_pow(x, 3), lambda x: x**3, NUMBERS, anywhere),
    OpInfo("is_finite", lax.is_finite, np.isfinite, FLOATS, anywhere),
    OpInfo("is_inf", jnp.isinf, np.isinf, FLOATS, anywhere),
    OpInfo("is_nan", jnp.isnan, np.isnan, FLOATS, anywhere),
    OpInfo("lgamma", lax.lgamma, special.gammaln, WIDE_FLOATS, gamma_arguments),
    OpInfo("log", lax.log, np.log, INEXACT, and_far(positive, 1, 1e30)),
    OpInfo("log1p", lax.log1p, np.log1p, FLOATS, positive),
    OpInfo("log2", jnp.log2, np.log2, FLOATS, positive),
    OpInfo("logistic", lax.logistic, special.expit, FLOATS, and_far(anywhere, -200, 200)),
    OpInfo("neg", lax.neg, np.negative, INEXACT + SIGNED, anywhere, EXACT),
    OpInfo("not", lax.bitwise_not, np.invert, BITS, any_bits),
    OpInfo(
        "popcnt",
        lax.population_count,
        lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")),
        INTEGERS,
        any_bits,
    ),
    OpInfo("real", lax.real, np.real, COMPLEX, anywhere, EXACT),
    OpInfo("reciprocal", jnp.reciprocal, np.reciprocal, INEXACT, positive),
    OpInfo("relu", jax.nn.relu, lambda x: np.maximum(x, 0), FLOATS, anywhere, EXACT),
    OpInfo(
        "round_away",
        lax.round,
        lambda x: np.sign(x) * np.floor(np.abs(x) + 0.5),
        FLOATS,
        halves,
        EXACT,
    ),
    OpInfo("round_even", jnp.rint, np.rint, FLOATS, halves, EXACT),
    OpInfo("rsqrt", lax.rsqrt, lambda x: 1 / np.sqrt(x), FLOATS, positive),
    OpInfo("sign", lax.sign, np.sign, INEXACT + SIGNED, anywhere),
    OpInfo("signbit", jnp.signbit, np.signbit, FLOATS, anywhere),
    OpInfo("silu", jax.nn.silu, lambda x: x * special.expit(x), FLOATS, finite),
    OpInfo("sin", lax.sin, np.sin, INEXACT, and_far(anywhere, -1e4, 1e4)),
    OpInfo("sinh", lax.sinh, np.sinh, FLOATS, anywhere),
    OpInfo("softplus", jax.nn.softplus, lambda x: np.logaddexp(x, 0), FLOATS, anywhere),
    OpInfo("sqrt", lax.sqrt, np.sqrt, INEXACT, and_far(positive, 1, 1e30)),
    OpInfo("square", lax.square, np.square, NUMBERS, anywhere),
    OpInfo("tan", lax.tan, np.tan, FLOATS, elementwise((-1.3, 1.3))),
    OpInfo("tanh", lax.tanh, np.tanh, INEXACT, and_far(elementwise((-1.2, 1.2)), -100, 100)),
    OpInfo("trunc", jnp.trunc, np.trunc, FLOATS, halves, EXACT),
]
