"""Jobs of real processes on loopback."""

import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import pytest

import ifrt_py as ifrt
from ifrt_xla import distributed

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
IMPORTS = """
import os, signal, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import jax, jax.numpy as jnp, numpy as np, pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
import ifrt_profiling, ifrt_py as ifrt, ifrt_xla
from ifrt_xla import distributed
from gates import keyed
address, count, index = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
"""
JOIN = """
job = distributed.initialize(address, count, index, cpu_device_count=2, patience=3, timeout=60)
"""
SET_UP = """
client = ifrt.get_client("cpu")
mesh = Mesh(np.array(client.devices), ("x",))
split = NamedSharding(mesh, P("x"))
X = np.arange(12, dtype=np.float32)
def on_each_device(callback, x):
    call = lambda v: ifrt_xla.host_callback(callback, v, v)
    return jax.shard_map(call, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)(x)
def dot(w, x):
    summed = lambda w, x: jax.lax.psum(w @ x, "x")
    return jax.shard_map(summed, mesh=mesh, in_specs=P("x"), out_specs=P())(w, x)
program = ifrt.Program.from_jax(dot, X, X)
"""


@pytest.fixture
def start(tmp_path):
    """Starts a job's processes, and ends any that are left."""
    started = []

    def start(body, *, count=2, indices=None, prelude=JOIN + SET_UP):
        (script := tmp_path / "job.py").write_text(IMPORTS + prelude + textwrap.dedent(body))
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        env = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), "JAX_PLATFORMS": "cpu"}
        for index in indices or range(count):
            with (tmp_path / f"{index}.log").open("w") as log:
                command = [sys.executable, script, address, str(count), str(index)]
                process = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=log, stderr=log)
            process.log = tmp_path / f"{index}.log"
            started.append(process)
        return started

    yield start
    for process in started:
        process.kill()
        process.wait()


def succeed(*processes):
    codes = [process.wait(150) for process in processes]
    assert codes == [0] * len(codes), "\n".join(p.log.read_text()[-3000:] for p in processes)


def test_a_leader_with_many_threads_gets_every_result_and_each_key_is_on_both_hosts(start):
    body = """
        weights = client.put(np.ones(12, np.float32), split)
        if not job.is_leader:
            with ifrt_profiling.Ledger(client) as ledger:
                job.follow(client, weights)
            assert ifrt_profiling.gather(ledger, job) is None
            sys.exit()
        with job.lead(client, weights) as leader, ifrt_profiling.Ledger(leader) as ledger:
            model = leader.compile(program).bind(weights)
            for bad in (X[:4], X.astype(int), client.put(X, split), leader.put(X)):
                with pytest.raises(ifrt.InvalidArgumentError, match="argument 0"):
                    model(bad, options=keyed("bad"))
            def call(key):
                with ifrt.custom_options({"tenant": "007"}):
                    return float(model.execute([X + key], keyed(key)).wait()[0])
            with ThreadPoolExecutor(8) as threads:
                assert list(threads.map(call, range(400))) == [66 + 12 * k for k in range(400)]
        whole = ifrt_profiling.gather(ledger, job)
        assert sorted(whole.keys()) == list(range(400))
        for key in whole.keys():
            hosts = [(r.process_index, r.custom_options["tenant"]) for r in whole.records(key)]
            assert sorted(hosts) == [(0, "007"), (1, "007")]
        from ifrt_profiling import report
        assert report.overview_text(whole).startswith("404 requests, 4 failed")
        assert report.key_text(whole, 7).count("cpu:") == 4 * ifrt_xla.has_probes()
    """
    succeed(*start(body))


