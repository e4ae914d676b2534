"""Continuous batching: the right tokens, whoever else comes and goes, and true books."""

import asyncio
import collections
import functools
import gc
import itertools
import threading
import traceback

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st

import ifrt_profiling
import ifrt_py as ifrt
import toy_model as toy
from gates import PATIENCE, keyed
from ifrt_py import serving
from ifrt_py.serving.engine import runner
from ifrt_xla import jaxlib_api

ONE_SLOT = {"slots": 1, "context": [toy.CONTEXT], "chunk": [8]}


@pytest.fixture(scope="module")
def client():
    with ifrt.get_client() as client:
        yield client


@pytest.fixture(scope="module")
def make(client, tmp_path_factory):
    options = ifrt.CompileOptions(cache=ifrt.CompileCache(tmp_path_factory.mktemp("cache")))

    def make(controls=None, state=toy.STATE, functions=(toy.prefill, toy.step), **settings):
        functions = map(controls.watched, functions) if controls else functions
        settings = {"sizes": toy.SIZES, "options": options} | settings
        return serving.Engine(client, toy.WEIGHTS, *functions, state, **settings)

    return make


@pytest.fixture(scope="module")
def engine(make):
    with make() as engine:
        yield engine


@pytest.fixture(scope="module")
def controls():
    return toy.Controls()


@pytest.fixture(scope="module")
def watched(make, controls):
    with make(controls) as engine:
        yield engine


class held:  # noqa: N801 - used as a function
    """A stream that the engine is held in the middle of, for a `with` block."""

    def __init__(self, engine, controls, count=20, **settings):
        entered, self._opened = controls.hold("step", after=1)
        self.stream = engine.generate([1, 2], count, **settings)
        assert entered.wait(PATIENCE)

    def __enter__(self):
        return self.stream

    def __exit__(self, *exception):
        self._opened.set()


@pytest.mark.parametrize("prompt, count", [([3], 1), ([3], 31), (range(8), 5), (range(31), 1)])
def test_it_gives_the_tokens_of_the_plain_model(engine, prompt, count):
    stream = engine.generate(list(prompt), count)
    assert (list(stream), stream.finish_reason) == (toy.greedy(prompt, count), "length")
    assert 0 <= stream.waited <= stream.time_to_first_token
    assert (stream.time_per_token is None) == (count == 1)


def test_a_stop_token_ends_the_stream_and_by_default_the_context_does(engine):
    expected = toy.greedy([5, 6], 30)
    assert list(engine.generate([5, 6])) == expected
    for stop in expected[0], expected[9]:
        stream = engine.generate([5, 6], stop=[stop])
        assert (list(stream), stream.finish_reason) == (expected[: expected.index(stop)], "stop")


@pytest.mark.parametrize("frequency, presence", [(0.5, 0), (0, 2), (-0.75, 0), (1.25, -2)])
def test_penalties_count_what_the_request_has_generated(engine, frequency, presence):
    prompt = [1, *toy.greedy([1], 3)]
    stream = engine.generate(prompt, 28, frequency_penalty=frequency, presence_penalty=presence)
    assert list(stream) == toy.greedy(prompt, 28, frequency, presence) != toy.greedy(prompt, 28)


REQUESTS = st.tuples(
    st.lists(st.integers(0, toy.POISON - 1), min_size=1, max_size=17),
    st.integers(1, 14),
    st.tuples(
        st.sampled_from([{}, {"temperature": 3}, {"temperature": 3, "top_p": 0.7, "top_k": 9}]),
        st.sampled_from([{}, {"frequency_penalty": -2}, {"presence_penalty": 1.5}]),
    ),
    st.sampled_from(["plain", "plain", "cancelled", "poisoned"]),
    st.integers(0, 5),
)


@settings(max_examples=60)
@given(st.lists(REQUESTS, min_size=2, max_size=9))
def test_neighbours_never_matter(engine, requests):
    def start(seed, prompt, count, sampling):
        return engine.generate(prompt, count, **sampling[0], **sampling[1], seed=seed)

    streams, got = [], collections.defaultdict(list)
    for seed, (prompt, count, sampling, fate, pause) in enumerate(requests):
        streams.append(start(seed, prompt + [toy.POISON] * (fate == "poisoned"), count, sampling))
        if fate != "poisoned":  # the next one arrives after a few tokens
            got[seed] += itertools.islice(streams[-1], pause)
        if fate == "cancelled":
            streams[-1].cancel()
    for seed, (prompt, count, sampling, fate, _) in enumerate(requests):
        if fate == "poisoned":
            with pytest.raises(ifrt.ExecutionError, match="NaN"):
                next(streams[seed])
            continue
        try:
            for token in streams[seed]:
                got[seed].append(token)
        except ifrt.CancelledError:
            assert fate == "cancelled"
        alone = list(start(seed, prompt, count, sampling))
        assert got[seed] == (alone[: len(got[seed])] if fate == "cancelled" else alone)
        assert sampling[0] or alone == toy.greedy(prompt, count, **sampling[1])


