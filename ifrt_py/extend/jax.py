"""For a backend built on JAX: the front ends' tools for its calls, modules and options."""

from ifrt_py.frontends.jax import recompiles
from ifrt_py.frontends.jax.execution_options import thread_options
from ifrt_py.frontends.stablehlo import inlining, source_paths

__all__ = ["inlining", "recompiles", "source_paths", "thread_options"]
