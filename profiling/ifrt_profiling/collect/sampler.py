"""Profiles single requests of a live service."""

import contextlib
import logging
import random
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

from ifrt_profiling.analysis.trace import Trace
from ifrt_profiling.collect.checks import check_client
from ifrt_profiling.collect.coverage import Coverage
from ifrt_profiling.collect.sampling import ADMIT_SECONDS, MAX_SECONDS, Sampled, Sampling
from ifrt_profiling.collect.slowdowns import Slowdowns
from ifrt_profiling.store.store import Entry, Store
from ifrt_profiling.text import identity, plain_key
from ifrt_py import (
    PROFILING_KEY,
    Client,
    CustomOptions,
    DeadlineExceededError,
    Error,
    ExecutionRecord,
    FailedPreconditionError,
    InvalidArgumentError,
    Op,
    OptionValue,
    Request,
    extend,
)
from ifrt_py.backend import Launch
from ifrt_py.extend.helpers import checks

PROFILE = "profile"
MAX_OPS = 500_000
TURN_SECONDS = 0.5

_POLL_SECONDS = 0.02
_REMEMBERED_EVENTS = 4096
_WEIGHED = 32  # of each batch of records, to see whether executables have turned slow


class Sampler:
    """Keeps the ops of each request whose custom option `"profile"` is True.

    A profiler runs only while such a request has an execution in flight, and the others go on
    meanwhile. `"profile"` may also be a probability. The sampler is a context manager.

    When an executable turns slow, it also takes a few of its runs unasked.

    Args:
        client: The client to watch. By default, every client of the process.
        rate: The probability for requests without that option.
        capacity: How many requests' samples to keep. The oldest go first.

    Attributes:
        skipped: How many requests could not be profiled, or not wholly.
        dropped: How many samples made way for newer ones.
    """

    def __init__(
        self, client: Client | None = None, rate: float = 0.0, capacity: int = 256
    ) -> None:
        check_client(client)
        if not isinstance(rate, int | float) or not 0 <= rate <= 1:
            raise InvalidArgumentError(f"rate should be a number from 0 to 1, got {rate!r}")
        self._capacity = checks.integer("capacity", capacity, 1)
        self.skipped = 0
        self.dropped = 0
        self._rate, self._coverage = rate, Coverage(client)
        self._seed = random.Random().getrandbits(64)  # not from the user's global sequence
        self._samples: dict[int, list[Entry]] = {}
        self._op_count = 0
        self._events: dict[
            int, list[extend.Event]
        ] = {}  # of those, and of the latest that may be sampled
        self._refusals: dict[Sampled, str] = {}
        self._changed = threading.Condition()
        self._sampling: Sampling | None = None
        self._unread: set[Sampling] = set()
        self._closed, self._slowdowns = False, Slowdowns()
        self._stream = extend.subscribe(self._take, client, self._consider)
        self._stream.when_closed(self._coverage.close)
        for peer in self._stream.find_peers(self):
            if isinstance(peer, Samplers):
                peer.add(self)

    def ops(self, key: OptionValue, timeout: float | None = None) -> list[Op]:
        """The sampled ops of `key`. Waits for what it has in a queue or in flight."""
        wanted, began = identity(plain_key(key)), time.monotonic()
        with self._changed:
            while self._is_expected(wanted):
                if timeout is not None and time.monotonic() - began >= timeout:
                    raise DeadlineExceededError(
                        f"{key!r} was still being profiled after {timeout} s"
                    )
                self._changed.wait(_POLL_SECONDS)  # nothing tells when it leaves a queue
            reasons = [reason for sample, reason in self._refusals.items() if sample.key == wanted]
        found = Trace(self._entries()).ops(key)
        if reasons and not found:
            raise FailedPreconditionError(f"{key!r} was not profiled: {reasons[-1]}")
        return found

    def trace(self) -> Trace:
        """The samples so far."""
        self._stream.catch_up()
        with self._changed:
            events = [e for request in self._samples for e in self._events.get(request, ())]
            store = Store().add_live(self._entries(), events, self._coverage.writer())
        store.dropped = self.dropped
        return Trace(store.finish())

    def flush(self) -> None:
        """Waits for the work in flight and for its samples."""
        self._stream.flush()

    def close(self) -> None:
        """Flushes and stops sampling. The samples can still be read."""
        with self._changed:
            self._closed = True  # a caller may be in the hook even after the subscription closes
        self.flush()
        self._stream.close()
        for sampling in list(self._unread):
            self._finish(sampling)

    def __enter__(self) -> "Sampler":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Sampler with {len(self._samples)} samples, {self.skipped} skipped>"

    def _entries(self) -> list[Entry]:
        with self._changed:
            return [entry for entries in self._samples.values() for entry in entries]

    def _is_chosen(self, request: int, options: CustomOptions) -> bool:
        """The same for all executions of a request, with nothing to remember."""
        chance = options.get(PROFILE, self._rate)
        if not chance or not isinstance(chance, int | float):
            return False
        mixed = (request ^ self._seed) * 0x9E3779B97F4A7C15 % 2**64
        return (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 % 2**64 < chance * 2**64

    def _takes_unasked(self, launch: Launch, options: CustomOptions) -> bool:
        return bool(options.get(PROFILE, True)) and self._slowdowns.take(
            extend.executable_of(launch)
        )

    def _is_expected(self, key: str) -> bool:
        queued = () if self._closed else self._stream.queued()
        return any(
            identity(options.get(PROFILING_KEY)) == key and self._is_chosen(request, options)
            for request, options in queued
        ) or any(each.key == key for sampling in self._unread for each in sampling.wanted.values())

    def _consider(
        self, record_id: int, options: CustomOptions, request: Request | None, launch: Launch | None
    ) -> None:
        if not (options.get(PROFILE, self._rate) or self._slowdowns.wanted) or launch is None:
            return
        sample = Sampled(
            identity(options.get(PROFILING_KEY)), request.request_id if request else record_id
        )
        if not (self._is_chosen(sample.request, options) or self._takes_unasked(launch, options)):
            return
        client = extend.client_of(launch)
        if (obstacle := client.backend.obstacle_to_sampling()) is not None:
            with self._changed:
                self._skip(sample, obstacle)
            return
        if self._sampling is None:  # or the profiler would record all that it has to wait behind
            self._stream.wait_for_turn(launch, TURN_SECONDS)
        with self._changed:
            if self._closed:
                return
            sampling = self._sampling or Sampling()
            if sampling.age() > ADMIT_SECONDS:
                self._skip(sample, f"samples have overlapped for {ADMIT_SECONDS:g} s; sample fewer")
                return
            try:
                sampling.session.cover(client)
            except Error as error:
                self._skip(sample, str(error))
                return
            sampling.wanted[record_id] = sample
            sampling.launches.add(launch.id)
            if self._sampling is None:
                self._sampling = sampling
                self._unread.add(sampling)
                sampling.watch(self._at_limit)

    def _take(self, events: Sequence[Any]) -> None:
        if not isinstance(events[0], ExecutionRecord):
            self._note(events)
            return
        with self._changed:
            self._slowdowns.note([r for r in events[-_WEIGHED:] if not self._was_profiled(r)])
            for sampling in (unread := list(self._unread)):
                sampling.ended |= {r.id: r for r in events if r.id in sampling.wanted}
        for sampling in unread:
            self._finish(sampling, if_complete=True)

    def _was_profiled(self, record: ExecutionRecord) -> bool:
        """A profiler slows a run, which must not count as the executable's turning slow."""
        return any(record.id in sampling.wanted for sampling in self._unread)

    def _note(self, events: Sequence[Any]) -> None:
        """Keeps ends and compiles, which may come before the sample of their request."""
        with self._changed:
            for event in events:
                may_be_sampled = (
                    type(event) is extend.Compile
                    or self._unread
                    or event.request_id in self._samples
                )
                if may_be_sampled and event.request_id is not None:
                    self._events.setdefault(event.request_id, []).append(event)
            if len(self._events) > self._capacity + 2 * _REMEMBERED_EVENTS:
                kept = [*self._samples, *list(self._events)[-_REMEMBERED_EVENTS:]]
                self._events = {each: self._events[each] for each in kept if each in self._events}

    def _at_limit(self, sampling: Sampling) -> None:
        with self._changed:
            self._stop(sampling)
        self._finish(sampling, if_complete=sampling.age() <= MAX_SECONDS)

    def _stop(self, sampling: Sampling) -> None:
        if self._sampling is sampling:
            self._sampling = None
        sampling.session.stop()

    def _finish(self, sampling: Sampling, *, if_complete: bool = False) -> None:
        entries: list[Entry] = []
        with contextlib.ExitStack() as afterwards:
            with self._changed:
                is_waiting = if_complete and len(sampling.ended) < len(sampling.wanted)
                if is_waiting or sampling.is_over.is_set():
                    return
                sampling.is_over.set()
                afterwards.callback(self._publish, sampling, entries)
                self._stop(sampling)
                records = list(filter(sampling.covers, sampling.ended.values()))
            found = sampling.session.take(records)  # the slow part, so outside the lock
            for entry in found:
                if (why := sampling.session.why_blank(entry)) is None:
                    entries.append(entry)
                else:
                    sampling.blank[entry.record.id] = why

    def _publish(self, sampling: Sampling, entries: Sequence[Entry]) -> None:
        with self._changed:
            missed = dict(sampling.wanted)
            for entry in entries:
                self._samples.setdefault(missed.pop(entry.record.id).request, []).append(entry)
                self._op_count += len(entry.ops)
            for number, sample in missed.items():
                reason = sampling.reason or sampling.blank.get(number)
                self._skip(sample, reason or "its record did not arrive")
            while len(self._samples) > (self._capacity if self._op_count <= MAX_OPS else 0):
                oldest = self._samples.pop(next(iter(self._samples)))
                self._op_count -= sum(len(entry.ops) for entry in oldest)
                self.dropped += 1
            self._unread.discard(sampling)
            self._changed.notify_all()

    def _skip(self, sample: Sampled, reason: str) -> None:
        if next(reversed(self._refusals.values()), None) != reason:
            logging.getLogger("ifrt_profiling").warning("not profiling %s: %s", sample.key, reason)
        self.skipped += sample not in self._refusals
        self._refusals[sample] = reason
        if len(self._refusals) > self._capacity:
            del self._refusals[next(iter(self._refusals))]


class Samplers:
    """The samplers that have watched the same work as a ledger, and are still in use."""

    def __init__(self, stream: extend.EventStream) -> None:
        self._met: list[weakref.ref[Sampler]] = []
        for peer in stream.find_peers(self):
            if isinstance(peer, Sampler):
                self.add(peer)

    def add(self, sampler: Sampler) -> None:
        self._met.append(weakref.ref(sampler, self._met.remove))

    def samples(self) -> list[Entry]:
        """What they hold, once they have read the profiles of what has ended."""
        found = []
        for sampler in filter(None, dict.fromkeys(reference() for reference in self._met.copy())):
            sampler._stream.catch_up()
            found += sampler._entries()
        return found
