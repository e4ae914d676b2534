"""The optional C++ extension: probes, packed kernels, the table of options, and the shortcut."""

import ctypes
from pathlib import Path
from typing import Any

import jax

from ifrt_py.extend.helpers import native, once

PACKED_PREFIX, STORE, ZEROS = "ifrt_packed_", "ifrt_packed_store", "ifrt_zeros"


def include_dir() -> str:
    """The folder of `ifrt_xla/options.h`, with which an FFI kernel reads custom options."""
    return str(Path(__file__).parent / "include")


def has_probes() -> bool:
    """Whether the extension is built, so that CPU times are measured and kernels see options."""
    return extension() is not None


@once
def extension() -> Any:
    """The extension with its probes and kernels registered, or None."""
    if (module := native.extension("ifrt_xla")) is not None:
        # Users' kernels look up the table's entry point by name.
        ctypes.CDLL(module.__file__, mode=ctypes.RTLD_GLOBAL)
        for name, handler in (module.probe_handlers() | module.state_handlers()).items():
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
        for instructions, handlers in module.packed_handlers().items():
            for kernel, handler in handlers.items():
                name = f"{PACKED_PREFIX}{kernel}_{instructions}"
                jax.ffi.register_ffi_target(name, handler, platform="cpu")
    return module
