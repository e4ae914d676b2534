"""Makes each HTTP request of a WSGI application an `ifrt.request`."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from ifrt_profiling.collect import http
from ifrt_py.extend import AMBIENT, REQUEST

_App: TypeAlias = Callable[[dict[str, Any], Callable[..., Any]], Iterable[bytes]]


class RequestMiddleware:
    """As `asgi.RequestMiddleware`, for Flask, Django and any other WSGI application.

    The request covers a streamed reply, and ends when the server has taken the last of it. A client
    that hangs up is noticed only if the server then stops reading the reply.
    """

    def __init__(self, app: _App, *, tenant: http.TenantOf | None = None) -> None:
        http.check_tenant(tenant)
        self.app, self._tenant = app, tenant

    def __call__(
        self, environ: dict[str, Any], start_response: Callable[..., Any]
    ) -> Iterable[bytes]:
        headers = _headers_of(environ)
        if (outer := REQUEST.get()) is not None and http.ARRIVED_NS.get():
            environ.setdefault(http.ENTERED, outer)  # it is mounted in an ASGI application
        if http.ENTERED in environ:  # by the middleware of `instrument`, or of an outer application
            http.add_tenant(environ[http.ENTERED], headers, self._tenant)
            return self.app(environ, start_response)
        return _Exchange(environ, start_response).serve(self.app, headers, self._tenant)


class _Exchange:
    """One request, and its reply's body.

    The request is the current one only while the application's code runs. Between the pieces of a
    body, the server's thread may do anything.
    """

    def __init__(self, environ: dict[str, Any], start_response: Callable[..., Any]) -> None:
        self._environ, self._start_response = environ, start_response
        self._status: int | None = None
        self._is_whole, self._unsent = False, math.inf

    def serve(
        self, app: _App, headers: dict[str, str], tenant: http.TenantOf | None
    ) -> Iterable[bytes]:
        tokens = http.inherit_nothing()
        try:
            request, failure = http.request_for(headers, tenant)
            self._request = self._environ[http.ENTERED] = request.__enter__()
            self._arrived_ns = http.ARRIVED_NS.get()
        finally:
            for token in tokens:
                token.var.reset(token)
        with self._inside():
            if failure is not None:
                raise failure
            self._body = body = app(self._environ, self._start)
        # The server sends its own kind of file faster, and counts the length of a list.
        file_wrapper = self._environ.get("wsgi.file_wrapper")
        is_file = isinstance(file_wrapper, type) and isinstance(body, file_wrapper)
        if is_file or type(body) in (list, tuple):
            self._end(self._status)
            return body
        return self

    def __iter__(self) -> Iterator[bytes]:
        with self._inside():
            pieces = iter(self._body)
        while True:
            with self._inside():
                piece = next(pieces, None)
            if piece is None:
                self._end(self._status)
                return
            self._is_whole = self._has_sent_all(len(piece))
            yield piece

    def close(self) -> None:
        """The server calls this last, also if it has not read the whole body."""
        has_no_body = self._environ.get("REQUEST_METHOD") == "HEAD"
        self._end(self._status if self._is_whole or has_no_body else None, has_hung_up=True)
        if hasattr(self._body, "close"):
            with self._inside():
                self._body.close()

    def _has_sent_all(self, count: int) -> bool:
        """A server may stop reading once it has as many bytes as the headers announced."""
        self._unsent -= count
        return self._unsent <= 0

    def _start(self, status: str, headers: list[tuple[str, str]], *error: Any) -> Any:
        with contextlib.suppress(ValueError):  # what is malformed is for the server to refuse
            self._status = int(status[:3])
            pairs = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
            lengths = [value for name, value in pairs if name.lower() == b"content-length"]
            tagged = http.reply_headers(self._request, pairs)
            headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in tagged]
            self._unsent = int(lengths[0]) if lengths else self._unsent
        return self._start_response(status, headers, *error)

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        tokens: list[Any] = [
            REQUEST.set(self._request),
            AMBIENT.set(self._request.custom_options),
            http.ARRIVED_NS.set(self._arrived_ns),
        ]
        try:
            yield
        except BaseException as error:
            self._end(None, error)
            raise
        finally:
            for token in tokens:
                token.var.reset(token)

    def _end(
        self, status: int | None, error: BaseException | None = None, *, has_hung_up: bool = False
    ) -> None:
        """Only the first call counts."""
        http.end(self._request, status, error, has_hung_up=has_hung_up)
        self._environ.pop(http.ENTERED, None)


def _headers_of(environ: dict[str, Any]) -> dict[str, str]:
    """A WSGI server gives each header's bytes as Latin-1, under a name such as HTTP_X_TENANT."""
    return http.headers_of(
        (
            name.removeprefix("HTTP_").replace("_", "-").encode(),
            str(value).encode("latin-1", "replace"),
        )
        for name, value in environ.items()
        if name.startswith(("HTTP_", "CONTENT_"))
    )
