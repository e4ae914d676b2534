import contextlib
import csv
import http.server
import threading

import numpy as np
import pandas as pd
import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families

import ifrt_profiling
import ifrt_py as ifrt
from gates import MATRIX, Callback, keyed
from ifrt_profiling.opentelemetry import SpanExporter
from ifrt_profiling.prometheus import PrometheusExporter
from own_backends import registered


def provider_to(exporter):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider


def test_spans_have_their_parts_parents_and_only_the_chosen_options(client):
    callback, provider = Callback(client), provider_to(memory := InMemorySpanExporter())
    with SpanExporter(client, ["tenant"], tracer_provider=provider):
        with provider.get_tracer("test").start_as_current_span("handler") as handler:
            callback.exe.execute([MATRIX], keyed("current", tenant="007", secret="x"))
            callback.exe.execute(
                [MATRIX], keyed("header", traceparent=f"00-{'a' * 32}-{'b' * 16}-01")
            )
            callback.exe.execute(
                [MATRIX], keyed("unsampled", traceparent=f"00-{'a' * 32}-{'b' * 16}-00")
            )
            callback.exe.execute([MATRIX], keyed("garbled", traceparent="nonsense"))
            queued = ifrt.Request(keyed("queued"))
        callback.exe.execute_for([queued], [MATRIX])
        callback.exe.execute([MATRIX], keyed("root", fail=True))
        client.wait()
    spans = memory.get_finished_spans()
    by_key = {s.attributes["ifrt.profiling_key"]: s for s in spans if s.name == "execute gated"}
    own = handler.get_span_context().span_id
    parents = {key: span.parent and span.parent.span_id for key, span in by_key.items()}
    assert parents == {
        "current": own,
        "garbled": own,
        "queued": own,
        "header": int("b" * 16, 16),
        "root": None,
    }
    span = by_key["current"]
    queue, run = (s for s in spans if s.parent and s.parent.span_id == span.context.span_id)
    assert (queue.name, run.name) == ("queue", "run")
    assert span.start_time <= queue.start_time <= queue.end_time == run.start_time
    assert run.end_time == span.end_time == run.start_time + span.attributes["ifrt.run_ns"]
    assert [(k, v) for k, v in span.attributes.items() if ".option." in k] == [
        ("ifrt.option.tenant", "007")
    ]
    assert (span.status.is_ok, by_key["root"].status.is_ok) == (True, False)


def test_a_collector_that_hangs_holds_up_no_execution(client, model):
    answer, received = threading.Event(), []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            answer.wait(30)
            received.extend(ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever).start()
        otlp = OTLPSpanExporter(f"http://127.0.0.1:{server.server_port}/v1/traces", timeout=60)
        try:
            with SpanExporter(client, tracer_provider=provider_to(otlp)):
                for key in range(5):
                    model(key).wait()
                client.wait()
                assert not received
                answer.set()
        finally:
            server.shutdown()
    assert len(received) == 15


def scrape(registry, name):
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return [sample for family in families for sample in family.samples if sample.name == name]


def test_metrics_agree_with_the_ledger_and_keep_text_as_text(client, awkward_keys):
    callback, registry = Callback(client), CollectorRegistry()
    exporter = PrometheusExporter(client, ["app.tenant"], registry=registry)
    with ifrt_profiling.Ledger(client) as ledger:
        for tenant in awkward_keys:
            callback.exe.execute(
                [MATRIX], keyed("k", **{"app.tenant": tenant, "fail": tenant == "7"})
            )
    exporter.flush()
    seconds = {s.labels["app_tenant"]: s.value for s in scrape(registry, "ifrt_run_seconds_sum")}
    assert seconds == {k: s.total_ns / 1e9 for k, s in ledger.summary("app.tenant").items()}
    failed = [s.labels for s in scrape(registry, "ifrt_errors_total") if s.value]
    assert failed == [{"executable": "gated", "app_tenant": "7"}]
    with pytest.raises(ifrt.FailedPreconditionError, match="close the other exporter"):
        PrometheusExporter(client, registry=registry)
    exporter.close()
    assert generate_latest(registry) == b""


