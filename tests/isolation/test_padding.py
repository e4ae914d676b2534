"""Buckets give what a function gives alone, or refuse it with its line."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import ifrt_py as ifrt
import ifrt_xla
from ifrt_py import serving
from ifrt_py.serving import Padded
from onnx_models import program

X, INTS = Padded(["batch", "n", 2], np.float32), Padded(["batch", "n"], np.int32)
MASK, LENGTHS = Padded(["batch", "n"], bool), Padded(["batch"], np.int32)
SIZES = {"batch": [2], "n": [4, 8]}
REFUSAL = r"cannot be cut out.*test_padding.py:\d+.*where\(mask, x, 0\)"
KERNEL = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 2, 2)


@pytest.fixture(scope="module")
def client():
    with ifrt.get_client("cpu") as client:
        yield client


def buckets(client, fn, *examples, **settings):
    return serving.Buckets(client, fn, *examples, **{"sizes": SIZES, "on_demand": True, **settings})


def floats(rows, n):
    return np.random.default_rng(n).uniform(-3, -1, (rows, n, 2)).astype(np.float32)


def assert_as_alone(served, fn, *args):
    got, expected = map(jax.tree.leaves, (served(*args), jax.jit(fn)(*args)))
    for own, alone in zip(got, expected, strict=True):
        np.testing.assert_allclose(own, alone, 1e-5, 1e-6, strict=True)


def convolved(x, stride=1, padding="SAME"):
    numbers = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x, KERNEL, [stride], padding, dimension_numbers=numbers)


def recurrence(x, mask=None):
    def step(h, inputs):
        new = jnp.tanh(h + inputs[0] + 1)
        new = new if mask is None else jnp.where(inputs[1][:, None], new, h)
        return new, new

    along = (x.swapaxes(0, 1), None if mask is None else mask.T)
    last, every = lax.scan(step, jnp.zeros_like(x[:, 0]), along)
    return last, every.swapaxes(0, 1)


def attention(x, hide):
    return jax.nn.softmax(hide(x @ x.swapaxes(1, 2))) @ (x + 1)


def layers(x, count, layer):
    return lax.fori_loop(0, count, lambda _, x: layer(x), x)


def sinusoids(n):
    return np.sin(np.arange(n)[:, None] * [1.0, 0.1]).astype(np.float32)


UNMASKED = {
    "mean": lambda x: x.mean(1),
    "variance": lambda x: x.var(1),
    "softmax": lambda x: jax.nn.softmax(x, 1),
    "max": lambda x: x.max(1),
    "min": lambda x: x.min(1),
    "a maximum with a mild mask": lambda x: jnp.where(x != 0, x, -1e4).max(1),
    "a minimum with a mild mask": lambda x: jnp.where(x != 0, x, 1e4).min(1),
    "argmax": lambda x: x.argmax(1),
    "product": lambda x: x.prod(1),
    "all": lambda x: (x != 0).all(1),
    "sum after a bias": lambda x: (x + 1).sum(1),
    "sum of exponentials": lambda x: jnp.exp(x).sum(1),
    "sort": lambda x: jnp.sort(x, 1),
    "median": lambda x: jnp.median(x, 1),
    "top k": lambda x: lax.top_k(x[..., 0], 2)[0],
    "pooling": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 1), (1, 1, 1), "SAME"),
    "the size": lambda x: x / x.shape[1],
    "a scan's last carry": lambda x: recurrence(x)[0],
    "a backward sum": lambda x: lax.cumsum(x + 1, 1, reverse=True),
    "two convolutions": lambda x: convolved(convolved(x)),
    "attention": lambda x: attention(x, lambda scores: scores),
    "fft": lambda x: jnp.fft.fft(x, axis=1).real,
    "a ramp": lambda x: x * jnp.linspace(0, 1, x.shape[1])[:, None],
    "a mean of rows": lambda x: x - x.mean(0),
    "a rare value": lambda x: jnp.where(x[:, 0] == 12345, x.mean(1), x[:, 0]),
    "a rare branch": lambda x: lax.cond(x[0, 0, 0] > 1e9, lambda: x[:, -1], lambda: x[:, 0]),
    "an index array": lambda x: x[jnp.arange(len(x)), jnp.full(len(x), -1)],
    "an index from the data": lambda x: x[0, x[0, 0, 0].astype(int)],
    "what spreads slowly": lambda x: layers(x, 20, convolved)[:, 0],
    "a place in a flat array": lambda x: x.reshape(len(x), -1)[:, x.shape[1] % 2],
    "a square that overflows": lambda x: jnp.square(x.astype("i1")).max(1),
    "a count of turns": lambda x: layers(x, x.shape[1], jnp.tanh),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", UNMASKED)
def test_a_function_that_takes_the_padding_in_is_refused(client, name):
    with pytest.raises(ifrt.InvalidArgumentError, match=REFUSAL):
        buckets(client, UNMASKED[name], X)


HARMLESS = {
    "sum": lambda x: x.sum(1),
    "norm": lambda x: x / jnp.linalg.norm(x, axis=1, keepdims=True),
    "peak": lambda x: x / jnp.abs(x).max(1, keepdims=True),
    "cumulative": lambda x: (jnp.cumsum(x + 1, 1), lax.cummax(x, 1)),
    "a scan's outputs": lambda x: recurrence(x)[1],
    "one convolution": convolved,
    "causal convolutions": lambda x: layers(x, 9, lambda x: convolved(x + 1, 1, [(2, 0)])),
    "a strided convolution": lambda x: convolved(x, 2, [(1, 1)]),
    "positions from NumPy": lambda x: x + sinusoids(x.shape[1]),
    "narrow positions": lambda x: (
        x + sinusoids(x.shape[1]).repeat(9, 1).astype(jnp.bfloat16)[:, :2]
    ),
    "causal attention": lambda x: attention(
        x, lambda s: jnp.where(jnp.tri(x.shape[1], dtype=bool), s, -jnp.inf)
    ),
    "row by row": lambda x: lax.map(lambda row: row.sum(0), x),
    "linear algebra": lambda x: jnp.linalg.inv(x[..., None] * x[..., None, :] + jnp.eye(2)),
    "a callback": lambda x: jax.pure_callback(np.negative, x, x),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", HARMLESS)
def test_a_function_that_zeros_cannot_change_needs_no_mask(client, name):
    served = buckets(client, HARMLESS[name], X, sizes={"batch": [2], "n": [8]})
    for shape in (1, 1), (2, 5):
        assert_as_alone(served, HARMLESS[name], floats(*shape))


MASKED = {
    "mean": lambda x, m: ((x + 1) * m[..., None]).sum(1) / m.sum(1, keepdims=True),
    "mean with where": lambda x, m: x.mean(1, where=m[..., None]),
    "max": lambda x, m: jnp.where(m[..., None], x, -jnp.inf).max(1),
    "argmax": lambda x, m: jnp.where(m[..., None], x, -1e30).argmax(1),
    "softmax": lambda x, m: jax.nn.softmax(x, 1, where=m[..., None]),
    "added": lambda x, m: attention(x, lambda s: s + (1 - m[:, None]) * -1e4),
    "mild": lambda x, m: attention(x, lambda s: jnp.where(m[:, None], s, -1e4)),
    "lowest": lambda x, m: attention(x, lambda s: jnp.where(m[:, None], s, jnp.finfo("f").min)),
    "JAX's attention": lambda x, m: jax.nn.dot_product_attention(
        *[x[:, :, None] + 1] * 3, mask=m[:, None, None]
    ),
    "in a loop": lambda x, m: layers(
        x, 9, lambda x: attention(x, lambda s: jnp.where(m[:, None], s, -1e9)) / 2
    ),
    "a scan's last carry": lambda x, m: recurrence(x, m)[0],
    "convolutions": lambda x, m: convolved(convolved(x) * m[..., None]),
    "a histogram": lambda x, m: jnp.zeros(4).at[-x[..., 0].astype(int)].add(m * 1.0),
    "the last real one": lambda x, m: x[jnp.arange(len(x)), m.sum(1) - 1],
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", MASKED)
def test_a_mask_hides_the_padding(client, name):
    served = buckets(client, MASKED[name], X, MASK, sizes={"batch": [2], "n": [8]})
    for rows, n in (1, 1), (2, 5):
        assert_as_alone(served, MASKED[name], floats(rows, n), np.ones((rows, n), bool))


def test_a_mask_that_points_into_the_padding_is_refused(client):
    served = buckets(client, MASKED["the last real one"], X, MASK)
    with pytest.raises(ifrt.InvalidArgumentError, match=r"argument 1 \(m\).*not 0 all the way"):
        served(floats(1, 3), np.zeros((1, 3), bool))


@pytest.mark.parametrize(
    ("fn", "good", "bad"),
    [
        (
            lambda x, k: jnp.where(jnp.arange(x.shape[1]) < k[:, None], x[..., 0] + 1, 0).sum(1),
            0,
            4,
        ),
        (lambda x, k: x[jnp.arange(len(x)), k - 1], 3, 0),
        (lambda x, k: x[jnp.arange(len(x)), k], 2, -1),
    ],
)
def test_a_length_or_an_index_must_lie_inside_the_request(client, fn, good, bad):
    served = buckets(client, fn, X, LENGTHS)
    assert_as_alone(served, fn, floats(2, 3), np.int32([1, good]))
    with serving.Queue(served) as queue:
        for lengths in np.int32([1, bad]), jnp.int32([1, bad]):
            with pytest.raises(ifrt.InvalidArgumentError, match=r"\(k\) points into n"):
                queue.submit([floats(2, 3), lengths]).result(60)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, k, j: jnp.where(k[0] > 0, x[0, k[0] - 2], 0),
        lambda x, k, j: x[0, k[0] - j[0]],
        lambda x, k, j: jnp.where(j[0] == 1, x[0].mean(0), x[0, k[0] - 1]),
    ],
)
def test_every_length_is_tried_with_each_other(client, fn):
    with pytest.raises(ifrt.InvalidArgumentError, match=REFUSAL):
        buckets(client, fn, X, LENGTHS, LENGTHS)


def test_indices_along_the_padded_axis_must_lie_inside_the_request(client):
    def fn(x, order):
        return x[0, order[0]]

    served = buckets(client, fn, X, INTS)
    assert_as_alone(served, fn, floats(2, 3), np.int32([[0, 2, 1]] * 2))
    with pytest.raises(ifrt.InvalidArgumentError, match="from 0 to 2"):
        served(floats(2, 3), np.int32([[0, 3, 1]] * 2))


@pytest.mark.parametrize("kind", ["added", "lowest"])
def test_a_mask_may_not_hide_a_whole_row_of_scores(client, kind):
    def causal(x, m):
        return attention(x, lambda s: jnp.where(jnp.tri(m.shape[1]) * m[:, None], s, -1e9))

    x, late, never = floats(1, 3), np.array([[0, 1, 1]], bool), np.zeros((1, 3), bool)
    both_ways = buckets(client, MASKED[kind], X, MASK)
    assert_as_alone(both_ways, MASKED[kind], x, late)
    with pytest.raises(ifrt.InvalidArgumentError, match=r"\(m\) hides all of n"):
        both_ways(x, never)
    with pytest.raises(ifrt.InvalidArgumentError, match=r"\(m\) hides the start of n"):
        buckets(client, causal, X, MASK)(x, late)


def test_one_length_may_stand_for_all_rows(client):
    def fn(x, k):
        return x[:, k - 1]

    served = buckets(client, fn, X, np.int32(1))
    assert_as_alone(served, fn, floats(2, 3), np.int32(3))
    with pytest.raises(ifrt.InvalidArgumentError, match=r"\(k\) points into n"):
        served(floats(2, 3), np.int32(0))


@pytest.mark.parametrize(
    ("step", "right", "refused"),
    [
        ("k = Div(n, twelve)", (3, 13), 10),
        ("is = Equal(n, twelve) k = Cast<to = 7>(is)", (3, 13), 12),
    ],
)
def test_an_onnx_model_that_rounds_or_compares_its_size_is_tried_at_each(step, right, refused):
    model = program(f"""f (float[n] x) => (float[n] y) <int64 twelve = {{12}}>
        {{ n = Size(x) {step} more = Cast<to = 1>(k) y = Add(x, more) }}""")
    client = ifrt.get_client("onnxruntime")
    served, alone = serving.Buckets(client, model, sizes={"n": [8, 16]}), client.compile(model)
    for x in (np.ones(n, "f4") for n in right):
        np.testing.assert_array_equal(served(x), alone(x))
    with pytest.raises(ifrt.InvalidArgumentError, match=f"for .*'n': {refused}"):
        served(np.ones(refused, "f4"))


def looked_up(table, ids):
    return table[ids].sum(1)


TABLE, IDS = np.float32([[0, 0], [2, 3], [4, 5], [6, 7]]), np.int32([[1, 3, 2]])


def test_weights_that_hide_the_padding_are_checked_whenever_they_change(client):
    unbound = buckets(client, looked_up, TABLE + 1, INTS)
    assert_as_alone(unbound, looked_up, TABLE, IDS)
    bound = unbound.bind(TABLE)
    with serving.Queue(bound) as queue:
        for change in unbound.bind, bound.rebind, queue.swap_weights, lambda t: unbound(t, IDS):
            with pytest.raises(ifrt.InvalidArgumentError, match=REFUSAL):
                change(TABLE + 1)
        assert queue.submit([IDS]).result(60)[0].tolist() == [[12, 15]]
        queue.swap_weights(2 * TABLE)
        assert queue.submit([IDS]).result(60)[0].tolist() == [[24, 30]]


def test_weights_that_a_function_closes_over_count_too(client):
    assert buckets(client, lambda ids: looked_up(jnp.array(TABLE), ids), INTS)(IDS)[0, 0] == 12
    with pytest.raises(ifrt.InvalidArgumentError, match=REFUSAL):
        buckets(client, lambda ids: looked_up(jnp.array(TABLE + 1), ids), INTS)


def test_a_mask_that_multiplies_does_not_hide_nan(client):
    def fn(table, ids):
        rows = table[ids] / jnp.linalg.norm(table[ids], axis=-1, keepdims=True)
        return (rows * (ids != 0)[..., None]).sum(1)

    unbound = buckets(client, fn, TABLE, INTS)
    np.testing.assert_allclose(unbound.bind(TABLE + 1)(IDS), fn(TABLE + 1, IDS), 1e-6)
    with pytest.raises(ifrt.InvalidArgumentError, match="becomes NaN"):
        unbound.bind(TABLE)
    with pytest.raises(ifrt.ExecutionError, match="NaN, which may come from the padding"):
        unbound(TABLE, IDS)
    with pytest.raises(ifrt.InvalidArgumentError, match="becomes NaN"):
        buckets(client, lambda *args: fn(*args).argmax(1), TABLE, INTS).bind(TABLE)


def test_a_request_that_makes_its_padding_overflow_fails_and_its_own_nan_passes(client):
    def fn(x, m):
        odds = jnp.exp(x[..., 0] - jnp.where(m, x[..., 0], -jnp.inf).max()) * m
        return odds.sum(1)

    served, mask = buckets(client, fn, X, Padded(MASK.shape, "f4")), np.ones((2, 3), "f4")
    assert_as_alone(served, fn, floats(2, 3) * np.nan, mask)
    with pytest.raises(ifrt.ExecutionError, match=r"where\(mask, x, 0\)"):
        served(floats(2, 3) - 120, mask)


def test_nothing_that_acts_or_could_hang_is_executed_on_made_up_data(client):
    def doubled(start):
        return lax.while_loop(lambda s: s < 1000, lambda s: 2 * s, start)

    def total(w, x, m):
        return ((x[..., 0] + w) * m).sum()

    seen, given = [], (np.float32(-99), X, MASK)
    buckets(client, lambda *a: io_callback(seen.append, None, total(*a)), *given).bind(given[0])
    buckets(client, lambda *a: doubled(total(*a)), *given).bind(given[0])
    assert seen == []
    with pytest.raises(ifrt.InvalidArgumentError, match=r"the while at .* would never end"):
        buckets(client, lambda x: lax.map(doubled, x[:, 0, 0]), X)


def test_one_dimension_is_not_tried_only_at_a_small_size_of_another(client):
    centred = buckets(client, lambda x: x - x.mean(0) if x.shape[1] > 4 else x, X)
    np.testing.assert_array_equal(centred(floats(1, 4)), floats(1, 4))
    with pytest.raises(ifrt.InvalidArgumentError, match=REFUSAL):
        centred(floats(1, 8))
    n, m = (Padded([name], "f4") for name in "nm")
    cut = buckets(client, lambda x, y: x[: len(y)].sum(), n, m, sizes={"n": [2, 9], "m": [4, 9]})
    with pytest.raises(ifrt.InvalidArgumentError, match=REFUSAL):
        cut(np.ones(9, "f4"), np.ones(6, "f4"))


def test_an_empty_request_is_tried_like_any(client):
    assert buckets(client, lambda x: jnp.diff(x, axis=1), X)(floats(1, 0)).shape == (1, 0, 2)


def test_an_onnx_window_may_reach_further_than_the_smallest_bucket():
    model = program("""f (float[1,1,n] x) => (float[1,1,n] y) <float[1,1,3] w = {1, 1, 1}>
        { h = Sigmoid(x) y = Conv<dilations = [16], pads = [16, 16]>(h, w) }""")
    served = serving.Buckets(ifrt.get_client("onnxruntime"), model, sizes={"n": [16, 64]})
    with pytest.raises(ifrt.InvalidArgumentError, match="the Conv 'y' takes in the padding"):
        served(np.ones((1, 1, 40), "f4"))


@pytest.mark.parametrize(
    "layer",
    ["Attention<num_heads = 1>(x, w, b{})", "MultiHeadAttention<num_heads = 1>(x, x, x, {})"],
)
@pytest.mark.parametrize("mask", ["mask", "lengths"])
def test_onnx_runtimes_fused_attention_needs_its_mask(layer, mask):
    def bert(last):
        return program(f"""f (int32[batch,n] ids, int32[batch,n] mask) => (float[batch,n,2] y)
            <float[2,2] t = {{1, 2, 4, 3}}, float[4,2] p = {{0, 1, 0, 3, 5, 0, 1, 1}},
             float[2] g = {{1, 2}}, float[2,6] w = {{{"1, 2, 0, " * 3} 3, 1, 1}},
             float[6] b = {{1, 1, 1, 1, 1, 1}}>
            {{ x, lengths = com.microsoft.EmbedLayerNormalization(ids, , t, p, , g, g, mask)
               y = com.microsoft.{layer.format(last)} }}""")

    client, args = ifrt.get_client("onnxruntime"), (np.int32([[1, 0, 1]]), np.int32([[1, 1, 1]]))
    with pytest.raises(ifrt.InvalidArgumentError, match=r"Attention 'y' takes in the padding"):
        serving.Buckets(client, bert(""), sizes={"n": [4]})
    served = serving.Buckets(client, bert(f", {mask}"), sizes={"n": [4]})
    np.testing.assert_allclose(served(*args), client.compile(bert(f", {mask}"))(*args), 1e-5)


@pytest.mark.parametrize(
    ("fn", "right", "refused"),
    [
        (lambda x: x * (2 if x.shape[1] > 6 else 1), (3, 7), 5),
        (lambda x: convolved(convolved(x, 2, [(1, 1)]), 2, [(1, 1)]), (5, 7), 6),
    ],
)
def test_sizes_at_which_it_differs_are_refused_by_themselves(client, fn, right, refused):
    served = buckets(client, fn, X, sizes={"batch": [2], "n": [3, 4, 8]})
    for n in right:
        assert_as_alone(served, fn, floats(2, n))
    with pytest.raises(ifrt.InvalidArgumentError, match=f"for .*'n': {refused}"):
        served(floats(2, refused))


def test_a_callback_is_tried_and_one_with_side_effects_never_gets_padding(client):
    def centred(x):
        return jax.pure_callback(lambda x: x - np.mean(x, 1, keepdims=True), x, x)

    with pytest.raises(ifrt.InvalidArgumentError, match=r"pure_callback at .*cannot be seen into"):
        buckets(client, centred, X)
    seen = []
    with pytest.raises(ifrt.InvalidArgumentError, match=r"io_callback at .*has side effects"):
        buckets(client, lambda x: io_callback(seen.append, None, x) or x, X)
    assert seen == []


def test_a_trial_donates_no_example(client):
    def fn(state, x):
        return state + 1, jax.pure_callback(np.negative, x, x)

    served = buckets(client, fn, state := jnp.ones(3), X, donate_argnums=0)
    assert served(state, floats(1, 3))[0].tolist() == [2, 2, 2]


def test_the_line_is_the_users_under_instrument_too(client):
    with ifrt_xla.instrument(client), pytest.raises(ifrt.InvalidArgumentError, match=REFUSAL):
        buckets(client, lambda x: jnp.mean(x.astype("f2"), 1), X)


def test_the_keyword_skips_the_check(client):
    served = buckets(client, lambda x: (x.max(1), x[:, ::2]), X, unchecked=True)
    peak, strided = served(-floats(1, 3))
    assert (peak == -floats(1, 3).min(1)).all() and (strided == -floats(1, 3)[:, ::2]).all()
    assert (served(floats(1, 3))[0] == 0).all()


def test_an_onnx_recurrence_needs_its_lengths_to_run_backwards():
    def recurrence(lengths):
        return program(f"""f (float[n,batch,1] x, int32[batch] k) => (float[2,batch,1] last)
            <float[2,1,1] w = {{1, 2}}, float[2,2] b = {{1, 1, 1, 1}}>
            {{ all, last = RNN<hidden_size = 1, direction = "bidirectional">
                (x, w, w, b{lengths}) }}""")

    client, args = ifrt.get_client("onnxruntime"), (floats(3, 2)[..., :1].copy(), np.int32([3, 1]))
    with pytest.raises(ifrt.InvalidArgumentError, match=r"the RNN 'all' takes in the padding"):
        serving.Buckets(client, recurrence(""), sizes={"n": [8]})
    served = serving.Buckets(client, recurrence(", k"), sizes={"n": [8]})
    np.testing.assert_allclose(served(*args), client.compile(recurrence(", k"))(*args), 1e-6)
