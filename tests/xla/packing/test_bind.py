"""Packed weights beside the rest: rebinding, buckets, saving, the cache, traces and threads."""

import gc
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
from gates import PATIENCE, keyed
from ifrt_py import serving
from ifrt_xla import jaxlib_api
from packed_programs import assert_close, checked, kernels, normal, weight

OLD, NEW = (
    {"bias": normal(128, seed=n), "down": weight(128, 64, seed=n), "up": weight(64, 128, seed=n)}
    for n in (1, 2)
)
X = normal(5, 64)


@jax.jit
@jax.named_scope("inner")
def inner(w, x):
    return x @ w  # the line of "down"


def model(weights, x):
    with jax.named_scope("up"):
        x = jax.nn.gelu(x @ weights["up"] + weights["bias"])  # the line of "up"
    with jax.named_scope("down"):
        return inner(weights["down"], x)


@pytest.fixture
def exe(client):
    return client.compile(ifrt.Program.from_jax(model, OLD, X))


@pytest.fixture
def compiles(monkeypatch):
    """The modules that XLA has been asked to compile."""
    seen, real = [], jaxlib_api.compile_and_load
    monkeypatch.setattr(jaxlib_api, "compile_and_load", lambda *a: seen.append(1) or real(*a))
    return seen


def buffers(arrays):
    forms = [list(a.forms.values()) if hasattr(a, "forms") else [a] for a in arrays]
    return {form.unsafe_buffer_pointer() for each in forms for form in each}


def test_it_says_what_was_packed_and_keeps_its_signature(exe):
    packed, plain = exe.bind(OLD, pack=True), exe.bind(OLD)
    assert [spec.path for spec in packed.packed] == ["weights['down']", "weights['up']"]
    assert plain.packed == exe.packed == exe.bind(pack=True).packed == ()
    for name in ("inputs", "outputs", "input_shardings", "program", "name"):
        assert getattr(packed, name) == getattr(plain, name)
    assert packed.cost_analysis() == plain.cost_analysis()
    assert packed.fingerprint != plain.fingerprint
    with pytest.raises(ifrt.InvalidArgumentError, match=r"argument 0 \(x\) should be float32"):
        packed(X[:2])


def test_only_the_first_bind_compiles(exe, compiles):
    packed = exe.bind(OLD, pack=True)
    assert len(compiles) == 1
    rebound, again = packed.rebind(NEW), exe.bind(NEW, pack=True)
    assert len(compiles) == 1 and rebound.packed == again.packed == packed.packed
    assert_close([packed(X), rebound(X), again(X)], [exe(w, X) for w in (OLD, NEW, NEW)])


def test_wrong_weights_are_refused_before_a_compile(exe, compiles):
    with pytest.raises(ifrt.InvalidArgumentError, match=r"weights\['up'\]"):
        exe.bind(OLD | {"up": OLD["down"]}, pack=True)
    assert not compiles
    bias, down, up = exe.bind(OLD, pack=True).bound_arrays
    with pytest.raises(ifrt.InvalidArgumentError, match=r"got float32\[128,64\]"):
        exe.bind({"bias": bias, "down": down, "up": down}, pack=True)
    up.delete()
    with pytest.raises(ifrt.InvalidArgumentError, match="was deleted"):
        exe.bind({"bias": bias, "down": down, "up": up}, pack=True)


def test_binding_in_steps(client):
    def two(a, b, x):
        return x @ a @ b

    a, b = OLD["up"], OLD["down"]
    exe = client.compile(ifrt.Program.from_jax(two, a, b, X))
    first, both = exe.bind(a, pack=True).bind(b), exe.bind(a).bind(b, pack=True)
    assert (len(first.packed), len(first.rebind(a, b).packed), len(both.packed)) == (1, 1, 2)
    assert_close([first(X), both(X), exe.bind(a, pack=True)(b, X)], [exe(a, b, X)] * 3)


def test_the_original_is_neither_kept_nor_needed(client, exe):
    on_device, on_host = client.put(OLD), jax.tree.map(np.array, OLD)
    models = exe.bind(on_device, pack=True), exe.bind(on_host, pack=True)
    original = weakref.ref(on_device.pop("up"))
    on_device["down"].delete()
    on_host["up"][:] = 0
    gc.collect()
    assert original() is None
    assert_close([each(X) for each in models], [exe(OLD, X)] * 2)


def test_packing_an_array_of_the_device_is_no_transfer(client, exe):
    weights = client.put(OLD)
    with jax.transfer_guard("disallow_explicit"):
        assert exe.bind(weights, pack=True).packed


