"""Makes a large array of zeros on its device, such as an engine's state, with no copy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ifrt_py import Program
from ifrt_xla import native

LEAST_BYTES = 2**24  # below this, a copy is quicker than the compile
MAX_PROGRAMS = 16


def is_broadcast_zero(value: Any) -> bool:
    """Whether it is as `numpy.broadcast_to` gives one, and large."""
    if type(value) is not np.ndarray or value.nbytes < LEAST_BYTES:
        return False
    steps = (step for step, size in zip(value.strides, value.shape, strict=True) if size > 1)
    if any(steps) or not (value.dtype.kind in "biuf" or value.dtype == jnp.bfloat16):
        return False
    return not any(value.flat[0].tobytes())


def program(shape: tuple[int, ...], dtype: np.dtype[Any], platform: str) -> Program:
    """On a CPU, the pages of its result take no memory until they are written."""

    def zeros() -> Any:
        if platform == "cpu" and native.extension() is not None:
            return jax.ffi.ffi_call(native.ZEROS, jax.ShapeDtypeStruct(shape, dtype))()
        return jnp.zeros(shape, dtype)

    with jax.enable_x64(True):
        return Program.from_jax(zeros)
