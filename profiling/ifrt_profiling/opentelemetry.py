"""Spans for requests and their executions, through OpenTelemetry's API."""

import collections
import itertools
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from ifrt_profiling.analysis.stragglers import straggler
from ifrt_profiling.collect.checks import check_client, option_names
from ifrt_profiling.collect.exporter import Exporter, encodable
from ifrt_profiling.collect.http import ARRIVED_NS
from ifrt_profiling.extras import MissingExtraError
from ifrt_py import (
    PROFILING_KEY,
    Client,
    CustomOptions,
    ExecutionRecord,
    InvalidArgumentError,
    Request,
    __version__,
    extend,
)
from ifrt_py.backend import Launch

try:
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError as error:
    raise MissingExtraError("opentelemetry") from error

MAX_LAUNCHES = 262_144
MAX_REQUESTS = 65_536
MAX_LINKS = 32


class _Current(NamedTuple):
    """The span that was current where a request was made, and whether it serves an HTTP request."""

    context: trace.SpanContext = trace.INVALID_SPAN_CONTEXT
    is_servers: bool = False


class _Launch(NamedTuple):
    """What only the caller's thread knows of a record. `current` is for a plain call."""

    backend: str | None
    current: _Current = _Current()


@attrs.define
class _Request:
    """What is known of a request that has an id.

    Attributes:
        span: That of a scope, from its first record to its end.
        parent: The context of that span, for executions that end later still.
        open: Its latest execution's span, the record, and whether it is the only one. The span
            waits for the request's end, as it may be all there is to the request.
    """

    current: _Current
    is_scope: bool
    options: CustomOptions
    start_ns: int
    backend: str | None
    span: trace.Span | None = None
    parent: Context | None = None
    open: tuple[trace.Span, ExecutionRecord, bool] | None = None
    has_ended: bool = False


