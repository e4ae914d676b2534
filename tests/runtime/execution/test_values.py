"""No value is narrowed, dropped or relabelled in silence."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_py as ifrt
from ifrt_py import serving

X = np.ones((2, 3), np.float32)
PATHS = [None, ifrt.ExecuteOptions(fill_status=True)]  # the fast path, and Python's


def identity(client, example):
    return client.compile(ifrt.Program.from_jax(lambda v: v, example))


@pytest.mark.parametrize(
    ("dtype", "fitting", "refused"),
    [
        ("float32", [0.0, 2**24, 2**100, -math.inf, 1e-40], [2**24 + 1, 1e300, 1e-60, 10**400]),
        ("float64", [2**53, 5e-324], [2**53 + 1]),
        ("float16", [2048, 65504.0, 2.0**-24], [2049, 65536.0, 1e-12]),
        ("bfloat16", [256, math.inf], [257, 1e39, 1e-50]),
        ("float8_e4m3fn", [448.0, math.nan], [1e4, math.inf]),
        ("float8_e5m2", [4, 0.5, math.inf], [9, 1e6]),
        ("float4_e2m1fn", [6.0], [100.0, math.inf, math.nan]),
        ("complex64", [1 + 2j, 3], [1e300j, 1 + 1e-60j, 2**24 + 1]),
        ("int4", [-8, 7], [8, 1.0]),
        ("uint64", [2**64 - 1], [-1, 2**64]),
    ],
)
def test_a_number_arrives_as_it_is_or_is_refused(dtype, fitting, refused):
    exe = identity(ifrt.get_client("cpu"), np.zeros((), jnp.dtype(dtype)))
    for options in PATHS:
        for number in fitting:
            got = np.asarray(exe(number, options=options)).item()
            assert got == pytest.approx(number, rel=1e-5, abs=0, nan_ok=True)
        for number in refused:
            with pytest.raises(ifrt.InvalidArgumentError, match=f"should be {dtype}"):
                exe(number, options=options)


@pytest.mark.parametrize("number", [1e300, 1e-300, 2**40, 1e300j])
def test_put_keeps_a_number_that_32_bits_cannot_hold(client, number):
    assert np.asarray(client.put(number)).item() == number


def test_a_fill_that_the_dtype_lacks_is_refused():
    for dtype, fill in [(jnp.float8_e4m3fn, -np.inf), (jnp.bfloat16, 1e39), (np.float32, 1j)]:
        with pytest.raises(ifrt.InvalidArgumentError, match="fill should be"):
            serving.Padded(["n"], dtype, fill=fill)
    assert serving.Padded(["n"], jnp.bfloat16, fill=-(10**9)).fill == -(10**9)


def test_a_mask_is_never_dropped(client):
    exe, masked = identity(client, X), np.ma.masked_less(np.float32([[0, 1, 2]] * 2), 1)
    buckets = serving.Buckets(client, jnp.exp, serving.Padded(["n", 3], "f4"), sizes={"n": [4]})
    with serving.Queue(exe) as queue, serving.Queue(exe, batching=serving.Batching()) as batcher:
        submits = [lambda v, q=q: q.submit([v]) for q in (queue, batcher)]
        for take in (exe, exe.bind, client.put, lambda v: client.put({"w": v}), buckets, *submits):
            with pytest.raises(ifrt.InvalidArgumentError, match=r"masked elements.*filled"):
                take(masked)
            take(np.ma.array(X))


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("kind", ["pinned_host", "unpinned_host"])
def test_memory_kinds_are_those_of_jax(tmp_path, devices, kind):
    client = ifrt.get_client("cpu", device_count=devices)
    place = jax.NamedSharding(jax.sharding.Mesh(client.devices, ("d",)), jax.P("d"))
    place = place if devices > 1 else jax.sharding.SingleDeviceSharding(client.devices[0])
    host = place.with_memory_kind(kind)
    weights, x = client.put(X, host), client.put(X, place)
    assert (weights.sharding.memory_kind, client.put(weights).sharding.memory_kind) == (
        kind,
        "device",
    )

    def fn(weights, x):
        return jax.device_put(weights, place) + x, x * 3

    jitted = jax.jit(fn, out_shardings=(place, host))
    export = jax.export.export(jitted)(weights, x)
    client.compile(ifrt.Program.from_jax(jitted, weights, x)).save(tmp_path / "file")
    for exe in (
        client.load(tmp_path / "file", strict=True),
        client.compile(ifrt.Program.from_jax(lambda *args: jitted(*args), weights, x)),
        client.compile(ifrt.Program.from_stablehlo(jitted.lower(weights, x).as_text())),
        client.compile(ifrt.Program.from_exported(bytes(export.serialize()))),
    ):
        assert [s.memory_kind for s in exe.input_shardings] == [kind, "device"]
        assert [s.memory_kind for s in exe.output_shardings] == ["device", kind]
        for options in PATHS:
            for outputs in (exe(weights, x, options=options), exe(X, X), exe.bind(X)(x)):
                got = [(o.sharding.memory_kind, np.asarray(o)[1, 2]) for o in outputs]
                assert got == [("device", 2), (kind, 3)]
                assert exe(outputs[1], outputs[0])[0][0, 0] == 5
        with pytest.raises(ifrt.InvalidArgumentError, match=f"{kind} memory"):
            exe(x, x)


@pytest.mark.parametrize("backend", ["reference", "iree"])
def test_a_backend_with_one_memory_runs_a_program_that_names_another(backend):
    pytest.importorskip("iree.runtime") if backend == "iree" else None
    host = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0], memory_kind="pinned_host")
    program = ifrt.Program.from_jax(jax.jit(jnp.negative, out_shardings=host), X)
    np.testing.assert_array_equal(ifrt.get_client(backend).compile(program)(X), -X)


def test_transfers_that_are_asked_for_pass_a_transfer_guard():
    client, other = (ifrt.get_client("cpu", device_count=2) for _ in range(2))
    exe, key = client.compile(ifrt.Program.from_jax(jnp.add, X, X)), jax.random.key(0)
    rows = jax.NamedSharding(jax.sharding.Mesh(client.devices, ("d",)), jax.P("d"))
    with jax.transfer_guard("disallow"):
        spread = client.put(client.put(X, client.devices[1]), rows)
        moved = client.put(other.put({"x": X, "n": 1, "key": key}))["x"]
        whole = client.assemble(client.disassemble(spread), rows)
        outputs = [exe.bind(X).rebind(moved)(X, options=options) for options in PATHS]
    for output in (*outputs, whole * 2):
        np.testing.assert_array_equal(output, 2 * X)
    with jax.transfer_guard("disallow_explicit"), pytest.raises(ifrt.Error, match="Disallowed"):
        client.put(X)
