"""An HTTP request has its own options, trace and key, whatever came before it or went wrong."""

import asyncio
import contextlib
import http.client
import json
import socket
import threading

import pytest
import uvicorn
from fastapi import FastAPI
from opentelemetry import propagate, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from starlette.responses import PlainTextResponse

import ifrt_py as ifrt
from gates import PATIENCE
from ifrt_profiling import Ledger
from ifrt_profiling.asgi import RequestMiddleware
from ifrt_profiling.opentelemetry import SpanExporter

PARENT = f"00-{'a' * 32}-{'b' * 16}-01"


@contextlib.contextmanager
def connection_to(app):
    listener = socket.create_server(("127.0.0.1", 0))
    config = uvicorn.Config(app, loop="asyncio", lifespan="off", log_level="critical")
    thread = threading.Thread(target=(server := uvicorn.Server(config)).run, args=([listener],))
    connection = http.client.HTTPConnection(*listener.getsockname(), timeout=PATIENCE)
    thread.start()

    def ask(headers, body=b""):
        connection.request("POST", "/", body, headers)
        reply = connection.getresponse()
        return reply.status, reply.getheader("X-Request-ID"), reply.read().decode()

    try:
        yield ask
    finally:
        connection.close()
        server.should_exit = True
        thread.join()


async def options_as_reply(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    with ifrt.custom_options({}) as options:
        await send({"type": "http.response.body", "body": json.dumps(dict(options)).encode()})


def called(app, *headers, kind="http"):
    """The options that `app` replies with."""
    sent = []

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        sent.append(message)

    fields = [(name.encode(), value.encode("latin-1")) for name, value in headers]
    asyncio.run(app({"type": kind, "headers": fields}, receive, send))
    return json.loads(sent[-1]["body"])


@pytest.fixture
def tracing(client):
    provider, memory = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(memory))
    with SpanExporter(client, tracer_provider=provider) as exporter:

        def parents():
            exporter.flush()
            ours = [span for span in memory.get_finished_spans() if span.name == "request"]
            return {s.attributes["ifrt.profiling_key"]: s.parent and s.parent.span_id for s in ours}

        yield provider.get_tracer("web"), parents


def test_a_request_inherits_nothing_from_the_one_before_on_its_connection(client, tracing):
    tracer, parents = tracing

    async def app(scope, receive, send):
        user = {"user": "ann"} if (b"x-tenant", b"acme") in scope["headers"] else {}
        with ifrt.custom_options(user), tracer.start_as_current_span("reading"):
            while (await receive()).get("more_body"):
                pass
        await options_as_reply(scope, receive, send)

    middleware = RequestMiddleware(app, tenant=lambda headers: headers.get("x-tenant"))
    first = {"X-Request-ID": "first", "X-Tenant": "acme", "traceparent": PARENT}
    with Ledger(client) as ledger, connection_to(middleware) as ask:
        ask(first, b"x" * 300_000)
        assert json.loads(ask({"X-Request-ID": "second"}, b"x")[2]) == {"profiling_key": "second"}
    assert parents() == {"first": int("b" * 16, 16), "second": None}

    assert [end.parent_id for end in ledger._ends] == [None, None]


def test_nor_from_its_server_but_a_mounted_application_shares_the_request():
    inner = RequestMiddleware(options_as_reply)
    outer = RequestMiddleware(inner, tenant=lambda headers: "acme")
    with ifrt.request("earlier", tenant="globex"):
        assert called(inner, ("x-request-id", "k")) == {"profiling_key": "k"}
        assert called(inner, kind="websocket") == {}
        assert called(outer, ("x-request-id", "k")) == {"profiling_key": "k", "tenant": "acme"}


@pytest.mark.parametrize(
    ("parents", "states", "expected"),
    [
        ([PARENT], ["one=1", "", "two=2,three=3"], "one=1,two=2,three=3"),
        ([PARENT], ["a=" + "1" * 250, "b=" + "2" * 257, "c=3"], f"a={'1' * 250},b={'2' * 257}"),
        ([PARENT, PARENT.replace("a", "c")], ["one=1"], None),
    ],
    ids=["repeated", "long", "two parents"],
)
def test_trace_headers_are_read_as_their_standard_says(parents, states, expected):
    headers = [*(("traceparent", p) for p in parents), *(("TraceState", s) for s in states)]
    options = called(RequestMiddleware(options_as_reply), *headers)
    assert (options.get("tracestate"), "traceparent" in options) == (expected, bool(expected))


def test_different_headers_never_make_one_tenant():
    def tenant(*values, name="x-tenant"):
        app = RequestMiddleware(options_as_reply, tenant=lambda headers: headers[name])
        return called(app, *((name, value) for value in values))["tenant"]

    assert (tenant("müller"), tenant("möller")) == ("müller", "möller")
    assert (tenant("acme", "acme"), tenant("globex", "acme")) == ("acme", "globex,acme")
    assert tenant("tenant=acme", "theme=dark", name="cookie") == "tenant=acme; theme=dark"
    assert tenant("t" * 600 + "a") != tenant("t" * 600 + "b")


@pytest.mark.parametrize("follows_header", [True, False])
def test_our_span_is_under_the_servers(tracing, follows_header):
    tracer, parents = tracing
    remote = propagate.extract({"traceparent": PARENT} if follows_header else {})
    with tracer.start_as_current_span("server", remote, trace.SpanKind.SERVER) as server:
        called(RequestMiddleware(options_as_reply), ("traceparent", PARENT), ("x-request-id", "k"))
    assert parents() == {"k": server.get_span_context().span_id}


async def later(request, error):
    return PlainTextResponse("sorry, later", 500)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, "Internal Server Error"),
        ({"debug": True}, "the model broke"),
        ({"exception_handlers": {500: lambda *_: PlainTextResponse("sorry", 500)}}, "sorry"),
        ({"exception_handlers": {Exception: later}}, "sorry, later"),
    ],
    ids=["default", "debug", "handler", "asynchronous handler"],
)
def test_a_frameworks_500_is_its_own_and_has_the_key(settings, text):
    app = FastAPI(**settings)
    app.add_middleware(RequestMiddleware)

    @app.post("/")
    def fail():
        raise RuntimeError("the model broke")

    for key in "first", "second":
        with connection_to(app) as ask:
            status, given, body = ask({"X-Request-ID": key})
        assert (status, given, text in body) == (500, key, True)


@pytest.mark.parametrize("error", ["KeyError", "ZeroDivisionError", "the application gave no"])
def test_so_has_the_500_of_a_bare_application_or_of_the_tenant_function(error):
    async def app(scope, receive, send):
        return 1 / (error != "ZeroDivisionError")

    middleware = RequestMiddleware(app, tenant=lambda h: h["absent"] if error == "KeyError" else 1)
    with Ledger() as ledger, connection_to(middleware) as ask:
        assert ask({"X-Request-ID": "k"}) == (500, "k", "Internal Server Error")
    assert (ledger.request("k").outcome, error in ledger.request("k").error) == ("failed", True)