def test_a_slot_that_was_full_of_nans_is_clean_for_the_next(make):
    def spoiling(weights, state, tokens, positions, length):
        logits, state = toy.step(weights, state, tokens, positions, length)
        is_last = (positions == 20).any()
        return logits, state | {"past": state["past"] + jnp.where(is_last, np.nan, 0)}

    with make(functions=(toy.prefill, spoiling), sizes=toy.SIZES | {"slots": 1}) as engine:
        assert list(engine.generate(range(18), 4)) == toy.greedy(range(18), 4)
        assert list(engine.generate([1], 15)) == toy.greedy([1], 15)


@pytest.mark.long
@pytest.mark.parametrize(
    "temperature, top_p, top_k",
    [(2, 1, None), (4, 0.5, None), (1, 0, None), (9, 1, 12), (9, 0.5, 20)],
)
def test_samples_follow_the_distribution(engine, temperature, top_p, top_k):
    logits = toy.logits([4])
    is_kept = logits >= np.sort(logits)[-(top_k or len(logits))]
    odds = scipy.special.softmax(np.where(is_kept, logits / temperature, -np.inf))
    ordered = np.sort(odds)[::-1]
    odds *= odds >= ordered[min(np.searchsorted(np.cumsum(ordered), top_p), len(odds) - 1)]
    streams = [
        engine.generate([4], 1, temperature=temperature, top_p=top_p, top_k=top_k, seed=n)
        for n in range(1000)
    ]
    counts = np.bincount([next(stream) for stream in streams], minlength=toy.VOCABULARY)
    expected = 1000 * odds / odds.sum()
    assert (abs(counts - expected) <= 4.5 * np.sqrt(expected) + (expected > 0)).all()


@pytest.mark.long
def test_it_pays_for_the_rows_and_the_length_in_use_and_never_compiles(
    watched, controls, monkeypatch
):
    monkeypatch.setattr(jaxlib_api, "compile_and_load", None)
    controls.seen.clear()
    list(watched.generate([1, 2, 3], 8))
    assert controls.seen == [("prefill", 4, 8), *[("step", 1, 8)] * 5, *[("step", 1, 32)] * 2]
    controls.seen.clear()
    with held(watched, controls) as first:
        second = watched.generate(range(20), 3)
    assert [list(first), list(second)] == [toy.greedy([1, 2], 20), toy.greedy(range(20), 3)]
    kinds = [kind for kind, _, _ in controls.seen]
    assert kinds.count("prefill") > 3 and ("prefill", "prefill") not in itertools.pairwise(kinds)
    assert controls.seen.count(("step", 3, 32)) == 2 and controls.seen[-1] == ("step", 1, 32)


@pytest.mark.parametrize(
    "sizes, most, together", [((4, 4, 4), 4, 3), ((4, 8, 8), 2, 2), ((4, 9, 4), 4, 1)]
)
def test_short_prompts_that_wait_together_are_read_before_the_first_step(
    watched, controls, monkeypatch, sizes, most, together
):
    monkeypatch.setattr(runner, "MOST_TOGETHER", most)
    list(watched.generate([1], 1))  # after which no earlier test's step is still to come
    controls.seen.clear()
    with watched._admission.lock:
        streams = [watched.generate(range(size), 9) for size in sizes]
    assert list(map(list, streams)) == [toy.greedy(range(size), 9) for size in sizes]
    assert [kind for kind, _, _ in controls.seen].index("step") == together


