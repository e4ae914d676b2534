"""Chooses the timer for a jaxlib client, and finds XLA's compute streams for CUDA's."""

import functools
import os
from typing import Any

import jax
from jax.extend.mlir import ir

from ifrt_py import UnavailableError
from ifrt_py.extend.cuda_driver import Driver
from ifrt_py.extend.cuda_timer import CudaTimer
from ifrt_py.extend.helpers import once
from ifrt_xla import jaxlib_api, native, probes, run_id
from ifrt_xla.timing.timer import ProbeTimer, Timer

_STREAM_FINDER = f"""
func.func @main() -> tensor<i32> {{
  %0 = stablehlo.custom_call @{probes.PREFIX}stream() {{
    has_side_effect = true, api_version = 4 : i32, backend_config = {{}}
  }} : () -> tensor<i32>
  return %0 : tensor<i32>
}}"""


def timer_of(client: Any) -> Timer | None:
    """None where times are estimates."""
    platform = jaxlib_api.raw_platform(client)
    if platform == "cpu":
        return ProbeTimer() if native.has_probes() else None
    # With that variable, a launch returns before its kernels are in the stream.
    launches_later = os.environ.get("PJRT_GPU_ENABLE_ASYNC_DISPATCH", "0").lower() not in (
        "",
        "0",
        "false",
    )
    return _cuda_timer() if platform == "cuda" and not launches_later else None


def stream_finder() -> Any:
    """A module that notes the stream that it runs on."""
    _register_stream_finder()
    return ir.Module.parse(_STREAM_FINDER, jaxlib_api.new_ir_context())


@once
def _cuda_timer() -> CudaTimer:
    """One for all clients, as they share the streams."""
    return CudaTimer(functools.cache(Driver), _stream_of)


@once
def _register_stream_finder() -> None:
    if (extension := native.extension()) is None:
        raise UnavailableError("ifrt-py was installed without its C++ extension")
    jax.ffi.register_ffi_target(f"{probes.PREFIX}stream", extension.stream_finder(), "CUDA")


def _stream_of(device: Any) -> int:
    options = jaxlib_api.compile_options(device.client, [device], {})
    loaded = jaxlib_api.compile_and_load(device.client, stream_finder(), [device], options, [])
    number = run_id.of_untracked_launch()
    loaded.execute_sharded([], True, number).consume_token().block_until_ready()
    if not (stream := native.extension().take_stream()):
        raise UnavailableError(f"XLA gave no stream for {device}")
    return int(stream)
