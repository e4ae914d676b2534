"""Times that no timer measured. `device` has one stream, as a GPU without the driver's events."""

import threading
import time

import jax
import numpy as np
import pytest

import ifrt_py as ifrt
import ifrt_xla
from gates import MATRIX, PATIENCE, Gate, keyed
from ifrt_profiling import Ledger
from ifrt_py import backend
from ifrt_py.core.device import SimpleDevice
from ifrt_xla.timing import timer

X = np.ones(2, np.float32)


class Completion(threading.Event):
    def block_until_ready(self):
        assert self.wait(PATIENCE)


@pytest.fixture
def device():
    """Its `during` is called inside each launch, and gives the completion."""

    class Executable(backend.Executable):
        asynchronous = True

        def run(self, args, launch):
            launch.completion = timer.timed_launch(
                None, launch, self.devices, 1, client.during, has_kernels=False
            )
            return []

    class Backend(backend.Backend):
        name, devices = "one-stream", (SimpleDevice("gpu"),)

        def compile(self, program, options):
            return Executable(program)

    with ifrt.Client(Backend) as client:
        client.exe = client.compile(ifrt.Program.from_jax(lambda: ()))
        yield client


def test_time_blocked_inside_the_launch_is_run_time(device):
    blocked = []

    def block():
        began, done = time.monotonic_ns(), Completion()
        device.compile(ifrt.Program.from_jax(abs, X))  # any work that takes a while
        blocked.append(time.monotonic_ns() - began)
        return done.set() or done

    device.during = block
    with Ledger(device) as ledger:
        device.exe.execute([])
    (record,) = ledger.records()
    assert (record.estimated, record.run_ns >= blocked[0]) == (True, True)


def test_a_call_starts_after_that_of_another_thread(device):
    completions = [Completion(), Completion()]
    device.during = iter(completions).__next__
    with Ledger(device) as ledger:
        (other := threading.Thread(target=device.exe.execute, args=([], keyed("first")))).start()
        other.join()
        second, began = device.exe.execute([], keyed("second")), time.monotonic_ns()
        device.compile(ifrt.Program.from_jax(abs, X))
        held = time.monotonic_ns() - began
        for completion in completions:
            completion.set()
        second.wait()
    assert ledger.records("second")[0].queue_ns >= held
    assert ledger.explain("second").waited_behind[0].key == "first"


@pytest.mark.parametrize("donated", [(), (0,)], ids=["kept", "donated"])
@pytest.mark.parametrize("needs_it", [True, False], ids=["its input", "unrelated"])
def test_a_wait_for_another_threads_result_is_not_billed(client, donated, needs_it):
    """Code that JAX has compiled before the switch has no probes, so its times are estimates."""
    gate, x = Gate(client), client.put(MATRIX)
    light = jax.jit(lambda v: v + 1, donate_argnums=donated)
    light(client.put(MATRIX)).block_until_ready()
    with ifrt_xla.instrument(client), Ledger(client) as ledger:
        (made,) = gate.hold("heavy", stream=1).outputs
        with ifrt.request("light"):
            y, began = light(made if needs_it else x), time.monotonic_ns()
            if not needs_it:
                y.block_until_ready()
            client.compile(ifrt.Program.from_jax(abs, X))  # any work that takes a while
            held = time.monotonic_ns() - began
            gate.open("heavy")
            y.block_until_ready()
    (record,) = ledger.records("light")
    assert (record.estimated, record.queue_ns >= held) == (True, needs_it)
    assert ledger.request("heavy").device_ns >= held * (1 if needs_it else 0.5)
