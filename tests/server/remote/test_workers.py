"""Several workers share one server, and come and go."""

import concurrent.futures
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

import ifrt_profiling
import ifrt_py as ifrt
import ifrt_remote
import onnx_models
from gates import PATIENCE
from onnx_models import FOREVER, keyed
from remote_workers import books, until

HUGE = 2**24  # elements; the system takes so many bytes back at once
FIRST = f"first (float[{HUGE}] w, float[1] x) => (float[1] y) <int64[1] i = {{0}}> "
FIRST += "{ one = Gather(w, i) y = Add(one, x) }"
WORKER = """
import sys, numpy as np, ifrt_py as ifrt, ifrt_remote
client = ifrt.get_client("remote", address=sys.argv[1])
spin, held = ifrt_remote.served_model(client, "spin"), client.put(np.ones(2**25, "f4"))
with ifrt.request(sys.argv[2]):
    results = [spin.execute([np.int64(2**62)]) for _ in range(4)]
    client.memory_stats()  # by its answer, the server has the calls
    print("running", flush=True)
    results[0].wait()
"""


def mebibytes(served):
    return psutil.Process(served.process.pid).memory_info().rss >> 20


def test_equal_programs_compile_once_whoever_asks_and_wherever_they_were_traced(server, connect):
    def once(x):
        return x * 3

    x = np.float32([1, 2])
    programs = [ifrt.Program.from_jax(once, x), ifrt.Program.from_jax(once, x)] * 2
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        compiled = list(pool.map(lambda program: connect().compile(program), programs))
    assert [np.asarray(exe(x, options=keyed("once"))).tolist() for exe in compiled] == [[3, 6]] * 4
    compiles = books(server, "once")._store.compiles
    assert sum((each.kind, each.executable) == ("compile", "once") for each in compiles) == 1


def test_equal_weights_are_held_once_and_no_worker_can_spoil_them(serve, connect):
    served, program = serve("--socket", "s"), onnx_models.program(FIRST)
    weights, x = np.full(HUGE, 5, "f4"), np.float32([1])
    clients = [connect(served) for _ in range(4)]
    bound = [clients[0].compile(program).bind(weights)]
    with_one = mebibytes(served)
    bound += [client.compile(program).bind(weights) for client in clients[1:]]
    until(lambda: mebibytes(served) < with_one + 32)
    other = bound[1].rebind(weights + 1)
    donating = clients[2].compile(program.with_signature(donated_inputs=(0,)))
    donating(bound[2].bound_arrays[0], x).block_until_ready()
    assert [np.asarray(exe(x)).item() for exe in (bound[0], bound[3], other)] == [6, 6, 7]


@pytest.mark.parametrize(("mixes_rows", "largest"), [(False, 8), (True, 1)])
def test_calls_of_all_workers_share_a_batch_if_rows_are_independent(
    server, connect, mixes_rows, largest
):
    # Each run takes long enough for the other calls to arrive meanwhile.
    steps = " ".join(f"m{n + 1} = MatMul(m{n}, w)" for n in range(40))
    end = "s = ReduceMean(m40) y = Sub(m40, s)" if mixes_rows else "y = Neg(m40)"
    graph = f"g (float[N,64,256] m0) => (float[N,64,256] y) {{ {steps} {end} }}"
    model = onnx_models.model(graph)
    model.graph.initializer.append(
        onnx_models.onnx.numpy_helper.from_array(np.eye(256, dtype="f4"), "w")
    )
    compiled = [connect().compile(ifrt.Program.from_onnx(model)) for _ in range(2)]
    keys = [f"{mixes_rows}-{n}" for n in range(64)]
    results = [
        compiled[n % 2].execute([np.full((1, 64, 256), n, "f4")], keyed(key, worker=n % 2))
        for n, key in enumerate(keys)
    ]
    for n, result in enumerate(results):
        assert (np.asarray(result.wait()[0]) == (0 if mixes_rows else -n)).all()
    batches = {}
    for record in books(server, *keys).records():
        if record.key in keys:
            batches.setdefault(record.execution_id, set()).add(record.custom_options["worker"])
    assert max(map(len, batches.values())) == min(largest, 2)


