"""One worker's calls do what they do on a local backend."""

import asyncio
import math

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ifrt_profiling
import ifrt_py as ifrt
import ifrt_remote
import onnx_models
import toy_model
from ifrt_py import serving, testing
from ifrt_remote import frames, messages, tensors
from onnx_models import FOREVER, keyed
from packed_programs import assert_close, normal, weight
from remote_workers import books

LARGE = np.arange(2**15, dtype=np.float32)


def add_one(client, donate=()):
    return client.compile(ifrt.Program.from_jax(lambda x: x + 1, LARGE, donate_argnums=donate))


@pytest.mark.parametrize(
    ("backend", "only"),
    [("onnxruntime", ()), ("cpu", "runtime"), pytest.param("cpu", (), marks=pytest.mark.long)],
)
def test_it_passes_the_conformance_suite(serve, backend, only):
    address = serve("--socket", "s", "--backend", backend).addresses["unix"]
    report = testing.run("remote", quick=only != () or backend != "cpu", only=only, address=address)
    assert report.ok and len(report.outcomes) > 40, report


@given(
    st.sampled_from([bool, "u1", "i8", "f2", "c16", ml_dtypes.bfloat16, ml_dtypes.int4]),
    arrays.arrays("u1", arrays.array_shapes(min_dims=0, min_side=0), elements=st.integers(0, 1)),
)
def test_any_array_travels_unchanged(dtype, bits):
    array = bits.astype(dtype).T
    frame = frames.encode(messages.Put(1, tensors.to_wire(array)))
    back = tensors.from_wire(frames.decode(memoryview(frame)[4:], messages.FromWorker).tensor)
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_options_arrive_exactly(server, client):
    sent = {"yes": True, "one": 1, "real": 1.0, "nan": math.nan, "zero": -0.0, "most": 2**63 - 1}
    sent |= {"list": [1, -(2**63)], "none": [], "text": "1\0\N{SNOWMAN}", "profiling_key": "exact"}
    options = ifrt.ExecuteOptions(launch_id=-7, custom_options=sent)
    ifrt_remote.served_model(client, "scale").execute([np.ones((1, 3), "f4")], options).wait()
    (record,) = (each for each in books(server, "exact").records() if each.key == "exact")
    assert (record.custom_options, record.launch_id) == (options.custom_options, -7)


def test_a_chain_is_sent_while_its_start_waits_and_its_outputs_stay_on_the_server(client):
    spin, step = ifrt_remote.served_model(client, "spin"), add_one(client, donate=0)
    value, blocker = client.put(LARGE), spin.execute([FOREVER[0]])
    for _ in range(50):
        value = step(value)
    assert not value.is_ready()
    assert blocker.cancel()
    with pytest.raises(ifrt.CancelledError):
        blocker.wait()
    np.testing.assert_array_equal(value, LARGE + 50)
    assert not isinstance(value.slot.buffer.place, np.ndarray)


def test_donation_spares_a_copy_a_kept_argument_and_an_earlier_reader(client):
    donating, reading = add_one(client, donate=0), add_one(client)
    x, kept, read = client.put([LARGE] * 3)
    copy = client.put(x)
    blocker = ifrt_remote.served_model(client, "spin").execute([FOREVER[0]])
    earlier = reading(read)
    elsewhere = {"execution_stream_id": 1}
    for given_up in (x, read):
        donating.execute([given_up], ifrt.ExecuteOptions(**elsewhere)).wait()
    donating.execute([kept], ifrt.ExecuteOptions(0, [0], **elsewhere)).wait()
    blocker.cancel()
    assert x.is_deleted() and read.is_deleted()
    np.testing.assert_array_equal([copy, kept, np.asarray(earlier) - 1], [LARGE] * 3)


