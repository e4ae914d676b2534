"""Our options and IFRT's own, which jax 0.12.2 lets Python set, are one and the same."""

import asyncio
import concurrent.futures
import math
from pathlib import Path

import jax
import numpy as np
import pytest

import ifrt_profiling
import ifrt_py as ifrt
import ifrt_xla
from examples import kernel
from gates import PATIENCE
from ifrt_py import serving

pytestmark = pytest.mark.skipif(
    not hasattr(jax, "execution_options"), reason="needs jax 0.12.2; run make matrix"
)

ZERO = np.zeros(1, np.float32)


def read(x):
    return x + jax.ffi.ffi_call("level", jax.ShapeDtypeStruct((), np.float32))()


def level(value, **typed):
    return ifrt.ExecuteOptions(custom_options={"level": value}, **typed)


def scope(**options):
    return jax.execution_options(custom_options=options)


def seen(output):
    return np.asarray(output).item()


@pytest.fixture(scope="module")
def exe():
    kernel.register(Path(__file__).with_name("level.cc"), "level")
    with ifrt.get_client("cpu") as client:
        yield client.compile(ifrt.Program.from_jax(read, ZERO))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((7, 7), (True, 101), ("a\0é", 204), ([1, 2], 302), ([], 300)),
        *((0.1, np.float32(0.1)), (1e300, math.inf)),
    ],
)
def test_a_standard_kernel_gets_each_type_and_floats_as_32_bit(exe, value, expected):
    assert seen(exe(ZERO, options=level(value))) == expected


def test_every_way_to_launch_hands_them_over(exe):
    jitted = ifrt.jit(read)
    with serving.Queue(exe) as queue, ifrt.custom_options({"level": 7}):
        outputs = [
            exe(ZERO, options=ifrt.ExecuteOptions(execution_stream_id=3)),
            exe.execute_for([ifrt.Request(), ifrt.Request()], [ZERO]).wait()[0],
            queue.submit([ZERO]).result(PATIENCE)[0],
            *(jitted(ZERO), jitted(ZERO)),
        ]
        with ifrt_xla.instrument():
            plain = jax.jit(read)
            outputs += [plain(ZERO), plain(ZERO), read(ZERO)]
    assert list(map(seen, outputs)) == [7] * 8


def test_the_fast_path_hands_them_to_a_plugin_and_takes_them_back(monkeypatch):
    monkeypatch.setattr(ifrt_xla.code, "BUILT_IN_PLATFORMS", ())
    variable, during = ifrt_xla.jaxlib_api.thread_options(), []
    fields = ifrt_xla.jaxlib_api.for_native_code()

    def execute(*args):
        during.append(variable.value)
        if variable.value == {"level": "fail"}:
            raise RuntimeError
        return fields["execute"](*args)

    monkeypatch.setattr(
        ifrt_xla.jaxlib_api, "for_native_code", lambda: fields | {"execute": execute}
    )
    exe = ifrt.get_client("cpu").compile(ifrt.Program.from_jax(abs, ZERO))
    if exe._fast is None:
        pytest.skip("needs the C++ extension")
    for options in (level(7), None, level("fail")):
        exe.execute([ZERO], options)
        assert variable.value is None
    assert during == [{"level": 7}, None, {"level": "fail"}]


def test_plain_jax_after_ours_gets_only_its_own(exe):
    plain = jax.jit(read)
    exe(ZERO, options=level(7))
    assert seen(plain(ZERO)) == -1
    with scope(level=1):
        exe(ZERO, options=level(7))
        with scope(other=2), ifrt.custom_options({"level": 3}):
            assert seen(plain(ZERO)) == 1
    assert seen(plain(ZERO)) == -1


def test_the_innermost_scope_of_either_kind_wins_and_a_calls_own_options_over_both(exe):
    with scope(level=1):
        found = [exe(ZERO)]
        with ifrt.request("k", level=2):
            found.append(exe(ZERO))
            with scope(level=3):
                found += [exe(ZERO), exe(ZERO, options=level(4))]
            with scope(other=0):
                found.append(exe(ZERO))
    assert list(map(seen, [*found, exe(ZERO)])) == [1, 2, 3, 4, 2, -1]


def test_a_scope_of_jaxs_reaches_records_and_our_callbacks_with_floats_whole(client):
    def ours(x):
        return ifrt_xla.host_callback(lambda options, v: v + (options["level"] == 0.1), x, x)

    exe = client.compile(ifrt.Program.from_jax(ours, ZERO))
    with ifrt_profiling.Ledger(client) as ledger, scope(profiling_key="req-42", level=0.1):
        assert seen(exe(ZERO)) == 1
    assert ledger.records("req-42")[0].custom_options["level"] == 0.1


def test_a_scope_that_one_task_holds_open_reaches_no_other_task(exe):
    async def holder(entered, done):
        with scope(level=1, tenant="holder"):
            entered.set()
            await done.wait()
            return seen(exe(ZERO))

    async def neighbour(entered, done):
        await entered.wait()
        found = seen(exe(ZERO))
        with scope(level=2):
            options = ifrt.Request().custom_options
        done.set()
        return found, options

    async def both():
        events = asyncio.Event(), asyncio.Event()
        return await asyncio.gather(holder(*events), neighbour(*events))

    assert asyncio.run(both()) == [1, (-1, {"level": 2})]


def test_threads_keep_their_own(exe):
    def run(number):
        with scope(level=number):
            return [seen(exe(ZERO)) for _ in range(20)]

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(run, range(8))) == [[number] * 20 for number in range(8)]


def test_calls_inside_a_callback_get_nothing_of_the_execution_around_them(exe, client):
    plain, inside = jax.jit(read), []
    plain(ZERO)

    def callback(options, value):
        inside.extend([options["level"], seen(plain(ZERO)), seen(exe(ZERO))])
        return value

    outer = ifrt.Program.from_jax(lambda x: read(ifrt_xla.host_callback(callback, x, x)), ZERO)
    assert seen(client.compile(outer)(ZERO, options=level(7))) == 7
    assert inside == [7, -1, -1]


def test_a_batch_merges_no_members_that_a_standard_kernel_could_tell_apart(exe):
    client = ifrt.get_client("cpu")
    rows = serving.Padded(["batch"], np.float32)
    buckets = serving.Buckets(client, read, rows, sizes={"batch": [1, 8]}, unchecked=True)
    with serving.Queue(buckets, batching=serving.Batching(unchecked=True)) as queue:
        tickets = [queue.submit([ZERO], level(n % 3)) for n in range(24)]
        assert [seen(t.result(PATIENCE)[0]) for t in tickets] == [n % 3 for n in range(24)]


def test_an_option_past_our_limits_is_left_out_and_fails_no_program(exe, caplog):
    with scope(level=1, bulk="x" * 100_000):
        assert [seen(exe(ZERO)), seen(jax.jit(read)(ZERO))] == [1, 1]
    assert "'bulk'" in caplog.text


def test_a_scope_from_before_our_first_call_stays_jaxs_own_and_ends_cleanly(python):
    code = """
        import jax, ifrt_py as ifrt
        from ifrt_py.extend.jax import thread_options
        with jax.execution_options(custom_options={"early": 1}):
            ifrt.get_client("cpu")
            with jax.execution_options(custom_options={"late": 2}):
                print(*ifrt.Request().custom_options, "|", *thread_options().value)
        print(thread_options().value)
    """
    assert python(code).splitlines() == ["late | early late", "None"]