def test_the_servers_books_name_a_blocker_from_another_worker_and_the_wire(
    server, connect, tmp_path
):
    heavy, light = connect(), connect()
    spins = [ifrt_remote.served_model(client, "spin") for client in (heavy, light)]
    with ifrt_profiling.Ledger(light, path=tmp_path / "worker"):
        with ifrt.request("hog", tenant="heavy"):
            hogs = [spins[0].execute([FOREVER[0]]) for _ in range(2)]
            heavy.memory_stats()  # by its answer, the server has the calls
        with pytest.raises(KeyError), ifrt.request("victim", tenant="light"):
            result = spins[1].execute([np.int64(1)])
            with pytest.raises(ifrt.DeadlineExceededError):
                result.wait(0.05)
            for hog in hogs:
                hog.cancel()
            np.asarray(light.put(np.zeros(2**20, "f4")))
            result.wait()
            raise KeyError("after its call")
        spins[1].execute([np.int64(1)], keyed("plain")).wait()
    files = tmp_path / "worker", server.folder / "ledger.jsonl"
    alone, together = books(server, "hog", "victim", "plain"), ifrt_profiling.load(*files)
    own = ifrt_profiling.load(files[0]).explain("victim")
    for why in (alone.explain("victim"), together.explain("victim")):
        assert (why.waited_behind[0].key, why.request.error) == ("hog", own.request.error)
        assert (why.request.executions, why.request.latency_ns) == (1, own.request.latency_ns)
        assert why.parts["wire"] > 0 and "on the wire" in str(why)
        assert sum(why.parts.values()) == why.request.latency_ns
    assert [request.key for request in together.requests()].count("plain") == 1
    assert together.explain("plain").request.executions == 1


@pytest.mark.parametrize("is_onnx", [False, True])
def test_a_sampled_requests_ops_come_back_to_its_worker_alone(server, connect, is_onnx, tmp_path):
    x, (client, other) = np.ones((64, 3), "f4"), (connect(), connect())
    program = onnx_models.program(onnx_models.ADD)
    if not is_onnx:
        program = ifrt.Program.from_jax(lambda x, y: x @ y.T, x, x)
    exe, key = client.compile(program), f"sampled-{is_onnx}"
    ledger = ifrt_profiling.Ledger(client, path=tmp_path / "worker")
    with ledger, ifrt_profiling.Sampler(client) as sampler, ifrt_profiling.trace(other) as trace:
        exe.execute([x, x], keyed("not sampled"))
        exe.execute([x, x], keyed(key, profile=True))
        other.compile(program).execute([x, x], keyed("traced")).wait()
        ops = sampler.ops(key)
    assert any(("Add" if is_onnx else "dot_general") in op.source for op in ops)
    assert [op.name for op in trace.ops("traced")] == [op.name for op in ops]
    assert not sampler.ops("not sampled") and len(trace.records()) == 1
    books(server, key)
    sampler.trace().save(tmp_path / "trace")
    together = ifrt_profiling.load(tmp_path / "trace", server.folder / "ledger.jsonl")
    assert together.ops(key) == ops and together.explain(key).request.executions == 1


def test_a_client_and_its_executables_survive_forks_and_never_import_jax(server, python):
    output = python(
        f"""
        import os, sys, numpy as np, ifrt_py as ifrt, onnx_models

        client = ifrt.get_client("remote", address={server.addresses["unix"]!r})
        graph = "g (float[N] w, float[N] x) => (float[N] y) {{ y = Mul(w, x) }}"
        plain = client.compile(onnx_models.program(graph).with_signature(donated_inputs=(1,)))
        exe, x = plain.bind(np.full(2**15, 2, "f4")), client.put(np.ones(2**15, "f4"))
        parent_has_gone, parent_is_here = os.pipe()

        def work(name):
            with ifrt.request(name):
                assert (np.asarray(exe(x)) == 2).all()  # each donates its own x
            assert not {{"jax", "jaxlib", "onnxruntime"}} & set(sys.modules)
            print(name, flush=True)

        with ifrt.request("before"):
            exe(np.ones(2**15, "f4")).block_until_ready()
        if (child := os.fork()) == 0:
            if os.fork() == 0:
                os.close(parent_is_here)
                os.read(parent_has_gone, 1)
                work("orphan")
            else:
                work("child")
        else:
            assert os.waitpid(child, 0)[1] == 0
            work("parent")
        """,
        fresh=True,
    )
    assert output.split() == ["child", "parent", "orphan"]
    ledger = books(server, "before", *output.split())
    assert {ledger.explain(key).request.outcome for key in ["before", *output.split()]} == {"ok"}


def test_children_of_multiprocessing_end_their_own_requests_and_not_their_parents(server, python):
    python(f"""
        import multiprocessing, ifrt_py as ifrt, ifrt_remote

        client = ifrt.get_client("remote", address={server.addresses["unix"]!r})
        spin = ifrt_remote.served_model(client, "spin")

        def work():
            spin.execute([0]).wait()
            with ifrt.request("the child's"):
                spin.execute([0]).wait()

        with ifrt.request("the parent's"):
            spin.execute([0]).wait()
            (child := multiprocessing.get_context("fork").Process(target=work)).start()
            child.join()
    """)
    ledger = books(server, *(keys := ("the child's", "the parent's")))
    ends = [(each.outcome, each.executions) for each in map(ledger.request, keys)]
    assert ends == [("ok", 1), ("ok", 2)]


