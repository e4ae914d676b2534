"""Programs from JAX functions and `jax.export` artifacts, and `ifrt.jit`."""
