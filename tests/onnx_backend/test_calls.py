"""Arguments, outputs, options and cancellation."""

import asyncio
import ctypes
import threading

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ifrt_profiling
import ifrt_py as ifrt
from ifrt_onnxruntime import c_api, executable, values
from ifrt_onnxruntime.executable import SessionExecutable
from ifrt_py import serving, testing
from onnx_models import ADD, COUNT, FOREVER, SHARES, keyed, model, program, with_conditions

ROW, ROWS = np.float32([[1, 2, 3]]), np.float32([[1, 2, 3], [4, 5, 6]])
NON_ZERO = "where (float[n] x) => (int64[1,?] at) { at = NonZero(x) }"


def test_the_runtime_tests_of_the_conformance_suite_pass():
    report = testing.run("onnxruntime", quick=True)
    assert report.ok, str(report)
    assert len(report.with_status(testing.Status.PASSED)) >= 30


def test_inputs_go_by_position_or_by_name(client):
    subtract = client.compile(program(ADD.replace("Add(", "Sub(")))
    results = [
        subtract(ROWS * 3, ROWS),
        subtract(y=ROWS, x=ROWS * 3),
        subtract(ROWS * 3, y=ROWS, options=keyed("k")),
        subtract.execute({"y": ROWS, "x": ROWS * 3}).wait()[0],
        subtract.bind(ROWS * 3)(y=ROWS),
        subtract(**client.put({"y": ROWS, "x": ROWS * 3})),
        subtract(np.asfortranarray(ROWS * 3), np.repeat(ROWS, 2, 1)[:, ::2]),
    ]
    for result in results:
        np.testing.assert_array_equal(result, ROWS * 2)


@pytest.mark.parametrize("earlier_calls", [0, 3])  # after those, calls take the fast path
@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"x": ROW, "z": ROW}, "takes no input 'z'; give it 'x', 'y'"),
        ({"x": ROW}, "needs the input 'y'"),
        ({"x": ROW, "y": ROW.astype(float)}, r"\(y\) should be float32\[batch,3\], got float64"),
        ({"x": ROW[:, :1], "y": ROW}, r"\(x\) should be float32\[batch,3\], got float32\[1,1\]"),
        ({"x": ROW[0], "y": ROW}, r"\(x\) should be float32\[batch,3\], got float32\[3\]"),
        ({"x": ROWS, "y": ROW}, r"\(y\) has batch 1, and x has batch 2"),  # ONNX would broadcast
    ],
)
def test_a_wrong_name_type_or_dimension_names_the_input(client, earlier_calls, named, message):
    add = client.compile(program(ADD))
    for _ in range(earlier_calls):
        add.execute([ROWS, ROWS]).wait()
        add.execute([ROW, ROW]).wait()
    calls = [lambda: add(**named), lambda: add.execute(named)]
    calls += [lambda: add.execute(list(named.values()))] * ("y" in named)
    for call in calls:
        with pytest.raises(ifrt.InvalidArgumentError, match=message):
            call()


def test_a_bound_input_takes_part_in_the_agreement(client):
    bound = client.compile(program(ADD)).bind(ROWS)
    for _ in range(3):
        np.testing.assert_array_equal(bound(ROWS), ROWS * 2)
        with pytest.raises(ifrt.InvalidArgumentError, match="has batch 1, and x has batch 2"):
            bound(ROW)


def test_outputs_have_the_shapes_of_their_own_runs():
    session = onnxruntime.InferenceSession(model(NON_ZERO).SerializeToString())
    with ifrt.get_client("onnxruntime") as client:
        where = client.compile(program(NON_ZERO))

        @given(st.lists(st.sampled_from([0, 0, 1.5]), max_size=4))
        def check(values):
            (expected,) = session.run(None, {"x": np.float32(values)})
            found = where(np.float32(values))
            assert found.shape == expected.shape
            np.testing.assert_array_equal(found, expected)

        check()


