"""A profiler that fails in silence, as XLA's does when CUPTI cannot start."""

import pytest

import ifrt_profiling
import ifrt_py as ifrt
from gates import MATRIX, keyed
from ifrt_py import testing
from ifrt_xla import jaxlib_api
from ifrt_xla.tracing import events


@pytest.fixture
def blank(monkeypatch):
    monkeypatch.setattr(events, "device_events", lambda profile: ())


def test_it_is_an_error_in_a_trace(client, model, blank):
    with pytest.raises(ifrt.UnavailableError, match="did not start"), ifrt_profiling.trace(client):
        model("k")
    with pytest.raises(KeyError), ifrt_profiling.trace(client):  # the block's own error wins
        raise KeyError(model("k"))


def test_it_is_a_counted_skip_in_the_sampler(client, model, blank):
    with ifrt_profiling.Sampler(client) as sampler:
        model("k", profile=True)
        with pytest.raises(ifrt.FailedPreconditionError, match="did not start"):
            sampler.ops("k")
    assert (sampler.skipped, sampler.trace().keys()) == (1, [])


def test_it_is_a_failure_in_the_conformance_suite(blank):
    assert not testing.run("cpu", quick=True, only="delivery.traced_ops*").ok


def test_a_program_without_ops_is_no_fault(client):
    nothing = client.compile(ifrt.Program.from_jax(lambda x: (x[:0] + 1, ()), MATRIX))
    with ifrt_profiling.trace(client) as trace:
        nothing.execute([MATRIX], keyed("k"))
    assert (trace.keys(), trace.dropped) == (["k"], 0)


@pytest.mark.parametrize(("version", "skipped"), [(0, 1), (130_100, 1), (130_200, 0)])
def test_the_sampler_refuses_an_old_cupti(client, model, monkeypatch, version, skipped):
    monkeypatch.setattr(client.runtime.backend, "platform", "cuda")
    monkeypatch.setattr(jaxlib_api, "cupti_version", lambda: version)
    with ifrt_profiling.Sampler(client) as sampler:
        model("k", profile=True).wait()
    assert sampler.skipped == skipped
    if skipped:
        with pytest.raises(ifrt.FailedPreconditionError, match=r"CUPTI below 13\.2"):
            sampler.ops("k")
