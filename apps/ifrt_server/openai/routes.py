"""Starts the models that `ifrt serve` names, and gives OpenAI's routes for them."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import prometheus_client
import safetensors  # noqa: F401 - so that a missing package is named as one, at once
import tokenizers  # noqa: F401
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import ifrt_py as ifrt
from ifrt_py import serving
from ifrt_server import web
from ifrt_server.models import chat_checkpoint, embeddings_checkpoint
from ifrt_server.openai import common, embeddings
from ifrt_server.openai.chat import Chat
from ifrt_server.openai.embedder import Embedder, compile_buckets, lengths_for
from ifrt_server.openai.settings import Checkpoints
from ifrt_server.server import Server

_CHAT, _EMBEDDINGS = "/v1/chat/completions", "/v1/embeddings"


def start(
    server: Server, given: Checkpoints, backend: str | None, progress: Callable[[int, int], object]
) -> list[Route]:
    """Reads both checkpoints before it compiles either, so that a refusal is quick."""
    decoder = None if given.chat is None else chat_checkpoint.load(given.chat, given.kv_type)
    encoder = None if given.embeddings is None else embeddings_checkpoint.load(given.embeddings)
    client = server.client(backend)
    options = ifrt.CompileOptions(cache=ifrt.CompileCache(given.cache))
    compiling = {"options": options, "progress": progress}
    handlers = {_CHAT: _absent("--chat"), _EMBEDDINGS: _absent("--embeddings")}
    queues: dict[str, Any] = {}
    if decoder is not None:
        name, engine = _shown(given.chat), dict[str, Any](pack=given.pack)
        if given.prefix_cache:
            engine["prefixes"] = serving.PrefixCache(given.prefix_cache * 2**20)
        chat = Chat(
            server, client, name, decoder, given.slots, given.context, **compiling, **engine
        )
        handlers[_CHAT], queues[_CHAT] = chat.answer, chat.engine
    if encoder is not None:
        lengths = lengths_for(encoder.tokenizer.max_tokens, given.lengths)
        sizes = {"batch": given.batch_sizes, "length": lengths}
        buckets = compile_buckets(
            client, encoder.model, encoder.params, sizes, given.pack, **compiling
        )
        embedder = Embedder(buckets, encoder, server.settings.max_waiting, server.fair)
        queues[_EMBEDDINGS] = server.enter_context(embedder.queue)
        name = _shown(given.embeddings)
        handlers[_EMBEDDINGS] = functools.partial(embeddings.answer, server, name, embedder)
    _add_gauges(server, queues)
    work = [
        web.route(server, f"POST {path}", handler, common.error_body, is_work=path in queues)
        for path, handler in handlers.items()
    ]
    names = [_shown(name) for name in (given.chat, given.embeddings) if name is not None]
    return [*work, *_other_routes(server, names)]


def _shown(name: str | None) -> str:
    """Callers need not learn where a folder is."""
    assert name is not None
    return Path(name).resolve().name if Path(name).is_dir() else name


def _absent(option: str) -> web.Handler:
    async def refuse(request: Request) -> Response:
        raise ifrt.NotFoundError(f"this server has no model for that; start it with {option} MODEL")

    return refuse


def _other_routes(server: Server, names: Sequence[str]) -> Iterator[Route]:
    about = {"object": "model", "created": int(time.time()), "owned_by": "ifrt-py"}
    listed = {name: {"id": name, **about} for name in names}

    async def every(request: Request) -> Response:
        return common.reply({"object": "list", "data": list(listed.values())})

    async def one(request: Request) -> Response:
        if (name := request.path_params["name"]) not in listed:
            raise ifrt.NotFoundError(f"this server has only {' and '.join(listed)}")
        return common.reply(listed[name])

    async def unknown(request: Request) -> Response:
        raise ifrt.NotFoundError(f"of OpenAI's routes, this server knows {_CHAT} and {_EMBEDDINGS}")

    yield web.route(server, "GET /v1/models", every, common.error_body)
    yield web.route(server, "GET /v1/models/{name:path}", one, common.error_body)
    yield web.route(server, "POST /v1/{rest:path}", unknown, common.error_body)


def _add_gauges(server: Server, queues: dict[str, Any]) -> None:
    meanings = {"waiting": "Requests in the queue.", "in_flight": "Chats or batches that run."}
    for count, meaning in meanings.items():
        name = f"ifrt_server_{count}"
        gauge = prometheus_client.Gauge(name, meaning, ["route"], registry=server.registry)
        for path, queue in queues.items():
            gauge.labels(path).set_function(functools.partial(getattr, queue, count))