def test_weights_are_packed_on_the_server_and_can_be_read_and_replaced(client):
    w, other, b, x = weight(256, 128), weight(256, 128, seed=2), normal(128), normal(4, 256)
    exe = client.compile(ifrt.Program.from_jax(lambda w, b, x: x @ w + b, w, b, x))
    bound = exe.bind(w, pack=True).bind(b)
    assert [spec.shape for spec in bound.packed] == [w.shape] and not exe.bind(w).packed
    assert_close(bound(x), x @ w + b)
    assert_close(bound.rebind(other, b)(x), x @ other + b)
    assert_close(exe(*bound.bound_arrays, x), x @ w + b)
    np.testing.assert_array_equal(bound.bound_arrays[0], w)
    assert bound.cost_analysis()["flops"] > 0 and bound.memory_stats()
    bound.bound_arrays[0].delete()
    with pytest.raises(ifrt.InvalidArgumentError, match="deleted or donated after bind"):
        bound(x)


def test_one_workers_narrow_packing_rounds_nobody_elses_weights(client, connect):
    w, x = weight(256, 128, seed=3), normal(4, 256)
    program = ifrt.Program.from_jax(lambda w, x: x @ w, w, x)
    narrow = client.compile(program).bind(w, pack="int8")
    assert 1e-4 < np.abs(np.asarray(narrow(x)) - x @ w).max() < 0.05
    assert_close(connect().compile(program).bind(w, pack=True)(x), x @ w)
    np.testing.assert_array_equal(narrow.bound_arrays[0], w)
    with pytest.warns(RuntimeWarning, match="of w, it goes into multiply"):
        client.compile(ifrt.Program.from_jax(lambda w: w * 2, w)).bind(w, pack=True)


def test_a_queues_deadline_stops_the_run_on_the_server(server, client):
    spin = ifrt_remote.served_model(client, "spin")
    with serving.Queue(spin) as queue:
        with pytest.raises(ifrt.DeadlineExceededError):
            queue.submit([FOREVER[0]], keyed("late"), timeout=0.05).result()
        assert np.asarray(queue.submit([np.int64(0)]).result()[0]) == 1
    client.wait()
    assert books(server, "late").explain("late").request.outcome == "deadline"


def test_cancelling_a_task_takes_its_call_out_of_line(server, client):
    spin = ifrt_remote.served_model(client, "spin")

    async def cancel_all():
        tasks = [asyncio.ensure_future(spin.execute([FOREVER[0]], keyed(n))) for n in range(5)]
        await asyncio.sleep(0)
        for task in reversed(tasks):
            task.cancel()
        await asyncio.wait(tasks)

    asyncio.run(cancel_all())
    client.wait()
    assert {books(server, n).explain(n).request.outcome for n in range(5)} == {"cancelled"}


def test_a_failure_is_told_once_and_reaches_those_that_take_its_output(server, client):
    lookup = client.compile(
        onnx_models.program("""lookup (int64[2] i) => (int64[2] y)
        <int64[2] table = {1, 0}> { y = Gather(table, i) }""")
    )
    first = lookup.execute([np.int64([0, 5])], keyed("k"))
    last = lookup.execute(lookup.execute(first.outputs).outputs)
    with pytest.raises(ifrt.ExecutionError, match="out of data bounds") as caught:
        first.wait()
    assert str(caught.value).count("lookup (profiling key 'k') failed") == 1
    with pytest.raises(ifrt.ExecutionError, match="out of data bounds") as caught:
        last.wait()
    assert str(caught.value).count("an input comes from a failed execution") == 1


def test_strings_sequences_and_maps_travel(server, client):
    def compiled(name):
        return client.compile(ifrt.Program.load(server.folder / f"{name}.onnx"))

    long = "\N{SNOWMAN}" * 100_000
    joined = compiled("join")(["a", long], client.put(np.array(["", "b"])))
    assert np.asarray(joined).tolist() == ["a", long + "b"]
    assert np.asarray(compiled("labels")(np.float32([[0, 1]]))).tolist() == [{"no": 0, "yes": 1}]
    graph = "g (seq(float[N]) s) => (float[M] y) { y = ConcatFromSequence<axis = 0>(s) }"
    concat = client.compile(onnx_models.program(graph))
    assert np.asarray(concat([np.float32([1]), np.float32([2, 3])])).tolist() == [1, 2, 3]


