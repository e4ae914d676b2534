"""PyTorch's times on CUDA, against a stand-in for the driver. Nothing here runs on a GPU.

Tensors on the device "meta" stand for those on a GPU.
"""

import contextlib
import json
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest

import ifrt_profiling
import ifrt_py as ifrt
from cuda_stand_in import Gpus, build
from ifrt_profiling import Ledger, Sampler
from ifrt_py.extend import cuda_driver, cuda_timer

torch = pytest.importorskip("torch")

MS = 10**6
X = torch.ones(2, device="meta")


class Kernels(torch.nn.Module):
    """It returns at once, and keeps the current stream busy for `ms`."""

    def __init__(self, gpus):
        super().__init__()
        self.gpus = gpus

    def forward(self, x, ms):
        self.gpus.enqueue("current", ms * MS)
        return x.unknown if ms < 0 else x


@pytest.fixture
def gpus(tmp_path_factory, monkeypatch):
    from ifrt_profiling.instrumenters.pytorch import cuda, inputs

    gpus = Gpus(library := build(tmp_path_factory))
    gpus.is_capturing = False
    stream = types.SimpleNamespace(cuda_stream=gpus._stream_of("current"), query=bool)
    timer = cuda_timer.CudaTimer(lambda: cuda_driver.Driver(library), lambda each: each.handle)
    monkeypatch.setattr(cuda, "_TIMER", timer)
    monkeypatch.setattr(cuda, "_prepared", set())
    monkeypatch.setattr(inputs, "describe", lambda arguments: (("gpu", 0), ()))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpus.is_capturing)
    with ifrt_profiling.instrument():
        yield gpus
        gpus.advance(10**12)


def test_a_call_behind_another_waits_and_each_runs_for_its_kernels_time(gpus):
    model = Kernels(gpus)
    with Ledger() as ledger:
        for key, ms in (("long", 200), ("short", 2)):
            with ifrt.custom_options({"profiling_key": key}):
                assert model(X, ms) is X
        assert ledger.requests() == []
        time.sleep(0.202)  # the stand-in's clock must not run ahead of the host's
        gpus.advance(202 * MS)
    long, short = ledger.records()
    assert [(r.run_ns, r.estimated, r.devices) for r in (long, short)] == [
        (200 * MS, False, ("gpu:0",)),
        (2 * MS, False, ("gpu:0",)),
    ]
    assert ledger.explain("short").waited_behind[0].key == "long"


@pytest.mark.parametrize("function", ["cuStreamGetCtx", "cuEventRecord", "cuEventElapsedTime"])
def test_an_error_of_the_driver_leaves_estimates_and_fails_no_call(gpus, function, caplog):
    gpus.script.fail(function.encode())
    with Ledger() as ledger:
        assert [Kernels(gpus)(X, 0) is X for _ in range(2)] == [True] * 2
    assert [record.estimated for record in ledger.records()] == [True] * 2
    assert caplog.text.count("times on the GPU will be estimates") == 1


def test_a_failed_call_is_recorded_and_one_that_is_captured_is_not(gpus):
    with Ledger() as ledger:
        with pytest.raises(AttributeError):
            Kernels(gpus)(X, -1)
        gpus.is_capturing, events = True, gpus.script.count_events()
        Kernels(gpus)(X, 0)
    assert [record.outcome for record in ledger.records()] == ["failed"]
    assert gpus.script.count_events() == events


def test_a_sample_says_that_there_are_no_ops(gpus):
    with Sampler(rate=1) as sampler, ifrt.request("k"):
        Kernels(gpus)(X, 0)
    with pytest.raises(ifrt.FailedPreconditionError, match="only on a CPU"):
        sampler.ops("k")


def test_the_step_of_gpu_check_rehearsed_on_the_cpu(tmp_path):
    tool = Path(__file__).parents[2] / "tools/gpu-check"
    subprocess.run(
        [sys.executable, tool, tmp_path, "--installed", "--backend=cpu", "--steps=pytorch"]
    )
    step = json.loads((tmp_path / "gpu-check.json").read_text())["steps"]["pytorch"]
    assert [row["measured"] for row in step["results"]][:1] == ["True"], step
    assert len(step["results"]) == 3
