"""Products, convolutions, factorizations and Fourier transforms."""

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import scipy.linalg
import scipy.signal
from jax import lax

from ifrt_py.testing.opinfos.core import (
    COMPLEX,
    EVERY_EDGE,
    INEXACT,
    MATRICES,
    SOME_EDGES,
    SUMS,
    WIDE_FLOATS,
    Large,
    Maker,
    OpInfo,
    Sample,
    also,
    calls,
)

PRODUCTS = (*INEXACT, "int32")
FACTORED = WIDE_FLOATS + COMPLEX
SIDES = (31, 64, 129)  # Factorizations work in blocks of 32 or 64 columns.
TILES = ((31, 33, 65), (64, 128, 64), (129, 255, 127), (257, 385, 259))


def well_conditioned(make: Maker, *batch: int) -> Any:
    return make.of(make(*batch, 4, 4, low=-1, high=1) + 5 * np.eye(4)[::-1])


def near_identity(make: Maker, side: int) -> Any:
    """A matrix whose condition number and determinant stay small at any size."""
    return make.of(make.terms(side, side, depth=16 * side) + np.eye(side))


def invertible(make: Maker) -> Iterator[Sample | Large]:
    yield Sample("matrix", well_conditioned(make))
    yield Sample("batch", well_conditioned(make, 2))
    yield Large("matrix", SIDES, lambda make, n: (near_identity(make, n)[::-1].copy(),), SUMS)
    yield Large("batch", [257], lambda make, n: (well_conditioned(make, n),))


def positive_definite(make: Maker) -> Iterator[Sample | Large]:
    def gram(a: Any) -> Any:
        return a @ a.conj().mT

    yield Sample("matrix", gram(well_conditioned(make)))
    yield Sample("batch", gram(well_conditioned(make, 2)))
    yield Large("matrix", SIDES, lambda make, n: (gram(near_identity(make, n)),), SUMS)


def triangular_systems(make: Maker) -> Iterator[Sample | Large]:
    a = well_conditioned(make)[::-1].copy()
    yield Sample("lower", a, make(4, 2), lower=True)
    yield Sample("upper_adjoint", a, make(4, 3), lower=False, trans="C")
    yield Sample("unit_diagonal", a, make(4, 1), lower=True, unit_diagonal=True)
    yield Large("upper", SIDES, lambda make, n: (near_identity(make, n), make(n, 33)), SUMS)


def product(make: Maker, left: tuple[int, ...], right: tuple[int, ...], depth: int) -> Any:
    """Two factors whose product sums over `depth` terms."""
    return make(*left, low=-2, high=2), make.terms(*right, depth=depth)


def matrices(make: Maker, m: int, k: int, n: int) -> Any:
    return product(make, (m, k), (k, n), k)


def one_sided(make: Maker, k: int) -> Any:
    """Factors whose sums keep growing, so that a narrow accumulator stalls or overflows."""
    high = 127 if make.is_integer else 1
    return make(3, k, low=0, high=high), make(k, 5, low=0, high=high)


deep_products = (
    Large("depth", EVERY_EDGE, lambda make, k: matrices(make, 3, k, 5)),
    Large("rows", SOME_EDGES, lambda make, m: matrices(make, m, 9, 3)),
    Large("columns", SOME_EDGES, lambda make, n: matrices(make, 3, 9, n)),
    Large("tiles", TILES, matrices),
    Large("one_sided", SOME_EDGES, one_sided),
    Large("batch", SOME_EDGES, lambda make, b: product(make, (b, 2, 3), (b, 3, 2), 3)),
    Large("matrix_vector", MATRICES, lambda make, m, k: product(make, (m, k), (k,), k)),
    Large("vector_matrix", MATRICES, lambda make, k, n: product(make, (k,), (k, n), k)),
    Large("vectors", SOME_EDGES, lambda make, k: product(make, (k,), (k,), k)),
)


def widening_matmul(x: Any, y: Any) -> Any:
    """The program asks for the wide sum, as quantized and mixed-precision models do."""
    return jnp.matmul(x, y, preferred_element_type="int32" if x.dtype == np.int8 else "float32")


def conv2d(
    image: Any,
    filters: Any,
    stride: int = 1,
    pad: int = 0,
    groups: int = 1,
    dilation: int = 1,
    upsample: int = 1,
) -> Any:
    return lax.conv_general_dilated(
        image,
        filters,
        (stride, stride),
        [(pad, pad)] * 2,
        lhs_dilation=(upsample, upsample),
        rhs_dilation=(dilation, dilation),
        feature_group_count=groups,
    )


