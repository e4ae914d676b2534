"""Describes who is recording: the host, the process, and the devices of the clients it covers."""

import contextlib
import os
import re
import secrets
import sys
import threading
from collections.abc import Callable

import msgspec

from ifrt_profiling.store.schema import Writer
from ifrt_py import Client, __version__, extend
from ifrt_py.backend import device_label

_VERSION = re.compile(r"\d+\.\d\S*")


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
        number = secrets.randbits(48) or 1  # 0 stands for an unknown writer
        versions = {"python": sys.version.split()[0], "ifrt-py": __version__}
        self._writer = Writer(number, os.uname().nodename, os.getpid(), versions)
        self._lock = threading.Lock()
        self.close = watch(client, self._note)

    def writer(self) -> Writer:
        """The description as it stands."""
        return self._writer

    def _note(self, client: extend.ClientState) -> None:
        """Within a process a label names one device, so the first client to use it says which."""
        backend, devices, versions = client.backend, {}, {}
        with contextlib.suppress(Exception):  # a backend's fault must not stop its client
            devices = {
                device_label(d): str(backend.device_identity(d)) for d in client.local_devices
            }
            versions = {k: v for k, v in backend.target().items() if _VERSION.fullmatch(v)}
        with self._lock:
            known = self._writer
            self._writer = msgspec.structs.replace(
                known, versions=known.versions | versions, devices=devices | known.devices
            )
