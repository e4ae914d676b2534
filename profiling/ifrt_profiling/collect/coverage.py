"""Describes who is recording: the host, the process, and the devices of the clients it covers."""

import contextlib
import os
import secrets
import sys
import threading
from collections.abc import Callable

from ifrt_profiling.store.schema import Writer
from ifrt_py import Client, __version__, extend
from ifrt_py.backend import device_label

_LIBRARIES = ("jax", "jaxlib", "onnxruntime", "torch")


def watch(
    client: Client | None, watcher: Callable[[extend.ClientState], object]
) -> Callable[[], None]:
    """Calls `watcher` with `client`, or with every client until the result is called."""
    if client is None:
        return extend.watch_clients(watcher)
    watcher(client.runtime)
    return lambda: None


class Coverage:
    """Follows one client, or all clients of the process, until `close`."""

    def __init__(self, client: Client | None) -> None:
        self._number = secrets.randbits(48) or 1  # 0 stands for an unknown writer
        self._devices: dict[str, str] = {}
        self._lock = threading.Lock()
        self.close = watch(client, self._note)

    def writer(self) -> Writer:
        """The description as it stands. It imports no library, and names those that are loaded."""
        versions = {"python": sys.version.split()[0], "ifrt-py": __version__}
        for name in _LIBRARIES:
            if isinstance(version := getattr(sys.modules.get(name), "__version__", None), str):
                versions[name] = version
        return Writer(self._number, os.uname().nodename, os.getpid(), versions, self._devices)

    def _note(self, client: extend.ClientState) -> None:
        """Within a process a label names one device, so the first client to use it says which."""
        backend = client.backend
        with contextlib.suppress(Exception):  # a backend's fault must not stop its client
            found = {device_label(d): str(backend.device_identity(d)) for d in backend.local_devices}
            with self._lock:
                self._devices = found | self._devices
