"""Makes each HTTP request of an ASGI application an `ifrt.request`."""

import asyncio
import contextlib
import hashlib
import re
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, MutableMapping
from contextvars import ContextVar
from typing import Any, TypeAlias

import ifrt_py as ifrt
from ifrt_profiling.collect import error_replies
from ifrt_py.extend import AMBIENT, REQUEST, Outcome, error_text

MAX_HEADER_CHARACTERS = 512

ARRIVED_NS: ContextVar[int] = ContextVar("ifrt_http_arrival", default=0)
"""When this task's HTTP request came in, since the Unix epoch; or 0 outside any."""

_Message: TypeAlias = MutableMapping[str, Any]
_Receive: TypeAlias = Callable[[], Awaitable[_Message]]
_Send: TypeAlias = Callable[[_Message], Awaitable[None]]
_App: TypeAlias = Callable[[_Message, _Receive, _Send], Awaitable[None]]

_OUTCOMES: dict[int, Outcome] = {408: "deadline", 499: "cancelled", 503: "refused", 504: "deadline"}
_BODIES = ("http.response.body", "http.response.pathsend", "http.response.zerocopysend")
_ENTERED = "ifrt.entered"
_TRACE_HEADERS = ("traceparent", "tracestate")
_CONTROL = re.compile(rb"[\x00-\x1f\x7f]")


class RequestMiddleware:
    """The key is the header `X-Request-ID`, or a new id. The reply has it, and `Server-Timing`.

    The request covers tasks, a framework's thread pool and a streamed reply, and ends with the
    reply's last byte. Its outcome is that of the status, or `"cancelled"` if the client hung up.
    It inherits no custom option and is inside no other request.

    Args:
        app: The application.
        tenant: Takes the headers, as a dict with names in lower case, and gives the custom option
            `tenant`, or None.
    """

    def __init__(
        self, app: _App, *, tenant: Callable[[Mapping[str, str]], Any] | None = None
    ) -> None:
        if tenant is not None and not callable(tenant):
            raise ifrt.InvalidArgumentError(
                f"tenant should be a function of the headers, got {tenant!r}; "
                'write tenant=lambda headers: headers.get("x-tenant")'
            )
        self.app, self._tenant = app, tenant

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        # A mounted application may have this middleware too, for the same request.
        is_new = scope["type"] in ("http", "websocket") and _ENTERED not in scope
        with _inheriting_nothing(scope) if is_new else contextlib.nullcontext():
            if scope["type"] == "http":
                await self._serve(scope, receive, send, is_outermost=is_new and "app" not in scope)
            else:
                await self.app(scope, receive, send)

    async def _serve(
        self, scope: _Message, receive: _Receive, send: _Send, *, is_outermost: bool
    ) -> None:
        headers, framework = _headers_of(scope["headers"]), scope.get("app")
        key = _bounded(headers.get("x-request-id")) or uuid.uuid4().hex
        request, failure = self._request_for(key, headers)
        with request:
            exchange = _Exchange(request, key, receive, send)
            scope[error_replies.TAG] = exchange.tagged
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

    def _request_for(
        self, key: str, headers: Mapping[str, str]
    ) -> tuple[ifrt.Request, Exception | None]:
        """If its tenant cannot be told, it is still a request, which fails with that error."""
        options = _trace_options(headers)
        try:
            tenant = None if self._tenant is None else _bounded(self._tenant(headers))
            own = options if tenant is None else {**options, "tenant": tenant}
            return ifrt.request(key, **own), None
        except Exception as error:
            return ifrt.request(key, **options), error


@contextlib.contextmanager
def _inheriting_nothing(scope: _Message) -> Iterator[None]:
    """A server may start a request in a copy of an earlier one's context, as uvicorn does after a
    long body. A proxy sends different users' requests over one connection.
    """
    tokens: list[Any] = [
        AMBIENT.set(ifrt.CustomOptions()),
        REQUEST.set(None),
        ARRIVED_NS.set(time.time_ns()),
    ]
    scope[_ENTERED] = True
    try:
        yield
    finally:
        scope.pop(_ENTERED, None)
        with contextlib.suppress(ValueError):  # an abandoned task is closed in another context
            for token in tokens:
                token.var.reset(token)


