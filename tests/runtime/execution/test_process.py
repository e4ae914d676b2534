"""What takes a process of its own: imports, signals, forks and exits."""

import textwrap

import pytest

SLOW = """
import os, signal, sys, threading
import jax, jax.numpy as jnp, numpy as np
import ifrt_py as ifrt
from gates import MATRIX, Gate, keyed

client = ifrt.get_client()
x = np.ones((256, 256), np.float32)
def spin(x, rounds):
    return jax.lax.fori_loop(0, rounds, lambda _, v: jnp.tanh(v @ v), x)
slow = client.compile(ifrt.Program.from_jax(spin, x, 1))
"""


def script(body):
    return SLOW + textwrap.dedent(body)


def test_importing_the_runtime_imports_no_backend_jax_or_pytest(python):
    loaded = python("import sys, ifrt_py, ifrt_profiling; print(*sys.modules)", fresh=True).split()
    unwanted = {"jax", "jaxlib", "pytest", "ifrt_xla", "ifrt_reference", "ifrt_iree"}
    assert not unwanted & set(loaded)


def test_no_setting_of_jax_is_changed(python):
    code = """
        import jax, numpy as np, ifrt_profiling, ifrt_py as ifrt
        before = dict(jax.config.values)
        client, wide = ifrt.get_client("cpu", device_count=4), np.ones(2)
        with ifrt_profiling.trace(client):
            client.compile(ifrt.Program.from_jax(abs, wide))(wide)
        print(jax.config.values == before, jax.device_count("cpu"), jax.numpy.asarray(wide).dtype)
    """
    assert python(code) == "True 1 float32\n"


@pytest.mark.parametrize(
    "launch", ["slow.execute([x, 10**9])", "Gate(client).hold('k')"], ids=["compute", "kernel"]
)
def test_ctrl_c_interrupts_wait(python, launch):
    body = f"""
        result = {launch}
        def interrupt_the_wait():
            while True:
                frame = sys._current_frames()[threading.main_thread().ident]
                if frame.f_code.co_name in ("_wait_here", "wait"):
                    return os.kill(os.getpid(), signal.SIGINT)
        try:
            threading.Thread(target=interrupt_the_wait).start()
            result.wait()
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        os._exit(0)
    """
    assert python(script(body), timeout=45) == "interrupted\n"


def test_exit_with_work_in_flight_is_clean_and_finishes_it(python):
    body = """
        def announce(x):
            jax.debug.print("finished {}", spin(x, 300)[0, 0])
        def serve():
            try:
                while True:
                    slow.execute([x, 20]).wait()
            except ifrt.FailedPreconditionError:
                pass
        threading.Thread(target=serve, daemon=True).start()
        slow.execute([x, 300], ifrt.ExecuteOptions(fill_status=True))
        ifrt.get_client().compile(ifrt.Program.from_jax(announce, x)).execute([x])
    """
    assert python(script(body)) == "finished 1.0\n"


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_work_finishes_where_no_thread_can_be_started(python, name):
    body = f"""
        other = ifrt.get_client("{name}")
        exe = other.compile(slow.program)
        def refuse(thread):
            raise RuntimeError("can't create new thread at interpreter shutdown")
        threading.Thread.start = refuse
        result = exe.execute([x, 100], ifrt.ExecuteOptions(fill_status=True))
        other.close()
        print(result.status.done(), np.asarray(result.outputs[0])[0, 0])
    """
    assert python(script(body)) == "True 1.0\n"


def test_exit_is_clean_while_daemon_threads_make_options(python):
    code = """
        import threading, ifrt_py as ifrt
        ifrt.get_client("reference")
        busy = threading.Barrier(5)
        def make():
            busy.wait()
            while True:
                ifrt.ExecuteOptions(launch_id=3, custom_options={"list": [1, 2, 3]})
        for _ in range(4):
            threading.Thread(target=make, daemon=True).start()
        busy.wait()
        print("leaving")
    """
    assert python(code) == "leaving\n"


def test_a_forked_child_is_refused_with_the_remedy_and_the_parent_goes_on(python):
    body = """
        held = slow.execute([x, 500])
        if (child := os.fork()) == 0:
            uses = [lambda: slow.execute([x, 1]), lambda: client.put(x), held.wait, ifrt.get_client]
            for use in uses:
                try:
                    use()
                except ifrt.FailedPreconditionError as error:
                    print("spawn" in str(error), flush=True)
            client.close()
            os._exit(0)
        os.waitpid(child, 0)
        print(held.wait()[0][0, 0])
    """
    assert python(script(body)).split() == ["True"] * 4 + ["1.0"]
