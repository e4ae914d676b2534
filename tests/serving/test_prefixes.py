"""An engine reuses the start of a prompt, with the same tokens, and only within a tenant."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ifrt_profiling
import ifrt_py as ifrt
import toy_model
from ifrt_py import serving
from ifrt_py.serving.engine.prefixes import Prefix, Prefixes

SIZES = {"slots": [2], "context": [8, 32], "chunk": [4]}
PAST = serving.Padded(["context", "slots", toy_model.WIDTH], np.float32)
PROMPT = list(range(1, 14))


def prefill(weights, past, tokens, start, count, length):
    """The toy model, whose count of tokens here follows from the position."""
    state = {"past": past, "count": (start + 7)[None]}
    logits, state = toy_model.prefill(weights, state, tokens, start, count, length)
    return logits, state["past"]


def step(weights, past, tokens, positions, length):
    state = {"past": past, "count": positions + 7}
    logits, state = toy_model.step(weights, state, tokens, positions, length)
    return logits, state["past"]


def engine_of(client, prefill=prefill, step=step, state=PAST, sizes=SIZES):
    cache = serving.PrefixCache()
    return serving.Engine(
        client, toy_model.WEIGHTS, prefill, step, state, sizes=sizes, prefixes=cache
    )


@pytest.fixture(scope="module")
def client():
    with ifrt.get_client() as client:
        yield client


@pytest.fixture(scope="module")
def engine(client):
    with engine_of(client) as engine:
        yield engine


def reused(engine, prompt, count=3, **options):
    with ifrt.request(options.pop("key", None), **options):
        stream = engine.generate(prompt, count)
        assert list(stream) == toy_model.greedy(prompt, count)
    return stream.reused_tokens


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(1, 13), st.integers(0, 2), st.integers(1, 9)), max_size=4))
def test_any_prompts_give_the_tokens_that_they_give_with_no_cache(engine, requests):
    prompts = [PROMPT[:shared] + [20 + own] * 3 * own for shared, own, _ in requests]
    streams = [engine.generate(p, n) for p, (_, _, n) in zip(prompts, requests, strict=True)]
    for stream, prompt, (_, _, count) in zip(streams, prompts, requests, strict=True):
        assert list(stream) == toy_model.greedy(prompt, count) and stream.reused_tokens < len(
            prompt
        )


def test_a_next_turn_reuses_the_reply_too_and_pays_only_for_what_is_read(client, engine):
    turn = PROMPT + toy_model.greedy(PROMPT, 10) + [5, 6]
    with ifrt_profiling.Ledger(client) as ledger:
        assert reused(engine, PROMPT, 10, tenant="chat") == 0
        assert reused(engine, turn, tenant="chat", key="turn") == 20
    why = ledger.explain("turn")
    assert (why.request.generation.reused_tokens, why.request.generation.prompt_tokens) == (20, 5)
    assert "reused 20 tokens, read 5 tokens" in str(why)


def test_tenants_share_nothing(engine):
    counts = [reused(engine, PROMPT, 1, tenant=name) for name in ("a", "b", 1, True, "a", 1)]
    assert counts == [0, 0, 0, 0, 12, 12]


def test_a_nan_after_the_prefix_does_not_come_with_it(engine):
    with ifrt.request(None, tenant="spoiled"), pytest.raises(ifrt.ExecutionError, match="NaN"):
        list(engine.generate([*PROMPT[:4], toy_model.POISON, 1, 2, 3, 4]))
    reused(engine, PROMPT, tenant="spoiled")


def test_the_cache_keeps_within_its_bytes_and_drops_what_was_used_longest_ago():
    def prefix(*tokens):
        return Prefix("t", np.int32(tokens), 8, [np.zeros(100, "u1")])

    cache = Prefixes(serving.PrefixCache(250))
    for each in (first := prefix(1, 2), prefix(3, 4)):
        cache.add(each)
    cache.note_used(first)
    for each in (prefix(5), prefix(5, 6)):
        cache.add(each)
    assert [cache.find("t", np.int32([n, n + 1]))[1] for n in (1, 3, 5)] == [2, 0, 2]


def test_a_model_that_does_not_keep_its_past_reuses_nothing(client):
    def fading(run):
        def faded(*args):
            logits, past = run(*args)
            return logits, past * jnp.float32(0.5)

        return faded

    small = {"slots": [1], "context": [8], "chunk": [4]}
    with pytest.raises(ifrt.InvalidArgumentError, match="cut out along"):
        engine_of(client, toy_model.prefill, toy_model.step, toy_model.STATE, small)
    for model in ((fading(prefill), step), (prefill, fading(step))):
        with pytest.warns(RuntimeWarning, match="reuses no prefix"):
            engine = engine_of(client, *model, sizes=small)
        with engine:
            for _ in range(2):
                assert len(list(stream := engine.generate(PROMPT[:5], 2))) == 2
            assert stream.reused_tokens == 0


def summing_prefill(table, past, tokens, start, count, length):
    """The next token follows from all of a slot, so anything that was left there shows."""
    offsets = jnp.arange(len(tokens))
    past = past.at[0, start + offsets].set(jnp.where(offsets < count, tokens + 1, 0))
    return table[past.sum().astype(int) % 10], past


def summing_step(table, past, tokens, positions, length):
    past = past.at[jnp.arange(len(tokens)), positions].set(tokens + 1)
    return table[past[: len(tokens)].sum(1).astype(int) % 10], past


def summing_engine(client, prefill=summing_prefill, step=summing_step, slots=(1, 3), fill=0, **how):
    table, state = np.eye(10, dtype="f4"), serving.Padded(["slots", "context"], "f4", fill=fill)
    sizes = {"slots": slots, "context": [5, 32], "chunk": [4]}  # 5 does not divide 32
    cache = serving.PrefixCache()
    return serving.Engine(client, table, prefill, step, state, sizes=sizes, prefixes=cache, **how)


def summed(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append((sum(tokens) + len(tokens)) % 10)
    return tokens[len(prompt) :]


@pytest.fixture(scope="module")
def summing(client):
    with warnings.catch_warnings(action="error"):
        engine = summing_engine(client)
    with engine:
        yield engine


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(1, 31), st.integers(1, 31), st.booleans()),
        min_size=2,
        max_size=8,
    )
)
def test_a_slot_that_is_overwritten_in_part_keeps_nothing_of_the_last_request(summing, requests):
    started = []
    for token, size, count, is_cancelled in requests:
        prompt, count = [token] * size, min(count, 32 - size)
        stream = summing.generate(prompt, count)
        if is_cancelled:
            next(stream), stream.cancel()
        else:
            started.append((stream, summed(prompt, count)))
    assert [list(stream) for stream, _ in started] == [expected for _, expected in started]


def writing_ahead(run):
    def changed(table, past, tokens, *rest):
        logits, past = run(table, past, tokens, *rest)
        return logits, past.at[0, -1].add(tokens[0] + 1.0)

    return changed


def with_a_mask(table, past, tokens, positions, length):
    """The token 7 is a NaN, which this spreads to the whole slot."""
    mask = jnp.where(jnp.arange(32) == positions[:, None], 1.0, 0.0)
    new = jnp.where(tokens == 7, np.nan, tokens + 1)
    past = past * (1 - mask) + mask * new[:, None]
    return table[past.sum(1).astype(int) % 10] + 0 * past.sum(1, keepdims=True), past


@pytest.mark.parametrize(
    "model",
    [
        {"step": with_a_mask},
        pytest.param({"step": with_a_mask, "fill": -5}, marks=pytest.mark.long),
        pytest.param({"step": with_a_mask, "unchecked": True}, marks=pytest.mark.long),
    ],
)
def test_a_nan_that_a_step_spreads_is_gone_for_the_next_request(client, model):
    with summing_engine(client, **model, slots=[1]) as engine:
        before = list(engine.generate([1, 1, 1, 1, 1], 2))
        with pytest.raises(ifrt.ExecutionError, match="NaN"):
            list(engine.generate([6], 3))
        assert list(again := engine.generate([1, 1, 1, 1, 1], 2)) == before
        assert again.reused_tokens == 4


@pytest.mark.sampled
@pytest.mark.parametrize("name, run", [("prefill", summing_prefill), ("step", summing_step)])
def test_what_a_model_writes_ahead_is_gone_for_the_next_request(client, name, run):
    with summing_engine(client, **{name: writing_ahead(run)}, slots=[1]) as engine:
        replies = [list(engine.generate([token], 4)) for token in (1, 8, 3, 1)]
    assert replies[0] == replies[-1]
