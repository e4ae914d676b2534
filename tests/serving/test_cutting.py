"""Buckets and batches give what the function gives alone."""

import concurrent.futures
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ifrt_py as ifrt
from ifrt_py import serving
from ifrt_py.serving import Padded

IDS = Padded(["batch", "length"], np.int32)
SIZES = {"batch": [1, 4], "length": [4, 8]}


def ids(rows, length):
    return np.arange(1, rows * length + 1, dtype=np.int32).reshape(rows, length)


def assert_same(got, expected):
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True),
        got,
        expected,
    )


def backwards(x):
    _, sums = jax.lax.scan(lambda total, column: (total + column,) * 2, x[:, 0] * 0, x.T[::-1])
    return sums[::-1].T


FUNCTIONS = {
    "flat": lambda x: x.reshape(-1),
    "flat and back": lambda x: (x.reshape(-1, 1) @ jnp.ones((1, 2), "int32")).reshape(*x.shape, 2),
    "square": lambda x: x[:, :, None] * x[:, None, :],
    "repeated": lambda x: (jnp.repeat(x, 2, axis=1), jnp.tile(x, (1, 2))),
    "strided": lambda x: x[:, ::2],
    "differences": lambda x: jnp.diff(x, axis=1),
    "first few": lambda x: x[:, :6],
    "first": lambda x: x[:, 0],
    "reversed": lambda x: x[::-1, ::-1],
    "with ends": lambda x: jnp.pad(x, ((0, 0), (1, 2)), constant_values=9),
    "next minus this": lambda x: jnp.pad(x[:, 1:], ((0, 0), (0, 1))) - x,
    "to a fixed size": lambda x: jnp.pad(x, ((0, 0), (0, 16)))[:, :16],
    "made from sizes": lambda x: jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape).reshape(-1),
    "a branch on the size": lambda x: x if x.shape[1] < 7 else x[:, :6],
    "backwards": backwards,
    "rolled": lambda x: jnp.roll(x, 2, axis=1),
    "last cleared": lambda x: x.at[:, -1].set(0),
    "aligned right": lambda x: jnp.pad(x, ((0, 0), (16 - x.shape[1], 0))),
    "prefix sums": lambda x: jax.lax.associative_scan(jnp.add, x, axis=1),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", FUNCTIONS)
def test_outputs_are_those_of_the_function_alone(name):
    fn = FUNCTIONS[name]
    buckets = serving.Buckets(ifrt.get_client("reference"), fn, IDS, sizes=SIZES)
    for shape in [(1, 1), (3, 5), (2, 2), (4, 3), (1, 7), (3, 3), (4, 8)]:
        assert_same(buckets(ids(*shape)), jax.jit(fn)(ids(*shape)))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[:, -1] * 2,
        lambda x: x[-1],
        lambda x: x[:, x.shape[1] // 2 :],
        lambda x: x + x[:, ::-1],
        lambda x: jnp.take(x, -1, axis=1),
        lambda x: x[:, np.array([0, -1])],
        lambda x: jax.lax.dynamic_slice_in_dim(x, -2, 2, axis=1),
        lambda x: x.reshape(x.shape[::-1]),
    ],
)
def test_padding_that_cannot_be_cut_out_is_refused_at_the_start(fn):
    with pytest.raises(ifrt.InvalidArgumentError, match=r"cannot be cut out.*test_cutting.py:\d+"):
        serving.Buckets(ifrt.get_client("reference"), fn, IDS, sizes=SIZES, on_demand=True)


def test_a_request_that_is_too_short_for_the_function_is_refused_alone(client):
    buckets = serving.Buckets(client, lambda x: x[:, :3][:, -1], IDS, sizes=SIZES)
    assert buckets(ids(2, 3)).tolist() == [3, 6]
    with pytest.raises(ifrt.InvalidArgumentError, match="cannot be cut out"):
        buckets(ids(2, 2))


def test_usual_outputs_need_no_trace_for_a_request(client):
    traces = []

    def fn(x):
        traces.append(x.shape)
        return x * 2, x[:, 0], jnp.arange(x.shape[1])

    buckets = serving.Buckets(client, fn, IDS, sizes=SIZES)
    traces.clear()
    assert [output.shape for output in buckets(ids(2, 5))] == [(2, 5), (2,), (5,)]
    assert traces == []


