"""`ifrt.jit` beside `jax.jit`: the same answers, types, places, donations and errors."""

import contextlib
import copy
import gc
import inspect
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_profiling
import ifrt_py as ifrt
import ifrt_xla
from gates import PATIENCE
from ifrt_profiling import Ledger
from ifrt_xla.jit import dispatch, signatures
from jit_cases import FUNCTIONS, observed, random_call, random_settings

X = np.ones((4, 4), np.float32)
needs_extension = pytest.mark.skipif(not ifrt_xla.has_probes(), reason="needs the extension")


def double(x):
    return x * 2


@pytest.fixture
def ledger():
    with Ledger() as ledger:
        yield ledger


@pytest.fixture
def slow_calls(monkeypatch):
    """The calls that went through JAX's Python code."""
    calls, general = [], dispatch.Dispatch._in_python
    monkeypatch.setattr(
        dispatch.Dispatch, "_in_python", lambda *args: (calls.append(1), general(*args))[1]
    )
    return calls


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(len(FUNCTIONS)))
def test_random_calls_give_what_jax_jit_gives(seed, ledger):
    function, chance = FUNCTIONS[seed], random.Random(seed)
    settings = random_settings(chance)
    ours, theirs, succeeded = ifrt.jit(function, **settings), jax.jit(function, **settings), 0
    for call_seed in chance.choices(range(100 * seed, 100 * seed + 12), k=60):
        expected = observed(theirs, *random_call(call_seed))
        assert observed(ours, *random_call(call_seed)) == expected, (settings, call_seed)
        succeeded += "raised" not in expected
    ledger.flush()
    assert sum(record.error is None for record in ledger.records()) >= succeeded > 10


@pytest.mark.parametrize("seed", range(len(FUNCTIONS)))
def test_on_another_backend_they_give_the_same_types_and_close_values(seed):
    function, chance = FUNCTIONS[seed], random.Random(seed)
    settings = random_settings(chance)
    with ifrt.get_client("reference") as client, Ledger(client) as ledger:
        ours, theirs = ifrt.jit(function, client=client, **settings), jax.jit(function, **settings)
        for call_seed in range(100 * seed, 100 * seed + 8):
            found, expected = (observed(f, *random_call(call_seed)) for f in (ours, theirs))
            if "has been deleted" in str(found.get("raised")):  # XLA minds only if it is used
                continue
            for name in ("raised", "structure", "types"):
                assert found.get(name) == expected.get(name), (name, call_seed)
            for mine, own in zip(found.get("lists", ()), expected.get("lists", ()), strict=True):
                np.testing.assert_allclose(mine, own, rtol=2e-2)
    assert ledger.records()


@needs_extension
def test_a_call_like_an_earlier_one_skips_jaxs_python_code(slow_calls):
    def function(tree, scale, key, *, mode, bias=0):
        return {"sum": tree["a"] * scale + tree["b"][0] + bias, "key": jax.random.split(key)}

    jitted = ifrt.jit(function, static_argnames="mode")
    for n in range(3):
        tree = {"a": jnp.ones((4, 4)) * n, "b": [X * n]}
        got = jitted(tree, 2.0 + n, jax.random.key(n), mode=("a", 1), bias=np.float32(n))
        assert got["sum"][0, 0] == n * (2 + n) + 2 * n
        assert (got["key"] == jax.random.split(jax.random.key(n))).all()
    assert len(slow_calls) == 1


def test_each_call_is_an_execution_under_the_ambient_request(ledger):
    jitted = ifrt.jit(lambda x: jax.named_scope("layer")(jnp.matmul)(x, x))
    with ifrt_profiling.trace() as trace:
        for key in range(3):
            with ifrt.request(key, tenant="acme"):
                jitted(X), jitted(X).block_until_ready()
    assert [(each.key, each.executions) for each in ledger.requests()] == [(0, 2), (1, 2), (2, 2)]
    assert [each.compile_ns > 0 for each in ledger.requests()] == [True, False, False]
    assert {record.estimated for record in ledger.records()} == {not ifrt_xla.has_probes()}
    assert all(
        [op.source for op in trace.ops(key)] == ["layer/dot_general"] * 2 for key in range(3)
    )


@needs_extension
def test_a_tiny_function_is_measured_once_its_client_has_an_observer():
    with ifrt.get_client("cpu") as client:
        jitted = ifrt.jit(lambda x: x - 1, client=client)
        jitted(X), jitted(X)
        with ifrt_profiling.trace(client) as trace:
            jitted(X)
        with Ledger(client) as ledger:
            jitted(X)
    assert [record.estimated for record in trace.records() + ledger.records()] == [False, False]
    assert [op.source for op in trace.ops(None)] == ["sub"]


