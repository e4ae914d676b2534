"""What requests brought is for the service's owner, and leaves the process only on request."""

import contextlib
import functools
import os

import pytest
from click.testing import CliRunner
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry, generate_latest

import ifrt_profiling
import ifrt_py as ifrt
from gates import MATRIX, Callback, keyed
from ifrt_cli import main
from ifrt_profiling import Ledger
from ifrt_profiling.opentelemetry import SpanExporter
from ifrt_profiling.perfetto import write_perfetto
from ifrt_profiling.prometheus import PrometheusExporter


def test_every_file_with_requests_is_for_its_owner_alone(client, tmp_path, request):
    request.addfinalizer(functools.partial(os.umask, os.umask(0)))
    exe = client.compile(ifrt.Program.from_jax(abs, 1))
    with contextlib.chdir(tmp_path):
        for name in "ledger", "trace.json":  # as an earlier release left them
            (tmp_path / name).touch(0o666)
        with (
            Ledger(client, path="ledger", max_bytes=1) as ledger,
            ifrt_profiling.trace(client) as t,
        ):
            exe(1), exe(2), ledger.flush()
            (tmp_path / "ledger").rename("moved by logrotate")
            exe(3)
        t.save("trace.json"), t.save("trace.json.gz"), write_perfetto(t, "trace.pftrace")
        ifrt_profiling.write_csv(t.records(), "records.csv")
        CliRunner().invoke(main, ["report", "ledger", "--html", "page.html", "--csv", "all.csv"])
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert {"ledger.1", "page.html", "all.csv"} < modes.keys()
    assert modes == dict.fromkeys(modes, 0o600)


@pytest.mark.parametrize("asked", [{}, {"error_messages": True}])
def test_an_errors_text_is_exported_only_on_request(client, asked):
    provider, memory = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(memory))
    callback, registry = Callback(client), CollectorRegistry()
    with (
        SpanExporter(client, tracer_provider=provider, **asked),
        PrometheusExporter(client, registry=registry) as metrics,
    ):
        callback.exe.execute([MATRIX], keyed("call", fail=True))
        with contextlib.suppress(ValueError), ifrt.request("block"):
            float("card 4111")
        metrics.flush()
        scraped = generate_latest(registry).decode()
    failed = [span for span in memory.get_finished_spans() if not span.status.is_ok]
    assert {span.attributes["error.type"] for span in failed} == {"ExecutionError", "ValueError"}
    exported = "".join(span.to_json() for span in memory.get_finished_spans())
    for text in "asked to fail", "card 4111":
        assert (text in exported, text in scraped) == (bool(asked), False)