def test_an_output_is_the_callers_own_and_can_be_an_input(client):
    same = client.compile(program("same (float[n] x) => (float[n] x) {}"))
    add, x = client.compile(program(ADD)), np.float32([1, 2])
    outputs = [same(x).block_until_ready() for _ in range(3)]
    x[:] = 0
    np.testing.assert_array_equal(outputs, [[1, 2]] * 3)
    total = ROWS
    for _ in range(5):
        total = add(total, ROWS)
    np.testing.assert_array_equal(total, ROWS * 6)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("bfloat16", ml_dtypes.bfloat16),
        ("float8e5m2", ml_dtypes.float8_e5m2),
        ("int4", ml_dtypes.int4),
        ("float16", np.float16),
        ("int64", np.int64),
    ],
)
def test_other_dtypes_go_in_and_come_out(client, name, dtype):
    graph = (
        f"f ({name}[n] x) => (float[n] y, {name}[n] z) {{ y = Cast<to = 1>(x) z = Transpose(x) }}"
    )
    y, z = client.compile(program(graph))(x := np.array([-3, 0, 7], dtype))
    np.testing.assert_array_equal(y, [-3, 0, 7])
    assert (z.dtype, np.asarray(z).tolist()) == (x.dtype, x.tolist())


def test_strings_stay_whole(client):
    join = client.compile(program("f (string[n] a) => (string[n] b) { b = StringConcat(a, a) }"))
    words = ["", "héllo 🙂", "a\0b"]
    for given_as in (words, np.array(words), np.array(words, object), client.put(np.array(words))):
        assert np.asarray(join(given_as)).tolist() == [word * 2 for word in words]
    missing = np.array(["a", None], np.dtypes.StringDType(na_object=None))
    hidden = [np.arange(2)[0], "a"], [np.array(1.5)], [np.bytes_(b"a")], ["\ud800"], missing
    for wrong in ([1, 2], np.arange(2), np.array([b"a"]), [None], *hidden):
        with pytest.raises(ifrt.InvalidArgumentError, match=r"\(a\) should be string\[n\]"):
            join(wrong)


def test_sequences_and_maps(client):
    grow = "f (seq(float[]) s, float[] x) => (seq(float[]) t) { t = SequenceInsert(s, x) }"
    for parts in ([], [ROW, ROWS]):
        grown = np.asarray(client.compile(program(grow))(parts, ROW))
        assert [part.tolist() for part in grown] == [part.tolist() for part in (*parts, ROW)]
    label = """f (float[n,3] p) => (seq(map(string, float)) m) {
        m = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b", "c"]>(p) }"""
    assert np.asarray(client.compile(program(label))(ROW)).tolist() == [{"a": 1, "b": 2, "c": 3}]


def test_a_failed_run_has_its_key_and_leaves_the_session_usable(client, capfd):
    pick = client.compile(program("f (float[3] x, int64 i) => (float y) { y = Gather(x, i) }"))
    for _ in range(3):
        with pytest.raises(ifrt.ExecutionError, match=r"req-9.*out of data bounds"):
            pick.execute([ROW[0], 7], keyed("req-9")).wait()
        with pytest.raises(ifrt.ExecutionError, match="out of data bounds"):
            pick.execute([ROW[0], 7]).wait()
        assert np.asarray(pick(ROW[0], 1)) == 2
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("instant_seconds", [0, 60])  # C++ sets the options of an inline run
def test_custom_options_reach_the_run_options_under_a_prefix(client, monkeypatch, instant_seconds):
    own = "memory.enable_memory_arena_shrinkage"  # which fails a run, with a value like this
    api, seen, records = c_api.api(), [], []
    prototype = ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 9)
    real_run = prototype(api.addresses["Run"])

    @prototype
    def run(session, options, *rest):
        names = ("ifrt.tenant", "ifrt.ids", "ifrt.long", own, f"ifrt.{own}")
        tag = c_api.call_with_out_param(api.RunOptionsGetRunTag, options, kind=ctypes.c_char_p)
        seen.append([tag, *(api.GetRunConfigEntry(options, name.encode()) for name in names)])
        return real_run(session, options, *rest)

    monkeypatch.setitem(api.addresses, "Run", ctypes.cast(run, ctypes.c_void_p).value)
    monkeypatch.setattr(api, "Run", run)
    for limit in ("_INSTANT_SECONDS", "_BRIEF_SECONDS"):
        monkeypatch.setattr(executable, limit, instant_seconds)
    add = client.compile(program(ADD))
    with client.observe(records.extend) as subscription, ifrt.custom_options({"tenant": "é"}):
        for key in range(3):
            add.execute([ROW, ROW], keyed(key, ids=[1, 2], long="x" * 9000, **{own: "?"})).wait()
        subscription.flush()
    assert seen == [[b"%d" % key, "é".encode(), b"[1, 2]", None, None, b"?"] for key in range(3)]
    assert [dict(record.counters) for record in records] == [{"dropped_run_options": 1}] * 3


