"""A tiny executable runs on its caller's thread, and all the rules still hold."""

import threading

import numpy as np
import pytest

import ifrt_py as ifrt
from ifrt_py import backend

X = np.ones(3, np.float32)
PROGRAM = ifrt.Program.from_jax(lambda x, y: x + y, X, X)


def add(args):
    return [args[0] + args[1]]


@pytest.fixture
def load():
    class Function(backend.Executable):
        def run(self, args, launch):
            return self.function(args)

    class Functions(backend.Backend):
        name = "functions"

        def compile(self, program, options):
            executable = Function(program)
            executable.function, executable.inline = pending.pop()
            return executable

    def load(function, *, inline=True):
        pending.append((function, inline))
        return client.compile(PROGRAM)

    pending = []
    with ifrt.Client(Functions) as client:
        load.client = client
        yield load


def test_it_is_done_when_the_call_returns_and_has_a_record(load):
    records = []
    with load.client.observe(records.extend) as subscription:
        options = ifrt.ExecuteOptions(custom_options={"profiling_key": "k"})
        (total,) = load(add).bind(X).execute([X], options).outputs
        assert total.is_ready()
        subscription.flush()
    assert np.asarray(total).tolist() == [2, 2, 2]
    assert not np.asarray(total).flags.writeable
    assert [(record.key, record.run_ns > 0) for record in records] == [("k", True)]


@pytest.mark.parametrize("stream", [0, 1])
def test_it_waits_for_its_stream_and_for_its_inputs(load, stream):
    go = threading.Event()
    slow = load(lambda args: go.wait(60) and add(args), inline=False)
    (ahead,) = slow.execute([X, X], ifrt.ExecuteOptions(execution_stream_id=stream)).outputs
    result = load(add).execute([ahead if stream else X + X, X])
    was_ready = result.outputs[0].is_ready()
    go.set()
    assert not was_ready
    assert np.asarray(result.wait()[0]).tolist() == [3, 3, 3]


def test_bad_arguments_are_still_refused(load):
    deleted = load.client.put(X)
    deleted.delete()
    for args in ([X], [X, X, X], [X, X[1:]], [X, X.view(np.int32)], [X, deleted], np.stack([X, X])):
        with pytest.raises(ifrt.InvalidArgumentError):
            load(add).execute(args)


@pytest.mark.parametrize("outputs", [[], [X, X], [X[1:]], [X.astype(np.float64)], X[None]])
def test_wrong_outputs_are_still_blamed_on_the_backend(load, outputs):
    with pytest.raises(ifrt.ExecutionError, match="backend 'functions' returned"):
        load(lambda args: outputs).execute([X, X]).wait()
