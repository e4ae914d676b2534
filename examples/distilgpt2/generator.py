"""Greedy generation for many conversations at once, from asyncio."""

import asyncio
import functools
from collections.abc import AsyncIterator, Sequence
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

import ifrt_py as ifrt
from examples.distilgpt2 import model
from examples.distilgpt2.checkpoint import END_OF_TEXT
from ifrt_py import serving


class Generator:
    """A queue for prompts and a queue for single steps, over one copy of the weights.

    A conversation's cache stays on the device, and each step donates it to the next.

    Args:
        client: Where to run.
        params: The weights.
        prompt_sizes: The lengths that prompts are padded to.
        capacity: The most tokens in a conversation, with its prompt.
    """

    def __init__(
        self,
        client: ifrt.Client,
        params: model.Params,
        prompt_sizes: Sequence[int] = (16, 64),
        capacity: int = 256,
    ) -> None:
        self.capacity = capacity
        number, prompt = np.int32(0), serving.Padded(["length"], np.int32)
        cache = jax.eval_shape(lambda: model.empty_cache(params, capacity))
        program = ifrt.Program.from_jax(
            model.decode, params, number, number, cache, donate_argnums=3
        )
        prefill = functools.partial(model.prefill, capacity=capacity)
        sizes = {"length": prompt_sizes}
        # The cache that it gives holds the padding too, which `decode` overwrites before it looks.
        buckets = serving.Buckets(
            client, prefill, params, prompt, number, sizes=sizes, unchecked=True
        )
        step = client.compile(program).bind(params, pack=True)
        weights = jax.tree.unflatten(jax.tree.structure(params), step.bound_arrays)
        self._prompts = serving.Queue(buckets.bind(weights, pack=True), max_in_flight=1)
        self._steps = serving.Queue(step)

    async def generate(self, prompt: npt.NDArray[np.int32], count: int) -> AsyncIterator[int]:
        """Up to `count` tokens that follow `prompt`, under the task's ambient custom options."""
        if not 0 < count <= self.capacity - len(prompt):
            raise ifrt.InvalidArgumentError(
                f"a conversation holds {self.capacity} tokens and the prompt has {len(prompt)}, "
                f"so it cannot grow by {count}"
            )
        queue = self._prompts
        state: list[Any] = [prompt, len(prompt)]
        for _ in range(count):
            state, queue = await queue.submit(state), self._steps
            if (token := int(await asyncio.to_thread(np.asarray, state[0]))) == END_OF_TEXT:
                return
            yield token

    def close(self) -> None:
        self._prompts.close()
        self._steps.close()
