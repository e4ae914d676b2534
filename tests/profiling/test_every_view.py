"""The ledger, its file, Prometheus, spans and tables give the same outcomes and the same bills."""

import collections
import contextlib
import csv
import json
import threading

import pytest
from click.testing import CliRunner
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry

import ifrt_profiling
import ifrt_py as ifrt
import own_backends
import toy_model
from gates import PATIENCE
from ifrt_cli import main
from ifrt_profiling.opentelemetry import SpanExporter
from ifrt_profiling.prometheus import PrometheusExporter
from ifrt_py import extend, serving
from own_backends import X


class Views:
    """All of them, of the whole process. Each gives its figures by tenant."""

    def __init__(self, folder):
        self.path, self._csv = folder / "ledger.jsonl", folder / "table.csv"
        self._registry, self._spans = CollectorRegistry(), InMemorySpanExporter()
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self._spans))
        self.ledger = ifrt_profiling.Ledger(path=self.path)
        self.metrics = PrometheusExporter(labels=["tenant"], registry=self._registry)
        self.tracing = SpanExporter(attributes=["tenant"], tracer_provider=provider)

    def flush(self):
        for view in self.ledger, self.metrics, self.tracing:
            view.flush()
        assert (self.metrics.errors, self.tracing.errors) == (0, 0)

    def close(self):
        for view in self.ledger, self.metrics, self.tracing:
            view.close()

    def samples(self, name):
        families = self._registry.collect()
        return [each for family in families for each in family.samples if each.name == name]

    def span_values(self, name):
        spans = [span.attributes for span in self._spans.get_finished_spans()]
        return [(span.get("ifrt.option.tenant"), span[name]) for span in spans if name in span]

    def csv_values(self, rows, name):
        ifrt_profiling.write_csv(rows, self._csv)
        with self._csv.open(newline="") as file:
            return [(row.get("option.tenant") or None, row[name]) for row in csv.DictReader(file)]

    def report(self):
        return json.loads(CliRunner().invoke(main, ["report", str(self.path), "--json"]).stdout)

    def outcomes(self):
        """For each view, a pair of a tenant and an outcome for each request."""
        sources = {"ledger": self.ledger, "file": ifrt_profiling.load(self.path)}
        return {
            **{
                name: [(each.custom_options.get("tenant"), each.outcome) for each in own.requests()]
                for name, own in sources.items()
            },
            "prometheus": [
                (each.labels["tenant"], each.labels["outcome"])
                for each in self.samples("ifrt_requests_total")
                for _ in range(int(each.value))
            ],
            "spans": self.span_values("ifrt.outcome"),
            "csv": self.csv_values(sources["file"].requests(), "outcome"),
            "report": [
                (group["value"], outcome)
                for group in self.report()
                for outcome, count in group["outcomes"].items()
                for _ in range(count)
            ],
        }

    def bills(self):
        """For each view, each tenant's nanoseconds."""
        loaded = ifrt_profiling.load(self.path)
        scraped = self.samples("ifrt_device_seconds_total")
        pairs = {
            "ledger": [(r.custom_options["tenant"], r.device_ns) for r in self.ledger.requests()],
            "summary": [(name, own.total_ns) for name, own in self.ledger.summary().items()],
            "file": [(name, own.total_ns) for name, own in loaded.summary().items()],
            "prometheus": [(each.labels["tenant"], each.value * 1e9) for each in scraped],
            "spans": self.span_values("ifrt.device_ns"),
            "csv": self.csv_values(loaded, "device_ns"),
            "report": [(group["value"], group["device_ns"]) for group in self.report()],
        }
        found = {view: collections.Counter() for view in pairs}
        for view, own in pairs.items():
            for tenant, ns in own:
                found[view][tenant] += round(float(ns))
        return found


@pytest.fixture
def views(tmp_path):
    with contextlib.closing(Views(tmp_path)) as views:
        yield views


class Device:
    """A client whose executions do what their option `does` says."""

    def __init__(self):
        self.entered = collections.defaultdict(threading.Event, a=threading.Event())
        self.opened = collections.defaultdict(threading.Event, a=threading.Event())
        self.client, self.exe = own_backends.compiled(own_backends.toy(self._run))

    def hold(self, tenant, stream):
        entered, _ = self.entered[tenant], self.opened[tenant]
        custom = {"tenant": tenant, "does": "wait"}
        options = ifrt.ExecuteOptions(execution_stream_id=stream, custom_options=custom)
        result = self.exe.execute([X], options)
        assert entered.wait(PATIENCE)
        return result

    def _run(self, args, launch):
        does, tenant = map(launch.custom_options.get, ("does", "tenant"))
        if does == "wait":
            self.entered[tenant].set()
            assert self.opened[tenant].wait(PATIENCE)
        elif does in RAISED:
            raise RAISED[does]("DeadlineExceededError: says the text")
        return args