def test_a_provider_that_is_absent_is_an_error(client, settings):
    settings(providers=" CPUExecutionProvider")
    client.compile(program(ADD))
    settings(providers="nonesuch,cpu")
    for call in (lambda: client.compile(program(ADD)), lambda: ifrt.get_client("onnxruntime")):
        with pytest.raises(ifrt.UnavailableError, match=r"no execution provider 'nonesuch'.*cpu"):
            call()


@pytest.mark.skipif(
    "AzureExecutionProvider" not in onnxruntime.get_available_providers(),
    reason="needs a second provider",
)
def test_ops_fall_back_to_the_cpu_only_if_it_is_listed(client, settings):
    settings(providers="azure")  # which is in the wheel, and has no ops
    with pytest.raises(ifrt.CompileError, match="fallback to CPU"):
        client.compile(program(ADD))


def test_the_number_of_threads_is_that_of_the_option(python):
    code = """
        import os, ifrt_py as ifrt, onnx_models
        program, client = onnx_models.program(onnx_models.ADD), ifrt.get_client("onnxruntime")
        ifrt.set_options("onnxruntime", {"threads": 6})
        before = len(os.listdir("/proc/self/task"))
        executable = client.compile(program)
        print(len(os.listdir("/proc/self/task")) - before, os.environ["ORT_DISABLE_TELEMETRY"])
    """
    assert python(code, fresh=True) == "5 1\n"


def test_cancelling_stops_a_run_and_skips_one_that_waits(client, entered):
    count, records = client.compile(program(COUNT)), []
    with client.observe(records.extend) as subscription:
        running, waiting = (count.execute([FOREVER], keyed(key)) for key in "ab")
        last = count.execute([np.int64([3])])
        assert entered.acquire(timeout=60)
        assert "batch" in repr(running.outputs[0])
        assert waiting.cancel() and running.cancel() and running.cancel()
        np.testing.assert_array_equal(last.wait(60)[0], [3])
        subscription.flush()
    for result in (running, waiting):
        with pytest.raises(ifrt.CancelledError, match="was cancelled"):
            result.wait()
        with pytest.raises(ifrt.CancelledError):
            np.asarray(result.outputs[0])
    assert not last.cancel()
    assert entered.acquire(blocking=False) and not entered.acquire(blocking=False)
    assert [(record.error or "").split(":")[0] for record in records] == ["CancelledError"] * 2 + [
        ""
    ]


def test_a_short_run_of_a_loop_does_not_put_the_next_on_the_callers_thread(client):
    count = client.compile(program(COUNT))
    for _ in range(3):
        count.execute([np.int64([1])]).wait()

    async def wait_briefly():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(result := count.execute([FOREVER]), 0.01)
        return result

    with pytest.raises(ifrt.CancelledError):
        asyncio.run(wait_briefly()).wait(60)


