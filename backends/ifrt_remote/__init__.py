"""A backend whose device belongs to `ifrt serve`, behind a Unix socket. See docs/workers.md."""

from ifrt_remote.backend import RemoteBackend
from ifrt_remote.served import served_model

__all__ = ["RemoteBackend", "served_model"]
