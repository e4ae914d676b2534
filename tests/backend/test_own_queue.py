"""A backend as one for a server would be: handles, pending outputs, and a clock of its own."""

import contextvars
import gc
import itertools
import math
import queue
import time
import weakref

import attrs
import numpy as np
import pytest

import ifrt_py as ifrt
from gates import PATIENCE, keyed
from ifrt_py import backend, extend, serving
from ifrt_py.runtime.execution.state import WAITERS
from own_backends import compiled, toy

X = np.arange(4, dtype=np.float32)


@attrs.frozen(eq=False)
class Handle:
    number: int = attrs.Factory(itertools.count().__next__)
    shape = X.shape
    dtype = X.dtype


class Doubling(backend.BaseExecutable):
    def launch(self, args, launch):
        server, result = launch.backend, Handle()
        server.commands.put((launch, [arg.slot for arg in args], result))
        return self.pending_outputs(launch, [result])

    def bind(self, arrays, pack):
        self.bound = [array.slot.buffer for array in arrays]


class Server(backend.Backend):
    """It works only when a test calls `step`."""

    name = "server"

    def __init__(self):
        self.values, self.commands, self.freed = {}, queue.SimpleQueue(), []

    def compile(self, program, options):
        self.executable = Doubling(program)
        return self.executable

    def to_device(self, host, device):
        self.values[(handle := Handle()).number] = host.copy()
        return handle

    def to_host(self, buffer):
        return self.values[buffer.number]

    def free(self, buffer):
        self.freed.append(buffer.number)
        self.values.pop(buffer.number, None)

    def step(self, error=None, timing=None):
        launch, slots, result = self.commands.get(timeout=PATIENCE)
        self.values[result.number] = 2 * self.values[slots[-1].buffer.number]
        launch.finish(error, timing)
        return launch


@pytest.fixture
def served():
    with ifrt.Client(Server) as client:
        exe = client.compile(ifrt.Program.from_jax(lambda x: 2 * x, X))
        records = []
        with client.observe(records.extend) as subscription:
            yield client.runtime.backend, exe, lambda: subscription.flush() or records


def test_calls_are_pipelined_with_no_wait_for_their_inputs(served):
    server, exe, _ = served
    y = exe(exe(exe(X)))
    assert not y.is_ready() and server.commands.qsize() == 3
    for _ in range(3):
        server.step()
    np.testing.assert_array_equal(y, 8 * X)


def test_a_buffer_is_freed_once_and_only_when_nothing_uses_it(served):
    server, exe, _ = served
    first = exe(X)
    second, number = exe(first), first.slot.buffer.number
    first.delete()
    server.step()
    assert number not in server.freed
    server.step()
    np.testing.assert_array_equal(second, 4 * X)
    del second
    gc.collect()
    assert (server.values, len(server.freed), len(set(server.freed))) == ({}, 3, 3)


@pytest.mark.parametrize("inline", [False, True])
def test_an_argument_that_a_run_gives_back_is_freed_once(inline):
    class Identity(backend.Executable):
        def run(self, args, launch):
            return list(args)

    class Synchronous(Server):
        def compile(self, program, options):
            executable = Identity(program)
            executable.inline = inline
            return executable

    with ifrt.Client(Synchronous) as client:
        server, x = client.runtime.backend, client.put(X)
        (y,) = client.compile(ifrt.Program.from_jax(lambda x: x, X)).execute([x]).wait()
        x.delete()
        np.testing.assert_array_equal(y, X)
        assert not server.freed
        y.delete()
    backend.streams.STREAMS.drain()
    assert len(server.freed) == 1