def test_followers_keep_state_run_callbacks_and_serve_batches(start):
    body = """
        from ifrt_py import serving
        seen = []
        def noted(x):
            return on_each_device(lambda options, v: seen.append(options) or v, x)
        with_callback = ifrt.Program.from_jax(noted, X)
        if not job.is_leader:
            with ifrt_profiling.trace(client) as trace:
                job.follow(client, with_callback)
            assert seen == [{"profiling_key": "inside"}] * 2
            assert trace.ops("first") and trace.ops("first") == trace.ops("second")
            assert len(client.devices[0].client.live_arrays()) < 20
            sys.exit()
        with job.lead(client, with_callback) as leader:
            leader.compile(with_callback).execute([X], keyed("inside")).wait()
            with pytest.raises(ifrt.InvalidArgumentError, match="pass it to both"):
                leader.compile(ifrt.Program.from_jax(noted, X))

            state = leader.put(np.zeros(2**20, np.float32), split)
            step = leader.compile(ifrt.Program.from_jax(lambda s: s + 1, state, donate_argnums=0))
            for _ in range(50):
                state = step(state)
            step(state, options=ifrt.ExecuteOptions(non_donatable_input_indices=[0]))
            assert set(np.asarray(leader.put(state, NamedSharding(mesh, P())))) == {50}

            model = leader.compile(program).bind(X)
            batch = [ifrt.Request(keyed(key)) for key in ("first", "second")]
            assert float(model.execute_for(batch, [X]).wait()[0]) == X @ X
            with serving.Queue(model) as queue:
                assert float(queue.submit([X]).result()[0]) == X @ X
            assert leader.compile(ifrt.Program.from_jax(abs, 1))(-1) == 1
    """
    succeed(*start(body))


@pytest.mark.skipif(
    not hasattr(jax, "execution_options"), reason="needs jax 0.12.2; run make matrix"
)
def test_followers_hand_each_launchs_options_to_a_standard_kernel(start):
    body = """
        from pathlib import Path
        root = Path(os.environ["PYTHONPATH"]).parent
        sys.path.append(str(root))
        from examples import kernel
        from ifrt_py import serving
        kernel.register(root / "tests/xla/level.cc", "level")
        def levels(x):
            read = jax.ffi.ffi_call("level", jax.ShapeDtypeStruct((), np.float32))
            each = lambda v: jax.lax.all_gather(v[0] + read(), "x")
            specs = {"in_specs": P("x"), "out_specs": P()}
            return jax.shard_map(each, mesh=mesh, **specs, check_vma=False)(x)
        zeros = np.zeros(4, np.float32)
        shared = ifrt.Program.from_jax(levels, zeros)
        if not job.is_leader:
            job.follow(client, shared)
            sys.exit()
        def level(value):
            return ifrt.ExecuteOptions(custom_options={"level": value})
        def seen(output):
            first, *others = np.asarray(output).tolist()
            assert others == [first] * 3, output  # the last two devices are the follower's
            return first
        with job.lead(client, shared) as leader:
            exe = leader.compile(shared)
            for value, expected in (7, 7), (0.5, 0.5), (True, 101), ("abc", 203), ([1, 2], 302):
                assert seen(exe(zeros, options=level(value))) == expected
            assert seen(exe(zeros)) == -1
            with jax.execution_options(custom_options={"level": 8}):
                assert seen(exe(zeros)) == 8
            batch = [ifrt.Request(level(9)), ifrt.Request(level(9))]
            assert seen(exe.execute_for(batch, [zeros]).wait()[0]) == 9
            with serving.Queue(exe) as queue:
                assert seen(queue.submit([zeros], level(10)).result()[0]) == 10
            with ThreadPoolExecutor(4) as threads:
                found = threads.map(lambda n: seen(exe(zeros, options=level(n))), range(40))
                assert list(found) == list(range(40))
    """
    succeed(*start(body))