def test_what_cannot_travel_is_refused_by_name(client):
    def talks(x):
        jax.debug.print("{}", x)
        return x

    with pytest.raises(ifrt.CompileError, match=r"talks cannot travel.*python_cpu_callback"):
        client.compile(ifrt.Program.from_jax(talks, LARGE))
    dumping = ifrt.CompileOptions(compiler_options={"xla_dump_to": "dump"})
    with pytest.raises(ifrt.CompileError, match=r"xla_dump_to.*--trust"):
        client.compile(ifrt.Program.from_jax(abs, LARGE), dumping)
    graph = "g (float[1] x, float[1] w = {2}) => (float[1] y) { y = Mul(x, w) }"
    with pytest.raises(ifrt.UnimplementedError, match=r"'w' has a default.*dims=\{'w': \(1,\)\}"):
        client.compile(onnx_models.program(graph))(x=np.float32([1]), w=np.float32([3]))
    with pytest.raises(ifrt.NotFoundError, match="did you mean 'scale'"):
        ifrt_remote.served_model(client, "scales")


def test_a_jax_program_moves_there_unchanged(server, monkeypatch):
    monkeypatch.setenv("IFRT_BACKEND", "remote")
    monkeypatch.setenv("IFRT_ADDRESS", server.addresses["unix"])

    def noisy(key, tree):
        key, own = jax.random.split(key)
        return key, {"y": tree["x"] + jax.random.randint(own, (), 0, 99)}

    key, tree = jax.random.key(0), {"x": LARGE}
    with ifrt.get_client() as client:
        after, result = ifrt.jit(noisy, client=client)(key, tree)
    assert client.name == "remote"
    np.testing.assert_array_equal(result["y"], noisy(key, tree)[1]["y"])  # after the close, too
    assert after == noisy(key, tree)[0]


def test_a_workers_own_batch_gives_each_member_its_record(server, client):
    rows = serving.Padded(["batch"], np.float32)
    buckets = serving.Buckets(client, jnp.negative, rows, sizes={"batch": [4]})
    spin, keys = ifrt_remote.served_model(client, "spin"), [f"member-{n}" for n in range(3)]
    requests = [ifrt.Request(keyed(key, tenant=key), weight=n + 1) for n, key in enumerate(keys)]
    spin.execute_for(requests, [np.int64(1000)]).wait()
    client.wait()
    records = [each for each in books(server, *keys).records() if each.key in keys]
    assert [(r.custom_options["tenant"], r.batch_size) for r in records] == [(k, 3) for k in keys]
    assert records[2].run_ns == pytest.approx(3 * records[0].run_ns, abs=3)
    np.testing.assert_array_equal(buckets(np.float32([1, 2])), [-1, -2])


def test_an_engine_generates_there_and_its_tokens_count_once(server, client, tmp_path):
    model = toy_model.WEIGHTS, toy_model.prefill, toy_model.step, toy_model.STATE
    engine = serving.Engine(client, *model, sizes={"slots": 2, "context": 16, "chunk": 4})
    with ifrt_profiling.Ledger(client, path=tmp_path / "worker"), engine:
        streams = [engine.generate([n, 2], max_tokens=5, options=keyed(f"g{n}")) for n in (1, 3)]
        assert list(map(list, streams)) == [toy_model.greedy([n, 2], 5) for n in (1, 3)]
    client.wait()
    alone = books(server, "g1").explain("g1").request
    both = ifrt_profiling.load(tmp_path / "worker", server.folder / "ledger.jsonl").explain("g1")
    assert (both.request.generation.tokens, both.request.executions) == (5, alone.executions)
