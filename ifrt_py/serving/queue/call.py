"""A request for one execution."""

import math
from collections.abc import Callable, Sequence

from ifrt_py.core.execute_options import ExecuteOptions
from ifrt_py.runtime.compiles import note_compile
from ifrt_py.runtime.executable import LoadedExecutable
from ifrt_py.runtime.request import Request
from ifrt_py.serving.admission.queued_request import QueuedRequest, Result, Stage
from ifrt_py.serving.buckets.layout import Bucket, Item


class Call(QueuedRequest):
    """The queue's side of a `Ticket`.

    Attributes:
        members: The requests that get its records: its own, or those of `Queue.submit_for`.
        alone: Whether it must not share an execution, as after a batch that it was in has failed.
        has_run: Whether it was launched in that batch.
        needs: A bucket that must be compiled before it can run.
        held_since_ns: When it began to wait for that compile, on the monotonic clock; or 0.
        common: The options and the arguments that the members of its batch must agree on.
        stop: Once it is launched, stops its execution if no other member still wants the result.
    """

    def __init__(
        self,
        exe: LoadedExecutable,
        item: Item,
        options: ExecuteOptions | None,
        timeout: float | None,
        priority: int,
        members: Sequence[Request] = (),
    ) -> None:
        self._name = name = exe.name
        super().__init__(exe, name, options, timeout, priority, math.prod(item.sizes.values()) or 1)
        self.item, self.shape = item, frozenset(item.padded.items())
        self.can_stop = exe._shared.info.cancellable
        self.members = members or (self.request,)
        self.alone, self.has_run = len(members) > 1, False
        if len(members) == 1:
            members[0].weight = self.request.weight  # as that of the others of its batch
        self.needs: Bucket | None = None
        self.held_since_ns = 0
        self.common: object = None
        self.stop: Callable[[], object] | None = None

    def note_wait_for_compile(self) -> None:
        """Tells observers of its wait for a bucket's compile, if it has been waiting for one."""
        if since := self.held_since_ns:
            self.held_since_ns = 0
            self.request.run(note_compile, "wait", self._name, since, self.client)

    def note_never_launched(self, exe: LoadedExecutable, error: BaseException) -> None:
        self.note_wait_for_compile()
        for request in self.members:
            exe.record_failure(request, error)

    def progress(self) -> str:
        if self.stage is Stage.LAUNCHED:
            return "it was stopped" if self.can_stop else "it is still running"
        if self.has_run:
            return "its batch failed, and it was waiting to run again by itself"
        return "it was never launched"

    def on_end(self, result: Result) -> None:
        stop, self.stop = self.stop, None
        if stop is not None and isinstance(result, BaseException):
            stop()
