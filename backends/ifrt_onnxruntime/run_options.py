"""An `OrtRunOptions`: what ONNX Runtime is told about one execution."""

import json

from ifrt_onnxruntime.c_api import FATAL, api, call_with_out_param
from ifrt_py import PROFILING_KEY
from ifrt_py.backend import Launch

# ONNX Runtime acts on keys of its own, and a custom option must not change what a call means.
PREFIX = "ifrt."

_LONGEST_KEY, _LONGEST_VALUE = 1024, 8192
_ENCODING = ("utf-8", "backslashreplace")


def entries(launch: Launch) -> tuple[list[tuple[bytes, bytes]], bytes]:
    """A config entry for each custom option that fits in one, and the run's tag: its key."""
    found, tag = [], b""
    for name, value in launch.custom_options.items():
        text = str(value) if type(value) is str or type(value) is int else json.dumps(value)
        key, data = (PREFIX + name).encode(*_ENCODING), text.encode(*_ENCODING)
        if len(key) > _LONGEST_KEY or len(data) > _LONGEST_VALUE or 0 in key or 0 in data:
            launch.report("dropped_run_options", 1)
            continue
        found.append((key, data))
        tag = data if name == PROFILING_KEY else tag
    return found, tag


class RunOptions:
    """Those of a run that can be stopped or profiled. cpp/plain_run.cc makes those of others."""

    handle = 0

    def __init__(self, launch: Launch) -> None:
        self._api = ort = api()
        self.handle = handle = call_with_out_param(ort.CreateRunOptions)
        config, tag = entries(launch)
        for key, value in config:
            ort.AddRunConfigEntry(handle, key, value)
        ort.RunOptionsSetRunTag(handle, tag)
        ort.RunOptionsSetRunLogSeverityLevel(handle, FATAL)

    def terminate(self) -> None:
        """Stops the run before its next op."""
        self._api.RunOptionsSetTerminate(self.handle)

    def __del__(self) -> None:
        self._api.ReleaseRunOptions(self.handle)
