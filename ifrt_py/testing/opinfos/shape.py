"""Ops that move elements and change none."""

from collections.abc import Callable
from typing import Any

import attrs
import jax.numpy as jnp
import numpy as np
from jax import lax

from ifrt_py.testing.opinfos.core import (
    EACH_WIDTH,
    EVERY_EDGE,
    EXACT,
    MATRICES,
    PAST_16_BITS,
    SOME_EDGES,
    Large,
    OpInfo,
    calls,
)


def as_in_numpy(name: str, *large: Large, **samples: tuple[Any, ...]) -> OpInfo:
    return moves(name, getattr(jnp, name), getattr(np, name), *large, **samples)


def moves(
    name: str,
    op: Callable[..., Any],
    reference: Callable[..., Any],
    *large: Large,
    **samples: tuple[Any, ...],
) -> OpInfo:
    return OpInfo(name, op, reference, EACH_WIDTH, calls(*large, **samples), EXACT)


def matrix(**keywords: Any) -> Large:
    """The op on large matrices, one of which has rows too long for a 16-bit stride."""
    sizes = (*MATRICES[:-1], (3, PAST_16_BITS), MATRICES[-1])
    return Large("matrix", sizes, lambda make, m, n: (make(m, n, low=-99, high=99), keywords))


def pad_between(x: Any, value: Any, cut: int) -> Any:
    spread = np.full(2 * len(x) - 1, value)
    spread[::2] = x
    return spread[cut:]


def take_slice(x: Any, key: Any) -> Any:
    return x[key]


shape_opinfos = [
    as_in_numpy(
        "broadcast_to",
        Large("column", MATRICES, lambda make, m, n: (make(m, 1), {"shape": (2, m, n)})),
        Large("row", MATRICES, lambda make, m, n: (make(n), {"shape": (m, n)})),
        column=((3, 1), {"shape": (2, 3, 4)}),
        scalar=((), {"shape": (2, 2)}),
        empty=((1, 2), {"shape": (0, 2)}),
    ),
    moves(
        "concatenate",
        lambda *parts, axis: jnp.concatenate(parts, axis),
        lambda *parts, axis: np.concatenate(parts, axis),
        Large(
            "columns",
            SOME_EDGES,
            lambda make, n: (make(3, n), make(3, 1), make(3, 33), {"axis": 1}),
        ),
        Large("rows", MATRICES, lambda make, m, n: (make(m, n), make(3, n), {"axis": 0})),
        Large("parts", [33], lambda make, n: (*(make(2, 3) for _ in range(n)), {"axis": 1})),
        columns=((2, 3), (2, 1), (2, 2), {"axis": 1}),
        with_empty=((0, 3), (2, 3), {"axis": 0}),
    ),
    as_in_numpy(
        "diagonal",
        Large("matrix", MATRICES, lambda make, m, n: (make(m, n),)),
        matrix=((4, 5),),
        above=((4, 5), {"offset": 2}),
    ),
    as_in_numpy(
        "expand_dims", matrix(axis=1), middle=((2, 3), {"axis": 1}), scalar=((), {"axis": 0})
    ),
    as_in_numpy(
        "flip", matrix(), rows=((3, 4), {"axis": 0}), every_axis=((2, 3, 2),), empty=((0, 2),)
    ),
    moves(
        "identity",
        lambda x: x,
        np.copy,
        Large("vector", EVERY_EDGE, lambda make, n: (make(n),)),
        matrix=((2, 3),),
        scalar=((),),
        empty=((0,),),
    ),
    as_in_numpy(
        "pad",
        matrix(pad_width=((1, 2), (33, 7))),
        edges=((2, 3), {"pad_width": ((1, 0), (2, 1))}),
        reflect=((4,), {"pad_width": 2, "mode": "reflect"}),
        empty=((0,), {"pad_width": 2}),
    ),
    moves(
        "pad_interior",
        lambda x, value, cut: lax.pad(x, value, [(-cut, 0, 1)]),
        pad_between,
        Large("spread", SOME_EDGES, lambda make, n: (make(n), make(), {"cut": 33})),
        spread=((4,), (), {"cut": 0}),
        negative_edge=((4,), (), {"cut": 3}),
    ),
    as_in_numpy("repeat", matrix(repeats=3, axis=1), columns=((2, 3), {"repeats": 2, "axis": 1})),
    moves(
        "reshape",
        lambda x, to: x.reshape(to),
        lambda x, to: x.reshape(to),
        Large("regroup", MATRICES, lambda make, m, n: (make(m, n), {"to": (n, m)})),
        regroup=((2, 6), {"to": (3, 2, 2)}),
        to_scalar=((1, 1), {"to": ()}),
        empty=((0, 3), {"to": (3, 0)}),
    ),
    as_in_numpy("roll", matrix(shift=17, axis=1), rows=((3, 4), {"shift": 1, "axis": 1})),
    moves(
        "slice",
        take_slice,
        take_slice,
        matrix(key=np.s_[1:, 3:-1]),
        Large("strided", MATRICES, lambda make, m, n: (make(m, n), {"key": np.s_[1::2, 2::3]})),
        Large("end", SOME_EDGES, lambda make, n: (make(n), {"key": np.s_[n - 33 :]})),
        block=((4, 5), {"key": np.s_[1:3, 2:]}),
        strided=((9,), {"key": np.s_[1::3]}),
        backwards=((7,), {"key": np.s_[5:1:-2]}),
        nothing=((4,), {"key": np.s_[2:2]}),
    ),
    as_in_numpy(
        "split",
        matrix(indices_or_sections=(1, 17), axis=1),
        thirds=((2, 6), {"indices_or_sections": 3, "axis": 1}),
    ),
    as_in_numpy(
        "squeeze",
        Large("middle", MATRICES, lambda make, m, n: (make(m, 1, n),)),
        both_ends=((1, 3, 1),),
        to_scalar=((1,),),
    ),
    moves(
        "stack",
        lambda *parts: jnp.stack(parts, -1),
        lambda *parts: np.stack(parts, -1),
        Large("vectors", SOME_EDGES, lambda make, n: (make(n), make(n))),
        vectors=((3,), (3,)),
        scalars=((), (), ()),
    ),
    as_in_numpy("tile", matrix(reps=(2, 2)), matrix=((2, 3), {"reps": (2, 2)})),
    attrs.evolve(
        as_in_numpy(
            "transpose",
            matrix(),
            Large(
                "heads",
                [(33, 64), (129, 65)],
                lambda make, n, d: (make(2, n, 5, d), {"axes": (0, 2, 1, 3)}),
            ),
            Large(
                "six_axes",
                [9],
                lambda make, n: (make(2, 3, n, 2, 5, n), {"axes": (4, 0, 5, 2, 1, 3)}),
            ),
            cycle=((2, 3, 4), {"axes": (1, 2, 0)}),
            matrix=((3, 5),),
            empty=((0, 2),),
        ),
        quick="large_matrix_259x257",
    ),
    as_in_numpy("tril", matrix(), matrix=((4, 3),)),
    as_in_numpy("triu", matrix(k=1), above=((3, 4), {"k": 1})),
]