# No view may go by an error's text, or by the name of its class.
RAISED = {
    "fail": type("CancelledError", (Exception,), {}),
    "be late": type("TooSlow", (ifrt.DeadlineExceededError,), {}),
    "be cancelled": type("Stopped", (ifrt.CancelledError,), {}),
}


@pytest.fixture
def device(own_registry):
    device = Device()
    with device.client:
        yield device
        for gate in device.opened.values():
            gate.set()


def plain(device, x, timeout):
    device.exe.execute([x]).wait(timeout)


def block(device, x, timeout):
    with ifrt.request("key"):
        plain(device, x, timeout)


def ticket(device, x, timeout):
    with serving.Queue(device.exe) as queue:
        try:
            queue.submit([x]).result(timeout)
        finally:
            device.opened["a"].set()


def execute_for(device, x, timeout):
    request = ifrt.Request()
    try:
        result = device.exe.execute_for([request], [x])
    except ifrt.InvalidArgumentError as error:  # a scheduler could still try it in another batch
        device.exe.record_failure(request, error)
        raise
    result.wait(timeout)


def jitted(device, x, timeout):
    def function(x):
        if x.shape != X.shape:
            raise ifrt.InvalidArgumentError("x has another shape")
        return abs(x)

    ifrt.jit(function, client=device.client)(x)


KINDS = (plain, block, ticket, execute_for, jitted)
# What the device does or the caller does, and the outcome.
ENDINGS = {
    "succeed": "ok",
    "fail": "failed",
    "be late": "deadline",
    "be cancelled": "cancelled",
    "get a bad argument": "refused",
    "wait": "deadline",
}


@pytest.mark.parametrize(
    ("kind", "does"),
    # A jitted call takes no timeout.
    [(kind, does) for kind in KINDS for does in ENDINGS if (kind, does) != (jitted, "wait")],
)
def test_every_view_has_the_outcome_that_the_caller_saw(device, views, kind, does):
    seen = None
    try:
        with ifrt.custom_options({"tenant": "a", "does": does}):
            kind(
                device, X[:1] if does == "get a bad argument" else X, 0 if does == "wait" else None
            )
    except ifrt.Error as error:
        seen = error
    device.opened["a"].set()
    views.flush()
    assert extend.outcome_of(seen) == ENDINGS[does]
    found = views.outcomes()
    assert found == {view: [("a", ENDINGS[does])] for view in found}
    records = views.csv_values(views.ledger, "request_outcome")
    assert records == [("a", ENDINGS[does])] * len(views.ledger.records())


def assert_the_same_bills(views):
    bills = views.bills()
    assert bills == {view: pytest.approx(bills["ledger"], abs=5) for view in bills}
    return bills["ledger"]


def test_every_view_splits_an_overlap_alike(device, views):
    results = {tenant: device.hold(tenant, stream) for stream, tenant in enumerate("abc", 1)}
    for tenant in "bac":
        device.opened[tenant].set()
        results[tenant].wait()
    views.flush()
    bills, records = assert_the_same_bills(views), views.ledger.records()
    assert all(0 < bills[r.custom_options["tenant"]] < r.run_ns for r in records)
    began = min(r.start_ns + r.total_ns - r.run_ns for r in records)
    busy = max(r.start_ns + r.total_ns for r in records) - began
    assert bills.total() == pytest.approx(busy, abs=5)


def test_a_run_that_is_exported_while_a_longer_one_goes_on_pays_its_half(
    device, views, monkeypatch
):
    exported = threading.Semaphore(0)
    for exporter in views.metrics, views.tracing:
        monkeypatch.setattr(
            exporter,
            "_export_records",
            lambda *args, export=exporter._export_records: (export(*args), exported.release()),
        )
    device.hold("long", 1), device.hold("short", 2)
    device.opened["short"].set()
    assert exported.acquire(timeout=PATIENCE) and exported.acquire(timeout=PATIENCE)
    device.opened["long"].set()
    views.flush()
    half = views.ledger.records()[1].run_ns / 2
    assert assert_the_same_bills(views)["short"] == pytest.approx(half, abs=5)


def test_start_up_is_billed_but_is_in_no_count_or_percentile(client, views):
    model = toy_model.WEIGHTS, toy_model.prefill, toy_model.step, toy_model.STATE
    sizes = {"slots": 1, "context": 8, "chunk": [8]}
    with serving.Engine(client, *model, sizes=sizes) as engine, ifrt.request("served"):
        list(engine.generate([1], 1))
    views.flush()
    served, (group,) = views.ledger.request("served"), views.report()
    assert views.ledger.request("engine start").latency_ns > served.latency_ns
    assert (group["count"], group["latency_p99_ns"]) == (1, served.latency_ns)
    assert group["device_ns"] == views.ledger.summary()[None].total_ns > served.device_ns
    assert views.ledger.summary()[None].count == len(views.ledger.records("served"))
    assert views.ledger.explain().request == served
    (seconds,) = views.samples("ifrt_request_seconds_sum")
    assert seconds.value == served.latency_ns / 1e9
    assert "Start-up work took" in CliRunner().invoke(main, ["report", str(views.path)]).stdout
