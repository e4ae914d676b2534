"""The kernels against XLA and against float64, at odd sizes and on each instruction set."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ifrt_py as ifrt
from ifrt_xla import jaxlib_api
from ifrt_xla.packing import attention, calls, rows, weights
from packed_programs import checked, kernels, normal, weight

pytestmark = pytest.mark.usefixtures("each_instruction_set", "any_size")

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0]
ACTIVATIONS = [
    lambda x: x,
    jax.nn.relu,
    jax.nn.relu6,
    jax.nn.leaky_relu,
    jax.nn.silu,
    jax.nn.gelu,
    lambda x: jax.nn.gelu(x, approximate=False),
    lambda x: x * (1 + jax.lax.erf(x * 0.5**0.5)) / 2,
    lambda x: jnp.sqrt(abs(x) + 1) - jnp.square(x),
]


@pytest.fixture(scope="module")
def any_size():
    """Has the kernels take sizes at which they do not pay."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "_pays", lambda panels: True)
        patch.setattr(attention, "LEAST_SIZE", 2)
        patch.setattr(rows, "LEAST_COLUMNS", 2)
        yield


def spoiled(array, seed):
    """With a few NaNs, infinities and zeros, for an odd seed."""
    chance = np.random.default_rng(seed)
    for value in SPECIAL * (seed % 2):
        if chance.random() < 0.5:
            array.flat[chance.integers(array.size)] = value
    return array


@settings(max_examples=25)
@given(
    st.integers(1, 3),
    st.integers(1, 14) | st.integers(90, 110),
    st.integers(1, 40),
    st.integers(1, 150),
    st.sampled_from(ACTIVATIONS),
    st.integers(0, 99),
)
@example(1, 7, 1601, 81, ACTIVATIONS[1], 0)  # deeper than one block
@example(1, 5, 64, 1000, ACTIVATIONS[0], 0)  # rows that are not aligned for the widest vectors
def test_a_product_with_what_follows_it(client, batch, rows, depth, columns, activation, seed):
    def layer(w, x, per_row, residual):
        return activation(x @ w[0] + w[1]) * per_row + residual

    w = spoiled(weight(depth, columns), seed), normal(columns)
    x = spoiled(normal(batch, rows, depth), seed + 2)
    packed = checked(client, layer, w, x, normal(batch, 1, 1), normal(rows, columns))
    assert kernels(packed) == {"product": 1}


@pytest.mark.long
@settings(max_examples=25)
@given(st.permutations("abkl"), st.permutations("klmn"), st.permutations("abmn"), st.data())
def test_a_product_with_its_dimensions_in_any_order(client, left, right, result, data):
    sizes = {name: data.draw(st.sampled_from([1, 2, 3, 7])) for name in "abklmn"}
    left, right, result = map("".join, (left, right, result))
    weight_first, with_bias = data.draw(st.booleans()), data.draw(st.booleans())

    def contract(w, x):
        sides = [(right, w[0]), (left, x)][:: 1 if weight_first else -1]
        y = jnp.einsum(f"{sides[0][0]},{sides[1][0]}->{result}", sides[0][1], sides[1][1])
        return y + w[1] if with_bias else y

    w = weight(*map(sizes.get, right)), normal(sizes[result[-1]])
    assert checked(client, contract, w, normal(*map(sizes.get, left))).packed


OPS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * jnp.tanh(b),
    lambda a, b: a / (1 + b * b),
    jnp.maximum,
    jnp.minimum,
    lambda a, b: a - b.mean(-1, keepdims=True),
    lambda a, b: a - b.max(-1, keepdims=True),
    lambda a, b: a * jax.lax.rsqrt((b * b).mean(-1, keepdims=True) + 1),
    lambda a, b: a + b.mean(0, keepdims=True),
    lambda a, b: a + b.mT.sum(1)[..., None] / 8,
    lambda a, b: a * jnp.tanh(b.transpose(2, 0, 1)).transpose(1, 2, 0),
    lambda a, b: jnp.sin(a) + jax.nn.softmax(b),
]