@pytest.mark.filterwarnings("ignore:.*no weight was packed")
def test_bound_arrays_serve_any_other_executable(client, exe):
    arrays = dict(zip(OLD, exe.bind(OLD, pack=True).bound_arrays, strict=True))
    other = client.compile(ifrt.Program.from_jax(model, OLD, X[:2])).bind(arrays, pack=True)
    assert buffers(other.bound_arrays) == buffers(arrays.values())
    assert_close([exe.bind(arrays)(X), exe(arrays, X)], [exe(OLD, X)] * 2)
    assert_close(checked(client, lambda w, x: x @ w.T, arrays["down"], X)(X), X @ OLD["down"].T)
    for name, options in ("reference", {}), ("cpu", {"device_count": 2}):
        with ifrt.get_client(name, **options) as foreign:
            where = ifrt.CompileOptions(devices=foreign.devices[-1:])
            there = foreign.compile(exe.program, where).bind(
                arrays | {"bias": OLD["bias"]}, pack=True
            )
            assert len(there.packed) == 2 * (name == "cpu")
            assert_close(there(X), exe(OLD, X))


def test_donation_follows_an_argument_that_moves(client):
    def step(table, ids, state):
        return state + table[:, ids].T @ table.T

    table, ids = weight(64, 64), np.arange(5, dtype="i4")
    exe = client.compile(ifrt.Program.from_jax(step, table, ids, X, donate_argnums=2))
    packed, expected = exe.bind(table, pack=True), exe(table, ids, X)
    ids, state = client.put((ids, X))
    assert packed.donatable_input_indices == (1,)
    assert_close(packed(ids, state), expected)
    assert state.is_deleted() and not ids.is_deleted()


@pytest.mark.filterwarnings("ignore:.*no weight was packed")
def test_a_donated_weight_is_left_alone(client):
    w = weight(64, 64)
    program = ifrt.Program.from_jax(lambda w, x: (w + 1, x @ w), w, X, donate_argnums=0)
    bound = client.compile(program).bind(w, pack=True)
    assert bound.packed == ()
    assert_close([bound(X), bound(X)], [(w + 1, X @ w)] * 2)


def test_keys_64_bit_values_and_callbacks_pass_through(client):
    seen = []

    def fn(weights, key, big, x):
        y = ifrt_xla.host_callback(lambda o, y: seen.append(o["tenant"]) or y, x, x @ weights[1])
        return y, big + weights[0], jax.random.split(key), jax.random.normal(weights[2], [2], "f4")

    weights, args = (np.int64(1), weight(64, 64), jax.random.key(1)), (np.int64(2**40), X)
    exe = client.compile(ifrt.Program.from_jax(fn, weights, key := jax.random.key(0), *args))
    packed = exe.bind(weights, pack=True)
    y, big, keys, noise = packed(key, *args, options=keyed(1, tenant="acme"))
    assert_close([y, noise], [X @ weights[1], jax.random.normal(weights[2], [2], "f4")])
    assert (int(big), seen, len(packed.packed)) == (2**40 + 1, ["acme"], 1)
    assert (keys == jax.random.split(key)).all()


@pytest.mark.filterwarnings("ignore:.*no weight was packed")
def test_a_sharded_program_is_bound_plainly():
    with ifrt.get_client("cpu", device_count=2) as client:
        mesh = jax.sharding.Mesh(np.array(client.devices), ["d"])
        w = client.put(OLD["up"], jax.sharding.NamedSharding(mesh, jax.P(None, "d")))
        assert checked(client, lambda w, x: x @ w, w, X).packed == ()


def test_without_the_extension_it_is_a_plain_bind(python):
    code = """
        import numpy as np, ifrt_py as ifrt
        w = np.eye(64, dtype="f4")
        exe = ifrt.get_client("cpu").compile(ifrt.Program.from_jax(lambda w, x: x @ w, w, w))
        bound = exe.bind(w, pack=True)
        print(bound.packed, np.asarray(bound(w)).sum())
    """
    assert python(code, env={"IFRT_NO_NATIVE": "1"}, fresh=True) == "() 64.0\n"


def test_deleting_the_code_ends_packed_executables_too(exe):
    packed = exe.bind(OLD, pack=True)
    code = weakref.ref(packed._dispatcher.executable)
    exe.delete()
    with pytest.raises(ifrt.FailedPreconditionError, match="was deleted"):
        packed(X)
    gc.collect()
    assert code() is None


def test_a_saved_executable_has_its_packed_code(client, exe, compiles, tmp_path, python):
    packed = exe.bind(OLD, pack=True)
    packed.save(tmp_path / "first.ifrt")
    client.load(tmp_path / "first.ifrt", strict=True).save(tmp_path / "second.ifrt")
    loaded = client.load(tmp_path / "second.ifrt", strict=True)
    np.testing.assert_array_equal(loaded.bind(OLD, pack=True)(X), packed(X))
    np.testing.assert_array_equal(loaded(OLD, X), exe(OLD, X))
    assert len(compiles) == 1
    np.savez(tmp_path / "data.npz", x=X, y=packed(X), **OLD)
    python("""
        import numpy as np, ifrt_py as ifrt
        from ifrt_xla import jaxlib_api
        jaxlib_api.compile_and_load = None
        data = dict(np.load("data.npz"))
        x, y = data.pop("x"), data.pop("y")
        packed = ifrt.get_client("cpu").load("second.ifrt", strict=True).bind(data, pack=True)
        assert len(packed.packed) == 2 and (packed(x) == y).all()
    """)


