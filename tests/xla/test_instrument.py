"""`instrument`: JAX code as it is, with a record for all that it executes."""

import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import pjit
from jax._src.interpreters import pxla
from jax.experimental import serialize_executable

import ifrt_profiling
import ifrt_py as ifrt
import ifrt_xla
from gates import MATRIX, Gate
from ifrt_profiling import Ledger, Sampler
from ifrt_profiling.report import overview_text
from jit_cases import FUNCTIONS, observed, random_call, random_settings


def square(x):
    return jnp.tanh(x @ x)


def state_of_jax():
    owners = pjit, pxla.ExecuteReplicated, pxla.MeshComputation, jax.stages.Compiled
    return [dict(vars(owner)) for owner in owners]


@pytest.fixture
def ledger():
    with Ledger() as ledger:
        yield ledger


@pytest.fixture
def compiles():
    found = []

    def listen(event, *_, **__):
        found.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield found
    jax.monitoring.unregister_event_duration_listener(listen)


def test_what_was_compiled_before_gets_records_and_ops_with_no_compile(ledger, compiles):
    jax.clear_caches()  # or an eager op may have code with probes, from an earlier `instrument`
    x = jnp.asarray(MATRIX)
    jitted, ahead = jax.jit(square), jax.jit(lambda x: jnp.sin(x @ x)).lower(x).compile()
    ways = {"jit": lambda: jitted(x), "ahead": lambda: ahead(x), "eager": lambda: jnp.cos(x @ x)}
    ways["grad"] = lambda: gradient(x)
    gradient = jax.grad(lambda x: jitted(x).sum())
    expected = {name: jax.block_until_ready((way(), way()))[0] for name, way in ways.items()}

    def work(name):
        for number in range(3):
            with ifrt.request(f"{name}-{number}"):
                assert np.asarray(ways[name]()).tobytes() == np.asarray(expected[name]).tobytes()

    compiles.clear()
    with ifrt_xla.instrument(), ifrt_profiling.trace() as trace, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, ways))
    assert (compiles, trace.foreign_ops) == ([], 0)
    for name, op, count in [("jit", "tanh", 1), ("ahead", "sin", 1), ("eager", "cos", 2)]:
        for key in (f"{name}-{number}" for number in range(3)):
            assert ledger.request(key).executions == count
            assert [each.source for each in trace.ops(key)] == ["dot_general", op]
    assert ledger.request("grad-2").executions > 2
    assert all(record.estimated for record in ledger.records())


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(len(FUNCTIONS)))
def test_random_calls_give_the_same_before_during_and_after(seed, ledger):
    function, settings = FUNCTIONS[seed], random_settings(random.Random(seed + 10))
    seeds, earlier = range(1000 + 10 * seed, 1008 + 10 * seed), jax.jit(function, **settings)
    for call_seed in seeds[:4]:
        observed(earlier, *random_call(call_seed))
    with ifrt_xla.instrument():
        later = jax.jit(lambda a, b, n=1, z=0, y=0: function(a, b, n, z, y), **settings)
        found = [[observed(f, *random_call(n)) for n in seeds] for f in (earlier, later) * 2]
    assert found == [[observed(f, *random_call(n)) for n in seeds] for f in (earlier, later)] * 2


def test_what_is_compiled_meanwhile_is_measured_and_billed(ledger):
    with ifrt_xla.instrument():
        jitted = jax.jit(lambda x: square(x))
        for size in (8, 8, 9):
            with ifrt.request(size):
                jitted(MATRIX[:size, :size])
        with ifrt.request("ahead"):
            compiled = jitted.lower(MATRIX[:8, :8]).compile()
        assert "ifrt_probe" not in compiled.as_text()
        assert b"ifrt_probe" not in serialize_executable.serialize(compiled)[0]
    ledger.flush()
    assert [each.compile_ns > 0 for each in ledger.requests()] == [
        True,
        False,
        True,
        ifrt_xla.has_probes(),
    ]
    assert ledger.explain(9).compile_causes == ["lambda: x was float32[9,9], not float32[8,8]"]
    assert {record.estimated for record in ledger.records()} == {not ifrt_xla.has_probes()}


def test_closing_gives_back_jax_as_it_was(ledger):
    before, earlier = state_of_jax(), jax.jit(square)
    with ifrt_xla.instrument():
        with ifrt_xla.instrument(ifrt.default_client()):
            later = jax.jit(square, keep_unused=True)
        earlier(MATRIX), later(MATRIX)
    assert state_of_jax() == before
    earlier(MATRIX), later(MATRIX), jnp.sin(MATRIX)
    ledger.flush()
    assert len(ledger.records()) == 2
    assert earlier._cache_size() == later._cache_size() == 1


def test_it_can_be_switched_while_other_threads_call():
    jitted, stop, x = jax.jit(lambda x: x + 1), threading.Event(), jnp.zeros(3)

    def call():
        while not stop.is_set():
            assert np.asarray(jitted(x) * 2).tolist() == [2, 2, 2]

    with ThreadPoolExecutor(2) as pool:
        calling = [pool.submit(call) for _ in range(2)]
        for _ in range(200):
            with ifrt_xla.instrument():
                jitted(x)
        stop.set()
    assert [each.result() for each in calling] == [None, None]