@pytest.mark.long
@settings(max_examples=40)
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(2, 70)),
    st.lists(
        st.tuples(st.sampled_from(OPS), st.integers(1, 3), st.integers(1, 9)),
        min_size=1,
        max_size=7,
    ),
    st.integers(0, 99),
)
def test_any_graph_of_elementwise_ops_and_reductions(client, shape, steps, seed):
    def graph(w, x, *others):
        values = [*others, x @ w]
        for op, a, b in steps:
            values.append(op(values[-min(a, len(values))], values[-min(b, len(values))]))
        return values[-1] + values[3], values[3 + seed % len(steps)]

    batch, rows, columns = shape
    others = normal(1, 1, columns), normal(batch, rows, 1), spoiled(normal(batch, 1, columns), seed)
    checked(client, graph, weight(5, columns), spoiled(normal(batch, rows, 5), seed), *others)


# Each is finite, or not, only because XLA simplifies it.
SIMPLIFIED = {
    "log of exp": lambda h, x: jnp.log(jnp.exp(h)),
    "log of a root of exp": lambda h, x: jnp.log(jnp.sqrt(jnp.exp(h))),
    "log behind a reshape": lambda h, x: jnp.log(jnp.exp(h).reshape(-1)),
    "log behind what cancels": lambda h, x: jnp.log(-(-jnp.exp(h)) * 1 + 0),  # noqa: B002
    "log behind a fixed choice": lambda h, x: jnp.log(jnp.where(False, x, jnp.exp(h))),
    "log behind a sum of one": lambda h, x: jnp.log(jnp.exp(h)[..., None].sum(-1)),
    "log behind no padding": lambda h, x: jnp.log(jnp.pad(jnp.exp(h), 0).clip(-np.inf)),
    "log in a loop of one round": lambda h, x: jax.lax.fori_loop(
        0, 1, lambda _, value: jnp.log(value), jnp.exp(h)
    ),
    "power of exp": lambda h, x: jnp.exp(h) ** (x / 1000),
    "quotient of exps": lambda h, x: jnp.exp(h) / jnp.exp(x),
    "product of exps": lambda h, x: jnp.exp(h) * jnp.exp(-x),
    "three exps": lambda h, x: jnp.exp(h) * jnp.exp(h) / jnp.exp(x + x),
    "exps before a softmax": lambda h, x: jax.nn.softmax(jnp.exp(h) / jnp.exp(x)),
    "root of a square": lambda h, x: jnp.sqrt((h * 1e20) ** 2) + jnp.sqrt(jnp.square(h * 1e20)),
    "two divisions": lambda h, x: (h * 1e30) / (x * 1e-20) / (x * 1e20),
    "division by a quotient": lambda h, x: (h * 1e30) / ((x * 1e30) / (x * 1e-12)),
    "constant factors": lambda h, x: h * 1e37 * 1e-37 + h * 1e37 / 1e37,
    "a factor on each side": lambda h, x: (h * 1e37) * (x * 1e-37),
    "factors of one shape": lambda h, x: h * (x[0, 0] * 1e35) * (x[0, 1] * 1e-35),
    "constant terms": lambda h, x: h + 1e20 - 1e20,
}


@pytest.mark.parametrize("name", SIMPLIFIED)
def test_what_xla_simplifies_overflows_only_where_it_does_unpacked(client, name):
    w, x = np.eye(16, dtype="f4"), 100 + normal(2, 16)
    assert checked(client, lambda w, x: SIMPLIFIED[name](x @ w, x), w, x).packed


