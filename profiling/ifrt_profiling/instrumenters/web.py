"""Gives Starlette, FastAPI, Flask and Django applications the middleware, and their routes."""

import functools
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ifrt_profiling import asgi, wsgi
from ifrt_profiling.collect import http
from ifrt_profiling.instrumenters.leftover_tasks import LeftoverTasks
from ifrt_profiling.text import ROUTE
from ifrt_py import InvalidArgumentError
from ifrt_py.extend import AMBIENT, REQUEST, Patches

_SECRET_HEADERS = ("authorization", "cookie", "proxy-authorization")


class _Tenant:
    """The middleware's function `tenant`. One from the application's own middleware wins."""

    header: str | None = None

    def __call__(self, headers: Mapping[str, str]) -> str | None:
        is_wanted = self.header is not None and "tenant" not in AMBIENT.get()
        return (headers.get(self.header or "") or None) if is_wanted else None


TENANT = _Tenant()
_LEFTOVER_TASKS = LeftoverTasks()


def checked_header(name: object) -> str:
    """A header's name, as the middleware looks it up."""
    plain = name.strip().lower() if isinstance(name, str) else ""
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", plain, re.ASCII):
        raise InvalidArgumentError(
            f"the tenant's header should be a header's name, such as X-Tenant; got {name!r}"
        )
    if plain in _SECRET_HEADERS:
        raise InvalidArgumentError(
            f"the header {name} holds credentials, and a ledger keeps each tenant as it is; "
            "name a header that identifies the tenant, such as X-Tenant"
        )
    return plain


# Frameworks


def patch_starlette(patches: Patches) -> None:
    patches.wrap(sys.modules["starlette.applications"].Starlette, "__call__", _with_asgi_middleware)
    patches.wrap(sys.modules["starlette.routing"].Route, "handle", _noting_asgi_route)


def patch_fastapi(patches: Patches) -> None:
    if "handle" in vars(route := sys.modules["fastapi.routing"].APIRoute):  # or it is Starlette's
        patches.wrap(route, "handle", _noting_asgi_route)


def patch_flask(patches: Patches) -> None:
    def noting_route(preprocess: Any) -> Callable[..., Any]:
        def noting(app: Any, /, *args: Any, **kwargs: Any) -> Any:
            request = sys.modules["flask"].request
            if request.url_rule is not None:
                _note_route(request.environ, request.script_root + request.url_rule.rule)
            return preprocess(app, *args, **kwargs)

        return noting

    flask = sys.modules["flask.app"].Flask
    patches.wrap(flask, "__call__", _with_wsgi_middleware)
    patches.wrap(flask, "preprocess_request", noting_route)


def patch_django(patches: Patches) -> None:
    def noting_route(resolve: Any) -> Callable[..., Any]:
        def noting(handler: Any, request: Any) -> Any:
            match = resolve(handler, request)
            _note_route(getattr(request, "scope", request.META), "/" + match.route.lstrip("^/"))
            return match

        return noting

    handler = sys.modules["django.core.handlers.base"].BaseHandler
    patches.wrap(handler, "resolve_request", noting_route)


def patch_django_wsgi(patches: Patches) -> None:
    handler = sys.modules["django.core.handlers.wsgi"].WSGIHandler
    patches.wrap(handler, "__call__", _with_wsgi_middleware)


def patch_django_asgi(patches: Patches) -> None:
    handler = sys.modules["django.core.handlers.asgi"].ASGIHandler
    patches.wrap(handler, "__call__", _with_asgi_middleware)


# Middleware


def _with_asgi_middleware(call: Any) -> Callable[..., Any]:
    async def calling(app: Any, scope: Any, receive: Any, send: Any) -> None:
        is_outermost = http.ENTERED not in scope

        async def inner(*args: Any) -> None:
            try:
                await call(app, *args)
            finally:
                if is_outermost and (request := scope.get(http.ENTERED)) is not None:
                    _LEFTOVER_TASKS.release(request)

        await asgi.RequestMiddleware(inner, tenant=TENANT)(scope, receive, send)

    return calling


def _with_wsgi_middleware(call: Any) -> Callable[..., Any]:
    def calling(app: Any, environ: Any, start_response: Any) -> Any:
        middleware = wsgi.RequestMiddleware(functools.partial(call, app), tenant=TENANT)
        return middleware(environ, start_response)

    return calling


# Routes


def _note_route(connection: Mapping[str, Any], template: str) -> None:
    request, entered = REQUEST.get(), connection.get(http.ENTERED)
    if request is not None and request == entered:
        request.add_options({ROUTE: http.bounded(template)})


def _noting_asgi_route(handle: Any) -> Callable[..., Any]:
    async def noting(route: Any, scope: Any, receive: Any, send: Any) -> None:
        _note_route(scope, _template(route, scope))
        await handle(route, scope, receive, send)

    return noting


def _template(route: Any, scope: Mapping[str, Any]) -> str:
    """A route knows only its own part of the path, and not the prefixes of mounts and routers.

    Those come from the request's path, with each parameter's name back in place of its value.
    """
    own: str = route.path_format
    if scope["path"] == own:
        return own
    values = {name: str(value) for name, value in scope.get("path_params", {}).items()}
    inner = [values.pop(name, "") for name in route.param_convertors]
    prefix = scope["path"].rsplit("/", "".join([own, *inner]).count("/"))[0].split("/")
    for name, value in values.items():
        if prefix.count(value) != 1:  # it cannot be told where, and must not stay
            return f"/...{own}"
        prefix[prefix.index(value)] = f"{{{name}}}"
    return "/".join(prefix) + own
