"""The routes: the queue's errors become statuses, and the middleware keeps the books."""

import asyncio
import time
from collections.abc import Coroutine, Mapping
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

import ifrt_py as ifrt
from examples import openai_api
from examples.embeddings_server import protocol
from examples.embeddings_server.embedder import Embedded, Embedder
from ifrt_profiling.asgi import RequestMiddleware
from ifrt_profiling.collect.http import MAX_HEADER_CHARACTERS


def create_app(
    embedder: Embedder, registry: prometheus.CollectorRegistry, timeout: float
) -> FastAPI:
    """The application. `timeout` is the most seconds that any request gets."""
    app = FastAPI(openapi_url=None)
    app.add_middleware(RequestMiddleware)
    replies = prometheus.Counter("embeddings_replies", "By status.", ["status"], registry=registry)
    waiting = prometheus.Gauge("embeddings_waiting", "Requests in the queue.", registry=registry)
    running = prometheus.Gauge("embeddings_in_flight", "Batches on the device.", registry=registry)
    waiting.set_function(lambda: embedder.queue.waiting)
    running.set_function(lambda: embedder.queue.in_flight)

    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        began = time.monotonic()
        seconds: Mapping[str, float] = {}
        try:
            if len(request.headers.get("x-request-id", "")) > MAX_HEADER_CHARACTERS:
                raise ifrt.InvalidArgumentError(
                    f"the limit of X-Request-ID is {MAX_HEADER_CHARACTERS}"
                )
            patience = _patience(request, timeout)
            query = await openai_api.read(request, protocol.Query, timeout)
            work = embedder.embed(query.input, began + patience - time.monotonic())
            embedded = await _while_connected(request, work)
            status, content, seconds = 200, protocol.answer(query, embedded), embedded.seconds
        except (ifrt.Error, ClientDisconnect) as error:
            status = openai_api.status_of(error)
            content = openai_api.failure(status, str(error))

        replies.labels(status).inc()
        stages = ", ".join(f"{name};dur={each * 1e3:.2f}" for name, each in seconds.items())
        return openai_api.reply(status, content, {"Server-Timing": stages} if stages else {})

    @app.get("/metrics")
    def metrics() -> Response:
        text = prometheus.generate_latest(registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ready"}

    return app


def _patience(request: Request, most: float) -> float:
    text = request.headers.get("x-timeout-ms")
    if text is None:
        return most
    if not text.isdecimal():
        raise ifrt.InvalidArgumentError("X-Timeout-Ms should be a whole number of milliseconds")
    return min(float(text) / 1e3, most)


async def _while_connected(request: Request, work: Coroutine[Any, Any, Embedded]) -> Embedded:
    """Cancels `work`, and so takes it out of the queue, if the client hangs up."""
    working, hanging_up = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, hanging_up], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        hanging_up.cancel()
