"""The protocol's routes."""

from collections.abc import Callable, Iterator
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ifrt_server import web
from ifrt_server.inference import http_messages
from ifrt_server.inference.repository import Repository
from ifrt_server.server import Server

_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")


def routes(server: Server, models: Repository) -> Iterator[Route]:
    async def infer(request: Request) -> Response:
        model = models.find(**request.path_params)
        with model.counting_failure():
            async with web.body_of(server, request) as body:
                json_length = request.headers.get(http_messages.JSON_LENGTH)
                query, is_binary = http_messages.decode(body, json_length)
                answer = await web.while_connected(request, model.infer(query))
        content, length = http_messages.encode(model, answer, is_binary)
        if length is None:
            return Response(content, media_type="application/json")
        headers = {http_messages.JSON_LENGTH: str(length)}
        return Response(content, 200, headers, "application/octet-stream")

    def get(path: str, answer: Callable[..., Any], *, is_open: bool = False) -> Route:
        async def handle(request: Request) -> Response:
            return JSONResponse(answer(**request.path_params))

        return web.route(server, f"GET {path}", handle, is_open=is_open)

    for path in _MODEL_PATHS:  # first, as routes are tried in order
        yield web.route(server, f"POST {path}/infer", infer, is_work=True)
    # The server listens only once its models are ready.
    yield get("/v2/health/live", lambda: {"live": True}, is_open=True)
    yield get("/v2/health/ready", lambda: {"ready": True}, is_open=True)
    yield get("/v2", models.metadata)
    yield get("/v2/models/stats", models.statistics)
    for path in _MODEL_PATHS:
        yield get(path, lambda **which: models.find(**which).metadata())
        yield get(
            f"{path}/ready", lambda **which: {"name": models.find(**which).name, "ready": True}
        )
        yield get(f"{path}/stats", models.statistics)
