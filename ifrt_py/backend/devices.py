"""The part of a backend that says which devices it has."""

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any, ClassVar

from ifrt_py.core.device import Device, SimpleDevice, device_label
from ifrt_py.core.program import Program


class Devices:
    """By default, one host device that takes any number of runs at once.

    Attributes:
        name: The backend's name for `get_client`.
        max_concurrent_runs: How many calls of `Executable.run` may overlap, if the device has a
            limit. The wait for a turn counts as queue time.
    """

    name: ClassVar[str]
    max_concurrent_runs: int | None = None

    @functools.cached_property
    def devices(self) -> Sequence[Device]:
        """All devices. By default, one host device. The client reads this once, at its start."""
        return (SimpleDevice(self.name),)

    @property
    def process_index(self) -> int:
        """This process's number, in a job of several."""
        return 0

    def device_identity(self, device: Device) -> str:
        """Names the hardware behind `device`, alike in all processes of this host that share it.

        By default a device is taken to be the host's processor if its kind is "host" or "cpu".
        """
        is_processor = device.device_kind in ("host", "cpu")
        return "cpu" if is_processor else f"{device.device_kind} {device_label(device)}"

    @functools.cached_property
    def turns(self) -> contextlib.AbstractContextManager[Any]:
        """Held by each synchronous `run`, for `max_concurrent_runs`."""
        limit = self.max_concurrent_runs
        return threading.Semaphore(limit) if limit else contextlib.nullcontext()

    def choose_devices(self, program: Program) -> Sequence[Device]:
        """The devices for a program whose compile options name none."""
        local = [device for device in self.devices if device.process_index == self.process_index]
        return (local if program.device_count <= len(local) else self.devices)[
            : program.device_count
        ]
