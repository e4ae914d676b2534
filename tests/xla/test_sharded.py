"""Programs on several devices of one process."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import ifrt_profiling
import ifrt_py as ifrt
import ifrt_xla
from gates import keyed
from ifrt_profiling import report
from ifrt_profiling.store.store import Entry
from ifrt_py import serving

X = np.arange(64, dtype=np.float32).reshape(8, 8) / 64


@pytest.fixture(scope="module")
def client():
    with ifrt.get_client("cpu", device_count=4) as client:
        yield client


@pytest.fixture
def mesh(client):
    return Mesh(np.array(client.devices).reshape(2, 2), ("a", "b"))


def spec(mesh, *axes, like=X):
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=NamedSharding(mesh, P(*axes)))


def product(x, y):
    return x @ y


def ways(mesh):
    rows, columns = NamedSharding(mesh, P("a", "b")), NamedSharding(mesh, P("b"))
    explicit = Mesh(mesh.devices, mesh.axis_names, (AxisType.Explicit,) * 2)
    summed = jax.shard_map(
        lambda x, y: jax.lax.psum(x @ y, "b"),
        mesh=mesh,
        in_specs=(P("a", "b"), P("b")),
        out_specs=P("a"),
    )
    jitted = jax.jit(product, in_shardings=(rows, columns))
    from_jax = ifrt.Program.from_jax
    return {
        "examples": lambda: from_jax(product, spec(mesh, "a", "b"), spec(mesh, "b")),
        "explicit": lambda: from_jax(product, spec(explicit, "a"), spec(explicit, None, "b")),
        "shard_map": lambda: from_jax(summed, X, X),
        "constraint": lambda: from_jax(
            lambda x, y: jax.lax.with_sharding_constraint(x, rows) @ y, X, X
        ),
        "jit": lambda: from_jax(jitted, X, X),
        "export": lambda: ifrt.Program.from_exported(
            bytes(jax.export.export(jitted)(X, X).serialize())
        ),
        "text": lambda: ifrt.Program.from_stablehlo(jitted.lower(X, X).as_text()),
    }


@pytest.mark.parametrize(
    "way", ["examples", "explicit", "shard_map", "constraint", "jit", "export", "text"]
)
def test_every_way_of_sharding_runs_and_survives_saving(client, mesh, way, tmp_path):
    compiled = client.compile(ways(mesh)[way]())
    compiled.save(tmp_path / "saved")
    for exe in (compiled, client.load(tmp_path / "saved", strict=True)):
        assert exe.devices == client.devices
        assert not exe.input_shardings[0].is_fully_replicated
        for args in ([X, X], client.put([X, X], list(exe.input_shardings))):
            (y,) = exe.execute(args).wait()
            np.testing.assert_allclose(y, X @ X, rtol=1e-5)
            assert y.sharding == exe.output_shardings[0]
    np.testing.assert_allclose(jnp.sum(compiled(X, X)), (X @ X).sum(), rtol=1e-5)


def test_a_mesh_keeps_its_order_of_devices(client):
    backwards = Mesh(np.array(client.devices[::-1]), ("x",))
    exe = client.compile(ifrt.Program.from_jax(jnp.negative, spec(backwards, "x")))
    assert exe.devices == client.devices[::-1]
    np.testing.assert_array_equal(exe(client.put(X, NamedSharding(backwards, P("x")))), -X)


def test_donation_reuses_memory_and_bind_places_the_weights(client, mesh):
    program = ifrt.Program.from_jax(jnp.add, spec(mesh, "a"), spec(mesh, "a"), donate_argnums=1)
    with ifrt_profiling.Ledger(client):
        exe = client.compile(program).bind(X)
        x, other = client.put([X, X], exe.input_shardings[0])
        before = {shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards}
        kept = exe(other, options=ifrt.ExecuteOptions(non_donatable_input_indices=[0]))
        x.block_until_ready()
        y = exe(x)
    assert x.is_deleted()
    assert {shard.data.unsafe_buffer_pointer() for shard in y.addressable_shards} == before
    np.testing.assert_array_equal([kept, y, other], [X * 2, X * 2, X])


def test_a_queue_feeds_a_sharded_executable(client, mesh):
    exe = client.compile(ways(mesh)["shard_map"]()).bind(X)
    with serving.Queue(exe) as queue:
        tickets = [queue.submit([X * n]) for n in range(4)]
    for n, ticket in enumerate(tickets):
        np.testing.assert_allclose(ticket.result()[0], X @ X * n, rtol=1e-5)


def test_a_wrong_sharding_or_too_few_devices_is_named(client, mesh):
    program = ways(mesh)["examples"]()
    wrong = client.put(X, NamedSharding(mesh, P("a")))
    with pytest.raises(
        ifrt.InvalidArgumentError,
        match=r"argument 1 \(y\) should be on P\w*\('b',\) over.*got.*'a'",
    ):
        client.compile(program)(X, wrong)
    with pytest.raises(ifrt.InvalidArgumentError, match="for 4 devices, and the client has 2"):
        ifrt.get_client("cpu", device_count=2).compile(program)
    with pytest.raises(ifrt.InvalidArgumentError, match=r"shape \(3, 8\) cannot be split"):
        client.put(X[:3], wrong.sharding)


def test_arrays_are_taken_apart_put_together_and_copied(client, mesh):
    wide, sharding = X.astype(np.float64), NamedSharding(mesh, P(None, "b"))
    shards = client.disassemble(client.put(wide, sharding))
    assert [(s.shape, s.devices()) for s in shards] == [((8, 4), {d}) for d in client.devices]
    whole = client.assemble(shards[::-1], sharding)
    for place in (
        client.devices[3],
        NamedSharding(Mesh(np.array(client.devices[2:]), ("x",)), P("x")),
    ):
        np.testing.assert_array_equal(np.asarray(client.put(whole, place)), wide, strict=True)
    with pytest.raises(ifrt.InvalidArgumentError, match="one shard on each"):
        client.assemble(shards[1:], sharding)
    with pytest.raises(ifrt.InvalidArgumentError, match="do not fit"):
        client.assemble(shards, sharding, shape=(8, 6))


def test_replicas_run_on_disjoint_devices_and_their_ops_say_which(client):
    pair = Mesh(np.array(client.devices[:2]), ("x",))
    program = ifrt.Program.from_jax(lambda x: jnp.sin(x).sum(), spec(pair, "x"))
    halves = {"low": client.devices[:2], "high": client.devices[2:]}
    replicas = {
        key: client.compile(program, ifrt.CompileOptions(half)) for key, half in halves.items()
    }
    with ifrt_profiling.trace(client) as trace, ThreadPoolExecutor(2) as threads:
        sums = list(threads.map(lambda key: float(replicas[key](X, options=keyed(key))), halves))
    assert sums == pytest.approx([np.sin(X).sum()] * 2)
    assert set(trace.totals("low", "device")) == {"cpu:0", "cpu:1"}
    assert set(trace.totals("high", "device")) == {"cpu:2", "cpu:3"}


def test_cold_collectives_from_many_threads_with_one_launch_id(client, mesh):
    exe, start = client.compile(ways(mesh)["shard_map"]()), threading.Barrier(8)

    def call(n):
        start.wait()
        return [
            np.asarray(exe(X * n, X, options=ifrt.ExecuteOptions(launch_id=1))) for _ in range(20)
        ]

    with ThreadPoolExecutor(8) as threads:
        for n, results in enumerate(threads.map(call, range(8))):
            np.testing.assert_allclose(results, [X @ X * n] * 20, rtol=1e-5)


@pytest.mark.skipif(not ifrt_xla.has_probes(), reason="needs the extension")
def test_the_device_that_others_waited_for_is_named_everywhere(client, tmp_path):
    line = Mesh(np.array(client.devices), ("x",))

    def lopsided(x, rounds):
        x = jax.lax.fori_loop(0, rounds[0], lambda _, v: jnp.sin(v), x)
        return jax.lax.psum(x, "x")

    sharded = jax.shard_map(lopsided, mesh=line, in_specs=P("x"), out_specs=P(), check_vma=False)
    x = np.ones((4, 4096), np.float32)
    exe = client.compile(ifrt.Program.from_jax(sharded, x, np.zeros(4, np.int32)))
    with ifrt_profiling.Ledger(client) as ledger:
        exe(x, np.array([0, 0, 20_000, 0], np.int32), options=keyed("k"))
    (record,) = ledger.records()
    times = {time.device: time for time in record.device_times}
    assert ifrt_profiling.straggler(record) is times.pop("cpu:2")
    assert all(time.collective_ns > time.compute_ns for time in times.values())

    trace = ifrt_profiling.Trace([Entry(record)])
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = [event["args"]["name"] for event in events if event["name"] == "thread_name"]
    assert lanes == ["k requests", "k cpu:0", "k cpu:1", "k cpu:2 (straggler)", "k cpu:3"]
    assert [
        line[:5] for line in report.key_text(trace, "k").splitlines() if "straggler" in line
    ] == ["cpu:2"]


def test_a_callback_that_raises_on_one_device_fails_only_its_execution(client):
    def check(options, device, value):
        if device == options.get("fail_on"):
            raise KeyError("on purpose")
        return value

    def step(x):
        return jax.lax.psum(ifrt_xla.host_callback(check, x, jax.lax.axis_index("x"), x), "x")

    line = Mesh(np.array(client.devices), ("x",))
    sharded = jax.shard_map(step, mesh=line, in_specs=P("x"), out_specs=P(), check_vma=False)
    exe = client.compile(ifrt.Program.from_jax(sharded, X))
    failed = exe.execute([X], keyed("k", fail_on=2))
    for use in (failed.wait, lambda: np.asarray(failed.outputs[0])):
        with pytest.raises(ifrt.ExecutionError, match="on purpose"):
            use()
    np.testing.assert_allclose(exe(X), X.reshape(4, 2, 8).sum(0))