def test_a_call_outside_any_request_includes_its_compile(ledger):
    with ifrt.custom_options({"profiling_key": "k"}):
        ifrt.jit(lambda x: x @ x)(X)
    ledger.flush()
    assert (len(ledger.requests()), next(iter(ledger.explain("k").parts))) == (1, "compile")


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_a_recompile_names_what_was_new(name):
    def embed(params, tokens, *, mode="fast"):
        return params["w"].sum() + tokens

    ids, params = np.zeros((1, 8), np.int32), {"w": X}
    calls = {
        "it was the first call seen": lambda: jitted(params, ids),
        "tokens was int32[1,9], not int32[1,8]": lambda: jitted(params, np.zeros((1, 9), np.int32)),
        "params['w'] was float16[4,4], not float32[4,4]": lambda: jitted({"w": np.float16(X)}, ids),
        "static mode was 'exact', not absent": lambda: jitted(params, ids, mode="exact"),
        "static mode was 'slow', not 'exact'": lambda: jitted(params, ids, mode="slow"),
        "JAX's setting jax_default_matmul_precision was highest, not None": lambda: (
            jax.default_matmul_precision("highest")(lambda: jitted(params, ids))()
        ),
    }
    with ifrt.get_client(name) as client, Ledger(client) as ledger:
        jitted = ifrt.jit(embed, client=client, static_argnames="mode")
        for cause, call in calls.items():
            with ifrt.request(cause):
                call()
            assert ledger.explain(cause).compile_causes == [f"embed: {cause}"]
            assert f"embed was compiled because {cause}." in str(ledger.explain(cause))


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_inside_transformations_it_is_jax_jit(name):
    with ifrt.get_client(name) as client, Ledger(client) as ledger:
        jitted, x = ifrt.jit(double, client=client), jnp.arange(3.0)
        jitted(x)
        assert jax.jit(lambda y: y + jitted(x))(x).tolist() == [0, 3, 6]
        assert jax.grad(jitted)(1.0) == 2
        assert jax.vmap(jitted)(x).tolist() == [0, 2, 4]
        assert jax.lax.scan(lambda c, y: (c, jitted(y)), 0, x)[1].tolist() == [0, 2, 4]
        with jax.disable_jit():
            assert jitted(3) == 6
    assert len(ledger.records()) == 1


def test_it_has_the_rest_of_a_jitted_function():
    class Model:
        @ifrt.jit(static_argnums=0)
        def apply(self, x):
            """Doubles."""
            return x * 2

    assert (Model().apply(X) == Model.apply(Model(), X)).all()
    assert (Model.apply.__name__, Model.apply.__doc__) == ("apply", "Doubles.")
    jitted = ifrt.jit(double)
    assert list(inspect.signature(jitted).parameters) == ["x"]
    assert jitted.lower(X).as_text() == jax.jit(double).lower(X).as_text()
    assert jitted.eval_shape(X).shape == jax.eval_shape(jitted, X).shape == (4, 4)
    assert copy.deepcopy(jitted)(2) == 4
    assert jax.export.export(jitted)(X).call(X).sum() == 32
    assert jax.jit(jax.grad(jitted)).lower(5.0).compile()(5.0) == 2  # not the inner one's `lower`
    assert ifrt.Program.from_jax(jitted, X).name == "double"
    with pytest.raises(TypeError, match="unexpected keyword"):
        ifrt.jit(double, statics=0)
    with pytest.raises(ifrt.InvalidArgumentError, match="client should be"):
        ifrt.jit(double, client="cpu")


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize("clear", [lambda f: f.clear_cache(), lambda _: jax.clear_caches()])
def test_clearing_caches_has_it_traced_again(name, clear):
    with ifrt.get_client(name) as client:
        factor = 2
        jitted = ifrt.jit(lambda x: x * factor, client=client)
        assert jitted(1) == jitted(1) == 2
        factor = 3
        clear(jitted)
        assert jitted(1) == 3


def test_jaxs_flags_apply_to_calls_that_it_has_made_before():
    jitted, zero = ifrt.jit(lambda x: x / x), jnp.zeros(2)
    jitted(zero), jitted(zero), jitted(X), jitted(X)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jitted(zero)
    with jax.transfer_guard("disallow"), pytest.raises(Exception, match="host-to-device"):
        jitted(X)
    with jax.no_tracing(True):
        jitted(zero)
        with pytest.raises(RuntimeError, match="no_tracing"):
            jitted(X[0])


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_threads_that_meet_a_new_shape_compile_once(name):
    together = threading.Barrier(6)

    def call(key):
        with ifrt.request(key):
            together.wait(PATIENCE)
            return jitted(X).sum()

    with ifrt.get_client(name) as client, Ledger(client) as ledger, ThreadPoolExecutor(6) as pool:
        jitted = ifrt.jit(lambda x: x @ x, client=client)
        assert list(pool.map(call, range(6))) == [64] * 6
    assert sum(each.compile_ns > 0 for each in ledger.requests()) == 1


@needs_extension
def test_the_table_is_bounded_and_goes_with_its_function(monkeypatch, slow_calls):
    monkeypatch.setattr(signatures, "MAX_SIGNATURES", 2)
    weights = jnp.ones(3)
    jitted = ifrt.jit(lambda x, w=weights: x.sum() + w)
    for size in (1, 2, 3, 2, 3, 1):
        assert jitted(jnp.ones(size))[0] == size + 1
    assert len(slow_calls) == 4
    gone = weakref.ref(jitted.__wrapped__)
    del jitted
    gc.collect()
    assert gone() is None