EXTREME_OPS = [
    *(lambda a, b, f=f: f(a) for f in (jnp.exp, jnp.log, jnp.sqrt, jax.lax.rsqrt, jnp.square)),
    *(jnp.multiply, jnp.divide, lambda a, b: -a, lambda a, b: 1 / a, lambda a, b: a**2.5),
    *(lambda a, b, c=c: a * c for c in (1e25, 1e-25, 1)),
    lambda a, b: a / 1e25,
    lambda a, b: a * b[:, :1],
]


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.sampled_from(EXTREME_OPS), *[st.integers(1, 3)] * 2), min_size=2, max_size=5
    )
)
def test_any_formula_at_extreme_values_is_finite_where_it_is_unpacked(client, steps):
    def formula(w, x, y):
        values = [y, x @ w, (x + y) @ w]
        for op, a, b in steps:
            values.append(op(values[-a], values[-b]))
        return values[-1]

    w = np.eye(16, dtype="f4")
    x, y = np.random.default_rng(0).choice(
        np.float32([1e-30, 1e-12, 0.7, 110, 1e12, 1e30]), (2, 8, 16)
    )
    exe = client.compile(ifrt.Program.from_jax(formula, w, x, y))
    plain, packed = (np.asarray(exe.bind(w, pack=pack)(x, y)) for pack in (False, True))
    is_usual = (abs(plain) > 1e-30) & (abs(plain) < 1e37)
    np.testing.assert_allclose(packed[is_usual], plain[is_usual], rtol=1e-3)


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge", "max", "min"])
def test_comparisons_and_extremes_keep_nans_and_signs(client, name):
    def compare(w, x, a, b):
        answer = getattr(jax.lax, name)(a, b)
        return (x @ w) * (jnp.where(answer, 2.0, 3.0) if answer.dtype == bool else answer)

    a, b = np.meshgrid(*[np.array([*SPECIAL, 1, -1], "f4")] * 2)
    w, x = np.ones((1, 7), "f4"), np.ones((7, 1), "f4")
    found, expected = checked(client, compare, w, x, a, b)(x, a, b), compare(w, x, a, b)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize(
    "ours, exact",
    [
        (jnp.exp, np.exp),
        (jnp.tanh, np.tanh),
        (jax.nn.sigmoid, scipy.special.expit),
        (jax.lax.erf, scipy.special.erf),
        (jax.lax.erfc, scipy.special.erfc),
        (jax.lax.rsqrt, lambda x: 1 / np.sqrt(x)),
    ],
    ids=["exp", "tanh", "logistic", "erf", "erfc", "rsqrt"],
)
def test_each_function_is_right_over_the_whole_range(client, ours, exact):
    sizes = np.concatenate([np.geomspace(1e-30, 3e38, 9000), np.linspace(0.001, 110, 30_000)])
    x = np.concatenate([sizes, -sizes, SPECIAL[:4]]).astype("f4")[:, None]
    w = np.ones((1, 1), "f4")
    packed = client.compile(ifrt.Program.from_jax(lambda w, x: ours(x @ w), w, x)).bind(
        w, pack=True
    )
    with np.errstate(all="ignore"):
        expected = exact(x.astype("f8")).astype("f4")
    is_far = (ours is jax.lax.erfc) & (x > 2)  # where the rounding of x * x shows
    found = np.asarray(packed(x))
    np.testing.assert_allclose(found[~is_far], expected[~is_far], rtol=1e-6, atol=3e-38)
    np.testing.assert_allclose(found[is_far], expected[is_far], rtol=5e-6, atol=3e-38)


@pytest.mark.long
@settings(max_examples=40)
@given(
    st.sampled_from([1, 2, 5, 30]),
    st.integers(2, 50),
    st.tuples(*[st.sampled_from([2, 7, 16, 32])] * 2),
    st.tuples(*map(st.permutations, ["bgqhd", "bkhd", "bkhe", "bgqhe"])),
    st.sampled_from(["none", "causal", "padding"]),
    st.sampled_from([jnp.float32, jnp.float16, jnp.bfloat16]),
    st.integers(0, 99),
)
def test_attention_in_any_layout(client, queries, keys, widths, layouts, mask, dtype, seed):
    sizes = dict(zip("bghqkde", (2, 1 + seed % 3, 2, queries, keys, *widths), strict=True))
    q, k, v, out = map("".join, layouts)

    def attend(w, x, query, key, value, lengths):
        key, value = key.astype("f4"), value.astype("f4")
        scores = jnp.einsum(f"{q},{k}->bhgqk", query, key) * 0.25
        if mask == "causal":
            scores = jnp.where(jnp.tri(queries, keys, dtype=bool), scores, -jnp.inf)
        elif mask == "padding":
            scores += jnp.where(jnp.arange(keys) < lengths[:, None], 0, -1e9)[:, None, None, None]
        return x @ w, jnp.einsum(f"bhgqk,{v}->{out}", jax.nn.softmax(scores), value)

    arrays = [
        spoiled(normal(*map(sizes.get, axes), seed=n), seed) for n, axes in enumerate((q, k, v))
    ]
    arrays[1:] = (array.astype(dtype) for array in arrays[1:])
    packed = checked(client, attend, weight(2, 2), normal(1, 2), *arrays, np.array([1, keys], "i4"))
    assert kernels(packed) == {"product": 1, "attention": 1}


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("queries, keys, pitch", [(3, 37, 32), (3, 16, 33), (9, 37, 32)])
def test_attention_reads_a_narrow_cache_where_it_lies(client, dtype, queries, keys, pitch):
    def attend(w, x, cache, layer):
        key, value = (cache[layer, n, :keys, :32].astype("f4") for n in range(2))
        return jax.nn.softmax(x @ w @ key.T) @ value

    cache = normal(3, 2, 41, pitch).astype(dtype)
    packed = checked(client, attend, weight(8, 32), normal(queries, 8), cache, np.int32(1))
    text = jaxlib_api.optimized_hlo(packed._dispatcher.executable.code.loaded)
    (call,) = (line for line in text.splitlines() if "ifrt_packed_attention" in line)
    assert call.count(f"f16[3,2,41,{pitch}]") == 2


