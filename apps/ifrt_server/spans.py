"""Sends each request's spans to an OpenTelemetry collector."""

import contextlib
import os
import re
from collections.abc import Iterator

import ifrt_py as ifrt


@contextlib.contextmanager
def sent_to(endpoint: str) -> Iterator[None]:
    """`endpoint` takes OTLP over HTTP. What is still unsent at the end is sent then."""
    if not re.match(r"https?://[^/]", endpoint):
        raise ifrt.InvalidArgumentError(
            f"--otlp-endpoint should be a URL such as http://localhost:4318/v1/traces, "
            f"got {endpoint!r}"
        )
    # Only now, as these slow the start.
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    from ifrt_profiling.opentelemetry import SpanExporter

    name = os.environ.get("OTEL_SERVICE_NAME") or "ifrt"
    provider = TracerProvider(resource=Resource.create({"service.name": name}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
    try:
        with SpanExporter(tracer_provider=provider):
            yield
    finally:
        provider.shutdown()