SIZE_FROM_VALUE = {
    "a range": "r = Range(zero, n, one) y = ReduceSum(r)",
    "a shape": "s = Unsqueeze(n, axes) e = Expand(one, s) y = ReduceSum(e)",
    "a value that was computed": "m = Abs(n) r = Range(zero, m, one) y = ReduceSum(r)",
    "a search": "s = Unsqueeze(n, axes) found = NonZero(s) y = ReduceSum(found)",
    "a branch": """c = Less(n, one) y = If(c) <
        then_branch = a () => (int64 t) { t = Identity(one) },
        else_branch = b () => (int64 e) { e = Identity(zero) }>""",
    "a branch's body": """size = Size(n) c = Equal(size, one) y = If(c) <
        then_branch = a () => (int64 t) { r = Range(zero, n, one) t = ReduceSum<keepdims = 0>(r) },
        else_branch = b () => (int64 e) { e = Identity(zero) }>""",
}
SIZE_FROM_SHAPE = "size = Size(n) r = Range(zero, size, one) m = Add(r, n) y = ReduceSum(m)"


@pytest.mark.parametrize("body", [*SIZE_FROM_VALUE.values(), SIZE_FROM_SHAPE])
def test_only_a_model_whose_shapes_decide_its_time_runs_on_the_callers_thread(
    client, monkeypatch, body
):
    threads, run = [], SessionExecutable.run
    monkeypatch.setattr("ifrt_onnxruntime.executable._INSTANT_SECONDS", 60)
    monkeypatch.setattr(
        SessionExecutable, "run", lambda *args: threads.append(threading.get_ident()) or run(*args)
    )
    constants = "<int64 zero = {0}, int64 one = {1}, int64[1] axes = {0}>"
    executable = client.compile(program(f"f (int64 n) => (int64[] y) {constants} {{ {body} }}"))
    for _ in range(20):
        executable.execute([np.int64(1)]).wait()
    assert (threading.get_ident() in threads) == (body == SIZE_FROM_SHAPE)


@pytest.mark.parametrize("dtype", ["uint2", "int2", "float8_e8m0fnu", "int4", "float32"])
def test_the_element_of_a_sequence_is_checked_against_its_declared_dtype(dtype):
    """onnx.proto and ONNX Runtime's C API give the first three of these different numbers."""
    number = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    declared = onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(number, [2]))
    for given_dtype in ("uint2", "int2", "float8_e8m0fnu", "int4", "float32"):
        rows = np.fromiter([np.ones(2, given_dtype)], object)
        with values._Values() as held:
            if given_dtype == dtype:
                assert held.of_input(ifrt.ArraySpec((None,), object, "x"), rows, declared)
                continue
            with pytest.raises(ifrt.InvalidArgumentError, match=f"expected {dtype}, got"):
                held.of_input(ifrt.ArraySpec((None,), object, "x"), rows, declared)


def test_xla_cannot_cancel():
    with ifrt.get_client("cpu") as client:
        result = client.compile(ifrt.Program.from_jax(abs, -1.0)).execute([-1.0])
        assert not result.cancel()
        assert result.wait()[0] == 1


def test_several_outputs_are_a_named_tuple(client):
    total, share = outputs = client.compile(program(SHARES))(ROWS)
    assert (outputs.total, outputs.share) == (total, share)
    assert (total.shape, share.shape) == ((2, 1), (2, 3))


