"""Given no client, the profiler covers every client of the process."""

import os
import socket

import pytest

import ifrt_profiling
import ifrt_py as ifrt
import own_backends
from gates import MATRIX, keyed
from ifrt_profiling import Ledger, Sampler
from ifrt_py import serving
from own_backends import X


def test_it_makes_no_client_imports_no_jax_and_sees_a_later_client(python):
    code = """
        import sys, numpy as np, onnx.parser, ifrt_profiling, ifrt_py as ifrt
        from ifrt_profiling.opentelemetry import SpanExporter
        from ifrt_profiling.prometheus import PrometheusExporter
        from ifrt_py import extend

        text = '<ir_version: 8, opset_import: ["": 17]> f (float[n] x) => (float[n] y) {y = Neg(x)}'
        with (
            ifrt_profiling.Ledger(path="l") as ledger, ifrt_profiling.trace() as trace,
            ifrt_profiling.Sampler(rate=1) as sampler, SpanExporter(), PrometheusExporter(),
        ):
            with ifrt.request("ran nothing"):
                assert not extend.open_clients()
            program = ifrt.Program.from_onnx(onnx.parser.parse_model(text))
            model = ifrt.get_client("onnxruntime").compile(program)
            with ifrt.request("ran"):
                np.asarray(model(np.ones(3, np.float32)))
        for source in ledger, trace, ifrt_profiling.load("l"):
            found = [(each.key, each.executions) for each in source.requests()]
            assert found == [("ran nothing", 0), ("ran", 1)], found
            assert source.explain("ran").parts["running"] > 0
            assert source.records()[0].input_shapes == ((3,),)
        assert trace.ops("ran") and sampler.ops("ran")
        print("jax" in sys.modules, *ifrt_profiling.load("l").writers[0].versions)
    """
    assert python(code, fresh=True).split() == ["False", "python", "ifrt-py", "onnxruntime"]


def run_on_each(*clients):
    for key, client in enumerate(clients):
        program = ifrt.Program.from_jax(lambda x: x @ x, MATRIX)
        client.compile(program).execute([MATRIX], keyed(key)).wait()


def test_a_trace_has_the_ops_of_clients_that_share_a_profiler_and_of_others(client):
    with (
        ifrt_profiling.trace() as trace,
        ifrt.get_client() as second,
        ifrt.get_client("reference") as third,
    ):
        run_on_each(client, second, third)
    assert [bool(trace.ops(key)) for key in range(3)] == [True] * 3
    assert trace.dropped == 0


def test_a_sampler_has_the_ops_of_any_client_and_tells_the_ledgers_that_watch_it(client):
    with (
        Ledger() as before,
        Sampler(rate=1) as sampler,
        Ledger(client) as after,
        ifrt.get_client("reference") as other,
        Ledger(other) as elsewhere,
    ):
        run_on_each(client, other)
    assert all(sampler.ops(key) for key in range(2))
    for ledger, count in (before, 2), (after, 1), (elsewhere, 1):
        details = ledger._books().store.details
        assert len([each for each in details if each.samples]) == len(ledger.records()) == count


def test_a_later_client_that_cannot_be_traced_works_and_the_trace_says_why(own_registry):
    def refuse(self):
        raise ifrt.UnimplementedError("this device has no profiler")

    name = own_backends.toy(start_trace=refuse)
    with (
        pytest.raises(ifrt.UnimplementedError, match="no profiler"),
        ifrt_profiling.trace() as trace,
        ifrt.get_client(name) as client,
    ):
        client.compile(ifrt.Program.from_jax(abs, X)).execute([X], keyed("k")).wait()
    assert trace.request("k").outcome == "ok"


def test_each_file_says_who_wrote_it_and_which_devices_it_had(own_registry, tmp_path):
    name = own_backends.toy(device_identity=lambda self, device: "serial 7")
    with ifrt.get_client(name) as client, Ledger(client, path=tmp_path / "l", max_bytes=1):
        exe = client.compile(ifrt.Program.from_jax(abs, X))
        with serving.Queue(exe) as queue:
            queue.submit([X]).result()
    for path in tmp_path.iterdir():
        (writer,) = ifrt_profiling.load(path).writers
        assert (writer.host, writer.pid) == (socket.gethostname(), os.getpid())
        assert (writer.versions["ifrt-py"], [*writer.devices.values()]) == (
            ifrt.__version__,
            ["serial 7"],
        )
    (record,) = ifrt_profiling.load(*tmp_path.iterdir()).records()
    assert record.input_shapes == (X.shape,)
    assert 0 < record.held_ns <= record.queue_ns
