"""The Open Inference Protocol of a real `ifrt serve`, through Triton's own client."""

import json
import queue
import time
import types
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import ifrt_profiling
import ifrt_py as ifrt
from gates import PATIENCE

pytestmark = pytest.mark.slow

X = np.float32([[1, 2, np.nan], [-np.inf, 0, 6]])
FOREVER = np.array(2**62)
NAMES = "scale half join center lookup labels spin"
MLIR = """func.func @main(%x: tensor<2xbf16>, %c: tensor<complex<f32>>)
    -> (tensor<2xbf16>, tensor<complex<f32>>) {
  %0 = stablehlo.add %x, %x : tensor<2xbf16>
  %1 = stablehlo.multiply %c, %c : tensor<complex<f32>>
  return %0, %1 : tensor<2xbf16>, tensor<complex<f32>>
}"""


@pytest.fixture(scope="module")
def server(serve, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "odd.mlir").write_text(MLIR)
    rows = np.ones((4, 2), np.float32)
    ifrt.Program.from_jax(lambda rows: {"sum": jnp.sum(rows, 1)}, rows).save(folder / "saved.ifrt")
    files = [*(f"{name}.onnx" for name in NAMES.split()), "odd.mlir", "rows=saved.ifrt"]
    return serve(*files, "--http", "0", "--grpc", "0", "--ledger", "ledger.jsonl", folder=folder)


class Caller:
    def __init__(self, server, kind):
        self.kind, self.library = kind, getattr(tritonclient, kind.split()[0])
        self.client = self.library.InferenceServerClient(server.addresses[kind.split()[0]])

    def inputs(self, arrays):
        for name, array in arrays.items():
            made = self.library.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
            yield made.set_data_from_numpy(
                array, **({"binary_data": False} if "json" in self.kind else {})
            )

    def infer(self, model, arrays, outputs=(), **more):
        style = {"binary_data": False} if "json" in self.kind else {}
        wanted = [self.library.InferRequestedOutput(name, **style) for name in outputs]
        return self.client.infer(model, list(self.inputs(arrays)), outputs=wanted or None, **more)

    def ask(self, method, *args):
        return getattr(self.client, method)(
            *args, **({"as_json": True} if self.kind == "grpc" else {})
        )

    def head(self, result):
        """A reply's id and parameters."""
        if self.kind != "grpc":
            return result.get_response()["id"], result.get_response()["parameters"]
        reply = result.get_response()
        return reply.id, {name: each.int64_param for name, each in reply.parameters.items()}


@pytest.fixture(params=["http", "http json", "grpc"])
def caller(server, request):
    with (made := Caller(server, request.param)).client:
        yield made


def books(server, key):
    """The ledger, once it has that request."""
    began = time.monotonic()
    while True:
        loaded = ifrt_profiling.load(server.folder / "ledger.jsonl")
        if key in [each.key for each in loaded.requests()] or time.monotonic() - began > PATIENCE:
            return loaded


def fetch(server, path, body=None, **headers):
    request = urllib.request.Request(f"http://{server.addresses['http']}{path}", body, headers)
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return types.SimpleNamespace(
            status=reply.status, headers=reply.headers, text=reply.read().decode()
        )


def test_health_and_metadata(caller):
    client = caller.client
    assert (
        client.is_server_live() and client.is_server_ready() and client.is_model_ready("scale", "1")
    )
    assert not client.is_model_ready("absent") and not client.is_model_ready("scale", "2")
    assert "binary_tensor_data" in caller.ask("get_server_metadata")["extensions"]
    found = caller.ask("get_model_metadata", "scale")
    assert [(e["name"], e["datatype"], list(map(int, e["shape"]))) for e in found["inputs"]] == [
        ("x", "FP32", [-1, 3])
    ]
    with pytest.raises(InferenceServerException, match="this server has scale, half"):
        client.get_model_metadata("absent")


