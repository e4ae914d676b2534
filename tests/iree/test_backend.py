import pickle
import threading
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_py as ifrt
from own_backends import options_set

X = np.arange(6, dtype=np.float32).reshape(2, 3)
DOUBLE = ifrt.Program.from_jax(lambda x: x + x, X)


def test_arrays_stay_on_the_device_between_calls(iree):
    executable, x = iree.compile(DOUBLE), iree.put(X)
    with mock.patch.object(iree._backend, "_memory", None):  # Any transfer would fail.
        for _ in range(3):
            (x,) = executable.execute([x]).wait()
    np.testing.assert_array_equal(x, X * 8)


def test_a_saved_executable_loads_in_a_process_that_cannot_compile(iree, tmp_path, python):
    iree.compile(DOUBLE).save(tmp_path / "double.ifrt")
    said = python("""
        import iree.compiler, numpy as np, ifrt_py as ifrt
        iree.compiler.compile_str = None
        double = ifrt.get_client("iree").load("double.ifrt", strict=True)
        print(np.asarray(double(np.ones((2, 3), np.float32))).sum())
    """)
    assert said == "12.0\n"


def test_records_and_traces_are_by_key(iree):
    executable, records = iree.compile(DOUBLE), []
    with iree.observe(records.extend) as subscription:
        tracer = iree.start_trace()
        for key in ("a", "b"):
            executable.execute([X], ifrt.ExecuteOptions(custom_options={"profiling_key": key}))
        subscription.flush()
    ops = tracer.stop()
    assert [(r.key, r.run_ns > 0, r.estimated) for r in records] == [(k, True, False) for k in "ab"]
    assert [[op.name for op in ops[record.execution_id]] for record in records] == [["main"]] * 2


def test_only_a_tiny_program_runs_on_the_callers_thread(iree):
    def thread_of(program, x):
        executable, threads = iree.compile(program), []
        tracer = iree.start_trace()
        tracer.add = lambda *op: threads.append(threading.current_thread())
        executable.execute([x]).wait()
        tracer.stop()
        return threads[0]

    large = np.ones((100, 100), np.float32)
    assert thread_of(DOUBLE, X) is threading.current_thread()
    assert thread_of(ifrt.Program.from_jax(jnp.abs, large), large) is not threading.current_thread()


@pytest.mark.long
@pytest.mark.parametrize(
    "option", [{"target_cpu": "generic"}, {"optimization_level": 3}, {"data_tiling": True}]
)
def test_a_compile_option_changes_the_code_and_not_the_result(iree, option):
    x = np.arange(64 * 64, dtype=np.float32).reshape(64, 64) % 7
    program = ifrt.Program.from_jax(lambda x: (x @ x + 1).sum(1), x)
    plain = iree.compile(program)
    with options_set("iree", **option):
        changed = iree.compile(program)
    np.testing.assert_array_equal(changed(x), (x @ x + 1).sum(1))
    assert len({exe._dispatcher.executable.serialize() for exe in (plain, changed)}) == 2


def test_a_flag_that_the_compiler_lacks_is_one_line(iree):
    with pytest.raises(ifrt.CompileError, match=r"\A[^\n]*no-such-flag[^\n]*\Z"):
        iree.compile(DOUBLE, ifrt.CompileOptions(compiler_options={"no-such-flag": 1}))


def test_an_unknown_processor_is_not_called_a_crash(iree):
    with (
        options_set("iree", target_cpu="z80"),
        pytest.raises(ifrt.CompileError, match="Unknown CPU"),
    ):
        iree.compile(DOUBLE)


def test_a_compiler_and_a_runtime_of_different_versions_are_named(iree):
    versions = {"iree-base-compiler": "9.1", "iree-base-runtime": "3.1"}
    with (
        mock.patch("iree.compiler.compile_str", return_value=bytes(64)),
        mock.patch("importlib.metadata.version", versions.get),
        pytest.raises(ifrt.CompileError, match=r"runtime 3\.1 cannot load .* compiler 9\.1"),
    ):
        iree.compile(DOUBLE)


def test_running_out_of_memory_is_resource_exhausted_and_harms_no_later_call(iree):
    huge = ifrt.Program.from_jax(lambda x: jnp.broadcast_to(x[0, 0], (2**24, 2**24)), X)
    with pytest.raises(ifrt.ResourceExhaustedError):
        iree.compile(huge).execute([X]).wait()
    np.testing.assert_array_equal(iree.compile(DOUBLE)(X), X * 2)


def test_after_a_fork_the_pool_of_threads_is_refused_and_one_thread_works(iree, tmp_path, python):
    iree.compile(DOUBLE).save(tmp_path / "double.ifrt")
    said = python("""
        import os, signal, numpy as np, ifrt_py as ifrt
        ifrt.get_client("iree").close()
        if child := os.fork():
            raise SystemExit(os.waitpid(child, 0)[1] != 0)
        signal.alarm(100)
        for driver in ("local-task", "local-sync"):
            ifrt.set_options("iree", {"driver": driver})
            try:
                double = ifrt.get_client("iree").load("double.ifrt")
                print(np.asarray(double(np.ones((2, 3), np.float32))).sum(), flush=True)
            except ifrt.FailedPreconditionError as error:
                print(error, flush=True)
        os._exit(0)
    """)
    refusal, total = said.splitlines()
    assert "do not survive a fork" in refusal
    assert total == "12.0"


@pytest.mark.parametrize("dtype", [np.complex128, jnp.bfloat16, np.bool_])
def test_an_array_that_was_pickled_goes_to_the_device(iree, dtype):
    array = pickle.loads(pickle.dumps(X.astype(dtype)))
    np.testing.assert_array_equal(iree.put(array), array)


def test_a_dtype_that_it_lacks_is_refused_by_name(iree):
    with pytest.raises(ifrt.UnimplementedError, match="int4"):
        iree.put(np.zeros(2, jnp.int4))


def test_without_the_extra_it_says_how_to_install_it_and_still_has_options(python):
    said = python("""
        import sys
        sys.modules["iree"] = None
        import ifrt_py as ifrt
        print(ifrt.get_options("iree", ["driver"]))
        print(*(status.reason for status in ifrt.list_backends() if status.name == "iree"))
    """)
    assert "local-task" in said
    assert 'pip install ".[iree]"' in said