def test_two_long_values_that_begin_alike_are_not_one_label(client, model):
    registry, start = CollectorRegistry(), "t" * 128
    with PrometheusExporter(client, ["tenant"], registry=registry) as exporter:
        for end in "aab":
            model("k", tenant=start + end).wait()
        exporter.flush()
        counts = {s.labels["tenant"]: s.value for s in scrape(registry, "ifrt_executions_total")}
        assert counts == {start: 2, "__other__": 1}


def test_label_values_are_capped_and_nothing_is_lost(client, model):
    registry = CollectorRegistry()
    with PrometheusExporter(client, ["tenant"], max_label_values=2, registry=registry) as exporter:
        for tenant in "abcdab":
            model("k", tenant=tenant).wait()
            exporter.flush()
        counts = {s.labels["tenant"]: s.value for s in scrape(registry, "ifrt_executions_total")}
        assert counts == {"a": 2, "b": 2, "__other__": 2}
        assert scrape(registry, "ifrt_label_overflows_total")[0].value == 2


@pytest.mark.parametrize("labels", ["tenant", ["le"], ["a.b", "a_b"], [""]])
def test_labels_that_cannot_work_are_refused(client, labels):
    with pytest.raises(ifrt.InvalidArgumentError, match="labels"):
        PrometheusExporter(client, labels, registry=CollectorRegistry())


