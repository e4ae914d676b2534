"""A program's own `InferenceSession`s, under `instrument`."""

import inspect
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import onnxruntime as ort
import pytest

import ifrt_profiling
import ifrt_py as ifrt
from gates import PATIENCE
from ifrt_onnxruntime import instrumentation, python_run_options
from ifrt_profiling import Ledger, Sampler

LOOP = """<ir_version: 9, opset_import: ["": 20]>
spin (float[N, 4] x, int64 rounds) => (float[N, 4] y) {
    y = Loop<body = step (int64 i, bool go, float[N, 4] v) => (bool on, float[N, 4] w) {
        on = Identity(go)  w = Tanh(v)
    }>(rounds, "", x)
}"""
MODEL = onnx.parser.parse_model(LOOP).SerializeToString()


def inputs(rows=2, rounds=3):
    return {"x": np.ones((rows, 4), np.float32), "rounds": np.array(rounds)}


def new_session(model=MODEL, **settings):
    options = ort.SessionOptions()
    for name, value in {"intra_op_num_threads": 2, "log_severity_level": 4, **settings}.items():
        setattr(options, name, value)
    return ort.InferenceSession(model, options)


def as_values(feed):
    return {name: ort.OrtValue.ortvalue_from_numpy(value) for name, value in feed.items()}


def with_binding(session, feed):
    binding, values = session.io_binding(), as_values(feed)
    binding.bind_cpu_input("x", np.ones((9, 4), np.float32))
    binding.clear_binding_inputs()
    binding.bind_input("x", "cpu", 0, np.float32, list(feed["x"].shape), values["x"].data_ptr())
    binding.bind_ortvalue_input(name="rounds", ortvalue=values["rounds"])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0]


def with_vectors(session, feed):
    native, values = ort.capi._pybind_state, as_values(feed)
    feeds, fetches = native.OrtValueVector(), native.OrtValueVector()
    for value in values.values():
        feeds.push_back(value._get_c_value())
    cpu = ort.OrtDevice.make("cpu", 0)._get_c_device()
    session.run_with_ortvaluevector(ort.RunOptions(), list(feed), feeds, ["y"], fetches, [cpu])
    return np.array(fetches[0].numpy())


def asynchronously(session, feed):
    answers = queue.SimpleQueue()
    session.run_async(None, feed, lambda *answer: answers.put(answer), "the user's data")
    outputs, data, error = answers.get(timeout=PATIENCE)
    assert data == "the user's data"
    if error:
        raise RuntimeError(error)
    return outputs[0]


RUNS = {
    "run": lambda session, feed: session.run(None, feed)[0],
    "keywords": lambda s, feed: s.run(input_feed=feed, output_names=["y"], run_options=None)[0],
    "positional options": lambda session, feed: session.run(None, feed, None)[0],
    "values": lambda session, feed: session.run_with_ort_values(None, as_values(feed))[0].numpy(),
    "binding": with_binding,
    "asynchronous": asynchronously,
    "vectors": with_vectors,
}


def outcome(run, *args):
    try:
        return run(*args).tolist()
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize("kind", RUNS)
def test_each_kind_of_run_is_one_execution_and_gives_what_it_would(kind):
    session, wrong = new_session(), inputs() | {"x": np.ones((2, 5), np.float32)}
    plain = [outcome(RUNS[kind], session, feed) for feed in (inputs(), wrong)]
    with ifrt_profiling.instrument(), Ledger() as ledger, ifrt_profiling.trace() as trace:
        for key, feed, expected in zip(("good", "bad"), (inputs(), wrong), plain, strict=True):
            with ifrt.request(key, tenant="acme"):
                assert outcome(RUNS[kind], session, feed) == expected
    good, bad = ledger.records()
    assert (good.executable, good.input_shapes, good.devices) == ("spin", ((2, 4), ()), ("cpu:0",))
    assert (good.outcome, good.estimated, bad.outcome) == ("ok", kind == "asynchronous", "failed")
    assert "invalid dimensions" in bad.error and ledger.request("good").device_ns == good.run_ns > 0
    assert [op.kind for op in trace.ops("good")].count("Tanh") == (0 if kind == "vectors" else 3)


@pytest.mark.parametrize("args", [(), (None,), (None, None), (None, [1]), (None, {"x": "text"})])
def test_a_wrong_call_gets_its_own_error(args):
    session = new_session()
    expected = outcome(session.run, *args)
    with ifrt_profiling.instrument(), Ledger():
        assert outcome(session.run, *args) == expected