def test_caches_can_be_cleared_and_functions_freed():
    factor = 2
    earlier = jax.jit(lambda x: x * factor)
    with ifrt_xla.instrument():
        later = jax.jit(lambda x: x * factor)
        for factor, clear in ((3, lambda f: f.clear_cache()), (4, lambda _: jax.clear_caches())):
            for function in (earlier, later):
                clear(function)
                with jax.no_tracing(False):
                    assert function(1) == factor
                with jax.no_tracing(True):
                    assert function(1) == factor
        gone = [weakref.ref(function.__wrapped__) for function in (earlier, later)]
        del earlier, later, function
        gc.collect()
        assert [reference() for reference in gone] == [None, None]


def test_a_closed_client_leaves_jax_working_and_a_wrong_one_is_refused():
    client = ifrt.get_client()
    with ifrt_xla.instrument(client):
        with pytest.raises(ifrt.FailedPreconditionError, match="another client"):
            ifrt_xla.instrument()
        assert jnp.ones(3).sum() == jnp.ones(3).sum() == 3
        client.close()
        assert jnp.ones(3).sum() == 3
    with pytest.raises(ifrt.InvalidArgumentError, match=r"use ifrt\.jit"):
        ifrt_xla.instrument(ifrt.get_client("reference"))


@pytest.mark.parametrize("name", ["pjit._get_fastpath_data", "pxla.ExecuteReplicated"])
def test_a_jax_whose_names_have_moved_is_refused_and_left_alone(python, name):
    code = f"""
        import pytest, ifrt_py as ifrt, ifrt_xla
        from jax._src import pjit
        from jax._src.interpreters import pxla
        del {name}
        before = dict(vars(pjit))
        with pytest.raises(ifrt.UnavailableError, match="private code has changed.*{name[5:]}"):
            ifrt_xla.instrument()
        print(before == vars(pjit))
    """
    assert python(code) == "True\n"


def test_work_outside_any_request_is_named_as_such(ledger):
    gate, jitted = Gate(ifrt.default_client()), jax.jit(square)
    spin = jax.jit(lambda x: jax.lax.fori_loop(0, 3000, lambda _, v: square(v), x @ x))
    with ifrt_xla.instrument():
        x = jnp.asarray(MATRIX)
        jitted(spin(x)).block_until_ready()
        (held,) = gate.hold("first").outputs
        spin(held)
        with ifrt.request("k"):
            result = jitted(x)
            gate.open("first")
            result.block_until_ready()
    why = ledger.explain("k")
    assert [each.executable for each in why.waited_behind if each.key is None] == ["lambda"]
    assert "work outside any request (lambda) for" in str(why)


def test_a_sampler_gets_a_requests_eager_ops():
    with ifrt_xla.instrument(), Sampler() as sampler:
        for key in range(3):
            with ifrt.request(key, profile=key == 2):
                jnp.tanh(jnp.asarray(MATRIX)).block_until_ready()
    assert (sampler.trace().keys(), sampler.ops(2)[-1].source) == ([2], "tanh")


def test_a_trace_that_saw_plain_jax_says_so(caplog, tmp_path):
    with ifrt_profiling.trace() as trace:
        jax.jit(square)(MATRIX).block_until_ready()
    trace.save(tmp_path / "trace.json")
    for said in (
        caplog.text,
        repr(trace),
        overview_text(ifrt_profiling.load(tmp_path / "trace.json")),
    ):
        assert "2 more ops outside ifrt-py" in said
        assert "ifrt_xla.instrument()" in said


def test_the_ops_of_an_nnx_model_point_at_the_users_lines_and_modules(ledger):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Block(nnx.Module):
        def __init__(self):
            self.dense = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
            self.calls = nnx.Variable(jnp.zeros(()))

        def __call__(self, x):
            self.calls[...] += 1
            return self.dense(x)

    model, apply = Block(), nnx.jit(lambda model, x: model(x))
    expected = apply(model, MATRIX)
    with ifrt_xla.instrument(), ifrt_profiling.trace() as trace:
        for key in range(2):
            with ifrt.request(key):
                result = apply(model, MATRIX)
    assert ((result == expected).all(), model.calls[...]) == (True, 3)
    (product,) = (op for op in trace.ops(1) if op.source.endswith("dot_general"))
    assert product.source == "Block/Linear/dot_general"
    assert product.location == f"{__file__}:{Block.__call__.__code__.co_firstlineno + 2}"


def test_an_equinox_model_is_attributed(ledger):
    eqx = pytest.importorskip("equinox")
    model, apply = eqx.nn.Linear(32, 32, key=jax.random.key(0)), eqx.filter_jit(lambda m, x: m(x))
    expected = apply(model, MATRIX[0])
    with ifrt_xla.instrument(), ifrt_profiling.trace() as trace, ifrt.request("k"):
        results = [apply(model, MATRIX[0]), eqx.filter_jit(lambda m, x: m(x))(model, MATRIX[0])]
    assert all((result == expected).all() for result in results)
    assert ledger.request("k").executions == 2
    products = [op for op in trace.ops("k") if "dot" in op.source]
    assert {op.location.rpartition(":")[0] for op in products} == {__file__}
    assert [op.source.partition("/")[0] for op in products] == ["eqx.nn.Linear"] * 2


def test_a_recompile_under_a_transformation_is_explained(ledger):
    @jax.jit
    def mapped(x):
        return x + 1

    with ifrt_xla.instrument():
        for size in (2, 3):
            with ifrt.request(size):
                jax.vmap(mapped)(MATRIX[:size])
    assert (
        "mapped: args[0] was float32[3,32], not float32[2,32]" in ledger.explain(3).compile_causes
    )
