"""What the ASGI and the WSGI middleware share: an HTTP request's key, options and outcome."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, TypeAlias

import ifrt_py as ifrt
from ifrt_py.extend import AMBIENT, REQUEST, Outcome, error_text

MAX_HEADER_CHARACTERS = 512

ENTERED = "ifrt.request"
"""In an ASGI scope or a WSGI environment: its `Request`, while some middleware serves it."""

ARRIVED_NS: ContextVar[int] = ContextVar("ifrt_http_arrival", default=0)
"""When this task's HTTP request came in, since the Unix epoch; or 0 outside any."""

TenantOf: TypeAlias = Callable[[Mapping[str, str]], Any]

_OUTCOMES: dict[int, Outcome] = {408: "deadline", 499: "cancelled", 503: "refused", 504: "deadline"}
_TRACE_HEADERS = ("traceparent", "tracestate")
_CONTROL = re.compile(rb"[\x00-\x1f\x7f]")
_NO_OPTIONS = ifrt.CustomOptions()


def check_tenant(tenant: object) -> None:
    if tenant is not None and not callable(tenant):
        raise ifrt.InvalidArgumentError(
            f"tenant should be a function of the headers, got {tenant!r}; "
            'write tenant=lambda headers: headers.get("x-tenant")'
        )


def inherit_nothing() -> list[Any]:
    """Clears this context's request and options, and gives the tokens that bring them back.

    A server may start a request in a copy of an earlier one's context, as uvicorn does after a
    long body. A proxy sends different users' requests over one connection.
    """
    return [AMBIENT.set(_NO_OPTIONS), REQUEST.set(None), ARRIVED_NS.set(time.time_ns())]


def request_for(
    headers: Mapping[str, str], tenant: TenantOf | None
) -> tuple[ifrt.Request, Exception | None]:
    """If its tenant cannot be told, it is still a request, which is to fail with that error."""
    key = bounded(headers.get("x-request-id")) or os.urandom(16).hex()
    options = _trace_options(headers)
    try:
        return ifrt.request(key, **options, **_tenant_option(headers, tenant)), None
    except Exception as error:
        return ifrt.request(key, **options), error


def add_tenant(request: ifrt.Request, headers: Mapping[str, str], tenant: TenantOf | None) -> None:
    """For middleware inside other middleware. Its function's error is the application's."""
    if option := _tenant_option(headers, tenant):
        request.add_options(option)


def _tenant_option(headers: Mapping[str, str], tenant: TenantOf | None) -> dict[str, Any]:
    found = None if tenant is None else bounded(tenant(headers))
    return {} if found is None else {"tenant": found}


def status_outcome(status: int) -> Outcome:
    return _OUTCOMES.get(status, "ok" if status < 400 else "refused" if status < 500 else "failed")


def end(
    request: ifrt.Request, status: int | None, error: BaseException | None, *, has_hung_up: bool
) -> None:
    """`status` is that of a whole reply, or None if there was none. Only the first call counts."""
    said = None if error is None else error_text(error)
    if status is not None:
        request.end_as(status_outcome(status), None if status < 400 else said or f"HTTP {status}")
    elif has_hung_up:
        request.end_as("cancelled", "no reply, as it hung up")
    else:
        outcome: Outcome = "deadline" if isinstance(error, TimeoutError) else "failed"
        request.end_as(outcome, said or "the application gave no whole reply")


def reply_headers(request: ifrt.Request, given: Iterable[Any]) -> list[Any]:
    """The application's pairs of bytes, with the key and the time so far."""
    headers = list(given)
    total = f"total;dur={(time.monotonic_ns() - request.received_ns) / 1e6:.2f}".encode()
    names = [bytes(name).lower() for name, _ in headers]
    if b"server-timing" in names:
        _, stages = headers.pop(len(names) - 1 - names[::-1].index(b"server-timing"))
        total = stages if re.search(rb"(^|,) *total\b", stages) else stages + b", " + total
    if b"x-request-id" not in names:
        key = str(request.custom_options[ifrt.PROFILING_KEY])  # the handler may have set another
        headers.append((b"x-request-id", _CONTROL.sub(b" ", key.encode(errors="replace")).strip()))
    return [*headers, (b"server-timing", total)]


def headers_of(fields: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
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


def _text(value: bytes) -> str:
    """Many clients send Latin-1. Replacing such letters would make one tenant of two."""
    plain = _CONTROL.sub(b" ", value).strip()
    try:
        return plain.decode()
    except UnicodeDecodeError:
        return plain.decode("latin-1")


def bounded(value: Any) -> Any:
    """A long text ends in a hash of the whole, so that two that begin alike stay apart."""
    if not isinstance(value, str) or len(value := value.strip()) <= MAX_HEADER_CHARACTERS:
        return value
    digest = hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()[:16]
    return f"{value[: MAX_HEADER_CHARACTERS - len(digest) - 1]}#{digest}"