def spread(maps: Any, step: int) -> Any:
    """`maps` with zeros between its rows and between its columns."""
    result = np.zeros((*maps.shape[:2], *((size - 1) * step + 1 for size in maps.shape[2:])))
    result[..., ::step, ::step] = maps
    return result


def conv2d_reference(
    image: Any,
    filters: Any,
    stride: int = 1,
    pad: int = 0,
    groups: int = 1,
    dilation: int = 1,
    upsample: int = 1,
) -> Any:
    padded = np.pad(spread(image, upsample), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    parts = np.split(padded, groups, 1), np.split(spread(filters, dilation), groups)
    maps = [
        scipy.signal.correlate(features, weights[None], "valid", "direct")
        for features, group in zip(*parts, strict=True)
        for weights in group
    ]
    return np.concatenate(maps, 1)[:, :, ::stride, ::stride]


def layer(
    make: Maker, image: tuple[int, ...], filters: tuple[int, ...], **keywords: int
) -> tuple[Any, ...]:
    return *product(make, image, filters, math.prod(filters[1:])), keywords


large_layers = (
    Large("image", MATRICES, lambda make, h, w: layer(make, (1, 2, h, w), (3, 2, 3, 3), pad=1)),
    Large(
        "channels",
        [(15, 17), (32, 64), (257, 33)],
        lambda make, ins, outs: layer(make, (1, ins, 5, 6), (outs, ins, 3, 3)),
    ),
    Large("pointwise", [(129, 65)], lambda make, i, o: layer(make, (2, i, 5, 7), (o, i, 1, 1))),
    Large(
        "strided",
        [(65, 67)],
        lambda make, h, w: layer(make, (1, 3, h, w), (5, 3, 7, 7), stride=2, pad=3),
    ),
    Large("depthwise", [129], lambda make, c: layer(make, (1, c, 9, 9), (c, 1, 3, 3), groups=c)),
    Large("batch", [257], lambda make, b: layer(make, (b, 2, 4, 4), (3, 2, 3, 3))),
)


def signal(make: Maker, length: int) -> Any:
    return (make.terms(2, length, depth=length),)


tall_matrices = Large("tall", SIDES, lambda make, n: (make.terms(n + 9, n, depth=n),), SUMS)
long_signals = (
    Large("rows", (256, 4096, 131_072), signal),
    Large("odd", (255, 1025), signal),
)


def qr_product(a: Any) -> Any:
    q, r = jnp.linalg.qr(a)  # The factors are unique only up to signs; their product is unique.
    return q @ jnp.triu(r)


linalg_opinfos = [
    OpInfo("cholesky", jnp.linalg.cholesky, np.linalg.cholesky, FACTORED, positive_definite),
    OpInfo(
        "conv2d",
        conv2d,
        conv2d_reference,
        (*WIDE_FLOATS, "bfloat16"),
        calls(
            *large_layers,
            plain=((2, 3, 6, 5), (4, 3, 3, 2)),
            strided=((1, 2, 6, 5), (3, 2, 3, 3), {"stride": 2, "pad": 1}),
            grouped=((2, 4, 5, 5), (6, 2, 2, 2), {"groups": 2}),
            depthwise=((1, 3, 5, 5), (3, 1, 3, 3), {"groups": 3}),
            dilated=((1, 2, 7, 8), (3, 2, 3, 2), {"dilation": 2}),
            upsampled=((1, 2, 3, 4), (3, 2, 3, 3), {"upsample": 2, "pad": 2}),
        ),
        SUMS,
        quick="large_channels_257x33",
    ),
    OpInfo(
        "convolve",
        jnp.convolve,
        np.convolve,
        WIDE_FLOATS,
        calls(
            Large("signal", SOME_EDGES, lambda make, n: product(make, (n,), (33,), 33)),
            Large("filter", [1025], lambda make, k: product(make, (k + 9,), (k,), k)),
            full=((9,), (3,)),
            same=((8,), (3,), {"mode": "same"}),
        ),
        SUMS,
    ),
    OpInfo("det", jnp.linalg.det, np.linalg.det, FACTORED, invertible),
    OpInfo("eigvalsh", jnp.linalg.eigvalsh, np.linalg.eigvalsh, FACTORED, positive_definite),
    OpInfo(
        "einsum",
        lambda x, y, formula: jnp.einsum(formula, x, y),
        lambda x, y, formula: np.einsum(formula, x, y),
        PRODUCTS,
        calls(
            Large(
                "attention",
                [(33, 64), (129, 65)],
                lambda make, n, d: (
                    *product(make, (2, n, 3, d), (2, n + 2, 3, d), d),
                    {"formula": "bqhd,bkhd->bhqk"},
                ),
            ),
            Large(
                "transposed",
                TILES,
                lambda make, m, k, n: (*product(make, (k, m), (n, k), k), {"formula": "km,nk->mn"}),
            ),
            Large(
                "two_sums",
                MATRICES,
                lambda make, i, k: (
                    *product(make, (i, 3, k), (k, 5, i), i * k),
                    {"formula": "ijk,kli->jl"},
                ),
            ),
            attention=((2, 3, 2, 4), (2, 5, 2, 4), {"formula": "bqhd,bkhd->bhqk"}),
            two_sums=((2, 3, 4), (4, 5, 2), {"formula": "ijk,kli->jl"}),
        ),
        SUMS,
    ),
    OpInfo(
        "fft",
        jnp.fft.fft,
        np.fft.fft,
        COMPLEX,
        calls(*long_signals, rows=((2, 8),), odd=((5,),)),
        SUMS,
    ),
    OpInfo(
        "fft2",
        jnp.fft.fft2,
        np.fft.fft2,
        COMPLEX,
        calls(
            Large("matrix", MATRICES, lambda make, m, n: (make.terms(m, n, depth=m * n),)),
            matrix=((4, 4),),
        ),
        SUMS,
    ),
    OpInfo(
        "ifft",
        jnp.fft.ifft,
        np.fft.ifft,
        COMPLEX,
        calls(Large("rows", (256, 4096), lambda make, n: (make(2, n),)), rows=((2, 8),)),
        SUMS,
    ),
    OpInfo("inv", jnp.linalg.inv, np.linalg.inv, FACTORED, invertible),
    OpInfo(
        "irfft",
        jnp.fft.irfft,
        np.fft.irfft,
        COMPLEX,
        calls(Large("rows", (129, 2049), lambda make, n: (make(2, n),)), rows=((2, 5),)),
        SUMS,
    ),
    OpInfo(
        "matmul",
        jnp.matmul,
        np.matmul,
        PRODUCTS,
        also(
            calls(
                *deep_products,
                matrices=((3, 4), (4, 5)),
                batch=((2, 3, 4), (2, 4, 2)),
                matrix_vector=((3, 4), (4,)),
                vectors=((4,), (4,)),
                no_rows=((0, 4), (4, 2)),
                nothing_summed=((2, 0), (0, 3)),
            ),
            Large(
                "past_24_bits",
                [257],
                lambda make, k: (make(3, k, low=0, high=2000), make(k, 5, low=0, high=2000)),
            ),
            dtypes=["int32"],
        ),
        SUMS,
        quick="large_tiles_257x385x259",
    ),
    OpInfo(
        "matmul_widening",
        widening_matmul,
        lambda x, y: x.astype(float) @ y.astype(float),
        ("bfloat16", "float16", "int8"),
        calls(
            Large("tiles", TILES, matrices),
            Large("one_sided", (257, 4097), one_sided),
            matrices=((3, 4), (4, 5)),
        ),
        SUMS,
    ),
    OpInfo(
        "outer",
        jnp.outer,
        np.outer,
        PRODUCTS,
        calls(
            Large("vectors", MATRICES, lambda make, m, n: (make(m), make(n))), vectors=((3,), (4,))
        ),
    ),
    OpInfo(
        "qr",
        qr_product,
        np.copy,
        FACTORED,
        calls(tall_matrices, tall=((5, 3),), wide=((2, 3, 4),)),
        SUMS,
    ),
    OpInfo(
        "rfft",
        jnp.fft.rfft,
        np.fft.rfft,
        WIDE_FLOATS,
        calls(*long_signals, rows=((2, 8),), odd=((7,),)),
        SUMS,
    ),
    OpInfo(
        "solve",
        jnp.linalg.solve,
        np.linalg.solve,
        FACTORED,
        lambda make: [
            Sample("matrix", well_conditioned(make), make(4, 2)),
            Large(
                "matrix",
                SIDES,
                lambda make, n: (near_identity(make, n)[::-1].copy(), make(n, 33)),
                SUMS,
            ),
        ],
    ),
    OpInfo(
        "svdvals",
        jnp.linalg.svdvals,
        np.linalg.svdvals,
        FACTORED,
        calls(tall_matrices, tall=((5, 3),)),
    ),
    OpInfo(
        "trace",
        jnp.trace,
        np.trace,
        (*WIDE_FLOATS, "int32"),
        calls(
            Large("matrix", [257], lambda make, n: (make.terms(n, n, depth=n),)), matrix=((4, 4),)
        ),
    ),
    OpInfo(
        "triangular_solve",
        jax.scipy.linalg.solve_triangular,
        scipy.linalg.solve_triangular,
        FACTORED,
        triangular_systems,
    ),
]
