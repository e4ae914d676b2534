"""An XLA FFI kernel that reads a custom option and reports a counter."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import jax

import ifrt_xla


def register(source: Path, symbol: str) -> None:
    """Builds a C++ file, and registers its handler `symbol` for the CPU under that name."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / f"{symbol}.so"
        includes = [f"-I{ifrt_xla.include_dir()}", "-isystem", jax.ffi.include_dir()]
        command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O2", "-shared", "-fPIC", *includes]
        command += ["-DHAS_CUSTOM_OPTIONS"] * hasattr(jax, "execution_options")
        subprocess.run([*command, source, "-o", library, "-ldl"], check=True)
        handler = getattr(ctypes.CDLL(library), symbol)
    jax.ffi.register_ffi_target(symbol, jax.ffi.pycapsule(handler), platform="cpu")


def clip(x: jax.Array) -> jax.Array:
    """`x` within the custom option `clip.limit`, which is 1.0 by default."""
    clipped: jax.Array = jax.ffi.ffi_call("clip", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
    return clipped