def test_effects_references_and_options_inside_work(ledger, capsys):
    counter, seen = jax.new_ref(jnp.zeros(())), []

    @ifrt.jit
    def function(x):
        counter[...] += 1
        jax.debug.print("{}", x, ordered=True)
        if ifrt_xla.has_probes():
            ifrt_xla.host_callback(lambda options: seen.append(options.get("tenant")), None)
        return x + 1

    for tenant in "ab":
        with ifrt.request("k", tenant=tenant):
            assert function(1) == 2
    jax.effects_barrier()
    assert (counter[...], capsys.readouterr().out) == (2, "1\n1\n")
    assert seen == (["a", "b"] if ifrt_xla.has_probes() else [])


def test_a_callback_that_would_get_no_options_is_refused(monkeypatch):
    monkeypatch.setattr("ifrt_xla.native.has_probes", lambda: False)
    with pytest.raises(ifrt.UnimplementedError, match=r"use client\.compile"):
        ifrt.jit(lambda: ifrt_xla.host_callback(print, None))()


def test_a_failure_is_jaxs_own_error_and_has_its_record(ledger):
    def fail(_):
        raise KeyError("planted")

    jitted = ifrt.jit(lambda x: jax.pure_callback(fail, x, x))
    with pytest.raises(jax.errors.JaxRuntimeError, match="planted"), ifrt.request("k"):
        jitted(X).block_until_ready()
    ledger.flush()
    assert ("planted" in ledger.records("k")[0].error, ledger.request("k").outcome) == (
        True,
        "failed",
    )


def test_shardings_meshes_and_uncommitted_arrays_are_as_in_jax():
    with ifrt.get_client("cpu", device_count=4) as client, Ledger(client) as ledger:
        meshes = [
            jax.sharding.Mesh(devices, "d") for devices in (client.devices, client.devices[2:])
        ]
        places = [jax.NamedSharding(m, spec) for m in meshes for spec in (jax.P("d"), jax.P())]
        x, function = np.arange(8.0, dtype=np.float32), lambda x, y: (x - x.mean() + y, y)
        for settings in ({}, {"in_shardings": places[0]}, {"out_shardings": places[1]}):
            ours, theirs = (
                ifrt.jit(function, client=client, **settings),
                jax.jit(function, **settings),
            )
            for place in [*places, client.devices[2], None] * 2:
                with jax.default_device(client.devices[0]):
                    args = jax.device_put(x, place), x
                    expected = observed(theirs, contextlib.nullcontext(), args, {})
                assert observed(ours, contextlib.nullcontext(), args, {}) == expected
        ours, theirs = (make(lambda x: x + 1) for make in (ifrt.jit(client=client), jax.jit))
        for mesh in [jax.sharding.Mesh(client.devices[n : n + 2], "d") for n in (0, 2)] * 2:
            with jax.set_mesh(mesh):
                assert ours(x).sharding == theirs(x).sharding
    assert {len(record.devices) for record in ledger.records()} == {1, 2, 4}


def test_nothing_starts_before_the_first_call_and_it_still_works_at_exit(python):
    code = """
        import atexit, jax, ifrt_py as ifrt
        atexit.register(lambda: print(add(2)))
        add = ifrt.jit(lambda x: x + 1)
        jax.config.update("jax_num_cpu_devices", 3)
        print(add(1), len(ifrt.default_client().devices))
        with ifrt.default_client() as closed:
            pass
        print(add(1), ifrt.default_client() is ifrt.default_client() is not closed)
    """
    assert python(code, fresh=True) == "2 3\n2 True\n3\n"


def test_an_observer_changes_no_memory_kind(ledger):
    x = jax.device_put(X, jnp.ones(1).sharding.with_memory_kind("pinned_host"))
    jitted = ifrt.jit(double)
    assert [jitted(x).sharding for _ in range(2)] == [jax.jit(double)(x).sharding] * 2


def test_a_models_weights_go_with_it(ledger):
    class Model:
        def __init__(self):
            self.weights, self.apply = jnp.ones((64, 64)), ifrt.jit(self.forward)

        def forward(self, x):
            return x @ self.weights

    model = Model()
    for _ in range(3):
        model.apply(np.ones(64)).block_until_ready()
    weights = weakref.ref(model.weights)
    del model
    gc.collect(), gc.collect()
    assert weights() is None


def test_another_backend_keeps_float0_and_refuses_a_double_donation():
    with ifrt.get_client("reference") as client:
        gradient = ifrt.jit(jax.grad(lambda n, x: x * n, allow_int=True), client=client)
        assert gradient(2, 3.0).dtype == jax.dtypes.float0
        with pytest.raises(ValueError, match="donated"):
            ifrt.jit(jnp.add, client=client, donate_argnums=0)(x := jnp.ones(3), x)
        assert not x.is_deleted()
