"""The backends by name: what differs between platforms is only how to reach them."""

from collections.abc import Mapping
from typing import Any

from ifrt_py import UnavailableError, backend
from ifrt_py.extend.helpers import checks
from ifrt_xla import jaxlib_api
from ifrt_xla.backend import XlaBackend

MAX_CPU_DEVICES = 1024

_NVIDIA = 'pip install ".[cuda13]" (or ".[cuda12]") in a checkout, or pip install "jax[cuda13]"'
_AMD = 'pip install "jax[rocm7-local]"'
_INSTALL = {
    "gpu": f"for NVIDIA: {_NVIDIA}; for AMD: {_AMD}",
    "cuda": _NVIDIA,
    "rocm": _AMD,
    "tpu": 'pip install "jax[tpu]"',
}


class CpuBackend(XlaBackend):
    """XLA on the host's processor.

    Args:
        device_count: Makes a private client with this many devices. By default it is JAX's own.
    """

    name = "cpu"
    options = (
        *XlaBackend.options,
        backend.Option(
            "fast_math",
            bool,
            default=False,
            help="Let the compiler reorder floating-point arithmetic. NaN and infinity are kept.",
            applies_to="compile",
        ),
        backend.Option(
            "device_count",
            int,
            default=0,
            help="How many devices a new client has; 0 takes JAX's own.",
            applies_to="client",
            minimum=0,
            maximum=MAX_CPU_DEVICES,
        ),
    )

    def __init__(self, device_count: int | None = None) -> None:
        if device_count is not None:
            device_count = checks.integer("device_count", device_count, 1, MAX_CPU_DEVICES)
        self._device_count = device_count or self.option("device_count")
        super().__init__()

    def connect(self) -> Any:
        if self._device_count:
            return jaxlib_api.private_cpu_client(self._device_count)
        return super().connect()

    def compiler_options(self) -> dict[str, Any]:
        if not self.option("fast_math"):
            return {}
        honoured = ("nans", "infs", "functions")
        return {"xla_cpu_enable_fast_math": True} | {
            f"xla_cpu_fast_math_honor_{name}": True for name in honoured
        }

    def target(self) -> Mapping[str, str]:
        return {**super().target(), "processor": backend.host_processor()}


class PluginBackend(XlaBackend):
    """XLA on a platform that a PJRT plugin provides."""

    def connect(self) -> Any:
        try:
            return super().connect()
        except RuntimeError as error:
            names = ("cuda", "rocm") if self.name == "gpu" else (self.name,)
            failures = [why for name, why in jaxlib_api.startup_errors().items() if name in names]
            if failures:
                cause = "; ".join(failures)
            elif not set(names) & set(jaxlib_api.plugin_platforms()):
                cause = "JAX has no plugin for it, or logged why the plugin did not start"
            else:
                cause = str(error)
            remedy = _INSTALL.get(self.name, "see the plugin's documentation")
            raise UnavailableError(
                f"no {self.name} device: {cause.rstrip('.')}. To use one: {remedy}"
            ) from error


class GpuBackend(PluginBackend):
    """XLA on NVIDIA or AMD GPUs."""

    name = "gpu"


def plugin_backends() -> list[type[backend.Backend]]:
    """A backend for each other platform that JAX knows of."""
    names = {"cuda", "rocm", *jaxlib_api.plugin_platforms()} - {"cpu", "gpu"}
    return [type(f"{name.title()}Backend", (PluginBackend,), {"name": name}) for name in names]
