"""For a backend that runs JAX's own code: why a call compiled, and the names of source files."""

from ifrt_py.frontends.jax import recompiles
from ifrt_py.frontends.stablehlo import source_paths

__all__ = ["recompiles", "source_paths"]