@pytest.mark.parametrize("queries", [3, 9])
def test_attention_does_not_depend_on_how_many_keys_are_masked(client, queries):
    """A longer neighbour adds such keys, and int8 would make much of a last bit."""

    def attend(w, x, cache):
        scores = jnp.where(jnp.arange(cache.shape[1]) < 123, x @ w @ cache[0].T, -jnp.inf)
        return jax.nn.softmax(scores) @ cache[1]

    w, x, cache = weight(8, 32), normal(queries, 8), normal(2, 256, 32)
    first, *others = (
        checked(client, attend, w, x, cache[:, :n])(x, cache[:, :n]) for n in (123, 136, 144, 256)
    )
    np.testing.assert_array_equal(others, [first] * 3)


def test_a_rows_result_does_not_depend_on_the_rows_beside_it(client):
    w, x = weight(800, 70), normal(101, 800)

    def layer(w, x):
        return jax.nn.standardize(jax.nn.gelu(x @ w))

    together = checked(client, layer, w, x)(x)
    np.testing.assert_array_equal(checked(client, layer, w, x[:2])(x[-2:]), together[-2:])


@pytest.mark.parametrize(
    "sizes, steps, strides",
    [
        ("3, 16, 1, 1", "1, 0, 0, 0, 0", "16, 1, 0"),
        ("2, 16, 1, 1", "1, 0, 0, 0, 0", "17, 1, 0"),
        ("2, 16, 1, 1", "1, 0, 0, 0, 0", "-16, 1, 0"),
        ("2, 16, 1, 1", "1, 0, 1, 0, 0", "16, 1, 0"),
        ("2, 16, 1, 1", "1, 64, 0, 0, 0", "16, 1, 0"),
        ("2, 16, 1, 1", "0, 0, 0, 0, 0", "16, 1, 0"),
        ("2, 16, 1, 1", "3, 0, 0, 0, 0", "16, 1, 0"),
        ("2, 16, 1, 1", "1, 0, 0, 0, 0, 99, 1, 0, 0, 0", "16, 1, 0"),
        ("2, 16", "1, 0, 0, 0, 0", "16, 1, 0"),
    ],
)
def test_a_module_that_calls_a_kernel_wrongly_gets_an_error(client, sizes, steps, strides):
    def run(sizes, steps, strides):
        text = f"""func.func @main(%x: tensor<2x16xf32>) -> tensor<2x16xf32> {{
          %y = stablehlo.custom_call @ifrt_packed_rows_{calls.instruction_set()}(%x) {{
            api_version = 4 : i32, backend_config = {{sizes = array<i64: {sizes}>,
            steps = array<i64: {steps}>, strides = array<i64: {strides}, 0, 0, 0>}}
          }} : (tensor<2x16xf32>) -> tensor<2x16xf32>
          return %y : tensor<2x16xf32> }}"""
        return client.compile(ifrt.Program.from_stablehlo(text)).execute([normal(2, 16)]).wait()[0]

    np.testing.assert_array_equal(run("2, 16, 1, 1", "1, 0, 0, 0, 0", "16, 1, 0"), normal(2, 16))
    with pytest.raises(ifrt.ExecutionError, match="do not fit"):
        run(sizes, steps, strides)
