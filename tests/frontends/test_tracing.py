"""A program is what its function computes when it is made."""

import collections
import dataclasses
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_py as ifrt
import ifrt_xla

X = np.ones(2, np.float32)


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def run(client, fn, *args):
    return client.compile(ifrt.Program.from_jax(fn, *args))(*args)


def under_scan(layer):
    def body(carry, _):
        return layer(carry), None

    return lambda x: jax.lax.scan(body, x, length=1)[0]


WRAPPERS = {
    "function": lambda layer: layer,
    "partial": functools.partial,
    "jit": jax.jit,
    "jit inside": lambda layer: lambda x, inner=jax.jit(layer): inner(x) + 0,  # noqa: B008
    "checkpoint": jax.checkpoint,
    "scan": under_scan,
    "cond": lambda layer: lambda x: jax.lax.cond(x[0] > 0, layer, jnp.negative, x),
    "while": lambda layer: lambda x: jax.lax.while_loop(lambda v: v[0] < 2, layer, x),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_new_program_has_the_closed_over_values_of_now(client, wrap):
    weights = {"gain": np.float32(10)}
    fn = wrap(lambda x: x * weights["gain"])
    old = client.compile(ifrt.Program.from_jax(fn, X))
    weights["gain"] = np.float32(20)
    assert (run(client, fn, X)[0], old(X)[0]) == (20, 10)


def test_a_method_or_an_unhashable_object_has_its_values_of_now(client):
    @dataclasses.dataclass
    class Model:
        gain: float

        def __call__(self, x):
            return x * self.gain

    model = Model(10)
    for model.gain in (10, 20):
        assert [run(client, fn, X)[0] for fn in (model, model.__call__)] == [model.gain] * 2


def test_making_a_program_has_no_other_function_traced_again():
    traces = []
    other = jax.jit(lambda x: traces.append(1) or x)
    other(X)
    ifrt.Program.from_jax(other, X)
    other(X)
    assert len(traces) == 2  # its own, and the program's


def test_old_weights_go_with_their_program():
    weights = [jnp.ones(2)]

    def fn(x):
        return jax.lax.mul(x, weights[0])

    ifrt.Program.from_jax(fn, X)
    old, weights[0] = weakref.ref(weights[0]), jnp.zeros(2)
    gc.collect()
    assert old() is None


def samplers(nnx):
    class Sampler(nnx.Module):
        def __init__(self):
            self.rngs, self.bias = nnx.Rngs(0), nnx.Param(jnp.zeros(()))

        def __call__(self, logits):
            return jax.random.categorical(self.rngs(), logits + self.bias[...])

    return Sampler


@pytest.mark.parametrize("transform", ["jit", "remat", None])
def test_dropped_nnx_state_is_refused_with_a_remedy_that_works(client, nnx, transform):
    fn = (getattr(nnx, transform) if transform else lambda f: f)(lambda m, x: m(x))
    sampler, logits = samplers(nnx), np.zeros(1000, np.float32)
    with pytest.raises(ifrt.CompileError, match=r"updates m\.rngs.*count.*return the updated"):
        ifrt.Program.from_jax(fn, sampler(), logits)

    exe = client.compile(ifrt.Program.from_jax(lambda m, x: (fn(m, x), m), sampler(), logits))
    ours, theirs = sampler(), sampler()
    for _ in range(3):
        token, ours = exe(ours, logits)
        assert token == theirs(logits)


def test_nnx_state_that_only_passes_through_is_no_update(client, nnx):
    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    call = nnx.jit(lambda m, x: m(x))
    for fn in (
        call,
        nnx.remat(call),
        lambda m, x: nnx.cond(x[0] > 0, call, call, m, x),
        lambda m, x: nnx.vmap(call, in_axes=(None, 0))(m, x[None])[0],
        lambda m, x: nnx.scan(call, in_axes=(None, nnx.Carry), out_axes=nnx.Carry, length=1)(m, x),
        lambda m, x: nnx.fori_loop(0, 1, lambda _, s: (s[0], call(*s)), (m, x))[1],
    ):
        np.testing.assert_allclose(run(client, fn, layer, X), layer(X), rtol=1e-6)


def test_a_dropped_update_of_another_object_is_a_warning(client):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Counter:
        count: jax.Array

    def step(counter, plain):
        counter.count, plain["x"] = counter.count + 1, plain["x"] + 1
        return counter.count * plain["x"]

    with pytest.warns(RuntimeWarning, match=r"updates counter\.count") as caught:
        assert run(client, step, Counter(X), {"x": X})[0] == 4
    assert [warning.filename for warning in caught] == [__file__]


def test_a_jitted_functions_compiler_options_reach_xla_and_are_saved(tmp_path):
    def largest(x, floor):
        return jnp.maximum(x, floor)

    nan, client = np.float32([np.nan]), ifrt.get_client("cpu")
    for fast in (True, False):
        options = {"xla_cpu_enable_fast_min_max": fast}
        jitted = jax.jit(largest, static_argnums=1, compiler_options=options)
        for fn in (functools.partial(jitted, floor=1.0), lambda x, f=jitted: f(x, 1.0)):
            ifrt.Program.from_jax(fn, nan).save(tmp_path / "file")
            exe = client.compile(ifrt.Program.load(tmp_path / "file"))
            np.testing.assert_array_equal(exe(nan), jitted(nan, 1.0))
    assert ifrt.get_client("reference").compile(exe.program)(X[:1]).shape == (1,)
    unknown = jax.jit(jnp.negative, compiler_options={"xla_no_such_option": 1})
    with pytest.raises(ifrt.CompileError, match="xla_no_such_option"):
        client.compile(ifrt.Program.from_jax(unknown, X))


def test_compiler_options_of_a_part_are_refused_and_jax_still_refuses_them():
    inner = jax.jit(jnp.negative, compiler_options={"xla_cpu_enable_fast_min_max": True})
    with pytest.raises(ifrt.CompileError, match=r"only a part.*CompileOptions"):
        ifrt.Program.from_jax(lambda x: inner(x) * 2, X)
    if jax.__version_info__ < (0, 12):  # which takes them
        with pytest.raises(ValueError, match="top-level"):
            jax.jit(lambda x: inner(x))(X)


def test_a_wrapped_function_donates_what_calling_it_would(client):
    step = jax.jit(lambda s, x, n: s * n + x, static_argnums=2, donate_argnums=0)
    state = {"kept": X, "spent": X}
    program = ifrt.Program.from_jax(
        lambda x, s: {"y": step(s["spent"], x + s["kept"], 3)}, X, state
    )
    assert program.donated_inputs == (2,)
    state = client.put(state)
    assert client.compile(program)(X, state)["y"].tolist() == [5, 5]
    assert [array.is_deleted() for array in state.values()] == [False, True]
    assert ifrt.Program.from_jax(functools.partial(step, n=3), X, X).donated_inputs == (0,)
    assert ifrt.Program.from_jax(jax.jit(lambda s: step(s, s, 3)), X).donated_inputs == ()


def test_python_numbers_beside_a_64_bit_array_are_64_bit(client):
    def fn(v, scale, shift):
        return v * scale, shift << 20

    examples = (np.ones(1), 1700000001.5, 2**30)
    exe = client.compile(ifrt.Program.from_jax(fn, *examples))
    with pytest.raises(ifrt.InvalidArgumentError, match="should be float64"):
        exe(*client.put(examples))
    for args in (examples, (*examples[:2], client.put(2**30))):
        assert [np.asarray(output).item() for output in exe(*args)] == [1700000001.5, 2**50]
    assert np.asarray(exe(np.ones(1), np.float32(0.5), np.int32(1))[0]) == 0.5


@pytest.mark.parametrize("value", [2**40 + 5, 1 + 1e-12, np.uint64(2**63), 1e-12j + 1 + 1e-12])
@pytest.mark.parametrize("caller", ["host_callback", "pure_callback"])
def test_a_callback_gets_and_gives_64_bits(value, caller):
    seen = []

    def echo(*args):
        seen.append(np.asarray(args[-1]))
        return args[-1]

    call = ifrt_xla.host_callback if caller == "host_callback" else jax.pure_callback
    sent = np.array([value])
    output = run(ifrt.get_client("cpu"), lambda v: call(echo, v, v), sent)
    for got in (np.asarray(output), *seen):
        np.testing.assert_array_equal(got, sent, strict=True)


def key():
    return jax.random.key(7)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["int64", "uint64", "float64"])