def test_an_adopted_job_makes_the_same_calls_and_a_difference_in_order_is_named(start):
    adopt = textwrap.dedent("""
        jax.config.update("jax_num_cpu_devices", 2)
        jax.distributed.initialize(
            address, count, index,
            cluster_detection_method="deactivate", coordinator_bind_address=address,
        )
        from ifrt_xla import jaxlib_api
        jaxlib_api.bind_cpu_collectives("127.0.0.1")
        job = distributed.initialize()
    """)
    body = """
        exe = client.compile(program)
        with job.checking_order(), ifrt_profiling.trace(client) as trace:
            assert float(exe(X, X, options=keyed("same"))) == X @ X
        if index == 1:  # a clock that is an hour ahead
            real = time.time_ns
            time.time_ns = lambda: real() + 3600 * 10**9
        offsets = job.clock_offsets()
        if job.is_leader:
            ahead, error = offsets[1]
            assert abs(ahead - 3600 * 10**9) <= error
        else:
            time.time_ns = real
        if (whole := ifrt_profiling.gather(trace, job)) is not None:
            assert len(whole.totals("same", "device")) == 4
            assert list(whole.clock_errors_ns) == [1]

        differ = "differ at execution 2: process 0 has dot .* key 'b', and process 1 .* key 'c'"
        with pytest.raises(ifrt.FailedPreconditionError, match=differ), job.checking_order():
            for key in "abc" if index == 0 else "acb":
                exe.execute([X, X], keyed(key)).wait()
        with pytest.raises(ifrt.Error, match="1 has no more"), job.checking_order():
            if index == 0:
                exe.execute([X, X])

        other = ifrt.Program.from_jax([abs, jnp.negative][index], X)
        unlike = f"process {1 - index} has shared value 0"
        with pytest.raises(ifrt.FailedPreconditionError, match=unlike):
            (job.lead if job.is_leader else job.follow)(client, other)
    """
    succeed(*start(body, prelude=adopt + SET_UP))


def test_by_default_processes_that_differ_get_an_error_and_no_sum(start):
    body = """
        from ifrt_xla import jaxlib_api, order
        whole = NamedSharding(mesh, P())
        exe, restarts = client.compile(program), iter(range(9))
        def refused(cause, call):
            for each in call, lambda: exe(X, X):  # nor does anything run after a difference
                with pytest.raises(ifrt.FailedPreconditionError, match=cause) as caught:
                    each()
            order.CHECKS[0] = order.DEFAULT = order.OrderCheck(f"ifrt/order/{next(restarts)}")
            assert float(exe(X, X, options=keyed("same"))) == X @ X
            return str(caught.value)

        said = refused("compare_keys=False", lambda: exe(X, X, options=keyed(f"secret-{index}")))
        assert "secret" not in said
        spread = lambda fn: jax.jit(fn, in_shardings=split, out_shardings=whole)
        unlike = [ifrt.Program.from_jax(spread(fn), X) for fn in (jnp.sum, jnp.cumsum)]
        refused("0 has sum .* 1 has cumsum", lambda: client.compile(unlike[index])(X))

        scale = jax.jit(jnp.dot, in_shardings=(whole, split), out_shardings=whole)
        scaled = client.compile(ifrt.Program.from_jax(scale, X, X))
        refused("put the same values", lambda: scaled(X + index, X))
        copied = client.put(client.put(X + index, whole), whole)
        refused("put the same values", lambda: scaled.bind(copied)(X))
        by_jax = lambda x: jax.make_array_from_callback(x.shape, whole, lambda _: x)
        refused("put the same values", lambda: scaled.bind(by_jax(X + index))(X))
        assert float(scaled.bind(X if index else by_jax(X))(X)) == X @ X
        own_rows = np.where(np.arange(12) // 6 == index, X, 0)
        assert float(scaled(X, own_rows)) == X @ X

        for settings in {"check_order": False}, {"compare_keys": False}:
            distributed.initialize(**settings)
            assert float(exe(X, X, options=keyed(index))) == X @ X
        stored = lambda: len(jaxlib_api.coordination_client().key_value_dir_get_bytes("ifrt/order"))
        before = stored()
        for _ in range(20):
            exe.execute([X, X]).wait()
        assert stored() <= before + 2

        distributed.initialize(timeout=1)
        if index == 0:  # which is late
            job.gather(b"")
        with pytest.raises(ifrt.Error, match="process 0 did not reach|1 has given up"):
            exe(X, X)
        if index == 1:
            job.gather(b"")
    """
    succeed(*start(body))