@pytest.mark.parametrize(
    "arguments, saying",
    [
        ({"prompt": range(32)}, "limit is 32 tokens"),
        ({"max_tokens": 32}, "1 tokens and 32 more"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"prompt": []}, "one or more integers"),
        ({"prompt": "text"}, "turn text into tokens"),
        ({"prompt": [[1], [2, 3]]}, "list of tokens"),
        ({"prompt": [1.0]}, "integers"),
        ({"prompt": [2**32]}, "from 0 to 49"),
        ({"prompt": [-1]}, "from 0 to 49"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": 0}, "top_k"),
        ({"presence_penalty": -3}, "presence_penalty should be a number from -2 to 2"),
        ({"seed": 1.5}, "seed"),
        ({"stop": "end"}, "stop token"),
        ({"options": {}}, "ExecuteOptions"),
    ],
)
def test_a_request_that_can_never_run_is_refused(client, engine, arguments, saying):
    with ifrt_profiling.Ledger(client) as ledger:
        with pytest.raises(ifrt.InvalidArgumentError, match=saying):
            engine.generate(**{"prompt": [1]} | arguments)
        assert ledger.requests()[-1].outcome == "refused"


@pytest.mark.parametrize(
    "arguments, saying",
    [
        ({"sizes": {"slots": 2}}, '"context"'),
        ({"sizes": {"slots": 2, "context": 30, "chunk": [4]}}, "multiples"),
        ({"sizes": {"slots": [], "context": 32}}, "from 1 to 16"),
        ({"state": {"past": np.zeros(3)}}, "serving.Padded"),
        ({"state": serving.Padded(["context"], "f4")}, '"slots"'),
        ({"functions": (toy.prefill, lambda *a: toy.step(*a)[0])}, "step should return"),
        ({"functions": (lambda *a: (toy.prefill(*a)[0], {}), toy.step)}, "prefill should return"),
        ({"fair": "tenant"}, "FairShare"),
    ],
)
def test_a_wrong_model_is_refused(make, arguments, saying):
    with pytest.raises(ifrt.Error, match=saying):
        make(**{"sizes": ONE_SLOT} | arguments)


@pytest.mark.parametrize("how", ["cancel", "with", "drop", "deadline"])
def test_a_request_that_ends_early_frees_its_slot_within_a_step(watched, controls, how):
    hold = held(watched, controls, 30, timeout=0.5 if how == "deadline" else None)
    with hold as stream:
        controls.seen.clear()
        if how == "cancel":
            assert stream.cancel() and stream.cancel()
        elif how == "with":
            stream.__exit__()
        if how == "drop":
            del stream, hold.stream
        else:
            error = ifrt.DeadlineExceededError if how == "deadline" else ifrt.CancelledError
            with pytest.raises(error):
                list(stream)
    assert list(watched.generate([7], 1)) == toy.greedy([7], 1)
    assert [kind for kind, _, _ in controls.seen].count("step") <= 1  # the one launched ahead


def test_tasks_stream_at_once_and_a_cancelled_task_cancels_its_request(watched, controls):
    async def read(stream):
        return [token async for token in stream]

    async def main():
        with held(watched, controls) as stream:
            task = asyncio.create_task(read(stream))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert "CancelledError" in repr(stream)
        return await asyncio.gather(*(read(watched.generate([n], 9)) for n in range(6)))

    assert asyncio.run(main()) == [toy.greedy([n], 9) for n in range(6)]


def test_a_reader_that_is_woken_for_a_token_that_it_has_goes_on_waiting(watched, controls):
    hold = held(watched, controls, 9)
    with hold as stream:
        job, got = stream._generation, [next(stream)]
        fresh = job.news

        class Stale:
            def wait(self):
                job.news = fresh
                hold.__exit__()

        got += [next(stream) for _ in job.tokens[1:]]
        job.news = Stale()
        assert got + list(stream) == toy.greedy([1, 2], 9)


def test_a_slot_is_free_as_soon_as_its_stream_has_ended(make):
    stop = toy.greedy([1], 3)[-1:]
    with make(sizes=ONE_SLOT, max_waiting=0) as engine:
        assert len({tuple(engine.generate([1], stop=stop)) for _ in range(100)}) == 1


def test_a_stream_that_nobody_reads_holds_nobody_up(engine):
    unread = [engine.generate([n], 20) for n in range(5)]
    assert list(engine.generate([9], 31, priority=-1)) == toy.greedy([9], 31)
    assert [stream.finish_reason for stream in unread] == ["length"] * 5
    assert list(unread[0]) == toy.greedy([0], 20)


