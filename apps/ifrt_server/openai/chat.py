"""`/v1/chat/completions`. Each chat is a stream of the engine."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

import ifrt_py as ifrt
from ifrt_py import serving
from ifrt_server import errors, web
from ifrt_server.models.chat_checkpoint import Checkpoint
from ifrt_server.models.chat_tokenizer import Reply
from ifrt_server.openai import common
from ifrt_server.openai.chat_messages import NEUTRAL, Completion, Query
from ifrt_server.server import Server

_SMALLEST_CHUNK = 16  # of a prompt. The context must be a multiple of it.


class Chat:
    """Compiles a checkpoint, and answers its route. `compiling` goes to the `Engine`."""

    def __init__(
        self,
        server: Server,
        client: ifrt.Client,
        name: str,
        loaded: Checkpoint,
        slots: int,
        context: int,
        **compiling: Any,
    ) -> None:
        self._server, self._name = server, name
        self._tokenizer, self._defaults = loaded.tokenizer, loaded.generation
        context = min(context, loaded.context)
        self._context = context // _SMALLEST_CHUNK * _SMALLEST_CHUNK or context
        self.engine = serving.Engine(
            client,
            loaded.weights,
            loaded.model.prefill,
            loaded.model.step,
            loaded.model.cache,
            sizes={"slots": slots, "context": self._context},
            max_waiting=server.settings.max_waiting,
            fair=server.fair,
            background=True,
            **compiling,
        )
        server.callback(self.engine.close, cancel=True)  # by then, nobody is left to read

    async def answer(self, request: Request) -> Response:
        key, deadline = (
            common.reply_id(request, "chatcmpl-"),
            common.deadline_of(self._server, request),
        )
        async with common.query_of(self._server, request, Query, NEUTRAL) as query:
            messages = [message.for_template() for message in query.messages]
            prompt = await asyncio.to_thread(self._tokenizer.encode, messages)
            stream = self._generate(query, prompt, deadline - time.monotonic())
            completion = Completion(key, self._name, len(prompt))
            texts = _texts(request, stream, self._tokenizer.reply(query.stops), completion)
            if not query.stream:
                return common.reply(completion.whole("".join([text async for text in texts])))
            first = await anext(texts)  # so that a failure until then still has its status
        return StreamingResponse(
            _events(completion, first, texts, has_usage=query.wants_usage),
            headers={"Cache-Control": "no-cache"},
            media_type="text/event-stream",
        )

    def _generate(self, query: Query, prompt: list[int], timeout: float) -> serving.Stream:
        defaults, asked = self._defaults, query.max_completion_tokens or query.max_tokens
        return self.engine.generate(
            prompt,
            asked or defaults.max_tokens(len(prompt), self._context),
            stop=defaults.stop,
            temperature=defaults.temperature if query.temperature is None else query.temperature,
            top_p=defaults.top_p if query.top_p is None else query.top_p,
            top_k=defaults.top_k,
            frequency_penalty=query.frequency_penalty or 0,
            presence_penalty=query.presence_penalty or 0,
            seed=query.seed,
            timeout=timeout,
        )


async def _texts(
    request: Request, stream: serving.Stream, reply: Reply, completion: Completion
) -> AsyncGenerator[str, None]:
    """What each token adds to the reply, which may be nothing. A hang-up frees the slot."""
    hanging_up = asyncio.ensure_future(request.receive())
    hanging_up.add_done_callback(lambda _: stream.cancel())
    try:
        async for token in stream:
            completion.tokens += 1
            completion.reused_tokens = stream.reused_tokens
            text = reply.add(token)
            if reply.has_stopped:
                stream.cancel()
                yield text
                return
            yield text
        completion.reused_tokens = stream.reused_tokens
        completion.finish_reason = stream.finish_reason or "stop"
        yield reply.held
    finally:
        hanging_up.cancel()


async def _events(
    completion: Completion, first: str, texts: AsyncGenerator[str, None], *, has_usage: bool
) -> AsyncGenerator[bytes, None]:
    def event(content: Any) -> bytes:
        return b"data: " + msgspec.json.encode(content) + b"\n\n"

    try:
        async with contextlib.aclosing(texts):
            yield event(completion.chunk(role="assistant", content=first))
            async for text in texts:
                if text:
                    yield event(completion.chunk(content=text))
    except Exception as error:
        web.end_request(error)  # the status was 200, and the books must not go by that
        yield event(common.error_body(errors.http_status(error), errors.message_for_caller(error)))
        return
    yield event(completion.chunk(completion.finish_reason))
    if has_usage:
        yield event(completion.usage_chunk())
    yield b"data: [DONE]\n\n"