def test_each_kind_of_tensor_arrives_and_returns_exactly(caller):
    result = caller.infer("scale", {"x": X}, ["z"])
    np.testing.assert_array_equal(result.as_numpy("z"), -X, strict=True)
    assert result.as_numpy("y") is None
    assert caller.infer("scale", {"x": X[:0]}).as_numpy("y").shape == (0, 3)
    halves = np.float16([0.1, 65504, 6e-8])
    np.testing.assert_array_equal(
        caller.infer("half", {"x": halves}, ["y"]).as_numpy("y"), halves, strict=True
    )
    a, b = (np.array(texts, object) for texts in (["größe ", "", "服"], ["😀", "", "务"]))
    joined = caller.infer("join", {"b": b, "a": a}, ["y"]).as_numpy("y")
    assert [e if isinstance(e, str) else e.decode() for e in joined] == ["größe 😀", "", "服务"]


def test_any_file_is_served_and_other_types_stand_in_for_those_that_it_lacks(server):
    caller = Caller(server, "grpc")
    x = np.array([1.5, 3], ml_dtypes.bfloat16)
    result = caller.infer("odd", {"input0": x, "input1": np.float32([0, 2])})
    assert [result.as_numpy(f"output{n}").tolist() for n in (0, 1)] == [[3, 6], [-4, 0]]
    (labels,) = caller.infer("labels", {"x": np.float32([[0.25, 0.75]])}).as_numpy("y")
    assert json.loads(labels) == {"no": 0.25, "yes": 0.75}
    (name,) = (each["name"] for each in caller.ask("get_model_metadata", "rows")["outputs"])
    assert caller.infer("rows", {"rows": np.float32([[1, 2]])}).as_numpy(name).tolist() == [3]


def test_the_id_finds_the_request_whose_record_has_the_replys_times(server, caller):
    given = {"tenant": "acme", "level": 7, "is_trial": True, "share": 0.5}
    key, times = caller.head(
        caller.infer("scale", {"x": X}, request_id=caller.kind, parameters=given)
    )
    (record,) = books(server, key).records(caller.kind)
    assert (record.executable, record.custom_options.items() >= given.items()) == ("scale", True)
    assert times["run_ns"] == record.run_ns + record.shared_ns
    assert times["queue_ns"] == pytest.approx(record.dispatch_ns + record.queue_ns, abs=10**6)
    made_up, _ = caller.head(caller.infer("scale", {"x": X}))
    assert books(server, made_up).request(made_up).outcome == "ok"


@pytest.mark.parametrize(
    ("model", "arrays", "more", "saying"),
    [
        ("scale", {"x": X.astype(np.float64)}, {}, "should be FP32, got FP64"),
        ("scale", {"x": X.T.copy()}, {}, r"float32\[.*3\]"),
        ("scale", {"y": X}, {}, "takes no input 'y'; give it 'x'"),
        ("scale", {"x": X}, {"outputs": ["w"]}, "has no output 'w'"),
        ("scale", {"x": X}, {"sequence_id": 5}, "keep no state"),
        ("scale", {"x": X}, {"parameters": {"ifrt.startup": True}}, "is the server's"),
        ("absent", {"x": X}, {}, "no model is named"),
    ],
)
def test_a_wrong_request_is_refused_with_its_cause(caller, model, arrays, more, saying):
    with pytest.raises(InferenceServerException, match=saying):
        caller.infer(model, arrays, **more)


def test_requests_are_batched_only_where_that_is_safe_and_one_failure_harms_no_other(server):
    def ask(number):
        with (caller := Caller(server, "grpc")).client:
            x = np.float32([number, number + 2])
            assert caller.infer("center", {"x": x}).as_numpy("y").tolist() == [-1, 1]
            try:
                return caller.infer("lookup", {"ids": np.array([number % 4])}).as_numpy("y").item()
            except InferenceServerException as error:
                return error.status()

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(64))) == [10, 20, 30, "StatusCode.INTERNAL"] * 16
    assert "each request to center runs alone: " in server.errors
    assert "to lookup runs alone" not in server.errors and "to scale runs" not in server.errors


