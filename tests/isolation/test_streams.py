"""An engine's streams get the same tokens in company, and learn nothing of each other."""

import threading
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_py as ifrt
from gates import PATIENCE
from ifrt_py import serving
from ifrt_py.serving.engine import runner

pytestmark = pytest.mark.filterwarnings("error:the engine runs one")
TABLE, PAST = np.eye(10, dtype=np.float32), serving.Padded(["slots", "context"], np.int32)
SIZES = {"slots": [2], "context": [16, 32], "chunk": [16]}


@pytest.fixture(scope="module")
def client():
    with ifrt.get_client("cpu") as client:
        yield client


def prefill(table, past, tokens, start, count, length):
    return table[tokens[count - 1]], past.at[0, 0].set(tokens[0])


def with_capacity(table, past, tokens, positions, length):
    return table[jnp.where(jnp.cumsum(tokens % 2) <= 1, tokens, 9)], past


def unmasked(table, past, tokens, positions, length):
    return table[(past[:, :length] + 1).sum(1) % 7], past


def wraps_round(table, past, tokens, positions, length):
    return table[past[:, :length][jnp.arange(len(tokens)), positions - 3]], past


def writes_next_door(table, past, tokens, positions, length):
    return table[past[:, 0]], past.at[::-1, 0].set(tokens)


@pytest.mark.sampled
@pytest.mark.parametrize("step", [with_capacity, unmasked, wraps_round, writes_next_door])
def test_a_step_that_lets_neighbours_matter_serves_one_stream_at_a_time(client, step):
    with pytest.warns(RuntimeWarning, match=r"one stream at a time, as .*test_streams.py:\d+"):
        engine = serving.Engine(client, TABLE, prefill, step, PAST, sizes=SIZES)
    with engine:
        alone = list(engine.generate([3], 4))
        with engine._admission.lock:
            streams = [engine.generate([5] * 20, 9), engine.generate([3], 4)]
        assert list(streams[1]) == alone and "of 1 slots" in repr(engine)


def test_the_keyword_skips_the_check(client):
    with serving.Engine(client, TABLE, prefill, unmasked, PAST, sizes=SIZES, unchecked=True) as e:
        assert "of 2 slots" in repr(e)


@pytest.mark.long
def test_the_cache_keeps_that_a_step_has_passed_and_only_that_step(client, tmp_path, monkeypatch):
    def engine(step):
        sizes, cache = {**SIZES, "context": [16]}, ifrt.CompileCache(tmp_path / "cache")
        options = ifrt.CompileOptions(cache=cache)
        serving.Engine(client, TABLE, prefill, step, PAST, sizes=sizes, options=options).close()

    engine(wraps_round)
    with pytest.warns(RuntimeWarning, match="one stream at a time"):
        engine(with_capacity)
    monkeypatch.delattr("ifrt_py.serving.engine.checks.Rows")
    engine(wraps_round)


@pytest.mark.parametrize("dtype", [np.int32, np.float16])
def test_neighbours_do_not_choose_the_chunks_of_a_prefill_that_goes_by_them(
    client, monkeypatch, dtype
):
    def by_chunk(table, past, tokens, start, count, length):
        return table[count % 10], past

    def step(table, past, tokens, positions, length):
        return table[tokens], past

    monkeypatch.setattr(runner, "LONGEST_STALL", 0)  # any larger chunk is too long a wait
    sizes = {"slots": [2], "context": [64], "chunk": [16, 32]}
    monkeypatch.setattr(runner, "MOST_TOGETHER", 0)
    state = serving.Padded(PAST.shape, dtype)
    with serving.Engine(client, TABLE, by_chunk, step, state, sizes=sizes) as engine:
        with engine._admission.lock:
            streams = [engine.generate([1]), engine.generate([1] * 29, 1)]
        assert list(streams[1]) == list(engine.generate([1] * 29, 1)) == [9]


def test_nothing_is_left_in_a_slot_even_past_the_length(client):
    def at_the_end(table, past, tokens, start, count, length):
        past = jnp.roll(past, -1, 1).at[0, -1].set(tokens[0])
        return table[past.max()], past

    def step(table, past, tokens, positions, length):
        return table[past.max(1)], past

    with serving.Engine(client, TABLE, at_the_end, step, PAST, sizes=SIZES) as engine:
        assert [list(engine.generate([n], 2)) for n in (1, 8, 1)] == [[1, 1], [8, 8], [1, 1]]


def engine_that_shows(client, watch):
    def step(table, past, tokens, positions, length):
        return table[jax.pure_callback(watch, tokens, tokens, past[:, 0])], past

    return serving.Engine(client, TABLE, prefill, step, PAST, sizes=SIZES)


def test_a_row_of_padding_holds_nothing_of_a_stream_that_has_left(client):
    seen = []

    def watch(tokens, firsts):
        seen.append((tokens.tolist(), firsts.tolist()))
        return tokens

    with engine_that_shows(client, watch) as engine:
        with engine._admission.lock:
            streams = [engine.generate([1], 20), engine.generate([8], 3)]
        assert list(map(list, streams)) == [[1] * 20, [8] * 3]
    assert ([1, 8], [1, 8]) in seen and seen[-1] == ([1, 0], [1, 0])


def test_only_a_stream_that_ran_alone_gets_the_text_of_an_error(client, caplog):
    armed = threading.Event()

    def watch(tokens, firsts):
        if armed.is_set() and 7 in np.asarray(tokens):
            raise ValueError("token 7 of the other")
        return tokens

    with engine_that_shows(client, watch) as engine:
        armed.set()
        with engine._admission.lock:
            mine, _theirs = engine.generate([1], 30, timeout=PATIENCE), engine.generate([7], 4)
        with pytest.raises(ifrt.ExecutionError, match="shared with other requests") as failure:
            list(mine)
        assert "of the other" not in "".join(traceback.format_exception(failure.value))
        assert any(r.name == "ifrt_py" and "of the other" in r.getMessage() for r in caplog.records)
        with pytest.raises(ifrt.ExecutionError, match="token 7 of the other"):
            list(engine.generate([7], 4))
