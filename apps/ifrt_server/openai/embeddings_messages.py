"""The JSON of OpenAI's embeddings route."""

import base64
from typing import Annotated, Any, Literal

from msgspec import Meta

import ifrt_py as ifrt
from ifrt_server.openai import common
from ifrt_server.openai.embedder import Embedded

MAX_INPUTS, MAX_CHARACTERS = 2048, 8192

Text = Annotated[str, Meta(min_length=1, max_length=MAX_CHARACTERS)]
Token = Annotated[int, Meta(ge=0)]
Tokens = Annotated[list[Token], Meta(min_length=1)]


class Query(common.Query):
    input: Text | Annotated[list[Text | Token | Tokens], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None

    def texts(self) -> list[str | list[int]]:
        """A list of numbers is one input."""
        given: list[Any] = [self.input] if isinstance(self.input, str) else self.input
        numbers = sum(isinstance(each, int) for each in given)
        if numbers == len(given):
            return [given]
        if numbers:
            raise ifrt.InvalidArgumentError("input has numbers among texts; send each as a string")
        if len(given) > MAX_INPUTS:
            raise ifrt.InvalidArgumentError(
                f"input has {len(given)} texts; send at most {MAX_INPUTS} at once"
            )
        return given


def answer(key: str, model: str, query: Query, embedded: Embedded) -> dict[str, Any]:
    def encoded(vector: Any) -> Any:
        if query.encoding_format != "base64":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()

    return {
        "id": key,
        "object": "list",
        "model": model,
        "data": [
            {"object": "embedding", "index": index, "embedding": encoded(vector)}
            for index, vector in enumerate(embedded.vectors)
        ],
        "usage": {"prompt_tokens": embedded.tokens, "total_tokens": embedded.tokens},
    }
