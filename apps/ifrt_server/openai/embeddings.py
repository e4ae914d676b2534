"""`/v1/embeddings`."""

import time

from starlette.requests import Request
from starlette.responses import Response

import ifrt_py as ifrt
from ifrt_server import web
from ifrt_server.openai import common, embeddings_messages
from ifrt_server.openai.embedder import Embedder
from ifrt_server.server import Server


async def answer(server: Server, name: str, embedder: Embedder, request: Request) -> Response:
    key, deadline = common.reply_id(request, "embd-"), common.deadline_of(server, request)
    async with common.query_of(server, request, embeddings_messages.Query, {}) as query:
        if query.dimensions not in (None, embedder.dimensions):
            raise ifrt.InvalidArgumentError(
                f"this model's vectors have {embedder.dimensions} dimensions; leave dimensions out"
            )
        work = embedder.embed(query.texts(), deadline - time.monotonic())
        embedded = await web.while_connected(request, work)
    stages = ", ".join(f"{stage};dur={each * 1e3:.2f}" for stage, each in embedded.seconds.items())
    content = embeddings_messages.answer(key, name, query, embedded)
    return common.reply(content, {"Server-Timing": stages})
