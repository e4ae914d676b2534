"""For a backend that runs JAX's own code: why it compiled, its sources and its options."""

from ifrt_py.frontends.jax import recompiles
from ifrt_py.frontends.jax.execution_options import thread_options
from ifrt_py.frontends.stablehlo import source_paths

__all__ = ["recompiles", "source_paths", "thread_options"]
