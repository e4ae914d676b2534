"""An encoder behind buckets, batching and a queue. Nothing here knows of HTTP."""

import asyncio
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import numpy.typing as npt

import ifrt_py as ifrt
from ifrt_py import serving
from ifrt_server.models.bert import Bert
from ifrt_server.models.embeddings_checkpoint import Checkpoint

MAX_BATCHES_PER_CALL = 16

_LENGTHS = (8, 16, 24, 32, 64, 128, 256, 512, 1024, 2048, 4096)


def lengths_for(max_tokens: int, given: Sequence[int] | None) -> list[int]:
    """Those to compile, of which none is longer than what the model reads."""
    return sorted({min(length, max_tokens) for length in given or (*_LENGTHS, max_tokens)})


def compile_buckets(
    client: ifrt.Client,
    model: Bert,
    params: Any,
    sizes: Mapping[str, Sequence[int]],
    pack: str | None = None,
    **settings: Any,
) -> serving.Buckets:
    """The model over the dimensions `batch` and `length`. A mask of 0 hides the padding."""
    padded = serving.Padded(["batch", "length"], np.int32, fill=0)
    tokens = {"ids": padded, "mask": padded}
    buckets = serving.Buckets(client, model.embed, params, tokens, sizes=sizes, **settings)
    with warnings.catch_warnings():
        if pack is None:  # then its user has asked for nothing that could be missed
            warnings.filterwarnings("ignore", ".*: no weight was packed")
        return buckets.bind(params, pack=pack or True)


@attrs.frozen
class Embedded:
    """A vector for each text, how many tokens they had, and the seconds that each stage took."""

    vectors: npt.NDArray[np.float32]
    tokens: int
    seconds: Mapping[str, float]


class Embedder:
    """Embeds texts for many tasks at once."""

    def __init__(
        self,
        buckets: serving.Buckets,
        loaded: Checkpoint,
        max_waiting: int,
        fair: serving.FairShare,
    ) -> None:
        self.queue = serving.Queue(
            buckets, max_waiting=max_waiting, batching=serving.Batching(), fair=fair
        )
        self.dimensions = loaded.model.dimensions
        self._buckets = buckets
        self._tokenizer = loaded.tokenizer
        self._rows = buckets.sizes["batch"][-1]
        self._window = min(MAX_BATCHES_PER_CALL, max_waiting + 1)

    async def embed(self, texts: Sequence[str | list[int]], timeout: float) -> Embedded:
        """Embeds `texts` within `timeout` seconds. If one part fails, the rest is withdrawn."""
        began = time.monotonic()
        parts = await asyncio.to_thread(self._tokenize, texts)
        tokenized = time.monotonic()
        tickets: list[serving.Ticket] = []
        try:
            for part in parts:
                if len(tickets) >= self._window:  # a long list must not fill the queue
                    await tickets[-self._window]
                left = began + timeout - time.monotonic()
                tickets.append(self.queue.submit(self._buckets.flatten(part), timeout=left))
            vectors = np.concatenate([(await ticket)[0] for ticket in tickets])
        finally:
            for ticket in tickets:
                ticket.cancel()
        waited = min(ticket.waited or 0.0 for ticket in tickets)
        seconds = {"tokenize": tokenized - began, "queue": waited}
        seconds["model"] = time.monotonic() - tokenized - waited
        return Embedded(vectors, sum(int(part["mask"].sum()) for part in parts), seconds)

    def _tokenize(self, texts: Sequence[str | list[int]]) -> list[dict[str, Any]]:
        starts = range(0, len(texts), self._rows)
        return [self._tokenizer(texts[start : start + self._rows]) for start in starts]
