"""An `OrtSession`."""

import contextlib
import ctypes
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import attrs

from ifrt_onnxruntime import providers
from ifrt_onnxruntime.c_api import FATAL, api, call_with_out_param
from ifrt_py.extend.onnx import onnx_weights

OPTIMIZATION_LEVELS = {"disabled": 0, "basic": 1, "extended": 2, "all": 99}


@attrs.frozen
class Settings:
    """The backend's options."""

    threads: int = 1
    optimization_level: str = "disabled"
    providers: Sequence[str] = ("CPU",)


class Session:
    """A model that is ready to run. With `save_to`, its optimized form is written there.

    If `model` is from `without_weights`, then `whole` is the model that has them.
    """

    handle = 0

    def __init__(
        self,
        model: bytes,
        external_data: Mapping[str, bytes],
        settings: Settings,
        *,
        save_to: Path | None = None,
        whole: bytes | None = None,
    ) -> None:
        ort = api()
        self._release, self._process = ort.ReleaseSession, os.getpid()
        self._whole = whole  # the session may point into it
        with contextlib.ExitStack() as stack:
            options = call_with_out_param(ort.CreateSessionOptions)
            stack.callback(ort.ReleaseSessionOptions, options)
            _configure(options, settings)
            if save_to is not None:
                ort.SetOptimizedModelFilePath(options, bytes(save_to))
            if whole is not None:
                _lend(options, whole)
            if not external_data:
                self.handle = call_with_out_param(
                    ort.CreateSessionFromArray, ort.env, model, len(model), options
                )
                return
            # External data loads only by path. In a new folder, nothing else can be reached.
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            path = folder / f"{folder.name}.onnx"
            for name, data in {**external_data, path.name: model}.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
            self.handle = call_with_out_param(ort.CreateSession, ort.env, bytes(path), options)

    def run(
        self, options: int | None, inputs: Mapping[str, int], outputs: Sequence[str]
    ) -> list[int]:
        """From `OrtValue`s to new ones, which the caller releases."""
        values = (ctypes.c_void_p * len(inputs))(*inputs.values())
        results = (ctypes.c_void_p * len(outputs))()
        given = _names(list(inputs)), values, len(inputs)
        api().Run(self.handle, options, *given, _names(outputs), len(outputs), results)
        return list(results)

    def __del__(self, process: Callable[[], int] = os.getpid) -> None:
        # A forked child would wait for ever for the session's threads, which it does not have.
        if self.handle and process() == self._process:
            self._release(self.handle)


def _configure(options: int, settings: Settings) -> None:
    ort = api()
    ort.SetSessionLogSeverityLevel(options, FATAL)
    # After one request that is too large, the arena asks for as much again whenever it has to
    # grow, and so fails the requests of others. It also keeps what its largest request took.
    ort.DisableCpuMemArena(options)
    ort.SetIntraOpNumThreads(options, settings.threads)
    ort.SetSessionGraphOptimizationLevel(options, OPTIMIZATION_LEVELS[settings.optimization_level])
    providers.add(options, settings.providers)


def _lend(options: int, whole: bytes) -> None:
    file = (
        _names([onnx_weights.OWN_FILE]),
        (ctypes.c_char_p * 1)(whole),
        (ctypes.c_size_t * 1)(len(whole)),
    )
    api().AddExternalInitializersFromFilesInMemory(options, *file, 1)
    in_place = b"session.use_external_initializer_file_buffers_directly"
    api().AddSessionConfigEntry(options, in_place, b"1")


def _names(names: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(names))(*map(str.encode, names))
