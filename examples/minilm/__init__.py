"""sentence-transformers/all-MiniLM-L6-v2 in plain JAX."""

from examples.minilm.checkpoint import MODEL, load, random_weights

embed = MODEL.embed

__all__ = ["MODEL", "embed", "load", "random_weights"]