def test_buffers_outlive_their_execution_though_the_backend_keeps_only_handles():
    class ByHandle(Doubling):
        def launch(self, args, launch):
            launch.backend.commands.put(launch)
            return self.pending_outputs(launch, [Handle()])

        def shortcut(self, bound):
            return backend.Shortcut(lambda args, launch: args, self.launch)

    class Forgetful(Server):
        def compile(self, program, options):
            return ByHandle(program)

    client = ifrt.Client(Forgetful)
    server = client.runtime.backend
    client.compile(ifrt.Program.from_jax(abs, X))(client.put(X))
    freed_early = list(server.freed)
    server.commands.get().finish()
    assert (freed_early, len(server.freed)) == ([], 2)


def test_two_clients_free_their_own_buffers_though_the_handles_are_equal():
    class Numbered(Server):
        def to_device(self, host, device):
            return 1

        def free(self, buffer):
            self.freed.append(buffer)

    clients = [ifrt.Client(Numbered) for _ in range(2)]
    for array in [client.put(X) for client in clients]:
        array.delete()
    assert [client.runtime.backend.freed for client in clients] == [[1], [1]]


@pytest.mark.usefixtures("own_registry")
def test_a_numpy_buffer_is_freed_once_and_callers_get_a_copy_of_it():
    freed = []

    def free(_, buffer):
        freed.append(buffer.fill(-1))

    _, exe = compiled(toy(free=free, to_device=lambda _, host, device: host.copy()))
    y = exe(exe(np.ones(2, np.float32)))
    values = np.asarray(y)
    backend.streams.STREAMS.drain()
    assert not freed
    y.delete()
    assert (len(freed), values.tolist()) == (1, [1, 1])


def on_a_backend_of(*kinds):
    """A client, and an executable of each of these classes."""
    left = list(kinds)

    class Mixed(backend.Backend):
        name = "mixed"

        def compile(self, program, options):
            return left.pop(0)(program)

    client = ifrt.Client(Mixed)
    return client, *(client.compile(ifrt.Program.from_jax(abs, X)) for _ in kinds)


def test_an_output_with_a_completion_gets_ready_with_nobody_waiting():
    class Completed(backend.BaseExecutable):
        def launch(self, args, launch):
            launch.completion = args[0]
            return self.pending_outputs(launch, [X])

    y = on_a_backend_of(Completed)[1](X)
    WAITERS.drain()
    assert y.is_ready()


@pytest.mark.parametrize("fails_first", [False, True])
def test_an_inline_run_reads_no_buffer_that_has_not_been_computed(fails_first):
    launches, buffer = [], np.zeros_like(X)

    class Later(backend.BaseExecutable):
        def launch(self, args, launch):
            launches.append(launch)
            return self.pending_outputs(launch, [buffer])

    class Copy(backend.Executable):
        inline = True

        def run(self, args, launch):
            return [args[0].copy()]

    _, later, copy = on_a_backend_of(Later, Copy)
    x = later(X)
    if fails_first:
        launches[0].finish(RuntimeError("broke"))
        with pytest.raises(ifrt.ExecutionError, match="broke"):
            copy.execute([x]).wait(PATIENCE)
    else:
        y, buffer[:] = copy(x), X
        launches[0].finish()
        np.testing.assert_array_equal(y, X)


def test_a_shortcut_may_admit_a_call_as_any_object():
    finishes = []

    class Opaque(backend.BaseExecutable):
        def launch(self, args, launch):
            finishes.append(launch.finish_later())
            return self.pending_outputs(launch, [X])

        def shortcut(self, bound):
            return backend.Shortcut(lambda args, launch: object(), self.launch)

    client, exe = on_a_backend_of(Opaque)
    with client.observe(len):
        try:
            exe.execute([X], ifrt.ExecuteOptions(execution_stream_id=1))
            result = exe.execute([X])
        finally:
            for finish in finishes:
                finish()
        np.testing.assert_array_equal(result.wait(PATIENCE)[0], X)


