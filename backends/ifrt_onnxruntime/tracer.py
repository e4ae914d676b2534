"""Each execution's ops, from the profile that ONNX Runtime writes for that run alone."""

import contextlib
import json
import os
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from ifrt_onnxruntime.c_api import api
from ifrt_py import Op, backend
from ifrt_py.backend import Launch

MAX_PROFILE_BYTES = 2**29  # about a million ops
MAX_OBSTACLES = 1_000_000

_SUFFIX = "_kernel_time"


class Profile(NamedTuple):
    """A run's JSON, which is parsed only when the trace stops, and when the run began."""

    text: bytes
    start_ns: int


class Tracer(backend.Tracer):
    """It is in `running` until it stops."""

    def __init__(self, running: list["Tracer"], device: str) -> None:
        self.dropped = 0
        self._profiles: dict[int, Profile] = {}
        self._obstacles: dict[int, str] = {}
        self._room, self._lock = MAX_PROFILE_BYTES, threading.Lock()
        self._running, self._device = running, device
        running.append(self)

    def add(self, launch_id: int, profile: Profile | None) -> None:
        """None stands for a profile that could not be written."""
        with self._lock:
            if profile is None or len(profile.text) > self._room:
                self.dropped += profile.text.count(_SUFFIX.encode()) if profile else 1
            else:
                self._profiles[launch_id] = profile
                self._room -= len(profile.text)

    def add_obstacle(self, launch_id: int, reason: str) -> None:
        if len(self._obstacles) < MAX_OBSTACLES:
            self._obstacles[launch_id] = reason

    def obstacle(self, launch_id: int) -> str | None:
        return self._obstacles.get(launch_id)

    def stop(self) -> Mapping[int, Sequence[Op]]:
        self._running.remove(self)
        with self._lock:
            profiles, self._profiles = self._profiles, {}
        found = {}
        while profiles:
            launch_id, profile = profiles.popitem()
            try:
                found[launch_id] = _ops(profile, self._device)
            except ValueError:  # a full disk cut it short
                self.dropped += 1
        return found


@contextlib.contextmanager
def profiled(options: int, launch: Launch, tracers: Sequence[Tracer]) -> Iterator[None]:
    """Profiles the block's run, which takes that `OrtRunOptions`. A lost profile never fails it."""
    profile, folder = None, None
    with contextlib.suppress(OSError):
        folder = tempfile.TemporaryDirectory(prefix="ifrt-", ignore_cleanup_errors=True)
        api().RunOptionsEnableProfiling(options, os.fsencode(Path(folder.name, "run")))
    start_ns = time.time_ns()
    try:
        yield
    finally:
        if folder is not None:
            with folder, contextlib.suppress(OSError):
                for path in Path(folder.name).iterdir():
                    profile = Profile(path.read_bytes(), start_ns)
        for tracer in tracers:
            tracer.add(launch.id, profile)


def _ops(profile: Profile, device: str) -> list[Op]:
    events = json.loads(profile.text.decode(errors="replace"), strict=False)
    nodes = [
        event for event in events if event["cat"] == "Node" and event["name"].endswith(_SUFFIX)
    ]
    ops: list[Op] = []
    open_ops: list[int] = []  # a Loop, If or Scan is open while the ops of its body run
    for event in sorted(nodes, key=lambda event: (event["ts"], -event["dur"])):
        name, kind = event["name"].removesuffix(_SUFFIX), event["args"]["op_name"]
        start_ns, duration_ns = profile.start_ns + 1000 * event["ts"], 1000 * event["dur"]
        while open_ops and ops[open_ops[-1]].end_ns <= start_ns:
            open_ops.pop()
        if open_ops:
            outer = ops[open_ops[-1]]
            ops[open_ops[-1]] = attrs.evolve(outer, self_ns=max(outer.self_ns - duration_ns, 0))
        if kind in ("Loop", "If", "Scan"):
            open_ops.append(len(ops))
        ops.append(Op(name, name.strip("/"), device, start_ns, duration_ns, kind=kind))
    return ops
