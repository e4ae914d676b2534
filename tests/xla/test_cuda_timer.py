"""The CUDA timer against a stand-in for the driver. Nothing here runs on a GPU."""

import time
import types

import jax
import numpy as np
import pytest

import ifrt_py as ifrt
from cuda_stand_in import Gpus, build
from gates import MATRIX, Callback, keyed
from ifrt_profiling import Ledger
from ifrt_py.extend import cuda_driver
from ifrt_py.extend import cuda_timer as cuda
from ifrt_xla.platforms import CpuBackend
from ifrt_xla.timing import timer

MS = 10**6


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(tmp_path_factory)


@pytest.fixture
def gpus(library, monkeypatch):
    gpus = Gpus(library)
    monkeypatch.setattr(cuda, "time", types.SimpleNamespace(monotonic_ns=lambda: gpus.now))
    gpus.timer.prepare(["a", "b"])
    yield gpus
    assert gpus.script.context_depth() == 0


def test_a_launch_behind_another_starts_when_that_ends(gpus):
    began, long, short = gpus.now, gpus.launch(a=200 * MS), gpus.launch(a=2 * MS)
    assert (long.read()[:2], short.read()[:2]) == ((began, 0), (0, 0))
    gpus.advance(201 * MS)
    assert (long.read()[:2], short.read()[:2]) == ((began, began + 200 * MS), (began + 200 * MS, 0))
    gpus.advance(MS)
    assert short.read()[:4] == (began + 200 * MS, began + 202 * MS, None, ())
    assert not short.is_estimate


def test_each_device_of_a_sharded_launch_has_its_own_times(gpus):
    began, _, both = gpus.now, gpus.launch(b=5 * MS), gpus.launch(a=MS, b=2 * MS)
    gpus.advance(6 * MS)
    assert both.read()[:2] == (began, 0)
    gpus.advance(MS)
    devices = [(began, began + MS, 0), (began + 5 * MS, began + 7 * MS, 0)]
    assert both.read()[:4] == (began, began + 7 * MS, None, devices)


def test_times_stay_exact_after_days_and_when_the_clocks_drift(gpus):
    for _ in range(3):
        gpus.advance(10**14)
        gpus.now += 10**9
        gpus.launch(a=0)
        gpus.advance(999 * MS)
        began, stopwatch = gpus.now, gpus.launch(a=1500)
        gpus.advance(MS)
        assert stopwatch.read()[:2] == (
            pytest.approx(began, abs=100),
            pytest.approx(began + 1500, abs=100),
        )


def test_launches_that_overlap_on_the_host_are_estimates(gpus):
    first, second, apart = (gpus.timer.start([device], None, 1) for device in "aab")
    first.stop(), second.stop(), apart.stop()
    assert [each.is_estimate for each in (first, second, apart, gpus.launch(a=1))] == [
        True,
        True,
        False,
        False,
    ]


def test_events_are_reused_and_bounded(gpus, monkeypatch):
    before = gpus.script.count_events()
    for _ in range(100):
        gpus.launch(a=MS)
    assert gpus.script.count_events() - before == 3
    monkeypatch.setattr(cuda, "MAX_EVENTS", 7)
    held = [gpus.launch(a=MS) for _ in range(5)]
    assert [stopwatch is None for stopwatch in held] == [False] * 3 + [True] * 2
    held.clear()
    assert not gpus.launch(a=MS).is_estimate


@pytest.mark.parametrize(
    "function", [name for name in cuda_driver._SIGNATURES if "Pop" not in name]
)
def test_any_error_of_the_driver_is_logged_once_and_leaves_estimates(library, function, caplog):
    gpus = Gpus(library)
    gpus.script.fail(function.encode())
    gpus.timer.prepare(["a"])
    if (stopwatch := gpus.launch(a=0)) is not None:
        assert stopwatch.read()[:2] == (0, 0)
    assert (gpus.launch(a=0), gpus.script.context_depth()) == (None, 0)
    assert [f"{function} gave the error 999" in each.message for each in caplog.records] == [True]


def test_it_asks_about_events_in_a_way_that_spoils_no_other_threads_capture(gpus, caplog):
    stopwatch = gpus.launch(a=MS)
    gpus.advance(MS), gpus.script.capture_elsewhere(True)
    try:
        assert stopwatch.read().end_ns == gpus.now
    finally:
        gpus.script.capture_elsewhere(False)
    assert gpus.script.own_capture_mode() == 0 and not caplog.records


def test_without_the_library_times_are_estimates(caplog):
    absent = cuda.CudaTimer(lambda: cuda_driver.Driver("libabsent.so.1"), int)
    absent.prepare([1])
    assert (absent.start([1], None, 1), "libabsent" in caplog.text) == (None, True)


@pytest.fixture
def stand_in(library, monkeypatch):
    """XLA's CPU without probes, where each launch takes the stand-in 3 ms."""
    gpus, launch = Gpus(library), timer.timed_launch

    class Timed(CpuBackend):
        has_probes = False

        def __init__(self):
            super().__init__(device_count=2)
            self.timer = gpus.timer

    def timed_launch(own, execution, devices, number, execute, **more):
        def taking_time():
            for device in devices if execution.observed else ():
                gpus.enqueue(device, 3 * MS)
            return execute()

        # The stand-in's clock is kept with the host's, or the runtime would take it for another's.
        gpus.advance(max(-((gpus.now - time.monotonic_ns()) // MS), 0) * MS)
        try:
            return launch(own, execution, devices, number, taking_time, **more)
        finally:
            gpus.advance(3 * MS)
            time.sleep(max(gpus.now - time.monotonic_ns(), 0) / 1e9)

    monkeypatch.setattr(cuda, "time", types.SimpleNamespace(monotonic_ns=lambda: gpus.now))
    monkeypatch.setattr(timer, "timed_launch", timed_launch)
    with ifrt.Client(Timed) as client:
        yield client


def test_records_have_its_times_for_executables_and_jitted_functions(stand_in):
    split = jax.NamedSharding(jax.sharding.Mesh(stand_in.devices, "d"), jax.P("d"))
    x = stand_in.put(MATRIX, split)
    exes = [stand_in.compile(ifrt.Program.from_jax(abs, each)) for each in (MATRIX, x)]
    jitted = ifrt.jit(abs, client=stand_in)
    jitted(MATRIX)
    with Ledger(stand_in) as ledger:
        for _ in range(2):
            exes[0](MATRIX), exes[1](x), jitted(MATRIX), jitted(x)
    assert [len(record.device_times) for record in ledger.records()] == [0, 2, 0, 2] * 2
    for record in ledger.records():
        assert not record.estimated
        assert [each.run_ns for each in record.device_times or [record]] == [3 * MS] * len(
            record.devices
        )


def test_a_failure_is_found_although_the_stream_went_on(stand_in):
    callback = Callback(stand_in)
    square = stand_in.compile(ifrt.Program.from_jax(lambda x: x @ x, MATRIX))
    slow = stand_in.compile(
        ifrt.Program.from_jax(
            lambda x: jax.lax.fori_loop(0, 999, lambda _, v: v @ x, x @ x), MATRIX
        )
    )
    with Ledger(stand_in) as ledger:
        failed = callback.exe.execute(slow.execute([MATRIX]).outputs, keyed("bad", fail=True))
        square.execute(failed.outputs, keyed("takes its output"))
        square.execute([np.array(MATRIX)], keyed("good"))
    assert [record.error is None for record in ledger.records()[1:]] == [False, False, True]
