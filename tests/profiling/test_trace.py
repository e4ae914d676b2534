import asyncio
import collections
import gzip
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_profiling
import ifrt_py as ifrt


def test_every_op_belongs_to_its_own_execution_beside_threads_and_plain_jit(
    client, model, awkward_keys
):
    plain, stop = jax.jit(lambda x: jnp.cos(x @ x)), threading.Event()
    noise = jnp.ones((64, 64))

    def make_noise():
        while not stop.is_set():
            plain(noise).block_until_ready()

    keys = [*awkward_keys, 7, True, 1, *(f"req-{n}" for n in range(21))]
    with ifrt_profiling.trace(client) as trace, ThreadPoolExecutor(9) as threads:
        threads.submit(make_noise)
        list(threads.map(lambda n: model(keys[n], rounds=n, launch_id=5), range(len(keys))))
        stop.set()
    assert sorted(map(repr, trace.keys())) == sorted(map(repr, keys))
    assert [model.rounds(trace.ops(key)) for key in keys] == list(range(len(keys)))
    assert not any("cos" in op.source for key in [*keys, None] for op in trace.ops(key))


def test_tasks_keep_their_ambient_keys(client, model):
    async def request(number):
        with ifrt.custom_options({"profiling_key": f"task-{number}"}):
            await asyncio.sleep(0)
            await model(None, rounds=number)

    async def serve():
        await asyncio.gather(*map(request, range(8)))

    with ifrt_profiling.trace(client) as trace:
        asyncio.run(serve())
    assert [model.rounds(trace.ops(f"task-{n}")) for n in range(8)] == list(range(8))


def test_a_trace_holds_what_its_client_launched_inside_it(client, model):
    other = type(model)(ifrt.get_client())
    model("before", 50)
    with ifrt_profiling.trace(client) as trace:
        model("twice", 2), model("twice", 3), model(None, 4), other("elsewhere").wait()
        model.exe.delete()
        with pytest.raises(ifrt.FailedPreconditionError, match="still running"):
            trace.keys()
    assert trace.keys() == ["twice"]
    assert [model.rounds(trace.ops(key)) for key in ("twice", None, "before")] == [5, 4, 0]


def test_an_op_has_its_source_line_device_and_time(client, model):
    with ifrt_profiling.trace(client) as trace:
        model("k")
    (record,) = trace.records("k")
    product = next(op for op in trace.ops("k") if op.source == "入口/dot_general")
    file, _, line = product.location.rpartition(":")
    with open(file, encoding="utf-8") as source:  # noqa: PTH123
        assert "jnp.tanh(x @ x)" in source.readlines()[int(line) - 1]
    assert product.device == f"{client.devices[0].platform}:0"
    assert product.duration_ns > 0
    assert abs(product.start_ns - record.start_ns) < 30 * 10**9
    assert not any("probe" in op.kind for op in trace.ops("k"))


def test_nested_ops_count_once_in_every_total(model):
    with ifrt.get_client("cpu") as client, ifrt_profiling.trace(client) as trace:
        model = type(model)(client)
        model("few", 2), model("many", 40)
    ops = trace.ops("many")
    (loop,) = (op for op in ops if op.kind == "while")
    inside = [op for op in ops if op is not loop and "while" in op.source]
    assert loop.self_ns == loop.duration_ns - ifrt_profiling.analysis.op_totals.busy_ns(inside)
    sums = {sum(trace.totals("many", by).values()) for by in ("op", "scope", "location", "device")}
    assert sums == {sum(op.self_ns for op in ops)}
    assert {"入口", "loop/step"} <= set(trace.totals("many", "scope"))
    assert "loop/step" not in trace.totals("many", "scope", depth=1)
    comparison = trace.compare("few", "many", "scope")
    assert comparison.rows["loop/step"] == tuple(
        trace.totals(k, "scope")["loop/step"] for k in ("few", "many")
    )
    assert str(comparison).split()[:3] == ["few", "many", "change"]


def test_an_op_that_the_compiler_made_takes_its_neighbours_scope(client):
    @jax.named_scope("mix")
    def mix(x):
        return jnp.tanh(jnp.einsum("btd,bt->bd", jnp.sin(x), jnp.cos(x[..., 0])))

    x = np.ones((2, 9, 384), np.float32)
    exe = client.compile(ifrt.Program.from_jax(mix, x))
    with ifrt_profiling.trace(client) as trace:
        exe(x)
    assert set(trace.totals(None, "scope", depth=1)) == {"mix"}


def test_a_block_that_raises_still_gives_its_trace_and_frees_the_profiler(client, model):
    with pytest.raises(ZeroDivisionError), ifrt_profiling.trace(client) as first:
        model("k", 3), 1 / 0
    with ifrt_profiling.trace(client) as second:
        model("k", 2)
    assert (model.rounds(first.ops("k")), model.rounds(second.ops("k"))) == (3, 2)


def test_one_profiler_at_a_time_and_neither_harms_the_other(client, model, tmp_path):
    with ifrt_profiling.trace(client) as trace:
        with (
            pytest.raises(ifrt.FailedPreconditionError, match="another trace"),
            ifrt_profiling.trace(client),
        ):
            pass
        with pytest.raises(RuntimeError, match="already been started"):
            jax.profiler.start_trace(tmp_path)
        model("ours", 2)
    assert model.rounds(trace.ops("ours")) == 2

    with jax.profiler.trace(tmp_path):
        with (
            pytest.raises(ifrt.FailedPreconditionError, match=r"jax\.profiler"),
            ifrt_profiling.trace(client),
        ):
            pass
        model("007").wait(), model("a,b=c#d").wait()
    profile = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    names = {e.name for plane in profile.planes for line in plane.lines for e in line.events}
    assert {"ifrt execute 007", "ifrt execute a,b=c%23d"} <= names


