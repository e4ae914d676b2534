import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import ifrt_profiling
import ifrt_py as ifrt
from gates import MATRIX, Gate, keyed
from ifrt_profiling import Sampler
from ifrt_profiling.collect import sampling, session
from ifrt_py import serving


def test_flagged_requests_get_their_ops_among_others_that_keep_running(client, model):
    def request(number):
        model(number, rounds=number % 7, profile=number % 5 == 0).wait()

    with Sampler(client) as sampler, ThreadPoolExecutor(4) as threads:
        list(threads.map(request, range(60)))
        found = {number: model.rounds(sampler.ops(number)) for number in range(0, 60, 5)}
    assert found == {number: number % 7 for number in found}
    assert (sorted(sampler.trace().keys()), sampler.skipped) == (list(found), 0)


def test_a_sample_does_not_wait_for_unsampled_work_and_leaves_no_profiler_running(client, model):
    gate = Gate(client)
    with Sampler(client) as sampler:
        gate.hold("stuck", stream=1)
        model("sampled", 2, profile=True)
        assert model.rounds(sampler.ops("sampled", timeout=30)) == 2
        gate.open("stuck")
        with ifrt_profiling.trace(client):
            pass


def test_rates_capacity_and_odd_values(client, model):
    with Sampler(client, rate=1.0, capacity=2) as sampler:
        for key, more in enumerate(
            [{}, {}, {"profile": 1.0}, {"profile": False}, {"profile": "yes"}]
        ):
            model(key, **more).wait()
    assert (sampler.trace().keys(), sampler.dropped) == ([1, 2], 1)
    with Sampler(client) as sampler:
        for key in range(80):
            model(key, profile=0.5)
    assert 0 < len(sampler.trace().keys()) < 80


def test_the_users_own_profiler_is_named_and_left_alone(client, model, tmp_path, caplog):
    with Sampler(client) as sampler:
        with jax.profiler.trace(tmp_path):
            model("a", profile=True).wait(), model("b", profile=True).wait()
        with pytest.raises(
            ifrt.FailedPreconditionError, match=r"'a' was not profiled: a jax\.profiler"
        ):
            sampler.ops("a")
        model("c", 3, profile=True)
        assert model.rounds(sampler.ops("c")) == 3
    assert (sampler.skipped, len(caplog.records)) == (2, 1)
    assert b"ifrt execute b" in next(tmp_path.rglob("*.xplane.pb")).read_bytes()


def test_a_request_that_runs_again_after_its_batch_failed_is_sampled_both_times(client, model):
    gate, request = Gate(client), ifrt.Request(keyed("again", profile=True))
    with Sampler(client) as sampler:
        gate.hold("keeps the profiler on", stream=1, profile=True)
        for rounds in (2, 3):
            model.exe.execute_for([request], [np.ones((64, 64), np.float32), rounds])
        gate.open("keeps the profiler on")
        assert model.rounds(sampler.ops("again", timeout=30)) == 5


def test_a_request_that_races_with_close_leaves_no_profiler_running(client, model):
    def close_it(*_):
        sampler.close()

    # This hook runs first, when the caller has already read the list of hooks.
    with client.observe(len, on_request=close_it):
        sampler = Sampler(client)
        model("late", profile=True).wait()
    with ifrt_profiling.trace(client):
        pass


def test_a_request_is_sampled_whole_or_not_at_all(client, model):
    with Sampler(client, rate=0.5) as sampler:
        for key in range(40):
            with ifrt.request(key):
                model(key, 2).wait(), model(key, 3).wait()
    assert {model.rounds(sampler.ops(key)) for key in range(40)} == {0, 5}
    assert {each.executions for each in sampler.trace().requests()} == {2}


def test_ops_waits_for_a_request_that_is_still_queued(client):
    gate = Gate(client)
    with Sampler(client) as sampler, serving.Queue(gate.exe, max_in_flight=1) as queue:
        held = gate.hold("ahead")
        queue.submit(held.outputs)
        queue.submit([MATRIX], keyed("queued", profile=True))
        with pytest.raises(ifrt.DeadlineExceededError):
            sampler.ops("queued", timeout=0.05)
        gate.open("ahead")
        assert any("dot_general" in op.source for op in sampler.ops("queued", timeout=30))


def test_a_sample_that_outgrows_its_memory_is_skipped_and_counted(client, model, monkeypatch):
    gate, stopped = Gate(client), threading.Event()
    stop = session.Session.stop
    with Sampler(client) as sampler:
        monkeypatch.setattr(session.Session, "stop", lambda s: (stop(s), stopped.set()))
        monkeypatch.setattr(sampling, "MAX_GROWTH", 2**20)
        gate.hold("outgrows", profile=True)
        while not stopped.is_set():  # ops of others, which the profiler cannot leave out
            elsewhere = ifrt.ExecuteOptions(execution_stream_id=1)
            model.exe.execute([np.ones((64, 64), np.float32), 2000], elsewhere).wait()
        gate.open("outgrows")
        with pytest.raises(ifrt.FailedPreconditionError, match="grew too much"):
            sampler.ops("outgrows", timeout=30)
        model("next", 2, profile=True)
        assert (model.rounds(sampler.ops("next")), sampler.skipped) == (2, 1)
