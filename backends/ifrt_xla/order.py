"""Checks that the processes of a job launch the same executions in the same order.

Collectives are matched by order alone, so processes that differ would get wrong sums with no error.
They compare each execution through the coordination service, while the devices run the one before.
"""

import collections
import contextlib
import hashlib
import json
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from ifrt_py import PROFILING_KEY, Error, FailedPreconditionError, Program, UnavailableError
from ifrt_py.backend import Launch
from ifrt_xla import jaxlib_api
from ifrt_xla.placement import checksum_of
from ifrt_xla.store import Store

# For each part of what is compared.
_REMEDIES = (
    "make the same calls in the same order in every process",
    "run requests in the same order in every process, or pass compare_keys=False to initialize if "
    "each has keys of its own",
    "put the same values in every process",
)


class OrderCheck:
    """After one difference it refuses everything, as later calls may be out of step unseen.

    Attributes:
        timeout: Seconds to wait for the others.
        keys: Whether profiling keys are compared.
        shows_keys: Whether errors quote them. An error may reach the caller of another request.
    """

    def __init__(
        self, prefix: str, timeout: float = 300, *, keys: bool = True, shows_keys: bool = False
    ) -> None:
        """`prefix` is its place in the store, which is the same in every process."""
        self._prefix, self.timeout = prefix, timeout
        self.keys, self.shows_keys = keys, shows_keys
        self._steps: collections.Counter[tuple[int, ...]] = collections.Counter()
        self._failure: tuple[type[Error], str] | None = None
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def around(
        self, program: Program, devices: Sequence[Any], args: Sequence[Any], launch: Launch
    ) -> Iterator[None]:
        """Raises, or else lets the execution be launched."""
        keys = ", ".join(repr(each.get(PROFILING_KEY)) for each in launch.members if self.keys)
        parts = [
            f"{program.name} ({program.fingerprint[:12]})",
            f"the key {keys}" if self.shows_keys else f"a key with the checksum {_digest(keys)}",
            f"replicated values with the checksum {_digest(list(map(checksum_of, args)))}",
        ]
        with self._lock:  # until it is launched, so that threads cannot swap what was compared
            self.compare(sorted({device.process_index for device in devices}), parts)
            yield

    def compare(self, processes: list[int], parts: list[str]) -> None:
        """Raises in each of `processes`, unless all give the same `parts`."""
        if self._failure is None:
            try:
                if (difference := self._exchange(processes, parts)) is not None:
                    self._failure = FailedPreconditionError, difference
            except UnavailableError as error:
                self._failure = UnavailableError, str(error)
        if self._failure is not None:
            raise self._failure[0](self._failure[1])

    def _exchange(self, processes: list[int], parts: list[str]) -> str | None:
        """The first process hears from the others and tells them, so the cost grows linearly."""
        self._steps[tuple(processes)] += 1
        step, own = self._steps[tuple(processes)], jaxlib_api.job_position()[0]
        group = Store(jaxlib_api.coordination_client(), self._prefix).under(_digest(processes))
        store, doing, (first, *others) = group.under(step), f"reach execution {step}", processes
        if own != first:
            store.put_json(own, parts)
            try:
                # Longer than the first waits, so that it can say who is missing.
                verdict = json.loads(store.collect([first], self.timeout + 1, doing)[0])
            except UnavailableError:
                store.put_json(own, ["given up"])  # or the first would later launch alone
                raise
        else:
            try:
                found = map(json.loads, store.collect(others, self.timeout, doing))
                verdict = {"difference": _difference(step, processes, [parts, *found])}
            except UnavailableError as error:
                verdict = {"missing": str(error)}
            store.put_json(own, verdict)
            if step > 1 and "missing" not in verdict:
                group.delete(step - 1)  # everyone has read that one by now
        if "missing" in verdict:
            raise UnavailableError(verdict["missing"])
        return verdict["difference"]  # type: ignore[no-any-return]


DEFAULT = OrderCheck("ifrt/order/default")
CHECKS: list[OrderCheck | None] = [DEFAULT]
"""The last of these surrounds each launch that other processes take part in."""


@contextlib.contextmanager
def using(check: OrderCheck | None) -> Iterator[None]:
    """Has the launches of all threads checked by `check` meanwhile, or not at all."""
    CHECKS.append(check)
    try:
        yield
    finally:
        del CHECKS[CHECKS.index(check, 1)]


def _difference(step: int, processes: list[int], parts: Sequence[list[str]]) -> str | None:
    for process, theirs in zip(processes, parts, strict=True):
        for index, (a, b) in enumerate(zip(parts[0], theirs, strict=False)):
            if a != b:
                ours = f"{parts[0][0]} with " if index else ""
                return (
                    f"the processes differ at execution {step}: process {processes[0]} has "
                    f"{ours}{a}, and process {process} has {b}; {_REMEDIES[index]}"
                )
    return None


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