STEPS = [
    lambda x: x.T,
    lambda x: x * 2 + 1,
    lambda x: x[:, ::-1],
    lambda x: x[:, ::2],
    lambda x: x[:, 1:],
    lambda x: x[:, :-1],
    lambda x: x[:, :3],
    lambda x: x.reshape(1, -1),
    lambda x: x.reshape(-1, 1),
    lambda x: jnp.concatenate([x, -x], axis=1),
    lambda x: jnp.stack([x, x + 1], axis=-1).reshape(len(x), -1),
    lambda x: jnp.pad(x, ((0, 0), (1, 1)), constant_values=7),
]
SHAPES = st.tuples(st.integers(1, 4), st.integers(1, 8))


@pytest.mark.long
@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(range(len(STEPS))), max_size=3),
    st.lists(SHAPES, min_size=3, max_size=3),
)
def test_any_function_gives_its_own_answer_or_is_refused(steps, shapes):
    def fn(x):
        for step in steps:
            x = STEPS[step](x)
        return x

    def check(answer, shape):
        try:
            got = answer()
        except ifrt.InvalidArgumentError as error:
            assert "cannot be cut out" in str(error) and len(steps) > 1
        else:
            assert_same(got, jax.jit(fn)(ids(*shape)))

    try:
        buckets = serving.Buckets(ifrt.get_client("reference"), fn, IDS, sizes=SIZES)
    except ifrt.InvalidArgumentError as error:
        assert "cannot be cut out" in str(error) and len(steps) > 1
        return
    for shape in shapes:
        check(lambda shape=shape: buckets(ids(*shape)), shape)
    try:
        queue = serving.Queue(buckets, batching=serving.Batching())
    except ifrt.InvalidArgumentError as error:
        assert "should have one batch axis" in str(error) and steps
        return
    with queue, queue._admission.lock:  # so that they all wait, and are merged
        tickets = [queue.submit([ids(*shape)]) for shape in shapes]
    for ticket, shape in zip(tickets, shapes, strict=True):
        check(lambda ticket=ticket: ticket.result()[0], shape)


def merged(served, requests):
    with serving.Queue(served, batching=serving.Batching()) as queue, queue._admission.lock:
        tickets = [queue.submit(args) for args in requests]
    return [ticket.result() for ticket in tickets]


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_typed_keys_go_in_and_come_out(impl):
    def fn(keys):
        return jax.vmap(lambda key: jax.random.fold_in(key, 1))(keys)

    client, keys = ifrt.get_client("cpu"), jax.random.split(jax.random.key(0, impl=impl), 4)
    buckets = serving.Buckets(client, fn, Padded(["batch"], keys.dtype), sizes={"batch": [2, 4]})
    answers = [buckets(keys[:3]), buckets(keys)[:3]]
    for served in (buckets, client.compile(ifrt.Program.from_jax(fn, keys))):
        answers.append(
            jnp.concatenate([own for (own,) in merged(served, [[keys[:1]], [keys[1:3]]])])
        )
    for answer in answers:
        assert answer.dtype == keys.dtype and (answer == fn(keys)[:3]).all()
    with pytest.raises(ifrt.InvalidArgumentError, match=f"should be a {impl} key"):
        buckets(jax.random.split(jax.random.key(0, impl="unsafe_rbg")))


def test_the_data_of_one_key_is_not_taken_for_rows(client):
    def fn(x, key):
        return x + jax.random.uniform(key)

    x, keys = np.ones(1, "f4"), list(map(jax.random.key, (1, 2)))
    exe = client.compile(ifrt.Program.from_jax(fn, np.ones(2, "f4"), keys[0]))
    assert_same(merged(exe, [[x, key] for key in keys]), [[fn(x, key)] for key in keys])


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "bool", "int64", "complex64"])
def test_any_dtype_and_any_size_is_taken(any_client, dtype):
    padded = Padded(["batch", "length"], jnp.dtype(dtype))
    buckets = serving.Buckets(any_client, lambda x: x[:, None], padded, sizes=SIZES)
    arrays = [ids(*shape).astype(padded.dtype) for shape in itertools.product([0, 2], [0, 3])]
    with jax.enable_x64(True):
        requests = [[OnlyDlpack(jnp.asarray(array))] for array in arrays]
    for array, args, (output,) in zip(arrays, requests, merged(buckets, requests), strict=True):
        assert_same([output, buckets(*args)], [array[:, None]] * 2)


def test_a_shape_on_demand_is_traced_as_the_first_was(client):
    gain = [1.0]
    with jax.enable_x64(True):
        buckets = serving.Buckets(
            client,
            lambda x: x * jnp.full(1, gain[0]),
            IDS,
            sizes={"batch": [1], "length": [1, 2, 3, 4, 5]},
            on_demand=True,
        )
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(buckets, ids(1, 3)).result().dtype == np.float64
    gain[0] = 2.0
    with pytest.raises(ifrt.FailedPreconditionError, match="no longer computes"):
        buckets(ids(1, 4))