def test_the_cache_has_packed_code(client, compiles, tmp_path):
    options = ifrt.CompileOptions(cache=ifrt.CompileCache(tmp_path))
    program = ifrt.Program.from_jax(model, OLD, X)
    first, second = (client.compile(program, options).bind(OLD, pack=True) for _ in range(2))
    assert len(compiles) == 2 and kernels(second) == {"product": 2}
    np.testing.assert_array_equal(first(X), second(X))


def test_an_autotuned_executable_can_be_packed(client):
    options = ifrt.CompileOptions(compiler_options={"autotune": True})
    exe = client.compile(ifrt.Program.from_jax(model, OLD, X), options)
    packed = exe.bind(OLD, pack=True)
    assert kernels(packed) == {"product": 2}
    assert_close(packed(X), exe(OLD, X))


@pytest.mark.parametrize("on_demand", [False, True])
def test_buckets_hold_one_copy_and_swap_without_a_compile(client, exe, compiles, on_demand):
    rows, sizes = serving.Padded(["rows", 64], "f4"), {"rows": (1, 4, 8)}
    bare = serving.Buckets(client, model, OLD, rows, sizes=sizes, on_demand=on_demand)
    buckets = bare.bind(OLD, pack=True)
    assert len(buckets.packed) == 2 and bare.bind(OLD).packed == ()
    for count in (1, 3, 5):
        assert_close(buckets(X[:count]), exe(OLD, X)[:count])
    shapes = buckets._model.ready.values()
    assert [kernels(each) for each in shapes] == [{"product": 2}] * 3
    assert len(buffers(array for each in shapes for array in each.bound_arrays)) == len(OLD)

    expected, before = np.asarray(exe(NEW, X)), len(compiles)
    with serving.Queue(buckets, batching=serving.Batching(dimension="rows")) as queue:
        queue.swap_weights(NEW)
        tickets = [queue.submit([X[n : n + 1]]) for n in range(5)]
        assert_close(np.concatenate([ticket.result()[0] for ticket in tickets]), expected)
    assert len(compiles) == before


def test_buckets_share_a_layout_that_only_some_shapes_need(client):
    def uneven(w, x):
        return x @ w if len(x) == 1 else jnp.tanh(x @ w.T) + w[0] * 0

    w, rows = weight(64, 64), serving.Padded(["rows", 64], "f4")
    buckets = serving.Buckets(client, uneven, w, rows, sizes={"rows": (1, 4, 8)}).bind(w, pack=True)
    assert_close([buckets(X[:1]), buckets(X)], [uneven(w, X[:1]), uneven(w, X)])
    shapes = buckets._model.ready.values()
    assert len(buffers(each.bound_arrays[0] for each in shapes)) == 3


def test_a_trace_has_each_products_scope_and_line(client, exe):
    packed, x = exe.bind(OLD, pack=True), normal(5, 64)
    with ifrt_profiling.trace(client) as trace:
        packed(x, options=keyed("packed")).block_until_ready()
        exe(OLD, x, options=keyed("plain")).block_until_ready()
    ours, xlas = (
        [(op.source, op.location) for op in trace.ops(key) if "dot_general" in op.source]
        for key in ("packed", "plain")
    )
    assert ours == xlas and len({location for _, location in ours}) == 2
    assert [source for source, _ in ours] == ["up/dot_general", "down/inner/dot_general"]


def test_the_ledger_measures_a_run_and_bills_the_compile(client):
    w, x = weight(512, 512), normal(256, 512)
    exe = client.compile(ifrt.Program.from_jax(lambda w, x: x @ w @ w @ w, w, x))
    with ifrt_profiling.Ledger(client) as ledger, ifrt_profiling.trace(client) as trace:
        with ifrt.request("binds"):
            packed = exe.bind(w, pack=True)
        packed.execute([x], keyed("runs")).wait()
    (record,), ops = ledger.records(), trace.ops("runs")
    assert not record.estimated and ledger.request("binds").compile_ns > 0
    assert [op.source for op in ops].count("dot_general") == 3
    assert sum(op.duration_ns for op in ops) <= record.run_ns


def test_execute_does_not_wait_for_a_long_program_of_kernels_alone(client):
    w = weight(512, 512)
    packed = client.compile(ifrt.Program.from_jax(lambda w, x: x @ w, w, w)).bind(w, pack=True)
    assert packed._dispatcher.executable.code.loaded.cost_analysis()["flops"] >= 1000  # XLA's rule


def test_threads_that_bind_and_run_at_once_get_the_same_bits(client, compiles):
    w, x = weight(256, 320), normal(130, 256)
    exe = client.compile(ifrt.Program.from_jax(lambda w, x: jax.nn.softmax(x @ w) @ w.T, w, x))
    together = threading.Barrier(8)

    def work(stream):
        together.wait(PATIENCE)
        packed = exe.bind(w, pack=True)
        options = ifrt.ExecuteOptions(execution_stream_id=stream)
        return {np.asarray(packed(x, options=options)).tobytes() for _ in range(40)}

    with ThreadPoolExecutor(8) as pool:
        assert len(set().union(*pool.map(work, range(8)))) == 1
    assert len(compiles) == 2
