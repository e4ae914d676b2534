"""Makes each HTTP request of an ASGI application an `ifrt.request`."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any, TypeAlias

import ifrt_py as ifrt
from ifrt_profiling.collect import error_replies, http

_Message: TypeAlias = MutableMapping[str, Any]
_Receive: TypeAlias = Callable[[], Awaitable[_Message]]
_Send: TypeAlias = Callable[[_Message], Awaitable[None]]
_App: TypeAlias = Callable[[_Message, _Receive, _Send], Awaitable[None]]

_BODIES = ("http.response.body", "http.response.pathsend", "http.response.zerocopysend")


class RequestMiddleware:
    """The key is the header `X-Request-ID`, or a new id. The reply has it, and `Server-Timing`.

    The request covers tasks, a framework's thread pool and a streamed reply, and ends with the
    reply's last byte. Its outcome is that of the status, or `"cancelled"` if the client hung up.
    It inherits no custom option and is inside no other request. Inside other middleware of this
    kind, it only adds its tenant to that one's request.

    Args:
        app: The application.
        tenant: Takes the headers, as a dict with names in lower case, and gives the custom option
            `tenant`, or None.
    """

    def __init__(self, app: _App, *, tenant: http.TenantOf | None = None) -> None:
        http.check_tenant(tenant)
        self.app, self._tenant = app, tenant

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            await self.app(scope, receive, send)
        elif http.ENTERED in scope:  # by the middleware of `instrument`, or of an outer application
            if (request := scope[http.ENTERED]) is not None:
                http.add_tenant(request, http.headers_of(scope["headers"]), self._tenant)
            await self.app(scope, receive, send)
        else:
            tokens, scope[http.ENTERED] = http.inherit_nothing(), None
            try:
                await (self._serve if scope["type"] == "http" else self.app)(scope, receive, send)
            finally:
                scope.pop(http.ENTERED, None)
                with contextlib.suppress(
                    ValueError
                ):  # an abandoned task is closed in another context
                    for token in tokens:
                        token.var.reset(token)

    async def _serve(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        headers, framework = http.headers_of(scope["headers"]), scope.get("app")
        is_outermost = framework is None
        request, failure = http.request_for(headers, self._tenant)
        with request:
            exchange = _Exchange(request, receive, send)
            scope[http.ENTERED], scope[error_replies.TAG] = request, exchange.tagged
            try:
                if failure is not None:
                    raise failure
                if _has_no_body(scope, headers):
                    await exchange.skip_empty_body()
                await self.app(scope, exchange.receive, exchange.send)
            except Exception as error:
                exchange.end(error)
                error_replies.tag_those_of(framework)
                if is_outermost:
                    await exchange.reply_if_nobody_has()
                raise
            finally:
                exchange.stop_listening()
            exchange.end()
            if is_outermost:
                await exchange.reply_if_nobody_has()


class _Exchange:
    """One request's messages.

    A server tells of a hang-up only when asked for a message, and many handlers never ask. So once
    the body is whole, this asks for them.
    """

    def __init__(self, request: ifrt.Request, receive: _Receive, send: _Send) -> None:
        self._request, self._receive, self._send = request, receive, send
        self._status, self._is_whole, self._has_hung_up = 500, False, False
        self._has_started = False
        self._unread: list[_Message] = []
        self._listening: asyncio.Future[_Message] | None = None

    async def skip_empty_body(self) -> None:
        """For a request whose headers announce none."""
        self._unread.append(await self.receive())

    async def receive(self) -> _Message:
        if self._unread:
            return self._unread.pop()
        if self._listening is not None:
            return await asyncio.shield(self._listening)
        message = await self._next()
        if not message.get("more_body") and self._listening is None:
            with contextlib.suppress(RuntimeError):  # the server runs on another library, as trio
                asyncio.get_running_loop()
                self._listening = asyncio.ensure_future(self._next())
        return message

    async def send(self, message: _Message) -> None:
        if message["type"] == "http.response.start":
            self._status, self._has_started = message["status"], True
        is_last = message["type"] in _BODIES and not message.get("more_body")
        # Once the reply is whole, every server says that the client has gone.
        self._is_whole = is_last and not self._has_hung_up
        try:
            await self._send(self.tagged(message))
        except OSError:
            self._is_whole, self._has_hung_up = False, True
            raise
        if is_last and self._status != 500:  # after a 500, frameworks raise its cause
            self.end()

    def tagged(self, message: _Message) -> _Message:
        """`message` with our headers, if it starts a reply."""
        if message["type"] != "http.response.start":
            return message
        return {**message, "headers": http.reply_headers(self._request, message.get("headers", ()))}

    async def reply_if_nobody_has(self) -> None:
        """The server's own 500 would lack the key."""
        if not (self._has_started or self._has_hung_up):
            headers = [(b"content-type", b"text/plain; charset=utf-8"), (b"connection", b"close")]
            with contextlib.suppress(OSError):
                await self.send({"type": "http.response.start", "status": 500, "headers": headers})
                await self.send({"type": "http.response.body", "body": b"Internal Server Error"})

    def end(self, error: Exception | None = None) -> None:
        """Only the first call counts."""
        status = self._status if self._is_whole else None
        http.end(self._request, status, error, has_hung_up=self._has_hung_up)

    def stop_listening(self) -> None:
        if self._listening is not None:
            self._listening.cancel()

    async def _next(self) -> _Message:
        message = await self._receive()
        self._has_hung_up |= message["type"] == "http.disconnect"
        return message


def _has_no_body(scope: _Message, headers: Mapping[str, str]) -> bool:
    """From HTTP/2 on, a body need not be announced."""
    is_announced = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
    return not is_announced and str(scope.get("http_version")).startswith("1")