def test_shared_arrays_that_differ_in_any_two_processes_stop_them_all(start):
    body = """
        meet = job.lead if job.is_leader else job.follow
        # The first half is in processes 0 and 1, and the second in 1 and 2.
        grid = Mesh(np.array(client.devices).reshape(2, 3), ("half", "copy"))
        stale = np.where((np.arange(12) == 11) & (index == 2), 0, X)
        weights = client.put(stale, NamedSharding(grid, P("half")))
        with pytest.raises(ifrt.FailedPreconditionError, match="2 has other values in .* 1"):
            meet(client, program, weights)
        key = jax.random.wrap_key_data(client.put(np.uint32([0, index]), NamedSharding(mesh, P())))
        with pytest.raises(ifrt.FailedPreconditionError, match="other values in shared value 0"):
            meet(client, key)
    """
    succeed(*start(body, count=3))


@pytest.mark.long
@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
def test_a_lost_follower_fails_the_waiting_requests_by_name_and_the_ledger_is_whole(start, fate):
    body = f"""
        pids = job.gather(str(os.getpid()).encode())
        if not job.is_leader:
            job.follow(client)
        leader = job.lead(client)
        ledger = ifrt_profiling.Ledger(leader, path="ledger.jsonl")
        model = leader.compile(program).bind(X)
        for key in range(5):
            model.execute([X], keyed(key)).wait()
        os.kill(int(pids[1]), signal.{fate})
        def call(key):
            with pytest.raises(ifrt.UnavailableError, match="process 1 has not answered for 3 s"):
                for _ in range(3):
                    model.execute([X], keyed(key)).wait()
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(call, range(5, 13)))
        call("later")
        leader.close()
        stored = ifrt_profiling.load("ledger.jsonl")
        assert stored.dropped == 0
        assert [r.key for r in stored.records() if r.error is None][:5] == list(range(5))
        assert any(r.error and "process 1" in r.error for r in stored.records())
    """
    succeed(start(body)[0])


def test_a_failure_on_a_follower_stops_the_job_on_both_sides(start):
    body = """
        def fragile(x):
            return on_each_device(lambda _, v: v * (1 // (1 - index)), x)
        shared = ifrt.Program.from_jax(fragile, X)
        with pytest.raises(ifrt.UnavailableError, match="(?s)process 1 failed.*ZeroDivisionError"):
            if not job.is_leader:
                job.follow(client, shared)
            with job.lead(client, shared) as leader:
                exe = leader.compile(shared)
                while True:
                    exe.execute([X]).wait()
    """
    succeed(*start(body))


@pytest.mark.long
@pytest.mark.parametrize(("present", "absent"), [([0], "processes 1, 2"), ([1], "process 0")])
def test_a_host_that_never_joins_is_named(start, present, absent):
    body = f"""
        with pytest.raises(ifrt.DeadlineExceededError, match="^{absent}.* did not join the job"):
            distributed.initialize(address, count, index, timeout=1)
    """
    succeed(*start(body, count=3, indices=present, prelude=""))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((), "give coordinator_address"),
        (("host", 2, 0), "host:port"),
        (("127.0.0.1:1", 2, 2), "below"),
    ],
)
def test_bad_arguments_are_refused_before_anything_connects(args, message):
    with pytest.raises(ifrt.InvalidArgumentError, match=message):
        distributed.initialize(*args)


@pytest.mark.model
@pytest.mark.long
def test_the_tensor_parallel_example_equals_one_device(tmp_path):
    command = [sys.executable, "-m", "examples.tensor_parallel", "--out", tmp_path]
    env = {**os.environ, "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "4 devices differ from one by at most" in done.stdout
    assert "2 hosts" in done.stdout