def test_the_table_and_the_csv_keep_text_as_text(client, model, awkward_keys, tmp_path):
    with ifrt_profiling.Ledger(client) as ledger:
        for key in awkward_keys:
            model(key, offset=-1, note=" @x")
        model(None, only_here=[1, 2])
    frame = pd.DataFrame(ifrt_profiling.to_table(ledger.records()))
    assert frame["key"][:-1].tolist() == awkward_keys
    assert frame["option.only_here"].tolist() == [None] * len(awkward_keys) + [(1, 2)]

    ifrt_profiling.write_csv(ledger.records(), tmp_path / "records.csv")
    with (tmp_path / "records.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["key"] for row in rows[:-1]] == [k.replace("=1+1", "'=1+1") for k in awkward_keys]
    assert (rows[0]["option.offset"], rows[0]["option.note"]) == ("-1", "' @x")
    assert [int(row["run_ns"]) for row in rows] == frame["run_ns"].tolist()


@pytest.mark.parametrize(
    ("extra", "library"),
    [
        ("opentelemetry", "opentelemetry"),
        ("prometheus", "prometheus_client"),
        ("perfetto", "perfetto"),
    ],
)
def test_a_missing_extra_gives_the_install_line(python, extra, library):
    code = f"""
        import sys, ifrt_py
        sys.modules["{library}"] = None
        try:
            import ifrt_profiling.{extra}
        except ifrt_py.UnavailableError as error:
            print(error)
    """
    assert f'pip install ".[{extra}]"' in python(code)


def test_a_request_that_runs_again_keeps_its_parent_span(client):
    callback, provider = Callback(client), provider_to(memory := InMemorySpanExporter())
    with SpanExporter(client, tracer_provider=provider) as exporter:
        with provider.get_tracer("test").start_as_current_span("handler") as handler:
            request = ifrt.Request(keyed("again"))
        for _ in range(3):
            callback.exe.execute_for([request], [MATRIX])
        exporter.flush()
    parents = [span.parent for span in memory.get_finished_spans() if span.name == "execute gated"]
    assert parents == [handler.get_span_context()] * 3


@contextlib.contextmanager
def reporting(counters, error=None):
    """A client, and a function that makes an execution report `counters` and raise `error`."""

    class Executable(ifrt.backend.Executable):
        def run(self, args, launch):
            for name, amount in counters.items():
                launch.report(name, amount)
            if error:
                raise error
            return args

    class Reporting(ifrt.backend.Backend):
        name = "reporting"

        def compile(self, program, options):
            return Executable(program)

    with registered(Reporting) as name, ifrt.get_client(name) as client:
        exe = client.compile(ifrt.Program.from_jax(lambda x: x, MATRIX))
        yield client, lambda: exe.execute([MATRIX], keyed("k", tenant="acme"))


def span_of(counters, error=None):
    provider = provider_to(memory := InMemorySpanExporter())
    with (
        reporting(counters, error) as (client, execute),
        SpanExporter(client, ["tenant"], error_messages=True, tracer_provider=provider) as exporter,
    ):
        execute()
        exporter.flush()
    return memory.get_finished_spans()[-1]


def test_a_failed_span_has_the_class_as_its_type_and_the_message_as_its_status():
    span = span_of({}, ifrt.UnavailableError("no: device"))
    assert span.attributes["error.type"] == "UnavailableError"
    assert span.status.description == "lambda (profiling key 'k') failed: no: device"
    scope = span.instrumentation_scope
    assert (scope.name, scope.version) == ("ifrt_py", ifrt.__version__)


def test_counters_past_the_sdks_limit_push_out_no_other_attribute():
    span = span_of({f"c{n}": n for n in range(200)}, RuntimeError("no"))
    assert span.dropped_attributes
    assert {"error.type", "ifrt.profiling_key", "ifrt.option.tenant"} <= set(span.attributes)


def test_a_lone_surrogate_fails_no_batch_of_spans():
    span = span_of({"read \udcff": 1}, RuntimeError("no file \udcff"))
    (encoded,) = encode_spans([span]).resource_spans[0].scope_spans[0].spans
    assert encoded.status.message.endswith(r"no file \udcff")
    assert r"ifrt.counter.read \udcff" in [attribute.key for attribute in encoded.attributes]


def test_no_reported_name_or_amount_spoils_the_scrape():
    amounts = {"inf": np.inf, "nan": np.nan, "negative": -1, "huge": 10**400, "read \udcff": 2}
    registry = CollectorRegistry()
    with (
        reporting(amounts) as (client, execute),
        PrometheusExporter(client, registry=registry) as exporter,
    ):
        execute()
        exporter.flush()
        found = {s.labels["counter"]: s.value for s in scrape(registry, "ifrt_reported_total")}
    assert (found, exporter.errors) == ({r"read \udcff": 2}, 0)


def test_an_exporter_that_fails_to_start_leaves_nothing_in_the_registry(client):
    registry = CollectorRegistry()
    taken = Counter("ifrt_errors", "Someone else's.", registry=registry)
    with pytest.raises(ifrt.FailedPreconditionError, match="metrics already"):
        PrometheusExporter(client, registry=registry)
    registry.unregister(taken)
    client.close()
    with pytest.raises(ifrt.FailedPreconditionError, match="closed"):
        PrometheusExporter(client, registry=registry)
    assert generate_latest(registry) == b""


def test_the_metrics_of_several_processes_add_up(python, tmp_path):
    for _ in range(2):
        python(
            """
            import ifrt_py as ifrt
            from ifrt_profiling.prometheus import PrometheusExporter
            client = ifrt.get_client("reference")
            with PrometheusExporter(client) as exporter:
                client.compile(ifrt.Program.from_jax(lambda x: x + 1, 1.0))(1.0)
                exporter.flush()
            """,
            env={"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)},
        )
    MultiProcessCollector(registry := CollectorRegistry(), str(tmp_path))
    for name in ("ifrt_executions_total", "ifrt_run_seconds_count"):
        assert [sample.value for sample in scrape(registry, name)] == [2]


def test_spans_that_still_wait_for_their_bills_go_out_before_the_sdk_shuts_down(python):
    code = """
        import ifrt_py as ifrt
        from ifrt_profiling.opentelemetry import SpanExporter
        from opentelemetry.sdk.trace import TracerProvider, export

        client, provider = ifrt.get_client("reference"), TracerProvider()
        console = export.ConsoleSpanExporter(formatter=lambda span: span.name + "\\n")
        provider.add_span_processor(export.BatchSpanProcessor(console))
        SpanExporter(tracer_provider=provider)
        client.compile(ifrt.Program.from_jax(abs, 1)).execute([1]).wait()
    """
    assert python(code).splitlines() == ["queue", "run", "execute abs"]