def test_a_burst_of_greenlets_in_a_forked_worker_shares_one_connection(server, python):
    output = python(
        f"""
        import os, numpy as np, ifrt_py as ifrt, ifrt_remote

        client = ifrt.get_client("remote", address={server.addresses["unix"]!r})
        spin, large = ifrt_remote.served_model(client, "spin"), client.put(np.ones(2**14))
        if os.fork() == 0:
            import gevent, gevent.monkey

            gevent.monkey.patch_all()
            burst = [gevent.spawn(lambda: np.asarray(spin(0))) for _ in range(16)]
            burst += [gevent.spawn(lambda: np.asarray(large)[0]) for _ in range(1500)]
            gevent.joinall(burst, timeout=60)
            print(sum(each.value for each in burst), flush=True)
            os._exit(0)
        os.wait()
        """,
        fresh=True,
    )
    assert float(output) == 1516


def test_a_long_loop_on_xla_holds_up_nothing_else_of_its_worker(client):
    def loop(rounds):
        return jax.lax.fori_loop(0, rounds, lambda _, x: jax.numpy.tanh(x) + 1, np.float32(0))

    exe = client.compile(ifrt.Program.from_jax(loop, np.int32(0)))
    long = exe.execute([10**8])
    client.memory_stats()
    assert not long.done()


def test_a_killed_worker_frees_all_that_it_held_and_its_request_ends(server, client):
    process, spin = psutil.Process(server.process.pid), ifrt_remote.served_model(client, "spin")
    command = [sys.executable, "-c", WORKER, server.addresses["unix"], "killed"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
        assert worker.stdout.readline() == b"running\n"
        memory, files = mebibytes(server), process.num_fds()
        worker.kill()
    assert np.asarray(spin(np.int64(0))) == 1
    request = books(server, "killed").explain("killed").request
    assert request.outcome == "cancelled" and "worker went away" in request.error
    until(lambda: mebibytes(server) < memory - 100 and process.num_fds() < files)


def test_a_stored_ledger_with_time_on_the_wire_opens():
    path = Path(__file__).parents[2] / "profiling/fixtures/ledger-v3-wire.jsonl"
    parts = ifrt_profiling.load(path).explain("req-42").parts
    assert parts == {"running": 400, "wire": 300, "host": 200, "waiting": 100, "compile": 0}


def test_a_request_that_outlasts_its_client_is_unfinished_and_not_cancelled(server, connect):
    with ifrt.request("outlasting"), connect() as client:
        ifrt_remote.served_model(client, "spin").execute([0]).wait()
    ifrt_remote.served_model(connect(), "spin").execute([0], keyed("after it")).wait()
    assert books(server, "after it").explain("outlasting").request.outcome == "unfinished"


def test_pending_calls_fail_when_the_server_dies_and_a_new_client_works_once_it_is_back(
    serve, connect
):
    served = serve("spin.onnx", "--socket", "s")
    client = connect(served)
    spin, held = ifrt_remote.served_model(client, "spin"), client.put(np.ones(2**20))
    pending = [spin.execute([FOREVER[0]]) for _ in range(3)]
    served.kill()
    for attempt in (*(r.wait for r in pending), lambda: spin.execute([0]).wait(), held.__array__):
        with pytest.raises(ifrt.UnavailableError, match="make a new client once it is back"):
            attempt()
    with pytest.raises(ifrt.UnavailableError, match="ifrt serve --socket /"):
        connect(served)
    again = serve("spin.onnx", "--socket", "s", folder=served.folder)
    assert np.asarray(ifrt_remote.served_model(connect(again), "spin")(0)) == 1


def test_sigterm_lets_open_requests_finish_and_refuses_new_ones(serve, connect):
    served = serve("spin.onnx", "--socket", "s", "--ledger", "ledger.jsonl")
    spin = ifrt_remote.served_model(connect(served), "spin")
    outside = concurrent.futures.ThreadPoolExecutor(1)

    def is_refused():
        return isinstance(
            outside.submit(lambda: spin.execute([0]).wait()).exception(), ifrt.UnavailableError
        )

    with outside, ifrt.request("open"):
        spin.execute([0]).wait()
        served.process.send_signal(signal.SIGTERM)
        until(is_refused)
        assert np.asarray(spin(0)) == 1
    assert served.process.wait(PATIENCE) == 0 and not (served.folder / "s").exists()
    assert books(served, "open").explain("open").request.outcome == "ok"
