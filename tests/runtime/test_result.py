import asyncio
import threading

import numpy as np
import pytest

import ifrt_py as ifrt
from gates import MATRIX, Callback, Gate, keyed


@pytest.fixture
def gate(client):
    return Gate(client)


def test_execute_returns_before_the_work_is_done_and_a_timeout_names_it(gate):
    result = gate.hold("slow")
    assert result.status is None
    assert "running" in repr(result)
    with pytest.raises(
        TimeoutError, match=r"gated \(profiling key 'slow'\) did not finish"
    ) as caught:
        result.wait(0.01)
    assert isinstance(caught.value, ifrt.DeadlineExceededError)
    gate.open("slow")
    assert result.wait(float("inf")) is result.outputs
    np.testing.assert_array_equal(result.outputs[0], MATRIX)


@pytest.mark.parametrize("timeout", ["1", float("nan")])
def test_a_bad_timeout_is_refused(gate, timeout):
    with pytest.raises(ifrt.InvalidArgumentError, match="timeout"):
        gate.exe.execute([MATRIX]).wait(timeout)


def test_status_ends_with_the_execution_and_cannot_be_cancelled(gate):
    result = gate.hold("k", fill_status=True)
    assert not result.status.done()
    assert not result.status.cancel()
    gate.open("k")
    assert result.status.result(60) is None


def test_await_leaves_the_loop_free_and_survives_cancellation(gate):
    async def main():
        result = gate.hold("k")
        first, second = asyncio.ensure_future(result), asyncio.ensure_future(result)
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.sleep(0)
        gate.open("k")
        return await second

    np.testing.assert_array_equal(asyncio.run(main())[0], MATRIX)


def test_an_error_reaches_its_own_wait_await_and_status_and_no_other(gate):
    failing = gate.hold("bad", fill_status=True, fail=True)
    behind = gate.exe.execute([MATRIX], keyed("good"))
    gate.open("bad")

    async def awaited():
        await failing

    for finish in (failing.wait, failing.status.result, lambda: asyncio.run(awaited())):
        with pytest.raises(
            ifrt.ExecutionError, match=r"(?s)gated \(profiling key 'bad'\).*asked to fail"
        ):
            finish()
    np.testing.assert_array_equal(behind.wait()[0], MATRIX)


def test_an_error_that_xla_raises_at_dispatch_goes_the_same_way(client):
    import ifrt_xla

    def fragile(x):
        return ifrt_xla.host_callback(lambda options, value: value * options["factor"], x, x)

    exe = client.compile(ifrt.Program.from_jax(fragile, np.float32(1)))
    result = exe.execute([1.0], ifrt.ExecuteOptions(fill_status=True))
    assert isinstance(result.status.exception(60), ifrt.ExecutionError)
    with pytest.raises(ifrt.ExecutionError, match="KeyError"):
        result.wait()
    with ifrt.custom_options({"factor": 3}):
        assert exe(1.0) == 3


def test_the_output_of_a_failed_execution_fails_the_next(client, gate):
    negate = client.compile(ifrt.Program.from_jax(lambda x: -x, MATRIX))
    failing = gate.hold("bad", fail=True)
    dependent = negate.execute(failing.outputs, keyed("next"))
    gate.open("bad")
    with pytest.raises(ifrt.ExecutionError, match="'next'"):
        dependent.wait()


def test_wait_works_after_the_outputs_were_donated(client):
    step = client.compile(ifrt.Program.from_jax(lambda x: x @ x, MATRIX, donate_argnums=0))
    first = step.execute([MATRIX])
    second = step.execute(first.outputs)
    assert first.wait()[0].is_deleted()
    np.testing.assert_array_equal(second.wait()[0], MATRIX)


def test_running_out_of_memory_is_its_own_error(client):
    import jax.numpy as jnp

    exe = client.compile(
        ifrt.Program.from_jax(lambda x: jnp.full((2**23, 2**23), x), np.float32(1))
    )
    with pytest.raises(ifrt.ResourceExhaustedError):
        exe.execute([1.0]).wait()


def test_a_plain_call_starts_no_thread(client):
    exe = client.compile(ifrt.Program.from_jax(abs, MATRIX))
    before = set(threading.enumerate())
    for _ in range(20):
        exe.execute([MATRIX], keyed("k")).wait()
    assert set(threading.enumerate()) <= before


def test_a_failure_at_dispatch_fails_the_next_execution_in_the_same_way(client):
    gate = Callback(client)
    step = client.compile(ifrt.Program.from_jax(lambda x: -x, MATRIX, donate_argnums=0))
    for kept in ([0], []):
        failed = gate.exe.execute([MATRIX], keyed("bad", fail=True))
        options = ifrt.ExecuteOptions(0, kept, custom_options={"profiling_key": "next"})
        with pytest.raises(ifrt.ExecutionError, match=r"'next'.*asked to fail by bad"):
            step.execute(failed.outputs, options).wait()


def test_an_interruption_on_the_way_to_the_backend_leaves_nothing_to_wait_for(
    client, gate, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(type(gate.exe._dispatcher), "_run", interrupt)
    records = []
    with client.observe(records.extend) as subscription:
        with pytest.raises(KeyboardInterrupt):
            gate.exe.execute([MATRIX])
        subscription.flush()
    assert ["KeyboardInterrupt" in record.error for record in records] == [True]


def test_an_executable_under_a_transformation_is_explained(gate):
    import jax

    with pytest.raises(ifrt.InvalidArgumentError, match="cannot run under jax"):
        jax.jit(lambda x: gate.exe(x))(MATRIX)


async def _awaited(result):
    return await result


@pytest.mark.parametrize("by", ["delete", "jit"])
@pytest.mark.parametrize(
    "ask",
    [
        lambda result: result.wait(),
        lambda result: result.wait(60),
        lambda result: asyncio.run(_awaited(result)),
        lambda result: repr(result) and result.wait(),
    ],
    ids=["wait", "timeout", "await", "repr"],
)
def test_a_result_can_be_asked_in_any_way_after_its_output_is_gone(client, ask, by):
    import jax

    result = client.compile(ifrt.Program.from_jax(abs, MATRIX)).execute([MATRIX])
    (output,) = result.outputs
    output.delete() if by == "delete" else jax.jit(abs, donate_argnums=0)(output)
    assert ask(result)[0].is_deleted()