@pytest.mark.parametrize(
    ("then", "outcome"),
    [("retry", "ok"), ("overtake", "ok"), ("drop", "cancelled"), ("resume", "failed")],
)
def test_the_last_step_ends_a_request_whose_earlier_wait_timed_out(served, then, outcome):
    server, exe, _ = served
    events, request = [], ifrt.Request()
    with extend.subscribe(events.extend) as stream:
        first = exe.execute_for([request], [X])
        with pytest.raises(TimeoutError):
            first.wait(0)
        late = server.commands.get()[0]
        if then != "overtake":
            late.finish()
        if then == "drop":
            exe.record_failure(request, ifrt.CancelledError("not wanted"))
        else:
            if then == "resume":
                first.wait()
            exe.execute_for([request], [X])
            server.step(RuntimeError() if then == "resume" else None)
        late.finish(RuntimeError())
        stream.flush()
    ends = [e for e in events if type(e) is extend.RequestEnd]
    assert [e.outcome for e in ends if e.request_id == request.request_id][-1] == outcome


def test_a_wait_times_out_whatever_the_options_of_the_thread_that_waits(served):
    server, exe, _ = served
    result = exe.execute([X], keyed("k", own="x" * 40_000))
    try:
        with ifrt.custom_options({"other": "x" * 40_000}), pytest.raises(TimeoutError):
            result.wait(0)
    finally:
        server.step()


def test_an_output_does_not_keep_the_context_of_a_block_that_nobody_observed():
    def handle():
        contextvars.ContextVar("body").set(body := Handle())
        with ifrt.request("k"):
            return weakref.ref(body), exe(X)

    with ifrt.Client(Server) as client:
        exe = client.compile(ifrt.Program.from_jax(abs, X))
        body, _output = contextvars.Context().run(handle)
        client.runtime.backend.step()
        assert body() is None


def test_a_backend_hears_of_bound_weights_before_any_launch():
    with ifrt.Client(Server) as client:
        bound = client.compile(ifrt.Program.from_jax(lambda w, x: 2 * x, X, X)).bind(X)
        assert client.runtime.backend.executable.bound == [bound.bound_arrays[0].slot.buffer]


def test_a_launch_has_the_identity_of_its_request_whether_or_not_it_is_observed():
    with ifrt.Client(Server) as client:
        server, exe = client.runtime.backend, client.compile(ifrt.Program.from_jax(abs, X))
        with ifrt.request("block") as block:
            exe(X), exe(X, options=keyed("own"))
        exe(X), exe(X)
        seen = [server.step().requests[0] for _ in range(4)]
    assert [each.request_id for each in seen[:2]] == [block.request_id] * 2
    assert len({each.request_id for each in seen}) == 3
    assert [each.custom_options.get("profiling_key") for each in seen[:2]] == ["block", "own"]
    assert (seen[3].weight, seen[3].deadline, seen[3].priority) == (1, math.inf, 0)


def test_an_inline_run_has_it_too():
    seen = []

    class Noting(backend.Executable):
        inline = True

        def run(self, args, launch):
            seen.append(launch.requests[0].request_id)
            return list(args)

    class Plain(backend.Backend):
        name = "plain"

        def compile(self, program, options):
            return Noting(program)

    exe = ifrt.Client(Plain).compile(ifrt.Program.from_jax(abs, X))
    with ifrt.request("block") as block:
        exe.execute([X]).wait()
    exe.execute([X]).wait()
    assert seen[0] == block.request_id != seen[1]


def test_a_launch_has_the_deadline_and_the_priority_of_a_ticket(served):
    server, exe, records = served
    with serving.Queue(exe) as waiting:
        before = time.monotonic()
        ticket = waiting.submit([X], keyed("k"), timeout=600, priority=3)
        (request,) = server.step().requests
        ticket.result(PATIENCE)
    assert before + 600 <= request.deadline <= time.monotonic() + 600
    assert (request.priority, request.request_id) == (3, records()[-1].request_id)