def test_a_forked_child_can_drop_its_parents_session_and_make_its_own(python):
    code = """
        import gc, os, numpy as np, ifrt_py as ifrt, onnx_models
        ifrt.set_options("onnxruntime", {"threads": 2})
        program, x = onnx_models.program(onnx_models.ADD), np.ones((1, 3), "f4")
        add = ifrt.get_client("onnxruntime").compile(program)
        if os.fork() == 0:
            del add
            gc.collect()
            print(np.asarray(ifrt.get_client("onnxruntime").compile(program)(x, x)), flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(code, fresh=True, timeout=60) == "[[2. 2. 2.]]\n"


def test_the_parts_of_a_sequence_are_checked_and_read_in_any_byte_order(client):
    join = "f (seq(float[]) s) => (float[n] y) { y = ConcatFromSequence<axis = 0>(s) }"
    executable = client.compile(program(join))
    np.testing.assert_array_equal(executable([np.ones(2, ">f4"), ROW[0]]), [1, 1, 1, 2, 3])
    for wrong, cause in (([None], "got NoneType"), ([np.ones(2)], "expected float32, got float64")):
        with pytest.raises(ifrt.InvalidArgumentError, match=f"the input s is wrong.*{cause}"):
            executable.execute([wrong]).wait()


@pytest.mark.parametrize("kind", ["float", "double"])
def test_a_map_takes_its_declared_types(client, kind):
    graph = f"""f (map(string, {kind}) m) => ({kind}[1,2] y) {{
        y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(m) }}"""
    executable = client.compile(program(graph))
    for given_as, expected in (({"b": 1.5}, [0, 1.5]), ({"a": 1}, [1, 0]), ({}, [0, 0])):
        assert np.asarray(executable(given_as)).tolist() == [expected]


def test_an_input_may_be_called_self(client):
    executable = client.compile(program("f (float[1,3] self) => (float[1,3] y) { y = Neg(self) }"))
    np.testing.assert_array_equal(executable(self=ROW), -ROW)


def test_a_maps_keys_and_values_are_not_cast(client):
    graph = """f (map(int64, float) m) => (float[1,2] y) {
        y = ai.onnx.ml.DictVectorizer<int64_vocabulary = [1, -1]>(m) }"""
    executable = client.compile(program(graph))
    assert np.asarray(executable({np.int32(-1): np.float32(2), 1: 3})).tolist() == [[3, 2]]
    assert np.asarray(executable({np.int64(1): np.float64(0.5)})).tolist() == [[0.5, 0]]
    wrong = [{key: 1.0} for key in (2**64 - 1, np.uint64(2**64 - 1), True, 1.0, "1", None)]
    wrong += [{1: value} for value in (1e300, 1e-300, 2**24 + 1, True, 1j, "1", [1.0])]
    for each in wrong:
        with pytest.raises(ifrt.InvalidArgumentError, match="in a map does not fit"):
            executable.execute([each]).wait()
    words = graph.replace("int64", "string").replace("[1, -1]", '["1", "b"]')
    for key in 1, b"b", np.int64(1):
        with pytest.raises(ifrt.InvalidArgumentError, match="expected a str"):
            client.compile(program(words)).execute([{key: 1.0}]).wait()


SCALED = """scaled (float[n] x, float gain, float[n] shift) => (float[n] y)
    <float gain = {2.0}, float[2] shift = {0.0, 0.0}> { z = Mul(x, gain) y = Add(z, shift) }"""


def test_an_input_with_a_default_may_be_given_or_left_out(client, tmp_path):
    client.compile(made := program(SCALED)).save(tmp_path / "saved.ifrt")
    assert [[s.path for s in specs] for specs in (made.inputs, made.optional_inputs)] == [
        ["x"],
        ["gain", "shift"],
    ]
    x = np.float32([1, 2])
    for scaled in client.compile(made), client.load(tmp_path / "saved.ifrt"):
        for _ in range(3):  # the later ones are inline
            np.testing.assert_array_equal(scaled(x), x * 2)
            np.testing.assert_array_equal(scaled(x, gain=3), x * 3)
            np.testing.assert_array_equal(scaled.bind(x)(shift=client.put(x)), x * 3)
            np.testing.assert_array_equal(scaled.execute({"shift": x, "x": x}).wait()[0], x * 3)
        with pytest.raises(ifrt.InvalidArgumentError, match=r"shift should be float32\[n\]"):
            scaled(x, shift=np.ones(2))
        with pytest.raises(ifrt.InvalidArgumentError, match="shift has n 1, and x has n 2"):
            scaled(x, shift=x[:1])
    assert not ifrt.Program.from_onnx(model(SCALED, opset=8, ir_version=3)).optional_inputs


def test_a_queue_takes_an_input_with_a_default_once_it_is_an_ordinary_one(client, tmp_path):
    named = {"x": np.float32([1, 2]), "gain": np.float32(3)}
    remedy = r"ordinary input with .*dims=\{'gain': \(\)\}"
    with (
        serving.Queue(client.compile(program(SCALED))) as queue,
        pytest.raises(ifrt.InvalidArgumentError, match=remedy),
    ):
        queue.submit(named).result()
    program(SCALED, gain=()).save(tmp_path / "saved.ifrt")
    with serving.Queue(client.load(tmp_path / "saved.ifrt")) as queue:
        np.testing.assert_array_equal(queue.submit(named).result()[0], [3, 6])


def test_a_request_that_runs_out_of_memory_fails_alone(client):
    zeros = "f (int64[1] size) => (float[n] y) { y = ConstantOfShape(size) }"
    executable = client.compile(program(zeros))
    for size in 2**18, 2**22, 2**24:  # each needs more than any before it
        with pytest.raises(ifrt.ResourceExhaustedError):
            executable.execute([np.int64([2**56])]).wait()
        assert executable(np.int64([size])).shape == (size,)


def test_conditions_on_sizes_hold_on_every_path(client, tmp_path):
    with_conditions(ADD, ["<=", ["size", 0, 0], 4], ["!=", ["size", 1, 0], 3]).save(
        path := tmp_path / "saved.ifrt"
    )
    loaded = ifrt.Program.load(path)
    assert list(map(str, loaded.conditions)) == ["batch <= 4", "batch != 3"]
    add, rows = client.compile(loaded), lambda count: np.ones((count, 3), "f4")
    with serving.Queue(add, batching=serving.Batching()) as queue:
        calls = [
            lambda x: add(x, x),
            lambda x: add.bind(x)(x),
            lambda x: add.execute_for([ifrt.Request()], [x, x]).wait()[0],
            lambda x: queue.submit([x, x]).result()[0],
            lambda x: serving.Buckets(client, loaded, sizes={"batch": (2, 4)})(x, x),
        ]
        for call in calls:
            for count in 2, 2, 4, 4:  # the repeated ones take the fast path
                np.testing.assert_array_equal(call(rows(count)), rows(count) * 2)
            for count, cause in (3, "only for batch != 3"), (5, "only for batch <= 4"):
                with pytest.raises(ifrt.InvalidArgumentError, match=cause):
                    call(rows(count))
        # Together these would break both conditions.
        with ifrt_profiling.Ledger(client) as ledger:
            with queue._admission.lock:
                tickets = [queue.submit([rows(1) * n, rows(1)]) for n in range(39)]
            assert [int(np.asarray(t.result()[0])[0, 0]) for t in tickets] == list(range(1, 40))
        assert sorted(record.batch_size for record in ledger.records()) == [1, 2, 2, *[4] * 36]
    with pytest.raises(ifrt.InvalidArgumentError, match="only for batch != 3, which the bucket"):
        serving.Buckets(client, loaded, sizes={"batch": (3, 4)})
    with pytest.raises(ifrt.InvalidArgumentError, match="only for batch <= 4"):
        ifrt.Program.from_onnx(loaded.bytecode, dims={"batch": 5})


def test_an_empty_input_is_refused_where_it_would_end_the_process(client):
    graph = """f (float[length,batch,1] x, float[1,3,1] w) => (float[length,1,batch,1] y) {
        y = GRU<hidden_size = 1>(x, w, w) }"""
    gru, w = client.compile(program(graph)), np.ones((1, 3, 1), "f4")
    for shape in [(0, 2, 1), (2, 0, 1)] * 2:
        assert gru(np.ones((2, 2, 1), "f4"), w).shape == (2, 1, 2, 1)
        with pytest.raises(ifrt.InvalidArgumentError, match=r"x is empty.*GRU"):
            gru.execute([np.ones(shape, "f4"), w]).wait()


def test_an_empty_cache_before_a_recurrent_layer_is_taken(client):
    graph = """f (float[n,1,1] past, float[m,1,1] x, float[1,3,1] w) => (float[k,1,1,1] y) {
        all = Concat<axis = 0>(past, x) y = GRU<hidden_size = 1>(all, w, w) }"""
    gru, w = client.compile(program(graph)), np.ones((1, 3, 1), "f4")
    nothing = np.ones((0, 1, 1), "f4")
    assert gru(nothing, np.ones((2, 1, 1), "f4"), w).shape == (2, 1, 1, 1)
    with pytest.raises(ifrt.InvalidArgumentError, match="GRU can crash"):
        gru.execute([nothing, nothing, w]).wait()
