"""Steps from which programs are generated, each in JAX and in ONNX, on float[batch,n,2].

A step is harmless, takes in other rows, or takes in other places along n.
"""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from onnx_models import program

RARE = 4321.0
_WEIGHT = np.float32([[1, 2], [3, -1]])
_CONSTANTS = f"""<float[2,2] w = {{1, 2, 3, -1}}, float one = {{1}}, float zero = {{0}},
    float rare = {{{RARE}}}, int64[1] rows = {{0}}, int64[1] places = {{1}}, int64[1] last = {{-1}},
    int64[1] far = {{-9999999999}}, int64[2] flat = {{-1, 2}}, int64 first = {{0}},
    int64 second = {{1}}>"""

HARMLESS = {
    "affine": (lambda x: x @ _WEIGHT + 1, "$a = MatMul($x, w) $y = Add($a, one)"),
    "tanh": (jnp.tanh, "$y = Tanh($x)"),
    "relu": (jax.nn.relu, "$y = Relu($x)"),
    "softmax of features": (jax.nn.softmax, "$y = Softmax($x)"),
    "flat and back": (
        lambda x: (x.reshape(-1, 2) @ _WEIGHT).reshape(x.shape),
        "$s = Shape($x) $a = Reshape($x, flat) $b = MatMul($a, w) $y = Reshape($b, $s)",
    ),
    "time first": (
        lambda x: (
            jnp.sin(x.swapaxes(0, 1).reshape(-1, 2)).reshape(x.shape[1], -1, 2).swapaxes(0, 1)
        ),
        """$t = Transpose<perm = [1, 0, 2]>($x) $s = Shape($t) $a = Reshape($t, flat) $b = Sin($a)
        $c = Reshape($b, $s) $y = Transpose<perm = [1, 0, 2]>($c)""",
    ),
    "cumulative": (lambda x: x.cumsum(1), "$y = CumSum($x, second)"),
    "less the first": (
        lambda x: x - x[:, :1],
        "$a = Slice($x, rows, places, places) $y = Sub($x, $a)",
    ),
}


def _along(axis):
    name, scalar = ("rows", "first") if axis == 0 else ("places", "second")
    return {
        f"mean of {name}": (
            lambda x: x - x.mean(axis, keepdims=True),
            f"$a = ReduceMean($x, {name}) $y = Sub($x, $a)",
        ),
        f"max of {name}": (
            lambda x: x - x.max(axis, keepdims=True),
            f"$a = ReduceMax($x, {name}) $y = Sub($x, $a)",
        ),
        f"sum of {name}": (
            lambda x: x + x.sum(axis, keepdims=True),
            f"$a = ReduceSum($x, {name}) $y = Add($x, $a)",
        ),
        f"softmax of {name}": (
            lambda x: jax.nn.softmax(x, axis),
            f"$y = Softmax<axis = {axis}>($x)",
        ),
        f"reversed {name}": (
            lambda x: jnp.flip(x, axis),
            f"$y = Slice($x, last, far, {name}, last)",
        ),
        f"backward sum of {name}": (
            lambda x: jax.lax.cumsum(x, axis, reverse=True),
            f"$y = CumSum<reverse = 1>($x, {scalar})",
        ),
        f"count of {name}": (
            lambda x: x / x.shape[axis],
            f"$s = Shape($x) $n = Gather($s, {name}) $f = Cast<to = 1>($n) $y = Div($x, $f)",
        ),
        f"rarely {name}": (
            lambda x: jnp.where(x == RARE, x.min(axis, keepdims=True), x),
            f"$c = Equal($x, rare) $a = ReduceMin($x, {name}) $y = Where($c, $a, $x)",
        ),
    }


MIX_ROWS = {
    **_along(0),
    "zero times a neighbour": (
        lambda x: x + 0 * x[:1],
        "$a = Slice($x, rows, places, rows) $b = Mul($a, zero) $y = Add($x, $b)",
    ),
}
MIX_PLACES = _along(1)
STEPS = {**HARMLESS, **MIX_ROWS, **MIX_PLACES}


def names(*others):
    """A few harmless steps, with up to two of `others` among them."""
    harmless = st.lists(st.sampled_from(sorted(HARMLESS)), min_size=1, max_size=3)
    mixers = st.lists(st.sampled_from(sorted(others)), max_size=2)
    return st.tuples(harmless, mixers).flatmap(lambda own: st.permutations(own[0] + own[1]))


def function(steps):
    def generated(x):
        for name in steps:
            x = STEPS[name][0](x)
        return x

    return generated


def model(steps):
    nodes = [
        STEPS[name][1].replace("$x", f"v{n}").replace("$y", f"v{n + 1}").replace("$", f"t{n}")
        for n, name in enumerate(steps)
    ]
    signature = f"generated (float[batch,n,2] v0) => (float[batch,n,2] v{len(steps)})"
    return program(f"{signature} {_CONSTANTS} {{ {' '.join(nodes)} }}")