@pytest.mark.parametrize(
    "draw",
    [
        lambda x: jax.random.randint(key(), x.shape, 0, 1000),
        lambda x: jax.random.bernoulli(key(), 0.5, (64,)),
        lambda x: jax.random.gamma(key(), 2.0, x.shape),
        lambda x: jax.lax.map(lambda _: jax.random.normal(key()), x),
        lambda x: jax.random.uniform(jax.random.key(-1), x.shape, "float32"),
        lambda x: jax.random.uniform(jax.random.key(x[0].astype(int) - 1), x.shape, "float32"),
    ],
)
def test_a_64_bit_example_is_refused_if_it_would_change_random_numbers(draw, dtype):
    x, narrow = np.arange(4, dtype=dtype), dtype.replace("64", "32")
    with pytest.raises(ifrt.CompileError, match=rf'example x is {dtype}.*astype\("{narrow}"\)'):
        ifrt.Program.from_jax(draw, x)
    ifrt.Program.from_jax(draw, x.astype(narrow))
    with jax.enable_x64(True):
        ifrt.Program.from_jax(draw, x)


def test_a_64_bit_example_is_taken_if_the_random_numbers_stay():
    def sample(ids, seed):
        logits = jnp.ones((*ids.shape, 9), "float32")
        noise = jax.random.uniform(key(), ids.shape, "float32")
        return jax.random.categorical(jax.random.PRNGKey(seed), logits) + ids, noise

    args = np.arange(4), np.int32(-3)
    with ifrt.get_client("cpu") as client:
        found = client.compile(ifrt.Program.from_jax(sample, *args))(*args)
    jax.tree.map(np.testing.assert_array_equal, found, jax.jit(sample)(*args))


def test_an_export_with_a_class_that_is_not_registered_names_it(tmp_path, python):
    pair = collections.namedtuple("Pair", "low high")
    jax.export.register_namedtuple_serialization(pair, serialized_name="tracing.Pair")
    exported = jax.export.export(jax.jit(lambda x: pair(x, x + 1)))(np.float32(1))
    (tmp_path / "pair.export").write_bytes(exported.serialize())
    ifrt.Program.load(tmp_path / "pair.export").save(tmp_path / "pair.ifrt")
    code = """
        import pytest, ifrt_py as ifrt
        with pytest.raises(ifrt.Error, match="class 'tracing.Pair'.*register_namedtuple"):
            ifrt.Program.load("pair.export")
        print(ifrt.get_client("cpu").load("pair.ifrt")(1.0).high)
    """
    assert python(code) == "2.0\n"
