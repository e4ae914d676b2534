"""The backends that this process knows, and the current values of their options."""

from ifrt_py.backend.registry.backends import find, names, register_backend

__all__ = ["find", "names", "register_backend"]
