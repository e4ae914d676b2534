"""Times executions by CUDA events on their compute stream, before and after each launch.

Programs stay as they are. A probe inside one would not do: XLA schedules it after the kernels that
it should precede.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ifrt_py.backend import Probe, Timing
from ifrt_py.extend.cuda_driver import Driver, DriverError

MAX_EVENTS = 65_536

_ANCHOR_AGE_NS, _ANCHOR_PATIENCE_NS = 10**9, 2_000_000
_DRIFT = 5e-5  # between two clocks, at worst


class _Event:
    """Goes back to its pool when nothing refers to it. Recording it again is always allowed."""

    def __init__(self, handle: int, pool: list[int]) -> None:
        self.handle, self._pool = handle, pool

    def __del__(self) -> None:
        self._pool.append(self.handle)


class _Anchor(NamedTuple):
    """An event that happened within `error_ns` of `host_ns`, and so ties the two clocks."""

    event: _Event
    host_ns: int
    error_ns: int


class _Stream:
    """One device's compute stream.

    Attributes:
        launching: The stopwatches whose launches are putting work into it.
    """

    def __init__(self, driver: Driver, handle: int) -> None:
        self.driver, self.handle, self.context = driver, handle, driver.context_of(handle)
        self.launching: set[CudaStopwatch] = set()
        self._pool, self._made = list[int](), 0
        self._anchor: _Anchor | None = None
        self._next_try_ns = 0
        with driver.current(self.context):
            self._idle = driver.new_stream()

    def mark(self, stream: int | None = None) -> _Event | None:
        """Records an event. None if too many are in use."""
        try:
            handle = self._pool.pop()
        except IndexError:
            if self._made >= MAX_EVENTS:
                return None
            handle, self._made = self.driver.new_event(), self._made + 1
        event = _Event(handle, self._pool)
        self.driver.record(handle, stream or self.handle)
        return event

    def anchor(self) -> _Anchor | None:
        """A recent one, as elapsed times are 32-bit floats and the clocks drift."""
        if (began := time.monotonic_ns()) < self._next_try_ns:
            return self._anchor
        self._next_try_ns, event = began + _ANCHOR_AGE_NS, self.mark(self._idle)
        # Even an idle stream can be stuck behind others, so this never waits for long.
        while event and not (has_happened := self.driver.has_happened(event.handle)):
            if time.monotonic_ns() - began > _ANCHOR_PATIENCE_NS:
                break
        error, old = (time.monotonic_ns() - began) // 2, self._anchor
        if (
            event
            and has_happened
            and (not old or error < old.error_ns + _DRIFT * (began - old.host_ns))
        ):
            self._anchor = _Anchor(event, began + error, error)
        return self._anchor


class CudaStopwatch:
    """The `Probe` of one execution. Call `stop` as soon as the launch has returned or raised.

    Attributes:
        is_estimate: Whether another thread launched meanwhile, so that the events enclose both.
    """

    def __init__(self, timer: "CudaTimer", streams: Sequence[_Stream], run: Probe | None) -> None:
        self.is_estimate = False
        self._timer, self._streams, self._run = timer, streams, run
        self._starts: list[tuple[_Anchor, _Event]] = []
        self._ends: list[_Event | None] = []
        self._times: list[tuple[int, int, int]] | None = None

    def start(self) -> bool:
        for stream in self._streams:
            stream.launching.add(self)
            for other in (both := stream.launching.copy()):
                other.is_estimate |= len(both) > 1
            with stream.driver.current(stream.context):
                if (anchor := stream.anchor()) is None or (event := stream.mark()) is None:
                    return False
            self._starts.append((anchor, event))
        return True

    def stop(self) -> None:
        try:
            for stream in self._streams[: len(self._starts)]:
                with stream.driver.current(stream.context):
                    self._ends.append(stream.mark())
        except DriverError as error:
            self._timer.give_up(error)
            self._ends.append(None)
        finally:
            for stream in self._streams:
                stream.launching.discard(self)

    def read(self) -> Timing:
        counters = self._run.read()[2] if self._run else None
        if (times := self._times) is None:
            try:
                times = [self._read(index) for index in range(len(self._streams))]
            except DriverError as error:
                self._timer.give_up(error)
                times = self._times = [(0, 0, 0)]
            if all(end for _, end, _ in times):
                self._times = times
        starts, ends, _ = zip(*times, strict=True)
        start = min(filter(None, starts), default=0)
        end, devices = max(ends) * all(ends), times if len(times) > 1 else ()
        # A stream goes on after an execution that failed.
        return Timing(start, end, counters, devices, self.is_estimate, may_have_failed=True)

    @property
    def has_ended(self) -> bool:
        """Whether the work has, or else nothing more will be known of it."""
        return bool(self.read().end_ns) or self._times is not None or not all(self._ends)

    def _read(self, index: int) -> tuple[int, int, int]:
        stream, (anchor, first) = self._streams[index], self._starts[index]
        driver, last = stream.driver, self._ends[index] if index < len(self._ends) else None
        with driver.current(stream.context):
            if not driver.has_happened(first.handle):
                return 0, 0, 0
            start = anchor.host_ns + driver.elapsed_ns(anchor.event.handle, first.handle)
            if last is None or not driver.has_happened(last.handle):
                return start, 0, 0
            return start, start + driver.elapsed_ns(first.handle, last.handle), 0


class CudaTimer:
    """After any error of the driver's, it leaves times to be estimated.

    `stream_of` gives the handle of a device's stream. `prepare` the devices before `start`.
    """

    def __init__(self, driver: Callable[[], Driver], stream_of: Callable[[Any], int]) -> None:
        self._driver, self._stream_of = driver, stream_of
        self._streams: dict[Any, _Stream] = {}
        self._has_failed, self._preparing = False, threading.Lock()

    def prepare(self, devices: Sequence[Any]) -> None:
        with self._preparing:
            try:
                for device in () if self._has_failed else set(devices) - set(self._streams):
                    self._streams[device] = _Stream(self._driver(), self._stream_of(device))
            except Exception as error:  # no library, no extension, or a plugin that says no
                self.give_up(error)

    def start(self, devices: Sequence[Any], run: Probe | None, run_id: int) -> CudaStopwatch | None:
        if self._has_failed or not all(map(self._streams.__contains__, devices)):
            return None
        stopwatch, has_started = (
            CudaStopwatch(self, [self._streams[d] for d in devices], run),
            False,
        )
        try:
            has_started = stopwatch.start()
        except DriverError as error:
            self.give_up(error)
        finally:
            if not has_started:
                stopwatch.stop()
        return stopwatch if has_started else None

    def give_up(self, error: Exception) -> None:
        has_failed, self._has_failed = self._has_failed, True
        if not has_failed:
            logging.getLogger("ifrt_py").warning("times on the GPU will be estimates: %s", error)
