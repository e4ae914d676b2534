"""The JSON of OpenAI's chat route."""

import time
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ifrt_server.openai import common

MAX_MESSAGES, MAX_STOPS, MAX_STOP_CHARACTERS = 1024, 4, 256

NEUTRAL = {
    "n": 1,
    "logprobs": False,
    "top_logprobs": 0,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "reasoning_effort": "none",
    **dict.fromkeys(("logit_bias", "tools", "functions", "audio", "web_search_options")),
    # Other servers have these.
    "repetition_penalty": 1,
    "min_p": 0,
    **dict.fromkeys(("top_k", "chat_template", "chat_template_kwargs")),
}

Count = Annotated[int, Meta(ge=1)]
Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARACTERS)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


class Part(Struct):
    type: Literal["text"]
    text: str


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]
    name: str | None = None
    tool_calls: Annotated[list[Any], Meta(max_length=0)] | None = None

    def for_template(self) -> dict[str, str]:
        role, given = "system" if self.role == "developer" else self.role, self.content
        content = given if isinstance(given, str) else "\n".join(part.text for part in given)
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class StreamOptions(Struct):
    include_usage: bool | None = None


class Query(common.Query):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    seed: int | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class Completion:
    """The parts of one answer."""

    def __init__(self, key: str, model: str, prompt_tokens: int) -> None:
        self._head = {"id": key, "created": int(time.time()), "model": model}
        self._prompt_tokens, self.reused_tokens = prompt_tokens, 0
        self.tokens, self.finish_reason = 0, "stop"

    def whole(self, text: str) -> dict[str, Any]:
        message = {"role": "assistant", "content": text, "refusal": None}
        choices = [_choice(self.finish_reason, message=message)]
        return {**self._head, "object": "chat.completion", "choices": choices, "usage": self._usage}

    def chunk(self, finish_reason: str | None = None, **delta: str) -> dict[str, Any]:
        choices = [_choice(finish_reason, delta=delta)]
        return {**self._head, "object": "chat.completion.chunk", "choices": choices}

    def usage_chunk(self) -> dict[str, Any]:
        return self.chunk() | {"choices": [], "usage": self._usage}

    @property
    def _usage(self) -> dict[str, Any]:
        counts = {"prompt_tokens": self._prompt_tokens, "completion_tokens": self.tokens}
        details = {"prompt_tokens_details": {"cached_tokens": self.reused_tokens}}
        return {**counts, "total_tokens": sum(counts.values()), **details}


def _choice(finish_reason: str | None, **content: Any) -> dict[str, Any]:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
