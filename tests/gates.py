"""Programs that a test can hold, release and fail, by events and never by time."""

import ctypes
import functools
import os
import subprocess
import tempfile
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_py as ifrt
import ifrt_xla
from ifrt_xla import run_id

MATRIX = np.eye(32, dtype=np.float32)
PATIENCE = 30

_launched = {}  # by run id: the gate, and the execution's options


def keyed(key, **more):
    return ifrt.ExecuteOptions(custom_options={ifrt.PROFILING_KEY: key, **more})


def backend_executable(exe):
    return exe._dispatcher.executable


class Callback:
    """An executable of x @ x with a host callback, which fails if its option "fail" is set."""

    def __init__(self, client):
        self.seen = []

        def gated(x):
            return ifrt_xla.host_callback(self._inside, x, jnp.matmul(x, x))

        self.exe = client.compile(ifrt.Program.from_jax(gated, MATRIX))

    def _inside(self, options, value):
        self.seen.append(options)
        if options.get("fail"):
            raise RuntimeError(f"asked to fail by {options.get(ifrt.PROFILING_KEY)}")
        return value


class Gate:
    """The same with a kernel, which `hold` can stop. XLA may run a callback inside the call."""

    def __init__(self, client):
        if client.devices[0].platform != "cpu":
            pytest.skip("only a CPU can be held; tools/gpu-check has a GPU wait behind a long run")
        self.seen = []
        self._held = {}
        self._messages = []
        _register_kernel()

        def gated(x):
            call = jax.ffi.ffi_call("gate", x, has_side_effect=True, input_output_aliases={0: 0})
            return call(jnp.matmul(x, x))

        self.exe = client.compile(ifrt.Program.from_jax(gated, MATRIX))
        executable = backend_executable(self.exe)
        run = type(executable).launch

        def noted(executable, args, launch):
            _launched[run_id.of_launch(launch.id)] = self, launch.custom_options
            return run(executable, args, launch)

        executable.__class__ = type("Noted", (type(executable),), {"launch": noted})

    def hold(self, key, *, stream=0, fill_status=False, **more):
        """Launches an execution, and returns once it is running and held."""
        options = ifrt.ExecuteOptions(
            execution_stream_id=stream,
            fill_status=fill_status,
            custom_options={ifrt.PROFILING_KEY: key, **more},
        )
        self._held[key] = entered, _ = threading.Event(), threading.Event()
        result = self.exe.execute([MATRIX], options)
        assert entered.wait(PATIENCE)
        return result

    def open(self, key):
        self._held[key][1].set()

    def _inside(self, options):
        """The address of an error's message, or None."""
        key, message = options.get(ifrt.PROFILING_KEY), None
        self.seen.append(options)
        if options.get("fail"):
            message = f"asked to fail by {key}"
        if key in self._held:
            entered, opened = self._held[key]
            entered.set()
            if not opened.wait(PATIENCE):
                message = "the test never opened the gate"
        if message is not None:
            self._messages.append(text := ctypes.create_string_buffer(message.encode()))
            return ctypes.addressof(text)
        return None


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)
def _ask(number):
    gate, options = _launched.pop(number)
    return gate._inside(options)


@functools.cache
def _register_kernel():
    with tempfile.TemporaryDirectory() as folder:
        command = [
            os.environ.get("CXX", "c++"),
            "-shared",
            "-fPIC",
            "-isystem",
            jax.ffi.include_dir(),
        ]
        source, built = Path(__file__).with_name("gate.cc"), Path(folder) / "gate.so"
        # A sanitizer that is preloaded for Python has no business in the compiler.
        subprocess.run(
            [*command, source, "-o", built], check=True, env=os.environ | {"LD_PRELOAD": ""}
        )
        library = ctypes.CDLL(built)
    ctypes.c_void_p.in_dll(library, "ask").value = ctypes.cast(_ask, ctypes.c_void_p).value
    jax.ffi.register_ffi_target("gate", jax.ffi.pycapsule(library.gate), platform="cpu")