class _Exchange:
    """One request's messages.

    A server tells of a hang-up only when asked for a message, and many handlers never ask. So once
    the body is whole, this asks for them.
    """

    def __init__(self, request: ifrt.Request, key: str, receive: _Receive, send: _Send) -> None:
        self._request, self._key, self._receive, self._send = request, key, receive, send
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
        return {**message, "headers": self._headers(list(message.get("headers", ())))}

    async def reply_if_nobody_has(self) -> None:
        """The server's own 500 would lack the key."""
        if not (self._has_started or self._has_hung_up):
            headers = [(b"content-type", b"text/plain; charset=utf-8"), (b"connection", b"close")]
            with contextlib.suppress(OSError):
                await self.send({"type": "http.response.start", "status": 500, "headers": headers})
                await self.send({"type": "http.response.body", "body": b"Internal Server Error"})

    def end(self, error: Exception | None = None) -> None:
        """Only the first call counts."""
        status, said = self._status, None if error is None else error_text(error)
        if self._is_whole:
            usual: Outcome = "ok" if status < 400 else "refused" if status < 500 else "failed"
            said = None if status < 400 else said or f"HTTP {status}"
            self._request.end_as(_OUTCOMES.get(status, usual), said)
        elif self._has_hung_up:
            self._request.end_as("cancelled", "the client hung up")
        else:
            outcome: Outcome = "deadline" if isinstance(error, TimeoutError) else "failed"
            self._request.end_as(outcome, said or "the application gave no whole reply")

    def stop_listening(self) -> None:
        if self._listening is not None:
            self._listening.cancel()

    async def _next(self) -> _Message:
        message = await self._receive()
        self._has_hung_up |= message["type"] == "http.disconnect"
        return message

    def _headers(self, headers: list[Any]) -> list[Any]:
        total = f"total;dur={(time.monotonic_ns() - self._request.received_ns) / 1e6:.2f}".encode()
        names = [bytes(name).lower() for name, _ in headers]
        if b"server-timing" in names:
            _, stages = headers.pop(len(names) - 1 - names[::-1].index(b"server-timing"))
            total = stages if re.search(rb"(^|,) *total\b", stages) else stages + b", " + total
        own_key = [] if b"x-request-id" in names else [(b"x-request-id", self._key.encode())]
        return [*headers, *own_key, (b"server-timing", total)]


def _headers_of(fields: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """Headers of one name are one list, as HTTP says.

    Frameworks take the first and proxies add the last, so picking one could name a wrong tenant.
    """
    values: dict[str, list[str]] = {}
    for name, value in fields:
        values.setdefault(_text(name).lower(), []).append(_text(value))
    return {
        name: ("; " if name == "cookie" else ",").join(
            filter(None, each if name in _TRACE_HEADERS else dict.fromkeys(each))
        )
        for name, each in values.items()
    }


def _trace_options(headers: Mapping[str, str]) -> dict[str, str]:
    """As that standard says, two parents are none, and a long state loses its last entries."""
    parent, state = (headers.get(name, "") for name in _TRACE_HEADERS)
    if "," in parent or len(parent) > MAX_HEADER_CHARACTERS:
        return {}
    if len(state) > MAX_HEADER_CHARACTERS:
        state = state[: MAX_HEADER_CHARACTERS + 1].rpartition(",")[0]
    return {
        name: value for name, value in zip(_TRACE_HEADERS, (parent, state), strict=True) if value
    }


def _has_no_body(scope: _Message, headers: Mapping[str, str]) -> bool:
    """From HTTP/2 on, a body need not be announced."""
    is_announced = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
    return not is_announced and str(scope.get("http_version")).startswith("1")


def _text(value: bytes) -> str:
    """Many clients send Latin-1. Replacing such letters would make one tenant of two."""
    plain = _CONTROL.sub(b" ", value).strip()
    try:
        return plain.decode()
    except UnicodeDecodeError:
        return plain.decode("latin-1")


def _bounded(value: Any) -> Any:
    """A long text ends in a hash of the whole, so that two that begin alike stay apart."""
    if not isinstance(value, str) or len(value := value.strip()) <= MAX_HEADER_CHARACTERS:
        return value
    digest = hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()[:16]
    return f"{value[: MAX_HEADER_CHARACTERS - len(digest) - 1]}#{digest}"