@pytest.fixture
def trace(client, model, awkward_keys):
    with ifrt_profiling.trace(client) as trace, ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda key: model(key, 3, tenant=key, nan=float("nan")), awkward_keys * 2))
    return trace


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_a_saved_trace_loads_whole(trace, tmp_path, name):
    trace.save(tmp_path / name)
    assert ifrt_profiling.load(tmp_path / name).entries() == trace.entries()


def test_the_json_follows_the_trace_event_format(trace, tmp_path, awkward_keys):
    trace.save(tmp_path / "trace.json.gz")
    text = gzip.decompress((tmp_path / "trace.json.gz").read_bytes())
    by_phase = collections.defaultdict(list)
    for event in json.loads(text, parse_constant=pytest.fail)["traceEvents"]:
        by_phase[event["ph"]].append(event)
    groups = {e["pid"]: e["args"]["name"] for e in by_phase["M"] if e["name"] == "process_name"}
    assert sorted(groups.values()) == sorted(awkward_keys)
    drawn = collections.Counter(groups[e["pid"]] for e in by_phase["X"] if e["cat"] == "op")
    assert drawn == {key: len(trace.ops(key)) for key in awkward_keys}

    # Slices of one track nest or are apart; a viewer drops any that cross.
    tracks = collections.defaultdict(list)
    for e in by_phase["X"]:
        tracks[e["tid"]].append((round(e["ts"] * 1000), round((e["ts"] + e["dur"]) * 1000)))
    pairs = (pair for spans in tracks.values() for pair in itertools.combinations(spans, 2))
    assert all(a[0] <= b[0] and (b[1] <= a[1] or a[1] <= b[0]) for a, b in pairs)

    # An arrow's end binds to the slice that encloses it on its track.
    at = {(e["tid"], e["ts"], e["cat"] == "op" or e["name"]) for e in by_phase["X"]}
    assert len(by_phase["s"]) == len(trace.records())
    ends = {e["id"]: e for e in by_phase["f"]}
    for start in by_phase["s"]:
        end = ends[start["id"]]
        assert {(start["tid"], start["ts"], "dispatch"), (end["tid"], end["ts"], True)} <= at
        assert (start["pid"], end["bp"]) == (end["pid"], "e")
        assert start["ts"] <= end["ts"]


def test_the_protobuf_has_balanced_slices_and_whole_arrows(trace, tmp_path, awkward_keys):
    pytest.importorskip("perfetto")
    from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

    from ifrt_profiling.perfetto import write_perfetto

    write_perfetto(trace, tmp_path / "trace.pftrace")
    packets = Trace.FromString((tmp_path / "trace.pftrace").read_bytes()).packet
    tracks = [p.track_descriptor for p in packets if p.HasField("track_descriptor")]
    assert sorted(t.name for t in tracks if not t.parent_uuid) == sorted(awkward_keys)
    depth, clock = collections.Counter(), collections.Counter()
    for packet in (p for p in packets if p.HasField("track_event")):
        track = packet.track_event.track_uuid
        depth[track] += 1 if packet.track_event.type == TrackEvent.TYPE_SLICE_BEGIN else -1
        assert depth[track] >= 0
        assert packet.timestamp >= clock[track]
        clock[track] = packet.timestamp
    assert set(depth.values()) == {0}
    starts = {i: p.track_event.name for p in packets for i in p.track_event.flow_ids}
    assert list(starts.values()) == ["dispatch"] * len(trace.records())
    assert starts.keys() == {i for p in packets for i in p.track_event.terminating_flow_ids}


def test_traces_can_be_read_where_warnings_are_errors(python):
    code = """
        import gc, warnings
        import ifrt_profiling, ifrt_py as ifrt
        from gates import MATRIX

        client = ifrt.get_client()
        exe = client.compile(ifrt.Program.from_jax(lambda x: x @ x, MATRIX))
        warnings.simplefilter("error")
        for _ in range(3):
            with ifrt_profiling.trace(client) as trace:
                for _ in range(300):
                    exe.execute([MATRIX])
            print(len(trace.ops(None)) >= 300)
            gc.collect()
    """
    assert python(code).split() == ["True"] * 3


def test_the_conversions_of_bfloat16_weights_have_their_users_scope_and_line(client):
    def two_layers(first, second, x):
        for name, weight in (("first", first), ("second", second)):
            with jax.named_scope(name):
                x = jnp.tanh(x @ weight)
        return x

    args = [np.ones(shape, jnp.bfloat16) for shape in ((256, 512), (512, 256), (1, 1, 256))]
    exe = client.compile(ifrt.Program.from_jax(two_layers, *args))
    with ifrt_profiling.trace(client) as trace, ifrt.request("r"):
        exe(*args).block_until_ready()
    ops = trace.ops("r")
    assert {op.source.partition("/")[0] for op in ops} == {"first", "second"}
    assert all("test_trace.py:" in op.location for op in ops)