def test_a_duration_is_a_measurement(served):
    server, exe, records = served
    exe(X)
    server.step(timing=backend.Timing.of_duration(500, ended_ns_ago=100, counters={"n": 1}))
    (record,) = records()
    assert (record.run_ns, record.estimated, record.counters) == (500, False, {"n": 1})


def test_a_timing_may_be_a_plain_tuple(served):
    server, exe, records = served
    exe(X)
    now = time.monotonic_ns()
    server.step(timing=(now, now + 5, None, ()))
    assert [(record.run_ns, record.estimated) for record in records()] == [(5, False)]


@pytest.mark.parametrize("skew", [-1028 * 10**9, 1028 * 10**9])
def test_the_times_of_another_clock_give_a_duration_and_are_marked(served, skew):
    server, exe, records = served
    began = time.time_ns()
    exe(X)
    start = time.monotonic_ns() + skew
    server.step(timing=backend.Timing(start, start + 500))
    (record,) = records()
    assert (record.run_ns, record.estimated) == (500, True)
    assert min(record.dispatch_ns, record.queue_ns) >= 0
    assert record.total_ns <= time.time_ns() - began + 10**6


def test_closing_waits_for_launches_that_finish_out_of_order():
    client = ifrt.Client(Server)
    exe = client.compile(ifrt.Program.from_jax(abs, X))
    first, _ = exe.execute([X]), exe.execute([X])
    earlier, later = (client.runtime.backend.commands.get()[0] for _ in range(2))
    later.finish()
    assert client.runtime.in_flight._watched.keys() == {earlier.id}
    earlier.finish()
    client.close()
    assert first.wait(0)


class PeerGoneError(ifrt.UnavailableError):
    def __init__(self, peer, attempts):
        super().__init__(f"{peer} is gone")
        self.attempts = attempts


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError


class OurUnprintableError(UnprintableError, ifrt.DeadlineExceededError):
    pass


@pytest.mark.parametrize(
    ("error", "kind", "outcome"),
    [
        (ifrt.DeadlineExceededError("late"), ifrt.DeadlineExceededError, "deadline"),
        (ifrt.CancelledError("stopped"), ifrt.CancelledError, "cancelled"),
        (ifrt.InvalidArgumentError("bad"), ifrt.InvalidArgumentError, "failed"),
        (PeerGoneError("a", attempts=3), PeerGoneError, "failed"),
        (TimeoutError("of a socket"), ifrt.ExecutionError, "failed"),
        (UnprintableError(), ifrt.ExecutionError, "failed"),
        (OurUnprintableError(), OurUnprintableError, "deadline"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_backends_error_keeps_its_class_and_gives_the_outcome(served, error, kind, outcome):
    server, exe, records = served
    result = exe.execute([X], keyed("k"))
    server.step(error)
    with pytest.raises(kind) as caught:
        result.wait(PATIENCE)
    assert type(caught.value) is kind and caught.value.__cause__ is error
    assert "profiling key 'k'" in caught.value.args[0]
    assert getattr(caught.value, "attempts", 3) == 3
    assert records()[0].outcome == extend.outcome_of(caught.value) == outcome


def test_two_servers_may_take_different_formats():
    class Either(Server):
        def __init__(self, formats):
            super().__init__()
            self.formats = formats

    program = ifrt.Program.from_jax(abs, X)
    ifrt.Client(Either, formats=("stablehlo",)).compile(program)
    with pytest.raises(ifrt.Error, match="stablehlo"):
        ifrt.Client(Either, formats=("onnx",)).compile(program)


def test_a_tracer_needs_only_the_members_that_it_has():
    class Bare:
        dropped = 2

        def stop(self):
            self.dropped += 1
            return {}

    class Tracing(Server):
        def start_trace(self):
            return Bare()

    with ifrt.Client(Tracing) as client:
        tracer = client.start_trace()
    assert (tracer.stop(), tracer.dropped, tracer.buffer_bytes) == ({}, 3, 0)
    assert not tracer.should_have_ops(1)
