"""`RequestMiddleware`, under a real server."""

import asyncio
import contextlib
import hashlib
import http.client
import queue
import re
import socket
import threading

import numpy as np
import pytest
import uvicorn
from fastapi import BackgroundTasks, FastAPI, Request, Response
from fastapi.responses import StreamingResponse

import ifrt_py as ifrt
from gates import PATIENCE
from ifrt_profiling import Ledger
from ifrt_profiling.asgi import RequestMiddleware

X = np.ones(3, np.float32)


class Service:
    def __init__(self):
        self.began, self.go_on, self.done = (
            queue.SimpleQueue(),
            threading.Event(),
            queue.SimpleQueue(),
        )
        self.ledger, app, double = Ledger(), FastAPI(), ifrt.jit(lambda x: x * 2)

        @app.get("/pool")
        def in_a_thread():
            return Response(str(double(double(X))), headers={"Server-Timing": "own;dur=1"})

        @app.get("/stream")
        def stream():
            return StreamingResponse(str(double(X)) for _ in range(3))

        @app.get("/endless")
        async def endless():
            async def chunks():
                while True:
                    yield str(double(X))
                    await asyncio.sleep(0)

            return StreamingResponse(chunks())

        @app.get("/status/{status}")
        def with_status(status: int):
            return Response(status_code=status)

        @app.get("/raises")
        def raises():
            raise ifrt.InvalidArgumentError("planted")

        @app.get("/afterwards")
        def afterwards(tasks: BackgroundTasks):
            tasks.add_task(lambda: (self.began.put(1), self.go_on.wait(PATIENCE)))

        @app.api_route("/held", methods=["GET", "POST"])
        async def held(request: Request):
            if request.method == "POST":
                await request.body()
            self.began.put(1)
            await asyncio.to_thread(self.go_on.wait, PATIENCE)

        @app.post("/echo")
        async def echo(request: Request):
            return Response(await request.body())

        middleware = RequestMiddleware(app, tenant=lambda headers: headers.get("x-tenant"))

        async def outermost(scope, receive, send):
            async def noting():
                if (message := await receive())["type"] == "http.disconnect":
                    self.go_on.set()
                return message

            try:
                await middleware(scope, noting, send)
            finally:
                self.done.put(scope["type"])

        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.server = uvicorn.Server(uvicorn.Config(outermost, log_level="critical"))
        self.thread = threading.Thread(target=self.server.run, args=([listener],))
        self.thread.start()

    def close(self):
        self.server.should_exit = True
        self.go_on.set()
        self.thread.join()
        self.ledger.close()

    def send(self, path, headers=None, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        headers = {"X-Request-ID": "k"} if headers is None else headers
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def ask(self, *args):
        with contextlib.closing(self.send(*args)) as connection:
            reply = connection.getresponse()
            reply.body = reply.read()
        return reply, self.last()

    def last(self):
        assert self.done.get(timeout=PATIENCE) == "http"
        self.ledger.flush()
        return self.ledger.requests()[-1]


@pytest.fixture(scope="module")
def running():
    with contextlib.closing(Service()) as service:
        yield service


@pytest.fixture
def service(running):
    running.go_on.clear()
    return running


def test_headers_become_options_and_a_thread_pool_is_followed(service):
    parent = f"00-{'a' * 32}-{'b' * 16}-01"
    reply, summary = service.ask(
        "/pool", {"x-REQUEST-id": "007", "X-Tenant": "42", "traceparent": parent}
    )
    assert summary.custom_options == {"profiling_key": "007", "tenant": "42", "traceparent": parent}
    assert (summary.outcome, summary.executions, reply.getheader("X-Request-ID")) == (
        "ok",
        2,
        "007",
    )
    (total,) = re.fullmatch(
        r"own;dur=1, total;dur=([\d.]+)", reply.getheader("Server-Timing")
    ).groups()
    assert 0 < float(total) * 1e6 <= summary.latency_ns + 5000


def test_a_missing_id_is_made_and_odd_headers_are_bounded_text(service):
    replies = [service.ask("/pool", headers) for headers in ({}, {"X-Request-ID": ""})]
    assert len({summary.key for _, summary in replies}) == 2
    assert all(reply.getheader("X-Request-ID") == summary.key for reply, summary in replies)
    odd = "請求<b>\t".encode() + b"k" * 9000
    reply, summary = service.ask("/pool", {"X-Request-ID": odd, "X-Tenant": odd, "tracestate": odd})
    whole = "請求<b> " + "k" * 9000
    expected = f"{whole[:495]}#{hashlib.sha256(whole.encode()).hexdigest()[:16]}"
    assert summary.custom_options == {"profiling_key": expected, "tenant": expected}
    assert reply.getheader("X-Request-ID").encode("latin-1").decode() == expected


def test_a_streamed_reply_is_part_of_its_request(service):
    reply, summary = service.ask("/stream")
    assert (reply.body.count(b"["), summary.executions, summary.outcome) == (3, 3, "ok")


def test_a_body_arrives_whole(service):
    body = bytes(range(256)) * 4096
    assert service.ask("/echo", None, body)[0].body == body
    assert service.ask("/echo", None, iter([b"in ", b"chunks"]))[0].body == b"in chunks"
    assert service.ask("/echo", None, b"")[0].body == b""


@pytest.mark.parametrize(
    ("status", "outcome"),
    [
        (204, "ok"),
        (304, "ok"),
        (400, "refused"),
        (429, "refused"),
        (500, "failed"),
        (504, "deadline"),
    ],
)
def test_the_status_is_the_outcome(service, status, outcome):
    _, summary = service.ask(f"/status/{status}")
    assert (summary.outcome, summary.error) == (
        outcome,
        f"HTTP {status}" if status >= 400 else None,
    )


def test_an_exception_is_a_failure_with_its_cause(service):
    reply, summary = service.ask("/raises")
    assert (reply.status, summary.outcome) == (500, "failed")
    assert summary.error == "InvalidArgumentError: planted"


def test_it_ends_with_its_reply_and_not_with_the_work_that_follows(service):
    with contextlib.closing(service.send("/afterwards", {"X-Request-ID": "early"})) as connection:
        connection.getresponse().read()
    service.began.get(timeout=PATIENCE)
    latency = service.ledger.request("early").latency_ns
    service.go_on.set()
    assert (service.last().latency_ns, service.ledger.request("early").outcome) == (latency, "ok")


@pytest.mark.parametrize("body", [None, b"x"])
def test_a_hang_up_is_seen_although_the_handler_never_asks(service, body):
    with contextlib.closing(service.send("/held", None, body)):
        service.began.get(timeout=PATIENCE)
    assert service.last().outcome == "cancelled"


def test_a_hang_up_in_the_middle_of_a_stream_is_cancelled(service):
    with (
        contextlib.closing(service.send("/endless")) as connection,
        connection.getresponse() as reply,
    ):
        reply.read(20)
    assert service.last().outcome == "cancelled"
