"""A device's memory: its figures, and arrays that need no second copy."""

import jax
import numpy as np
import pytest
from prometheus_client import CollectorRegistry

import ifrt_py as ifrt
from ifrt_profiling.prometheus import PrometheusExporter
from ifrt_py import backend

X = np.ones(4, np.float32)


class Full(backend.Backend):
    name = "full"

    def compile(self, program, options):
        class Executable(backend.Executable):
            def run(self, args, launch):
                raise MemoryError("no room")

        return Executable(program)

    def to_device(self, host, device):
        if host.size > 4:
            raise MemoryError("no room")
        return host

    def memory_stats(self, device):
        return {
            "bytes_in_use": 3 * 2**20,
            "peak_bytes_in_use": -1,
            "bytes_limit": 2**32,
            "other": 1,
        }


def test_the_figures_that_a_platform_knows_reach_the_client_prometheus_and_errors():
    registry = CollectorRegistry()
    with ifrt.Client(Full) as client, PrometheusExporter(client, registry=registry):
        known = {"bytes_in_use": 3 * 2**20, "bytes_limit": 2**32}
        assert client.memory_stats() == {client.devices[0]: known}
        gauges = [f"ifrt_memory_{name}_bytes" for name in ("used", "peak", "limit")]
        values = [registry.get_sample_value(name, {"device": "full:0"}) for name in gauges]
        assert values == [3 * 2**20, None, 2**32]
        exe = client.compile(ifrt.Program.from_jax(abs, X))
        for action in (lambda: exe.execute([X]).wait(), lambda: client.put(np.ones(5))):
            with pytest.raises(ifrt.ResourceExhaustedError) as raised:
                action()
            assert str(raised.value).endswith("(full:0 has 3 MiB in use, 4,096 MiB in all)")


def test_every_local_device_has_an_entry(client):
    assert tuple(client.memory_stats()) == client.local_devices


def test_put_copies_nothing_that_is_in_place_if_asked():
    with ifrt.get_client("cpu", device_count=2) as client:
        here, there = (client.put(X, device) for device in client.devices)
        tree = client.put({"here": here, "there": there, "host": X}, copy=False)
        assert tree["here"] is here
        assert {leaf.device for leaf in tree.values()} == {client.devices[0]}
        assert client.put(here).unsafe_buffer_pointer() != here.unsafe_buffer_pointer()
        split = jax.NamedSharding(jax.sharding.Mesh(client.devices, "d"), jax.P("d"))
        sharded = client.put(here, split, copy=False)
        assert (sharded.sharding, client.put(sharded, split, copy=False) is sharded) == (
            split,
            True,
        )
        with pytest.raises(ifrt.InvalidArgumentError, match="where should be"):
            client.put(here, "gpu", copy=False)
