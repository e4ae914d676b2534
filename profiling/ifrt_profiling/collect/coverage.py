"""The clients that a ledger, a trace or an exporter covers, and who is writing of them."""

import os
import platform
import secrets
import sys

from ifrt_profiling.store.schema import Writer
from ifrt_py import __version__

_LIBRARIES = ("jax", "jaxlib", "onnxruntime", "torch")


class Coverage:
    def __init__(self) -> None:
        self._number = secrets.randbits(48) or 1  # 0 stands for an unknown writer
        self._devices: dict[str, str] = {}

    def writer(self) -> Writer:
        """The description as it stands. It imports no library, and names those that are loaded."""
        versions = {"python": platform.python_version(), "ifrt-py": __version__}
        for name in _LIBRARIES:
            if isinstance(version := getattr(sys.modules.get(name), "__version__", None), str):
                versions[name] = version
        return Writer(self._number, platform.node(), os.getpid(), versions, self._devices)
