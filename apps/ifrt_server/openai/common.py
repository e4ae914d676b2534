"""What OpenAI's routes have in common: a request's body, tenant and deadline, and errors."""

import contextlib
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

import ifrt_py as ifrt
from ifrt_profiling.collect.http import bounded
from ifrt_server import web
from ifrt_server.server import Server

MAX_BODY_BYTES = 2**20


class Query(msgspec.Struct, kw_only=True):
    """A request's body. Any `model` is taken to mean the one that its route serves."""

    user: str | None = None


_Query = TypeVar("_Query", bound=Query)


@contextlib.asynccontextmanager
async def query_of(
    server: Server, request: Request, kind: type[_Query], neutral: Mapping[str, Any]
) -> AsyncIterator[_Query]:
    """The body, checked. Its `user` becomes the tenant, unless a header is to name that.

    `neutral` has the fields that would change the answer and are not done here, each with the
    value that asks for nothing. Any other value is refused, and not ignored.
    """
    async with web.body_of(server, request, MAX_BODY_BYTES) as body:
        try:
            fields = msgspec.json.decode(body, type=dict[str, Any])
            user = fields.get("user")
            if isinstance(user, str) and user.strip() and server.settings.tenant_header is None:
                web.current_request().add_options({"tenant": bounded(user)})
            query = msgspec.convert(fields, kind)
        except msgspec.ValidationError as error:
            raise ifrt.InvalidArgumentError(f"cannot use the body: {error!s:.300}") from None
        except (ValueError, RecursionError) as error:
            raise ifrt.InvalidArgumentError(f"the body is not valid JSON: {error}") from None
        for field, value in neutral.items():
            if fields.get(field) not in (None, [], {}, value):
                raise ifrt.InvalidArgumentError(f"this server cannot apply {field}; leave it out")
        del fields
        yield query


def deadline_of(server: Server, request: Request) -> float:
    """On the monotonic clock. The header `X-Timeout-Ms` can only make it earlier."""
    seconds = server.settings.timeout
    if (text := request.headers.get("x-timeout-ms")) is not None:
        if not text.isdecimal():
            raise ifrt.InvalidArgumentError("X-Timeout-Ms should be a whole number of milliseconds")
        seconds = min(float(text) / 1e3, seconds)
    return time.monotonic() + seconds


def reply_id(request: Request, prefix: str) -> str:
    """The request's profiling key. Unless the caller chose it, it begins with `prefix`."""
    current = web.current_request()
    key = str(current.custom_options[ifrt.PROFILING_KEY])
    if not request.headers.get("x-request-id"):
        current.add_options({ifrt.PROFILING_KEY: (key := prefix + key)})
    return key


def error_body(status: int, message: str) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind, code = ("rate_limit_error", "rate_limit_exceeded") if status == 429 else (kind, None)
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def reply(content: Any, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), 200, headers, "application/json")
