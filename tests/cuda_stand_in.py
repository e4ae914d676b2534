"""GPUs that a test scripts, behind a stand-in for NVIDIA's driver."""

import ctypes
import os
import subprocess
import time
from pathlib import Path

from ifrt_py.extend import cuda_driver
from ifrt_py.extend import cuda_timer as cuda


def build(tmp_path_factory):
    built, source = (
        tmp_path_factory.mktemp("cuda") / "libcuda.so",
        Path(__file__).with_suffix(".cc"),
    )
    command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", source, "-o", built]
    subprocess.run(command, check=True, env=os.environ | {"LD_PRELOAD": ""})
    return str(built)


class Gpus:
    """Devices with one stream each, and a host's clock that moves with theirs."""

    def __init__(self, library):
        self.script, self.streams, self.now = ctypes.CDLL(library), {}, time.monotonic_ns()
        self.script.new_stream.restype = ctypes.c_void_p
        self.script.fail(b"")
        self.timer = cuda.CudaTimer(lambda: cuda_driver.Driver(library), self._stream_of)

    def _stream_of(self, device):
        self.streams[device] = self.script.new_stream(len(self.streams) + 1)
        return self.streams[device]

    def enqueue(self, device, ns):
        self.script.enqueue(ctypes.c_void_p(self.streams[device]), ctypes.c_int64(ns))

    def advance(self, ns):
        self.now += ns
        self.script.advance(ctypes.c_int64(ns))

    def launch(self, **work):
        if (stopwatch := self.timer.start(list(work), None, 1)) is not None:
            for device, ns in work.items():
                self.enqueue(device, ns)
            stopwatch.stop()
        return stopwatch
