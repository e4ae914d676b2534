"""Which products are found, and that the rest stays XLA's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_py as ifrt
from packed_programs import assert_close, checked, kernels, normal, weight

W, STACK, X = weight(64, 64), weight(3, 64, 64), normal(5, 64)


def scan(stack, x):
    return jax.lax.scan(lambda x, w: (jax.nn.relu(x @ w), x), x, stack)


def nested_loops(w, x):
    def inner(_, x):
        return jax.lax.fori_loop(0, 2, lambda _, x: jnp.tanh(x @ w), x)

    return jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, inner(0, s[1])), (0, x))


def reused_function(stack, x):
    layer = jax.jit(lambda w, x: jax.jit(jnp.matmul)(x, w.T))
    return layer(stack[2], layer(stack[0], x))


@pytest.mark.parametrize(
    "fn, weights, count",
    [
        (lambda w, x: x @ w.T, W, 1),
        (lambda w, x: w @ x.T, W, 1),
        (lambda w, x: w @ x[0], W, 1),
        (lambda w, x: jax.vmap(lambda row: jnp.tanh(w @ row + 1))(x), W, 1),
        (lambda w, x: x @ w.reshape(4, 16, 64).transpose(2, 1, 0).reshape(64, 64), W, 1),
        (lambda w, x: x @ w[None, :, :, None][0, ..., 0], W, 1),
        (lambda w, x: x @ w @ w.T, W, 2),
        (lambda w, x: jax.nn.silu(x @ w[0]) * (x @ w[1]), STACK, 2),
        (lambda w, x: x @ w[:, 1].T, weight(64, 3, 64), 1),
        (lambda w, x: jax.lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: x @ w.T), W, 2),
        (lambda w, x: jax.checkpoint(jnp.matmul)(x, w), W, 1),
        (scan, STACK, 1),
        (nested_loops, W, 1),
        (reused_function, STACK, 2),
    ],
)
def test_a_weight_is_found_and_held_only_packed(client, fn, weights, count):
    packed = checked(client, fn, weights, X)
    assert kernels(packed) == {"product": count}
    (array,) = packed.bound_arrays
    assert all(layout is not None for layout, _ in array.forms)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int32", "int64"])
def test_an_index_into_a_stack_is_clamped_as_xla_clamps_it(client, dtype):
    def pick(stack, x, index):
        return x @ jax.lax.dynamic_index_in_dim(stack, index, keepdims=False)

    packed = checked(client, pick, STACK, X, np.zeros((), dtype))
    assert kernels(packed) == {"product": 1}
    plain = client.compile(packed.program).bind(STACK)
    for index in np.array([1, 2, 100, -1, -100]).astype(dtype):
        assert_close(packed(X, index), plain(X, index))


def changing(w, x):
    return jax.lax.fori_loop(0, 3, lambda _, s: (s[0] * 0.5, s[1] @ s[0]), (w, x))[1]


def swapping(w, x):
    return jax.lax.fori_loop(0, 3, lambda _, s: (s[1], s[0], s[2] @ s[0]), (w, w.T, x))[2]


@pytest.mark.parametrize(
    "fn, weights",
    [
        (lambda w, x: x @ (w * 2), W),
        (lambda w, x: x[:, :32] @ w[::2], weight(64, 256)),
        (lambda w, x: x @ w[1:3], STACK),
        (lambda w, x: x @ jnp.broadcast_to(w, (64, 64)), W[0]),
        (lambda w, x: jnp.einsum("ek,ekn->en", x[:3], w), STACK),
        (lambda w, x: x @ w.astype("float32"), W.astype("int8")),
        (lambda w, x: x @ w.astype("float16").astype("float32"), W),
        (lambda w, x: x.astype("float64") @ w, W.astype("float64")),
        (lambda w, x: x[:0] @ w, W),
        (lambda w, x: x[:, :8] @ w, W[:8, :8]),
        (lambda w, x: jnp.tile(x, 64) @ w, weight(4096, 2)),
        (changing, W),
        (swapping, W),
    ],
)
@pytest.mark.filterwarnings("ignore:.*no weight was packed")
def test_anything_else_is_a_plain_bind(client, fn, weights):
    packed = checked(client, fn, weights, X)
    assert packed.packed == () and isinstance(packed.bound_arrays[0], jax.Array)
    assert packed.fingerprint == client.compile(packed.program).fingerprint


def test_a_weight_with_another_use_is_also_held_as_it_is(client):
    def tied(weights, ids):
        return weights["table"][:, ids].T @ weights["table"].T @ weights["w"], weights["returned"]

    weights = {"returned": W, "table": W, "unused": W, "w": W}
    packed = checked(client, tied, weights, np.arange(4, dtype="i4"))
    assert [spec.path for spec in packed.packed] == ["weights['table']", "weights['w']"]
    assert [len(getattr(array, "forms", "a")) for array in packed.bound_arrays] == [1, 2, 1, 1]


def test_a_value_that_others_need_is_not_lost_in_a_kernel(client):
    def with_insides(w, x):
        scores = (y := x @ w) @ y.T
        weights = jax.nn.softmax(jnp.tile(scores, 4))
        return y, scores, weights, weights @ jnp.tile(jnp.tanh(y), (4, 1))

    assert kernels(checked(client, with_insides, W, X)) == {"product": 1, "rows": 1, "dot": 2}


@pytest.mark.parametrize(
    "before", [lambda y: y, jax.nn.softmax, lambda y: jax.nn.softmax(y @ y.T) @ y]
)
def test_a_result_is_right_for_an_op_that_wants_another_layout(client, before):
    lower = np.tri(16, dtype="f4") / 16 + np.eye(16, dtype="f4")

    def solved(w, x):
        return jax.scipy.linalg.solve_triangular(lower, before(x @ w), lower=True)

    assert checked(client, solved, W, normal(16, 64)).packed


@pytest.mark.parametrize("reduce", [jnp.mean, jnp.max])
def test_attention_whose_weights_are_one_number_for_each_row(client, reduce):
    def attend(w, x, k, v):
        return jnp.broadcast_to(reduce(x @ w @ k.T, -1, keepdims=True), (5, 32)) @ v

    checked(client, attend, W, X, weight(32, 64), weight(32, 16))


@pytest.mark.parametrize("layer, start", [(0, 0), (2, 7), (9, 99)])
def test_attention_reads_slices_of_a_cache_with_no_copy(client, layer, start):
    def attend(w, x, cache, layer, start):
        both = jax.lax.dynamic_slice_in_dim(cache[layer][:, 1:], start, 500, 2)
        return jax.nn.softmax(x @ w @ both[0, 0].T) @ both[1, 1, :, 16:]

    cache = normal(3, 2, 3, 512, 64, scale=0.1)
    packed = checked(client, attend, W, X, cache, np.int32(layer), np.int32(start))
    assert kernels(packed) == {"product": 1, "attention": 1}
    assert packed.memory_stats()["temp_size_in_bytes"] < 500 * 48 * 4


def test_a_mask_hides_a_nan_as_it_does_for_xla(client):
    x = np.where(np.arange(5)[:, None] < 3, X, np.nan)
    checked(client, lambda w, x, mask: (x @ w) * mask, W, x, ~np.isnan(x))


def test_a_composite_is_what_its_body_says(client):
    doubled = jax.lax.composite(lambda x: x * 2, name="stablehlo.tanh")
    checked(client, lambda w, x: doubled(x @ w), W, X)


def test_unused_ops_keep_no_weight_and_the_short_dot_is_found(client):
    text = """func.func @main(%w: tensor<64x64xf32>, %x: tensor<5x64xf32>) -> tensor<5x64xf32> {
      %unused = stablehlo.dot_general %x, %w, contracting_dims = [1] x [1]
        : (tensor<5x64xf32>, tensor<64x64xf32>) -> tensor<5x64xf32>
      %neither = stablehlo.negate %w : tensor<64x64xf32>
      %y = stablehlo.dot %x, %w : (tensor<5x64xf32>, tensor<64x64xf32>) -> tensor<5x64xf32>
      return %y : tensor<5x64xf32> }"""
    packed = client.compile(ifrt.Program.from_stablehlo(text)).bind(W, pack=True)
    assert len(packed.bound_arrays[0].forms) == 1
    assert_close(packed(X), X @ W)


def test_a_chain_too_long_for_one_kernel_is_still_right(client):
    def chain(w, x):
        y = x @ w
        for index in range(60):
            y = jnp.tanh(y + x[index % 5]) * (1 + index / 100)
        return y

    assert kernels(checked(client, chain, W, X * 0.1 + 2)) == {"product": 1}


@pytest.mark.parametrize("causal", [False, True])
def test_jaxs_own_attention_with_grouped_heads(client, causal):
    def attend(w, x):
        q, k, v = ((x @ each).reshape(2, 9, -1, 16) for each in w)
        return jax.nn.dot_product_attention(q, k, v, is_causal=causal)

    weights = weight(64, 128), weight(64, 64), weight(64, 64, seed=2)
    assert kernels(checked(client, attend, weights, normal(2, 9, 64))) == {
        "product": 3,
        "attention": 1,
    }


def test_a_flax_block(client):
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    rngs = nnx.Rngs(0)
    block = nnx.Sequential(
        nnx.LayerNorm(64, rngs=rngs),
        nnx.MultiHeadAttention(2, 64, decode=False, rngs=rngs),
        nnx.RMSNorm(64, rngs=rngs),
        nnx.Linear(64, 128, rngs=rngs),
        nnx.gelu,
    )
    graph, state = nnx.split(block)
    packed = checked(client, lambda s, x: nnx.merge(graph, s)(x), state, normal(2, 9, 64))
    assert kernels(packed) == {"product": 5, "attention": 1, "rows": 2}


def test_an_equinox_model(client):
    eqx = pytest.importorskip("equinox", exc_type=(ImportError, AttributeError))
    arrays, rest = eqx.partition(eqx.nn.MLP(64, 3, 128, 2, key=jax.random.key(0)), eqx.is_array)
    packed = checked(client, lambda a, x: jax.vmap(eqx.combine(a, rest))(x), arrays, X)
    assert kernels(packed) == {"product": 2, "dot": 1}


def test_programs_from_text_and_from_an_export_are_packed_alike(client):
    def layer(w, x):
        return jax.nn.gelu(x @ w, approximate=False)

    exported = jax.export.export(jax.jit(layer))(W, X).serialize()
    text = ifrt.Program.from_jax(layer, W, X).text
    for program in ifrt.Program.from_exported(exported), ifrt.Program.from_stablehlo(text):
        packed = client.compile(program).bind(W, pack=True)
        assert kernels(packed) == {"product": 1}
        assert_close(packed(X), layer(W, X))


def _in_each_row(cache, new, at):
    return jax.vmap(lambda c, n, i: jax.lax.dynamic_update_slice(c, n, (i, 0)))(cache, new, at)


STORES = {
    "a slice": lambda c, new, at: jax.lax.dynamic_update_slice(
        c, new[1:, :, 3:], (at[0], at[1], at[2])
    ),
    "a slice in each row": _in_each_row,
    "rows": lambda c, new, at: c.at[jnp.arange(3), at].set(new[:, 0]),
    "columns": lambda c, new, at: c.at[:, :2, at + jnp.arange(3)].set(new[..., :3], mode="drop"),
    "elements": lambda c, new, at: c.at[jnp.arange(3), at, 5].set(new[:, 0, 0], mode="clip"),
    "a sum, which XLA keeps": lambda c, new, at: c.at[jnp.arange(3), at].add(new[:, 0]),
}


@pytest.mark.parametrize("name", STORES)
def test_an_array_of_bfloat16_is_written_where_it_lies(client, name):
    def store(w, x, cache, new, at):
        return x @ w, STORES[name](cache, new, at)

    cache, new = (normal(3, rows, 64).astype(jnp.bfloat16) for rows in (400, 2))
    exe = client.compile(ifrt.Program.from_jax(store, W, X, cache, new, np.int32([0, 0, 0])))
    packed, kept = exe.bind(W, pack=True), client.put(cache)
    for at in map(np.int32, [(0, 7, 39), (399, 400, -1), (-900, 2**30, 398), (61, 62, 63)]):
        np.testing.assert_array_equal(packed(X, kept, new, at)[1], exe(W, X, cache, new, at)[1])
    np.testing.assert_array_equal(kept, cache)
    assert (packed.memory_stats()["temp_size_in_bytes"] < cache.nbytes) == ("sum" not in name)
