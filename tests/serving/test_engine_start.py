"""An engine answers with its first few programs, and compiles the others while it serves."""

import contextlib
import threading

import jax
import numpy as np
import pytest

import ifrt_profiling
import ifrt_py as ifrt
import toy_model as toy
from gates import PATIENCE
from ifrt_py import serving
from ifrt_py.serving.engine.runner import Runner
from ifrt_xla import jaxlib_api
from ifrt_xla.packing import calls

SIZES = {"slots": [1, 2], "context": [8, toy.CONTEXT], "chunk": [4]}
FIRST, ALL = 6, 10  # programs: a step, a prefill and four that copy slots; then four more
TABLE, PAST = np.eye(10, dtype=np.float32), serving.Padded(["slots", "context"], np.int32)


@pytest.fixture(scope="module")
def client():
    with ifrt.get_client("cpu") as client:
        yield client


@contextlib.contextmanager
def starting(client, *model, sizes=SIZES):
    """Gives an engine whose thread is held after one more program, and what lets it go on."""
    is_held, go_on, shown = threading.Event(), threading.Event(), []

    def progress(done, total):
        shown.append((done, total))
        if done == FIRST + 1:
            is_held.set()
            assert go_on.wait(PATIENCE)

    with serving.Engine(client, *model, sizes=sizes, background=True, progress=progress) as engine:
        try:
            assert is_held.wait(PATIENCE) and not engine.wait_until_compiled(0)
            yield engine, go_on.set, shown
        finally:
            go_on.set()


def test_any_request_is_answered_before_the_rest_and_a_stream_goes_on_across_the_change(
    client, monkeypatch
):
    controls, offered, offer = toy.Controls(), [], Runner.offer
    monkeypatch.setattr(Runner, "offer", lambda *given: offered.append(given))
    model = toy.WEIGHTS, *map(controls.watched, (toy.prefill, toy.step)), toy.STATE
    with ifrt_profiling.Ledger(client) as ledger, starting(client, *model) as (engine, go, shown):
        controls.seen.clear()
        with ifrt.request("early"):
            streams = [engine.generate(range(n), 32 - n) for n in (1, 9, 31)]
            assert list(map(list, streams)) == [toy.greedy(range(n), 32 - n) for n in (1, 9, 31)]
        assert set(controls.seen) == {("prefill", 4, 32), ("step", 2, 32)}

        go()
        assert engine.wait_until_compiled(PATIENCE)
        controls.seen.clear()
        is_held, go_on = controls.hold("step", after=9)
        across = engine.generate([1, 2], 30)
        assert is_held.wait(PATIENCE)
        offer(*offered[0]), go_on.set()
        assert list(across) == toy.greedy([1, 2], 30)
        assert (controls.seen[1], controls.seen[-1]) == (("step", 2, 32), ("step", 1, 32))
        controls.seen.clear()
        with ifrt.request("late"):
            assert list(engine.generate([3], 3)) == toy.greedy([3], 3)
        why = ledger.explain("early")
        assert not why.parts["compile"] and "still starting up, in engine start" in str(why)
        assert "starting up" not in str(ledger.explain("late"))
        assert set(controls.seen) == {("prefill", 4, 8), ("step", 1, 8)}
    assert shown == [(done, ALL) for done in range(ALL + 1)]


def prefill(table, past, tokens, start, count, length):
    return table[tokens[count - 1]], past


def test_sizes_that_would_let_neighbours_matter_are_never_used(client):
    def by_length(table, past, tokens, positions, length):
        return table[(tokens + length) % 10], past

    with starting(client, TABLE, prefill, by_length, PAST) as (engine, go, _):
        before = list(engine.generate([1], 4))
        with pytest.warns(RuntimeWarning, match="keeps to its first sizes.*goes by the length"):
            go(), engine.wait_until_compiled(PATIENCE)
        assert list(engine.generate([1], 4)) == before == [1, 3, 5, 7]


