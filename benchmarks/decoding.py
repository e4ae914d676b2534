"""One step of SmolLM2-135M with a donated cache, beside `jax.jit` with donation."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ifrt_py as ifrt
from benchmarks.harness import Row, interleave, ratio_row, timed
from benchmarks.llama_cpp_peer import REPOSITORY
from ifrt_py import serving
from ifrt_server.models import chat_checkpoint
from ifrt_server.models.llama import Llama

CAPACITY, STEPS, ROUNDS = 256, 2, 41
OPTIONS = ifrt.ExecuteOptions(custom_options={ifrt.PROFILING_KEY: "conversation"})


def rows() -> Iterator[Row]:
    loaded = chat_checkpoint.load(REPOSITORY)
    model, decode = loaded.model, functools.partial(decode_rows, loaded.model)
    with ifrt.get_client("cpu") as client:
        weights = client.put(jax.tree.map(np.float32, loaded.weights))
        for name, count in {"1 row": 1, "8 rows": 8}.items():
            shape = (model.layers, count, model.groups, CAPACITY, model.head_size)
            cache = {part: np.zeros(shape, np.float32) for part in model.cache}
            first = np.arange(count, dtype=np.int32), np.zeros(count, np.int32), cache
            yield from steps(client, name, decode, weights, first)


def decode_rows(model: Llama, weights: Any, tokens: Any, positions: Any, cache: Any) -> Any:
    """The likeliest next token of each conversation, with the arguments of the next step."""
    logits, cache = model.step(weights, cache, tokens, positions, CAPACITY)
    return jnp.argmax(logits, -1), positions + 1, cache


def steps(client: ifrt.Client, name: str, decode: Any, weights: Any, first: Any) -> Iterator[Row]:
    jitted = jax.jit(decode, donate_argnums=3)
    exe = client.compile(
        ifrt.Program.from_jax(decode, weights, *client.put(first), donate_argnums=3)
    )
    plain, packed = exe.bind(weights), exe.bind(weights, pack=True)

    def stepping(step: Callable[[Any], Any], flat: bool = True) -> Callable[[], float]:
        state = plain.flatten(*client.put(first)) if flat else client.put(first)

        def advance() -> None:
            nonlocal state
            state = step(state)
            np.asarray(state[0])  # the caller needs each token

        return timed(advance, STEPS)

    def execute(bound: ifrt.LoadedExecutable, state: Any) -> Any:
        return bound.execute(state, OPTIONS).outputs

    with serving.Queue(packed) as queue:
        contenders = {
            "plain": stepping(functools.partial(execute, plain)),
            "jit": stepping(lambda state: jitted(weights, *state), flat=False),
            "packed": stepping(functools.partial(execute, packed)),
            "queue": stepping(lambda state: queue.submit(state, OPTIONS).result()),
        }
        times = interleave(contenders, ROUNDS)
    yield ratio_row(f"decode step, {name} / jax.jit", times["plain"], times["jit"], at_most=1.0)
    yield ratio_row("the same, packed", times["packed"], times["jit"], at_most=0.75)
    yield ratio_row("the same, packed and through a queue", times["queue"], times["jit"])