def test_concurrent_requests_each_get_their_own_ops_and_the_others_are_not_profiled(monkeypatch):
    session, together, profiled = new_session(), threading.Barrier(6), []
    profile = instrumentation.profiled

    def noting(options, launch, tracers):
        profiled.append(launch.custom_options["profiling_key"])
        return profile(options, launch, tracers)

    def serve(key):
        with ifrt.request(key, profile=key % 2 == 1):
            together.wait(PATIENCE)
            session.run(None, inputs(rounds=10 * key))

    monkeypatch.setattr(instrumentation, "profiled", noting)
    with ifrt_profiling.instrument(), Sampler() as sampler, ThreadPoolExecutor(6) as pool:
        list(pool.map(serve, range(1, 19)))
    counts = {k: [op.kind for op in sampler.ops(k)].count("Tanh") for k in sorted(profiled)}
    assert counts == {key: 10 * key for key in range(1, 19, 2)}


def test_where_profiling_is_not_safe_it_says_why_there_are_no_ops(tmp_path, caplog):
    own = new_session(enable_profiling=True, profile_file_prefix=str(tmp_path / "own"))
    with ifrt_profiling.instrument():
        with Sampler(rate=1) as sampler:
            with ifrt.request("options"):
                new_session().run(None, inputs(), ort.RunOptions())
            with ifrt.request("session"):
                own.run(None, inputs())
        with ifrt_profiling.trace() as trace:
            own.run(None, inputs())
    for key, saying in (("options", "RunOptions of its own"), ("session", "enable_profiling")):
        with pytest.raises(ifrt.FailedPreconditionError, match=saying):
            sampler.ops(key)
    assert trace.dropped == 1 and "some executions have no ops" in caplog.text


@pytest.mark.parametrize("address", [0, 8, 2**47 - 8, 2**64 - 8, id(None)], ids=list("abcde"))
def test_a_wrong_pointer_is_found_out_without_a_crash(monkeypatch, address):
    assert python_run_options.obstacle(ort) is None
    monkeypatch.setattr(python_run_options, "handle_of", lambda options: address)
    assert "cannot profile one run" in python_run_options.obstacle(ort)


def test_making_a_session_is_billed_and_two_files_of_one_name_stay_apart(tmp_path):
    paths = [tmp_path / folder / "twin.onnx" for folder in "ab"]
    with ifrt_profiling.instrument(), Ledger() as ledger:
        for key, path in enumerate([*paths, paths[0]]):
            path.parent.mkdir(exist_ok=True), path.write_bytes(MODEL)
            with ifrt.request(key):
                new_session(path).run(None, inputs())
    assert [r.executable for r in ledger.records()] == ["twin.onnx", str(paths[1]), "twin.onnx"]
    assert ledger.explain(0).compile_causes == ["twin.onnx: a session was made for it"]
    assert "made anew" in str(ledger.explain(2)) and ledger.request(2).compile_ns > 0


def test_close_puts_everything_back():
    classes = ort.InferenceSession, ort.InferenceSession.__base__, ort.IOBinding
    before, signature = [dict(vars(each)) for each in classes], inspect.signature(classes[0].run)
    with Ledger() as ledger:
        with ifrt_profiling.instrument():
            with ifrt_profiling.instrument():
                run = new_session().run
                assert inspect.signature(classes[0].run) == signature
            run(None, inputs())
        run(None, inputs())
    assert [dict(vars(each)) for each in classes] == before and len(ledger.records()) == 1


def test_it_covers_a_later_import_and_a_forked_child_and_imports_no_jax(python):
    code = f"""
        import os, sys, ifrt_profiling
        hooks = sys.meta_path[:]
        with ifrt_profiling.instrument():
            assert not {{"onnxruntime", "torch", "jax"}} & set(sys.modules)
            import numpy as np, onnxruntime
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            session = onnxruntime.InferenceSession({MODEL!r}, options)
            child = os.fork()
            with ifrt_profiling.Ledger() as ledger:
                session.run(None, {{"x": np.ones((1, 4), "float32"), "rounds": np.array(1)}})
            os.write(1, f"{{len(ledger.records())}} {{'jax' in sys.modules}} ".encode())
            os.wait() if child else os._exit(0)
        assert sys.meta_path == hooks
    """
    assert python(code, fresh=True).split() == ["1", "False"] * 2
