"""Ctrl-C at each point where Python would take it, one after another."""

import contextlib
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ifrt_py as ifrt
from gates import MATRIX, PATIENCE, keyed
from ifrt_py import serving
from ifrt_py.system.latch import Latch


def interrupted(action, point):
    """Whether `action` got as far as its nth function entry or return from native code."""
    points = itertools.count()
    reached = []

    def interrupt(frame, event, _):
        ours = frame.f_code.co_filename != __file__
        if ours and event in ("call", "c_return") and next(points) == point:
            reached.append(point)
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        action()
    except KeyboardInterrupt:
        pass
    except RuntimeError as error:  # what a condition makes of it, as it lets go of its lock
        assert isinstance(error.__context__, KeyboardInterrupt)
    finally:
        sys.setprofile(None)
    return bool(reached)


def at_each_point(action, still_works):
    for point in itertools.count():
        if not interrupted(action, point):
            break
        still_works()
    assert point > 10


def on_another_thread(action):
    """A lock that this thread was left holding would not stop this thread."""
    threads = ThreadPoolExecutor(1)
    try:
        return threads.submit(action).result(PATIENCE)
    finally:
        threads.shutdown(wait=False)


@pytest.fixture(params=["cpu", "reference"])
def square(request):
    client = ifrt.get_client(request.param)
    return client, client.compile(ifrt.Program.from_jax(lambda x: x @ x, MATRIX))


# An interruption inside a finalizer is only reported.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("timeout", [None, PATIENCE])
@pytest.mark.parametrize("observed", [False, True])
def test_a_client_survives_an_interrupted_call(square, timeout, observed):
    client, exe = square

    def still_works():
        np.testing.assert_array_equal(exe.execute([MATRIX]).wait(PATIENCE)[0], MATRIX)
        on_another_thread(client.wait)

    with client.observe(len) if observed else contextlib.nullcontext():
        at_each_point(lambda: (exe.execute([MATRIX]).wait(timeout), client.wait()), still_works)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("action", ["wait", "flush"])
def test_an_interrupted_wait_loses_no_record(square, action):
    client, exe = square
    records, keys = [], itertools.count()

    def launch():
        for _ in range(3):
            exe.execute([MATRIX], keyed(next(keys)))

    with client.observe(records.extend) as subscription:
        launch()
        at_each_point(client.wait if action == "wait" else subscription.flush, launch)
        subscription.flush()
    assert sorted(record.key for record in records) == list(range(next(keys)))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("stream", [0, 1])
def test_an_interrupted_call_that_a_hook_heard_of_has_one_record(square, stream):
    client, exe = square
    heard, records, options = [], [], ifrt.ExecuteOptions(execution_stream_id=stream)
    client.observe(records.extend, on_request=lambda number, _: heard.append(number))
    at_each_point(lambda: exe.execute([MATRIX], options), client.wait)
    on_another_thread(client.close)
    ids = [record.id for record in records]
    assert len(set(ids)) == len(ids) and set(heard) <= set(ids)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("then", ["result", "cancel"])
def test_a_queue_survives_an_interrupted_caller(square, then):
    queue = serving.Queue(square[1])

    def still_works():
        (output,) = on_another_thread(lambda: queue.submit([MATRIX]).result())
        np.testing.assert_array_equal(output, MATRIX)

    at_each_point(lambda: getattr(queue.submit([MATRIX], timeout=600), then)(), still_works)
    on_another_thread(queue.close)
    assert (queue.waiting, queue.in_flight) == (0, 0)


def test_a_second_opening_makes_good_an_interrupted_one():
    for point in itertools.count():
        latch, calls = Latch(), {}
        for name in "abc":
            latch.when_open(lambda name=name, calls=calls: calls.setdefault(name))
        if not interrupted(latch.open, point):
            break
        latch.open()
        assert list(calls) == list("abc")
    assert point > 1
