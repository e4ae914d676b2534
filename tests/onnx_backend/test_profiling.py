"""Each request's own ops, and the whole way to `explain` without jax."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import ifrt_profiling
import ifrt_py as ifrt
from benchmarks.onnx_peer import FILE, REPOSITORY
from examples.hub import model_folder
from ifrt_onnxruntime import tracer
from onnx_models import ADD, COUNT, SHARES, keyed, model, program

ROW = np.float32([[1, 2, 3]])


def steps_of(ops):
    return sum(op.source == "body/Add" for op in ops)


def test_concurrent_requests_each_get_their_own_ops(client):
    count = client.compile(program(COUNT))
    began = time.time_ns()
    with ifrt_profiling.trace(client) as trace, ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: count.execute([np.int64([n])], keyed(n)).wait(), range(1, 41)))
    assert [steps_of(trace.ops(n)) for n in range(1, 41)] == list(range(1, 41))
    ops = trace.ops(40)
    (loop,) = [op for op in ops if op.kind == "Loop"]
    body = [op for op in ops if loop.start_ns <= op.start_ns < loop.end_ns and op is not loop]
    assert loop.self_ns == loop.duration_ns - sum(op.duration_ns for op in body)
    assert all(began <= op.start_ns and op.end_ns <= time.time_ns() for op in ops)
    assert trace.dropped == 0


def test_the_sampler_keeps_the_ops_of_the_request_that_asks(client):
    count = client.compile(program(COUNT))
    with ifrt_profiling.Sampler(client) as sampler:
        others = [count.execute([np.int64([5])], keyed(f"other-{n}")) for n in range(3)]
        count.execute([np.int64([7])], keyed("wanted", profile=True)).wait()
        assert steps_of(sampler.ops("wanted")) == 7
    assert [np.asarray(result.wait()[0]).tolist() for result in others] == [[5]] * 3


def test_calls_on_the_fast_path_are_traced_and_any_name_stays_text(client):
    made = model(ADD)
    made.graph.node[0].name = name = 'a "quoted" \\ layer é/Add'
    add = client.compile(ifrt.Program.from_onnx(made))
    for _ in range(3):
        add.execute([ROW, ROW]).wait()
    with ifrt_profiling.trace(client) as trace:
        add.execute([ROW, ROW], keyed("k")).wait()
    assert [(op.source, op.kind) for op in trace.ops("k")] == [(name, "Add")]


def test_ops_past_the_bound_are_counted(client, monkeypatch):
    monkeypatch.setattr(tracer, "MAX_PROFILE_BYTES", 10)
    with ifrt_profiling.trace(client) as trace:
        client.compile(program(SHARES)).execute([ROW], keyed("k")).wait()
    assert trace.dropped == 2


@pytest.mark.model
def test_minilm_gives_onnx_runtimes_own_outputs_also_when_saved(client, tmp_path):
    import onnxruntime

    path = model_folder(REPOSITORY, [FILE]) / FILE
    ids = np.random.default_rng(0).integers(1000, 9000, (2, 16))
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    (expected,) = onnxruntime.InferenceSession(path).run(None, feed)
    embed = client.compile(ifrt.Program.from_onnx(path))
    embed.save(tmp_path / "minilm.ifrt")
    for executable in (embed, client.load(tmp_path / "minilm.ifrt", strict=True)):
        with ifrt_profiling.trace(client) as trace:
            np.testing.assert_array_equal(executable(**feed, options=keyed("k")), expected)
        assert any(op.source.startswith("encoder/layer.5/intermediate/") for op in trace.ops("k"))


def test_serving_profiling_and_the_command_line_import_no_jax(python, tmp_path):
    onnx.save(model(SHARES), tmp_path / "shares.onnx")
    np.savez(tmp_path / "in.npz", x=ROW)
    code = """
        import sys, numpy as np, ifrt_profiling, ifrt_py as ifrt
        import ifrt_cli as cli
        from ifrt_py import serving
        client, x = ifrt.get_client("onnxruntime"), np.ones((1, 3), "f4")
        program = ifrt.Program.load("shares.onnx")
        cache = ifrt.CompileOptions(cache=ifrt.CompileCache("cache"))
        buckets = serving.Buckets(client, program, sizes={"batch": (2,)}, options=cache)
        ledger = ifrt_profiling.Ledger(client, path="ledger.jsonl")
        sampler = ifrt_profiling.Sampler(client)
        fair = serving.FairShare("tenant")
        with serving.Queue(buckets, batching=serving.Batching(), fair=fair) as queue:
            with ifrt.request("req-1", tenant="a", profile=True):
                queue.submit(client.put({"x": x})).result()
        assert sampler.ops("req-1") and "req-1" in str(ledger.explain("req-1"))
        ledger.close()
        for line in (
            "inspect shares.onnx", "compile shares.onnx -o saved.ifrt", "run saved.ifrt -i in.npz",
            "options onnxruntime", "explain --key req-1 ledger.jsonl", "report ledger.jsonl",
        ):
            try:
                cli.main(line.split())
            except SystemExit as end:
                assert not end.code
        print(sorted({"jax", "jaxlib", "onnx", "onnxruntime", "torch"} & set(sys.modules)))
    """
    options = {"IFRT_OPTIONS": "onnxruntime.threads=1"}
    assert python(code, fresh=True, env=options).splitlines()[-1] == "[]"
