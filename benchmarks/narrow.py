"""Narrow weights and reused prompts, against each peer at the precision that its users take.

It takes `llama-server` and `llama-quantize` from the PATH, and OpenVINO if that is installed.
"""

import contextlib
import functools
import importlib.util
import itertools
import shutil
from collections.abc import Callable, Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ifrt_py as ifrt
from benchmarks.generation import SLOTS, TEXT, tokens_a_second
from benchmarks.harness import Row, interleave, ratio_row
from benchmarks.llama_cpp_peer import REPOSITORY, llama_server
from benchmarks.minilm import median_seconds
from benchmarks.onnx_peer import onnx_embedder, openvino_embedder
from examples import minilm
from ifrt_py import serving
from ifrt_server.models import chat_checkpoint

PROSE = " ".join(topics[name] for name in ("execmodel", "exceptions", "objects", "types"))
PIECE, PIECES = 512, 8
# For each packing: the peer's types, and the targets for one request and for eight.
DECODERS = {None: (["BF16"], 1.1, 1.5), "int8": (["Q8_0", "Q4_0"], 1.0, 1.7)}


def rows() -> Iterator[Row]:
    with ifrt.get_client("cpu") as client:
        yield from encoder(client)
        loaded = chat_checkpoint.load(REPOSITORY)
        yield from perplexity(client, loaded)
        for pack in DECODERS:
            yield from decoder(client, loaded, pack)
        yield third_turn(client, loaded)


def encoder(client: ifrt.Client) -> Iterator[Row]:
    params, tokenizer = minilm.load()
    peers = {"int8": ("ONNX Runtime's int8", onnx_embedder("onnx/model_quantized.onnx"))}
    if importlib.util.find_spec("openvino") is not None:
        peers["bfloat16"] = "OpenVINO", openvino_embedder()
    words = np.concatenate([tokenizer([text])["ids"][0] for text in PROSE.split("\n\n")[2:64]])
    for shape, calls, target in (((1, 16), 10, 0.8), ((8, 128), 1, 1.0)):
        tokens = {"ids": np.resize(words, shape), "mask": np.ones(shape, np.int32)}
        exe = client.compile(ifrt.Program.from_jax(minilm.embed, params, tokens))
        for pack, (name, peer) in peers.items():
            packed = exe.bind(params, pack=pack)
            sides = {"ours": lambda: np.asarray(packed(tokens)), "peer": lambda: peer(tokens)}  # noqa: B023
            timers = {
                k: functools.partial(median_seconds, call, calls) for k, call in sides.items()
            }
            work = "MiniLM {}x{} in {}".format(*shape, pack)
            yield ratio_row(f"{work} / {name}", *interleave(timers, 20).values(), at_most=target)
            cosine = (sides["ours"]() * np.asarray(exe(params, tokens))).sum(-1).min()
            yield Row("its least cosine to float32", f"{cosine:.5f}", ">= 0.995", cosine >= 0.995)


def perplexity(client: ifrt.Client, loaded: chat_checkpoint.Checkpoint) -> Iterator[Row]:
    model, text = loaded.model, loaded.tokenizer.encode([{"role": "user", "content": PROSE}])
    pieces = np.int32(text[: PIECE * PIECES]).reshape(PIECES, PIECE)

    def surprise(cache_type: str, weights: Any, tokens: Any) -> Any:
        shape = (model.layers, 1, model.groups, PIECE, model.head_size)
        cache = {name: jnp.zeros(shape, cache_type) for name in model.cache}
        hidden, _ = model._decode(weights, cache, tokens[None], jnp.zeros(1, np.int32), PIECE)
        odds = jax.nn.log_softmax(model._logits(weights, hidden[0, :-1]))
        return -jnp.take_along_axis(odds, tokens[1:, None], 1).mean()

    def of(cache_type: str, pack: bool | str) -> float:
        function = functools.partial(surprise, cache_type)
        exe = client.compile(ifrt.Program.from_jax(function, loaded.weights, pieces[0]))
        return float(np.exp(np.mean(list(map(exe.bind(loaded.weights, pack=pack), pieces)))))

    exact = of("float32", True)
    for pack, argument in {"as stored": True, "bfloat16": "bfloat16", "int8": "int8"}.items():
        own = of(model.cache_type, argument)
        work = f"SmolLM2's perplexity on {pieces.size:,} tokens, {pack} / float32"
        yield Row(
            work, f"{own / exact:.4f}x  {own:.2f} / {exact:.2f}", "<= 1.02x", own / exact <= 1.02
        )


def decoder(
    client: ifrt.Client, loaded: chat_checkpoint.Checkpoint, pack: str | None
) -> Iterator[Row]:
    """No two prompts begin alike, or the peer would skip what it has kept of an earlier one."""
    kinds, *targets = DECODERS[pack]
    title = f"SmolLM2 {f'in {pack}' if pack else 'as stored'} / llama.cpp's {' or '.join(kinds)}"
    if (command := shutil.which("llama-server")) is None:
        yield Row(title, "not measured: llama-server is not on the PATH")
        return
    text, firsts = (
        loaded.tokenizer.encode([{"role": "user", "content": TEXT}]),
        itertools.count(1000),
    )

    def rate(generate: Callable[[Sequence[int], int], list[int]], at_once: int) -> float:
        work = [([next(firsts), *text[1:64]], 64) for _ in range(max(at_once, 2))]
        return tokens_a_second(generate, work, at_once)

    with contextlib.ExitStack() as running:
        sizes = {"slots": [1, SLOTS], "context": [128, 1024]}
        engine = running.enter_context(_engine(client, loaded, sizes=sizes, pack=pack))
        sides = {"ours": lambda prompt, count: list(engine.generate(prompt, count))}
        for kind in kinds:
            sides[kind] = running.enter_context(llama_server(command, loaded, SLOTS, 1024, kind))
            # After many repeats there is no near tie, and no end token for the peer to skip.
            assert sides[kind](text[:256], 8) == sides["ours"](text[:256], 8), "another model"
        for at_once, target in zip((1, SLOTS), targets, strict=True):
            timers = {name: functools.partial(rate, each, at_once) for name, each in sides.items()}
            ours, *theirs = interleave(timers, 5).values()
            fastest, show = max(theirs, key=np.median), "{:.0f}/s".format
            yield ratio_row(
                f"{title}, {at_once} at once", ours, fastest, at_least=target, show=show
            )


def third_turn(client: ifrt.Client, loaded: chat_checkpoint.Checkpoint) -> Row:
    text, tenants = loaded.tokenizer.encode([{"role": "user", "content": PROSE}]), itertools.count()
    sizes = {"slots": [1], "context": [512, 1024]}
    with _engine(client, loaded, sizes=sizes) as engine:

        def first_token(has_earlier_turns: bool) -> float:
            with ifrt.custom_options({"tenant": next(tenants)}):
                reply = list(engine.generate(text[:723], 32)) if has_earlier_turns else text[:32]
                list(stream := engine.generate([*text[:723], *reply, *text[723:751]], 1))
            return stream.time_to_first_token or 0

        times = interleave({str(n): functools.partial(first_token, n) for n in (True, False)}, 5)
    work = "the first token after 783, of which 28 are new / reading all"
    return ratio_row(work, *times.values(), at_most=0.15)


def _engine(client: ifrt.Client, loaded: chat_checkpoint.Checkpoint, **how: Any) -> serving.Engine:
    """With a cache of prefixes, as the chat server and the peer have."""
    parts = loaded.weights, loaded.model.prefill, loaded.model.step, loaded.model.cache
    return serving.Engine(client, *parts, prefixes=serving.PrefixCache(), **how)