class SpanExporter(Exporter):
    """Makes the span `execute NAME` for each record, with the children `queue` and `run`.

    Those of an `ifrt.request` are under a span `request`. The outermost's parent is the span that
    was current where the request was made, or the custom option `traceparent` (W3C Trace Context)
    if that names another trace. One span of each request has the attribute `ifrt.outcome`.

    Args:
        client: The client to watch. By default, every client of the process.
        attributes: The custom options to put on spans, as `ifrt.option.NAME`. The profiling key is
            always there, as `ifrt.profiling_key`; no other option leaves the process.
        error_messages: Whether a failed span's status has the error's message, which may quote a
            user's data. Its class is always there, as `error.type`.
        tracer_provider: By default, the global one.
    """

    def __init__(
        self,
        client: Client | None = None,
        attributes: Iterable[str] = (),
        *,
        error_messages: bool = False,
        tracer_provider: trace.TracerProvider | None = None,
    ) -> None:
        check_client(client)
        if not isinstance(error_messages, bool):
            raise InvalidArgumentError(f"error_messages should be a bool, got {error_messages!r}")
        self._backend, self._error_messages = client.name if client else None, error_messages
        self._attributes = option_names("attributes", attributes)
        self._tracer = trace.get_tracer("ifrt_py", __version__, tracer_provider=tracer_provider)
        self._launches = collections.OrderedDict[int, _Launch]()  # by the ids of their records
        self._requests = collections.OrderedDict[int, _Request]()
        self._forgotten: list[_Request] = []
        self._lock = threading.Lock()
        self._start(client, self._note)

    def close(self) -> None:
        super().close()
        with self._lock:
            self._forgotten += self._requests.values()
            self._requests.clear()
        self._end_forgotten()

    def _note(
        self, number: int, _: CustomOptions, request: Request | None, launch: Launch | None
    ) -> None:
        clients: Any = [extend.client_of(launch)] if launch else request and request.clients
        backend = self._backend or (clients[0].backend.name if clients else None)
        if request is None or number != request.request_id:  # or it is the request's end
            own = _Launch(backend, _current_span() if request is None else _Current())
            with self._lock:
                self._launches[number] = own
                if len(self._launches) > MAX_LAUNCHES:  # their records were dropped
                    self._launches.popitem(last=False)
        if request is not None and request.request_id not in self._requests:
            start = request.received_ns + time.time_ns() - time.monotonic_ns()
            current = request.context.copy().run(_current_span)
            known = _Request(current, request.is_scope, request.custom_options, start, backend)
            with self._lock:
                self._requests.setdefault(request.request_id, known)
                if len(self._requests) > MAX_REQUESTS:
                    self._forgotten.append(self._requests.popitem(last=False)[1])

    def _export_records(self, records: Sequence[ExecutionRecord], device_ns: Sequence[int]) -> None:
        self._end_forgotten()
        bills = {record.id: ns for record, ns in zip(records, device_ns, strict=True)}
        for _, members in itertools.groupby(records, lambda r: r.execution_id or -r.id):
            self._export_batch(list(members), bills)

    def _export_batch(self, records: Sequence[ExecutionRecord], bills: Mapping[int, int]) -> None:
        requests, spans = [], []
        for record in records:
            with self._lock:
                backend, current = self._launches.pop(record.id, _Launch(self._backend))
                known = self._requests.get(record.request_id or 0)
            alone = _Request(current, False, record.custom_options, record.start_ns, backend)
            requests.append(request := known or alone)
            spans.append(self._execution_span(record, request, backend, bills[record.id]))
        for index, span in enumerate(spans):
            for step in range(1, min(len(spans), MAX_LINKS + 1)):
                span.add_link(spans[(index + step) % len(spans)].get_span_context())
        for span, record, request in zip(spans, records, requests, strict=True):
            if record.request_id in self._requests and not (request.is_scope or request.has_ended):
                is_first = request.open is None
                _end_open(request)
                request.open = span, record, is_first
            else:
                span.end(record.start_ns + record.total_ns)

    def _export_end(self, end: extend.RequestEnd) -> None:
        self._end_forgotten()
        request = self._requests.get(end.request_id) or _Request(
            _Current(), end.is_scope, end.custom_options, end.start_ns, self._backend
        )
        request.has_ended = True
        if request.open and request.open[2] and request.open[1].error == end.error:
            request.open[0].set_attribute("ifrt.outcome", end.outcome)
        else:
            span, request.span = self._request_span(request), None
            span.set_attributes({"ifrt.outcome": end.outcome, "ifrt.executions": end.executions})
            self._set_error(span, end.error)
            span.end(end.start_ns + end.latency_ns)
        _end_open(request)

    def _request_span(self, request: _Request) -> trace.Span:
        if request.span is None:
            attributes = self._attributes_of(request.options, {"ifrt.backend": request.backend})
            request.span = self._tracer.start_span(
                "request", _outer(request), attributes=attributes, start_time=request.start_ns
            )
            inner = trace.NonRecordingSpan(request.span.get_span_context())
            request.parent = trace.set_span_in_context(inner, Context())
        return request.span

    def _execution_span(
        self, record: ExecutionRecord, request: _Request, backend: str | None, device_ns: int
    ) -> trace.Span:
        request.is_scope |= (
            extend.PROMPT_TOKENS_COUNTER in record.counters
        )  # a stream has many executions too
        if request.is_scope and request.parent is None:
            self._request_span(request)
        slowest = straggler(record)
        attributes = self._attributes_of(
            record.custom_options,
            {
                "ifrt.backend": backend,
                "ifrt.executable": encodable(record.executable),
                "error.type": record.error and record.error.partition(":")[0],
                "ifrt.outcome": None if record.request_id else record.outcome,
                "ifrt.launch_id": record.launch_id,
                "ifrt.run_ns": record.run_ns,
                "ifrt.device_ns": device_ns,
                "ifrt.batch_size": record.batch_size,
                "ifrt.estimated": record.estimated,
                "ifrt.straggler": slowest and slowest.device,
            },
        )
        counters = {f"ifrt.counter.{encodable(k)}": v for k, v in record.counters.items()}
        span = self._tracer.start_span(
            f"execute {encodable(record.executable)}",
            request.parent if request.is_scope else _outer(request),
            attributes=attributes | counters,
            start_time=record.start_ns,
        )
        if counters:
            # Past its limit, an SDK drops the newest attributes or the oldest, by its version.
            span.set_attributes(attributes)
        self._set_error(span, record.error)
        running = record.start_ns + record.dispatch_ns + record.queue_ns
        inside = trace.set_span_in_context(span, Context())
        self._tracer.start_span("queue", inside, start_time=running - record.queue_ns).end(running)
        if record.execution_id is not None:
            end = record.start_ns + record.total_ns
            self._tracer.start_span("run", inside, start_time=running).end(end)
        return span

    def _attributes_of(self, options: CustomOptions, more: Mapping[str, Any]) -> dict[str, Any]:
        found = {
            "ifrt.profiling_key": options.get(PROFILING_KEY),
            **more,
            **{f"ifrt.option.{name}": options.get(name) for name in self._attributes},
        }
        return {name: value for name, value in found.items() if value is not None}

    def _set_error(self, span: trace.Span, error: str | None) -> None:
        if error is not None:
            kind, _, message = encodable(error).partition(": ")
            span.set_attribute("error.type", kind)
            span.set_status(trace.StatusCode.ERROR, message if self._error_messages else kind)

    def _end_forgotten(self) -> None:
        """Ends the spans of requests whose own ends will not come."""
        with self._lock:
            forgotten, self._forgotten = self._forgotten, []
        for request in forgotten:
            _end_open(request)
            if request.span is not None:
                request.span.end()


def _current_span() -> _Current:
    span, arrived = trace.get_current_span(), ARRIVED_NS.get()
    if (getattr(span, "end_time", None) or arrived) < arrived:  # left by an earlier HTTP request
        return _Current()
    is_servers = arrived > 0 and getattr(span, "kind", None) is trace.SpanKind.SERVER
    return _Current(span.get_span_context(), is_servers)


def _outer(request: _Request) -> Context:
    """A server's instrumentation has already made its own span a child of `traceparent`."""
    current, is_servers = request.current
    inside = trace.set_span_in_context(trace.NonRecordingSpan(current), Context())
    names, options = ("traceparent", "tracestate"), request.options
    carrier = {name: value for name in names if isinstance(value := options.get(name), str)}
    named = TraceContextTextMapPropagator().extract(carrier, inside)
    is_same_trace = trace.get_current_span(named).get_span_context().trace_id == current.trace_id
    return inside if is_servers or (is_same_trace and not current.is_remote) else named


def _end_open(request: _Request) -> None:
    if request.open is not None:
        (span, record, _), request.open = request.open, None
        span.end(record.start_ns + record.total_ns)