@pytest.mark.sampled
@pytest.mark.parametrize("change", ["a value that it closes over", "a setting of JAX's"])
def test_a_model_that_would_be_traced_otherwise_keeps_its_first_programs(client, change):
    added = [1]

    def step(table, past, tokens, positions, length):
        return jax.nn.one_hot((tokens + added[0]) % 10, 10) @ table, past

    is_setting = change == "a setting of JAX's"
    with (
        jax.default_matmul_precision("highest") if is_setting else contextlib.nullcontext(),
        starting(client, TABLE, prefill, step, PAST) as (engine, go, _),
    ):
        with pytest.warns(RuntimeWarning, match="keeps to its first sizes"):
            added[0] += not is_setting
            go(), engine.wait_until_compiled(PATIENCE)
        assert list(engine.generate([1], 4)) == [1, 2, 3, 4]


@pytest.mark.long
def test_later_programs_have_the_weights_that_it_was_given_and_closing_stops_them(client):
    def step(table, past, tokens, positions, length):
        return table[tokens], past

    table = np.roll(TABLE, 1, 1)
    with starting(client, table, prefill, step, PAST) as (engine, go, _):
        table[:] = 0
        go(), engine.wait_until_compiled(PATIENCE)
        assert list(engine.generate([1], 3)) == [2, 3, 4]
    with starting(client, table, prefill, step, PAST) as (engine, go, shown):
        engine.close(cancel=True)
    assert engine.wait_until_compiled(0) and shown[-1] < (ALL, ALL)
    assert "ifrt-engine-compile" not in [thread.name for thread in threading.enumerate()]


def test_only_the_first_program_is_compiled_for_unpacked_weights_too(client, monkeypatch):
    if calls.instruction_set() is None:
        pytest.skip("needs the packed kernels")

    def read(table, past, tokens, start, count, length):
        return (jax.nn.one_hot(tokens, 64) @ table)[count - 1], past

    def step(table, past, tokens, positions, length):
        return jax.nn.one_hot(tokens, 64) @ table, past

    compiles, compile = [], jaxlib_api.compile_and_load
    monkeypatch.setattr(
        jaxlib_api, "compile_and_load", lambda *a: compiles.append(1) or compile(*a)
    )
    table, sizes = np.roll(np.eye(64, dtype="f4"), 1, 1), SIZES | {"slots": [1]}
    with serving.Engine(client, table, read, step, PAST, sizes=sizes) as engine:
        assert list(engine.generate([1], 12)) == list(range(2, 14))
    assert len(compiles) == 1 + 2 * 2 + 2


@pytest.mark.sampled
@pytest.mark.parametrize("what", ["chunk", "length"])
def test_an_answer_does_not_change_when_the_other_sizes_are_ready(client, what):
    def by_size(table, past, tokens, start, count, length):
        return table[{"chunk": len(tokens), "length": length}[what] % 10], past

    def step(table, past, tokens, positions, length):
        return table[tokens], past

    sizes = {"slots": [1], "context": [8, 32], "chunk": [4, 8] if what == "chunk" else [4]}
    with pytest.warns(RuntimeWarning, match="keeps to its first sizes.*prefill gave another"):
        engine = serving.Engine(client, TABLE, by_size, step, PAST, sizes=sizes, background=True)
        engine.wait_until_compiled(PATIENCE)
    with engine:
        assert list(engine.generate([1] * 7, 1)) == [4 if what == "chunk" else 2]


@pytest.mark.long
def test_neither_a_fork_nor_closing_from_progress_hangs(python):
    said = python("""
        import os, threading, ifrt_py as ifrt, toy_model as toy
        from ifrt_py import serving
        has_forked = threading.Event()
        def progress(done, total):
            if threading.current_thread() is not threading.main_thread():
                has_forked.wait(), engine.close()
        parts = ifrt.get_client(), toy.WEIGHTS, toy.prefill, toy.step, toy.STATE
        engine = serving.Engine(*parts, sizes=toy.SIZES, background=True, progress=progress)
        if os.fork() == 0:
            try:
                engine.wait_until_compiled()
            except ifrt.FailedPreconditionError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait(), has_forked.set(), engine.wait_until_compiled()
    """)
    assert "fork" in said
