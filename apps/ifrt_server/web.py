"""The HTTP application, and what every protocol's routes need: bodies, hang-ups and errors."""

import asyncio
import contextlib
import json
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import prometheus_client
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router

import ifrt_py as ifrt
from ifrt_profiling.asgi import RequestMiddleware
from ifrt_profiling.collect.http import status_outcome
from ifrt_profiling.text import ROUTE
from ifrt_py import extend
from ifrt_server import errors
from ifrt_server.server import MAX_BODY_BYTES, Holding, Server

Handler: TypeAlias = Callable[[Request], Awaitable[Response]]
ErrorBody: TypeAlias = Callable[[int, str], Any]
"""Takes a status and a message, and gives the JSON that a protocol has for them."""

_Result = TypeVar("_Result")
_ANY_HEADER = 32 + zlib.MAX_WBITS  # that of gzip or of deflate


def application(server: Server, routes: Sequence[Route]) -> Router:
    """With `/health` and `/metrics`."""

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ready"})

    async def metrics(request: Request) -> Response:
        text = await asyncio.to_thread(prometheus_client.generate_latest, server.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def unknown(scope: Any, receive: Any, send: Any) -> None:
        await JSONResponse(plain_error(404, "this server has no such route"), 404)(
            scope, receive, send
        )

    own = [
        route(server, "GET /health", health, is_open=True),
        route(server, "GET /metrics", metrics),
    ]
    return Router([*routes, *own], redirect_slashes=False, default=unknown)


def plain_error(status: int, message: str) -> Any:
    return {"error": message}


def route(
    server: Server,
    line: str,
    handler: Handler,
    error_body: ErrorBody = plain_error,
    *,
    is_open: bool = False,
    is_work: bool = False,
) -> Route:
    """For a `line` such as "GET /health". What the handler raises becomes a reply.

    Args:
        is_open: Whether it needs no token, as a load balancer's probe has none.
        is_work: Whether its requests are in the books. Probes and scrapes would only blur them.
    """
    method, path = line.split()

    async def answer(scope: Any, receive: Any, send: Any) -> None:
        request = Request(scope, receive)
        if is_work:
            current_request().add_options({ROUTE: path})
        try:
            response = await handler(request)
        except Exception as error:
            response = _failure(error, error_body)
            if is_work:  # now, as the middleware would know only the status
                end_request(error)
        await response(scope, receive, send)

    inner = RequestMiddleware(answer, tenant=server.tenant) if is_work else answer

    class Guarded:
        """Starlette takes an object for an ASGI application, and a function for a handler."""

        async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
            try:
                if not is_open:
                    server.settings.access.check(Request(scope).headers)
            except ifrt.Error as error:  # outside the books, or strangers could name tenants there
                await _failure(error, error_body)(scope, receive, send)
            else:
                await inner(scope, receive, send)

    return Route(path, Guarded(), methods=[method])


def current_request() -> ifrt.Request:
    """In the handler of a route that `is_work`."""
    request = extend.REQUEST.get()
    assert request is not None
    return request


def end_request(error: Exception) -> None:
    """Gives the current request the outcome of the status that its caller gets."""
    outcome = status_outcome(errors.http_status(error))
    current_request().end_as(outcome, extend.error_text(error))


@contextlib.asynccontextmanager
async def body_of(
    server: Server, request: Request, limit: int = MAX_BODY_BYTES
) -> AsyncIterator[bytes]:
    """The body, unpacked if it came compressed. It counts as held until the end of the block."""
    seconds = server.settings.timeout
    with server.holding() as holding:
        try:
            async with asyncio.timeout(seconds):
                body = await _read(request, holding, limit)
        except TimeoutError:
            raise errors.BodyTooSlowError(f"the body took over {seconds:g} s to send") from None
        except ClientDisconnect:
            raise ifrt.CancelledError("the client hung up") from None
        yield _unpacked(body, request.headers, holding, limit)


async def while_connected(request: Request, work: Coroutine[Any, Any, _Result]) -> _Result:
    """Cancels `work`, and so takes it out of its queue, if the client hangs up.

    The body must have been read.
    """
    working, hanging_up = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, hanging_up], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ifrt.CancelledError("the client hung up")
        return working.result()
    finally:
        working.cancel()
        hanging_up.cancel()


def _failure(error: Exception, error_body: ErrorBody) -> Response:
    status = errors.http_status(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    content = json.dumps(error_body(status, errors.message_for_caller(error)))
    return Response(content, status, headers, "application/json")


async def _read(request: Request, holding: Holding, limit: int) -> bytes:
    pieces, size = [], 0
    async for piece in request.stream():
        if (size := size + len(piece)) > limit:
            raise _too_large(limit)
        holding.add(len(piece))
        pieces.append(piece)
    return b"".join(pieces)


def _unpacked(body: bytes, headers: Mapping[str, str], holding: Holding, limit: int) -> bytes:
    encoding = headers.get("content-encoding", "identity").strip().lower()
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise ifrt.InvalidArgumentError(
            "Content-Encoding should be gzip or deflate, or be left out"
        )
    try:
        body = (unpacker := zlib.decompressobj(_ANY_HEADER)).decompress(body, limit + 1)
    except zlib.error as error:
        raise ifrt.InvalidArgumentError(f"the body is not in {encoding}: {error}") from None
    if len(body) > limit:
        raise _too_large(limit)
    if not unpacker.eof or unpacker.unused_data:
        raise ifrt.InvalidArgumentError(f"the body is not one whole stream of {encoding}")
    holding.add(len(body))
    return body


def _too_large(limit: int) -> ifrt.Error:
    return errors.BodyTooLargeError(f"the body is over {limit} bytes; send less")
