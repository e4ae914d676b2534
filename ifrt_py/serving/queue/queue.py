"""Holds work in front of the device, where it can still be taken back."""

import functools
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ifrt_py.core import arguments, checks
from ifrt_py.core.device import has_one_stream
from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.core.execute_options import ExecuteOptions
from ifrt_py.runtime.executable import LoadedExecutable
from ifrt_py.runtime.request import Request
from ifrt_py.serving.admission.admission import Admission
from ifrt_py.serving.admission.fair_share import FairShare, checked_fair
from ifrt_py.serving.admission.lifetime import ClosedByWith, Lifetime
from ifrt_py.serving.admission.queued_request import Stage
from ifrt_py.serving.buckets.buckets import Buckets
from ifrt_py.serving.buckets.model import Model
from ifrt_py.serving.queue.batching import Batching, batched, filled_in, in_common, why_alone
from ifrt_py.serving.queue.call import Call
from ifrt_py.serving.queue.scheduler import BatchScheduler
from ifrt_py.serving.queue.threads import QueueThreads
from ifrt_py.serving.queue.ticket import Ticket

MAX_IN_FLIGHT = 256


class Queue(ClosedByWith):
    """Runs requests from any thread or task, with deadlines, priorities and a bound.

    As a context manager, plain or asynchronous, it closes at the end of the block: it drains, or
    cancels what waits if the block raised.

    Args:
        exe: A `LoadedExecutable`, or `Buckets`.
        max_in_flight: How many executions the device has at once. The second hides the host's
            work between executions. Only some backends can cancel these.
        max_waiting: How many more requests may wait.
        batching: Whether and how to merge waiting requests.
        to_host: Gives every output as a NumPy array, so that the caller waits for no transfer.
            Outputs that are cut from a padded or shared one are NumPy arrays in any case.
        fair: Shares the device's time, and the places to wait, between tenants.
    """

    def __init__(
        self,
        exe: LoadedExecutable | Buckets,
        max_in_flight: int = 2,
        max_waiting: int = 1024,
        *,
        batching: Batching | None = None,
        to_host: bool = False,
        fair: FairShare | None = None,
    ) -> None:
        if not isinstance(batching, Batching | None):
            raise InvalidArgumentError(
                f"batching should be a serving.Batching() or None, got {batching!r}"
            )
        if batching is not None and isinstance(exe, LoadedExecutable | Buckets):
            batching = filled_in(batching, exe if isinstance(exe, LoadedExecutable) else exe._model)
        self._served, model = exe, _model_of(exe, batching)
        if batching is not None and (problem := why_alone(model, batching)) is not None:
            message = f"each request to {exe.name} runs alone, as {problem}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            batching, model = None, _model_of(exe, None)
        self._swapping = threading.Lock()
        self._admission = Admission[Call](
            model.sample,
            checks.integer("max_in_flight", max_in_flight, 1, MAX_IN_FLIGHT),
            checks.integer("max_waiting", max_waiting, 0),
            checked_fair(fair),
        )
        self._scheduler = BatchScheduler(self._admission, model, batching)
        self._launches_quickly = _launches_quickly(model.sample)
        self._in_common = in_common(model, batching)
        self._threads = threads = QueueThreads(self._scheduler, to_host)
        self._lifetime = Lifetime(self, self._admission, "ifrt-queue", threads.launch_all)

    def submit(
        self,
        args: Sequence[Any] | Mapping[str, Any],
        options: ExecuteOptions | None = None,
        timeout: float | None = None,
        priority: int = 0,
    ) -> Ticket:
        """Queues a request, and never blocks. Host buffers are the caller's again on return.

        A bad argument raises here, and a full queue raises `ResourceExhaustedError`.

        Args:
            args: The flat arguments, as for `LoadedExecutable.execute`.
            options: The same. The caller's ambient custom options apply too.
            timeout: Seconds from now after which the ticket ends in `DeadlineExceededError`.
            priority: Higher goes first.
        """
        return self.submit_for((), args, options, timeout, priority)

    def submit_for(
        self,
        requests: Sequence[Request],
        args: Sequence[Any] | Mapping[str, Any],
        options: ExecuteOptions | None = None,
        timeout: float | None = None,
        priority: int = 0,
        *,
        here: bool = False,
    ) -> Ticket:
        """`submit` on behalf of requests that exist already, such as another process's.

        As with `LoadedExecutable.execute_for`, each gets a record. If there are several, `args` are
        their batch, which runs by itself. `options` say which tenant it waits as.

        With `here`, an idle queue launches it on this thread, and a run that the backend knows to
        be short may have ended on return. That spares it up to four changes of thread.
        """
        model = self._scheduler.model
        try:
            call = Call(model.sample, model.admit(args), options, timeout, priority, requests)
            call.common = self._in_common(call)
            kept = call.request.options.non_donatable_input_indices
            arguments.check_kept(call.label, kept, len(args))
            stage, taken = Stage.HELD if model.on_device(call.item) else Stage.WAITING, []
            if here and stage is Stage.WAITING and self._launches_quickly:
                taken = self._scheduler.add_and_take(call)
            else:
                self._admission.add(call, stage)
        except Exception as error:
            model.sample._record_refusal(options, error)
            raise
        if taken:
            self._threads.launch_here(taken)
        withdraw = functools.partial(self._admission.cancel, call.id)
        return Ticket(call.label, call.result, withdraw, call.request)

    def swap_weights(self, *bound_pytrees: Any) -> None:
        """Replaces all the bound arguments, with no compile and no pause.

        Each request sees the old or the new, and those submitted after this returns see the new.
        `Buckets` refuses weights with which the padding would change an output, and the old stay.
        It waits for the copy to the device, so from asyncio call it with `asyncio.to_thread`.
        """
        with self._swapping:
            served = self._served.rebind(*bound_pytrees)
            model = _model_of(served, self._scheduler.batching)
            for array in model.sample.bound_arrays:
                array.block_until_ready()
            self._served, self._scheduler.model = served, model
            self._admission.executable = model.sample  # or the old weights would stay

    @property
    def waiting(self) -> int:
        """How many requests are in front of the device."""
        return len(self._admission.backlog)

    @property
    def in_flight(self) -> int:
        """How many executions the device has."""
        return len(self._admission.places)

    @property
    def refused(self) -> int:
        """How many requests have found the queue full, or lost their place in it."""
        return self._admission.refused

    def close(self, *, cancel: bool = False, timeout: float | None = None) -> None:
        """Refuses new requests, and returns once every ticket has ended.

        Args:
            cancel: Cancels the requests that wait, instead of running them. On a backend that can
                stop an execution, it cancels those that run too.
            timeout: After these seconds, cancels those that still wait, and ends the tickets of
                those that still run in `DeadlineExceededError`.
        """
        self._lifetime.close(cancel, timeout, wait_for_device=False)

    def __repr__(self) -> str:
        admission = self._admission
        closed = ", closed" if admission.closed else ""
        return (
            f"<Queue for {self._served.name}: {self.waiting} of {admission.max_waiting} waiting, "
            f"{self.in_flight} of {admission.max_in_flight} in flight{closed}>"
        )


def _launches_quickly(executable: LoadedExecutable) -> bool:
    """XLA runs a program of few flops inside its launch, and counts no loop's rounds or kernel."""
    program = executable.program
    may_be_long = program.format == "stablehlo" and (
        program.custom_calls or b"while" in program.bytecode
    )
    return not may_be_long and not has_one_stream(executable.devices)


def _model_of(served: LoadedExecutable | Buckets, batching: Batching | None) -> Model:
    if isinstance(served, Buckets):
        model = served._model
    elif isinstance(served, LoadedExecutable):
        model = Model.of(served, rows=batching.dimension if batching else None)
    else:
        raise InvalidArgumentError(
            f"a Queue serves a LoadedExecutable or Buckets, got {type(served).__name__}; "
            "make one with client.compile(program)"
        )
    return model if batching is None else batched(model, batching)