def test_statistics_and_metrics_add_up(serve):
    server = serve("scale.onnx", "--http", "0", "--grpc", "0", "--tenant-header", "X-Org")
    callers = [Caller(server, kind) for kind in ("http", "grpc")]
    more = {"parameters": {"tenant": "someone else"}}
    times = [
        each.head(each.infer("scale", {"x": X}, headers={"x-org": "acme"}, **more))[1]
        for each in callers
    ]
    with pytest.raises(InferenceServerException):
        callers[0].infer("scale", {"y": X})
    for caller in callers:
        (found,) = caller.ask("get_inference_statistics")["model_stats"]
        stages = found["inference_stats"]
        counts = found["inference_count"], found["execution_count"], stages["fail"]["count"]
        assert list(map(int, counts)) == [4, 2, 1]
        assert int(stages["compute_infer"]["ns"]) == sum(each["run_ns"] for each in times)
    line, began = (
        'ifrt_requests_total{executable="scale",outcome="ok",tenant="acme"} 2.0',
        time.time(),
    )
    while line not in (text := fetch(server, "/metrics").text):
        assert time.time() - began < PATIENCE, text
    assert "someone else" not in text


def test_priority_timeout_and_hanging_up_act_in_the_queue(server):
    caller, ended = Caller(server, "grpc"), queue.SimpleQueue()

    def start(key, rounds, **more):
        inputs = list(caller.inputs({"rounds": np.array(rounds)}))
        tell = lambda result, error: ended.put((key, error and error.status()))  # noqa: E731
        return caller.client.async_infer("spin", inputs, tell, request_id=key, **more)

    def fill_the_device():
        """Once a request times out in the queue, both places are taken."""
        running = [start(f"running {n}", FOREVER, timeout=10**6) for n in range(2)]
        while start("late", 1, timeout=20_000) and ended.get(timeout=PATIENCE)[1] is None:
            pass
        return running

    first, second = fill_the_device()
    for key, priority in (("default", 0), ("low", 9), ("high", 1)):
        start(key, 1, priority=priority)
    start("late", 1, timeout=1_100_000)  # after this, the running two are past their timeouts
    assert ended.get(timeout=PATIENCE) == ("late", "StatusCode.DEADLINE_EXCEEDED")
    first.cancel(), second.cancel()
    assert (
        dict(ended.get(timeout=PATIENCE) for _ in range(5))["running 0"] == "StatusCode.CANCELLED"
    )
    loaded = books(server, "default")
    in_order = sorted(("default", "low", "high"), key=lambda k: loaded.records(k)[0].execution_id)
    assert in_order == ["high", "low", "default"]
    outcomes = [loaded.request(key).outcome for key in ("running 0", "running 1", "late", "low")]
    assert outcomes == ["cancelled", "cancelled", "deadline", "ok"]


def test_plain_json_and_typed_contents_as_other_clients_send_them(server):
    tensor = {"name": "x", "datatype": "FP32", "shape": [2, 3], "data": [[1, 2, 3], [4, 5, 6.5]]}
    body = json.dumps({"id": "a\r\nb: \ud800", "inputs": [tensor]}).encode()
    reply = fetch(server, "/v2/models/scale/versions/1/infer", body.replace(b" \\ud800", b" c"))
    assert json.loads(reply.text)["outputs"][0]["data"] == [2, 4, 6, 8, 10, 13]
    assert (reply.headers["x-request-id"], reply.headers["b"]) == ("a  b: c", None)
    assert fetch(server, "/v2/models/scale/infer", body).status == 400

    request = service_pb2.ModelInferRequest(model_name="lookup")
    request.inputs.add(name="ids", datatype="INT64", shape=[2]).contents.int64_contents[:] = [2, 0]
    with grpc.insecure_channel(server.addresses["grpc"]) as channel:
        reply = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert np.frombuffer(reply.raw_output_contents[0], np.float32).tolist() == [30, 10]


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_a_compressed_request(server, algorithm):
    result = Caller(server, "http").infer(
        "scale", {"x": X}, request_compression_algorithm=algorithm
    )
    np.testing.assert_array_equal(result.as_numpy("z"), -X)