@pytest.mark.parametrize("kind", ["step", "prefill"])
def test_a_failure_ends_the_requests_that_it_touches_and_the_engine_goes_on(
    watched, controls, kind
):
    with held(watched, controls, 25, options=keyed("secret")) as first:
        second = watched.generate(range(9), 9, options=keyed("own"))
        controls.fail(kind, after=6 if kind == "step" else 1)
    cause = "shared with other requests" if kind == "step" else "asked to fail"
    with pytest.raises(ifrt.ExecutionError, match=f"'own'.*{cause}") as failure:
        list(second)
    assert "secret" not in str(failure.value)
    if kind == "step":
        with pytest.raises(ifrt.ExecutionError, match=cause) as failure:
            list(first)
        assert "asked to fail" not in "".join(traceback.format_exception(failure.value))
    else:
        assert list(first) == toy.greedy([1, 2], 25)
    later = [watched.generate(range(n, 9), 9) for n in range(4)]
    assert list(map(list, later)) == [toy.greedy(range(n, 9), 9) for n in range(4)]


def test_priorities_fair_shares_and_the_bound_on_waiting(make):
    controls, fair = toy.Controls(), serving.FairShare()
    with make(controls, sizes=ONE_SLOT, fair=fair, max_waiting=4) as engine:
        with held(engine, controls, options=keyed(0, tenant="heavy")):
            asks = [("heavy", 0), ("heavy", 0), ("heavy", 1), ("light", 0)]
            streams = [
                engine.generate([1], 9, options=keyed(1, tenant=t), priority=p) for t, p in asks
            ]
            with pytest.raises(ifrt.ResourceExhaustedError, match="max_waiting=4"):
                engine.generate([1], options=keyed(2, tenant="heavy"))
            assert (engine.in_flight, engine.waiting) == (1, 4)
        assert [len(list(stream)) for stream in streams] == [9] * 4
    starts = [stream._generation.submitted + stream.waited for stream in streams]
    assert np.argsort(starts).tolist() == [3, 2, 0, 1]


def assert_threads_end(before):
    for thread in set(threading.enumerate()) - before:
        if "engine" in thread.name:
            thread.join(PATIENCE)
            assert not thread.is_alive()


@pytest.mark.parametrize("cancel", [False, True])
def test_close_drains_or_cancels(make, cancel):
    controls, before = toy.Controls(), set(threading.enumerate())
    engine = make(controls, sizes=ONE_SLOT)
    with held(engine, controls) as running:
        waiting = engine.generate([3], 4)
        closing = threading.Thread(target=functools.partial(engine.close, cancel=cancel))
        closing.start()
        for stream in (running, waiting) if cancel else ():
            with pytest.raises(ifrt.CancelledError, match="closed"):
                list(stream)
            closing.join(PATIENCE)
            assert not closing.is_alive()  # although the step is still held
    closing.join(PATIENCE)
    assert cancel or [list(running), list(waiting)] == [toy.greedy([1, 2], 20), toy.greedy([3], 4)]
    assert_threads_end(before)
    with pytest.raises(ifrt.FailedPreconditionError, match="closed"):
        engine.generate([1])


def test_an_engine_that_nobody_holds_finishes_its_streams_and_stops(make):
    before = set(threading.enumerate())
    stream = make(sizes=ONE_SLOT).generate([1], 30)
    gc.collect()
    assert list(stream) == toy.greedy([1], 30)
    assert_threads_end(before)


def test_the_process_can_exit_or_close_its_client_in_the_middle_of_a_stream(python):
    said = python("""
        import ifrt_py as ifrt, toy_model as toy
        from ifrt_py import serving
        sizes = {"slots": 1, "context": [2**16], "chunk": [8]}
        def start(client):
            parts = toy.WEIGHTS, toy.prefill, toy.step, toy.STATE
            engine = serving.Engine(client, *parts, sizes=sizes)
            next(stream := engine.generate([1]))
            return engine, stream
        with ifrt.get_client() as client:
            engine, stream = start(client)
        try:
            list(stream)
        except ifrt.FailedPreconditionError as error:
            print(error)
        running = start(ifrt.get_client())
    """)
    assert "the client is closed" in said


def test_it_runs_on_another_backend():
    with ifrt.get_client("reference") as client:
        parts = toy.WEIGHTS, toy.prefill, toy.step, toy.STATE
        with serving.Engine(client, *parts, sizes=ONE_SLOT | {"slots": [2]}) as engine:
            streams = [engine.generate([n], 3 + n) for n in range(3)]
            assert list(map(list, streams)) == [toy.greedy([n], 3 + n) for n in range(3)]
