"""Turns a queue's waiting calls into batches, and follows each batch to its end."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from ifrt_py.serving.admission.admission import YIELD_SECONDS, Admission
from ifrt_py.serving.admission.queued_request import Stage, shared_failures
from ifrt_py.serving.buckets.model import Model
from ifrt_py.serving.isolation.subject import has_side_effects
from ifrt_py.serving.queue.batching import Batching, gather
from ifrt_py.serving.queue.call import Call


class BatchScheduler:
    """Changes the stages of calls under the admission's lock. `QueueThreads` does what can block.

    A batch holds a place from `take` to `release`, even if all its tickets have ended.

    Attributes:
        model: Replaced, never changed, so one reading has one set of weights.
    """

    def __init__(self, admission: Admission[Call], model: Model, batching: Batching | None) -> None:
        self.admission, self.model, self.batching = admission, model, batching

    def take(self) -> list[Call]:
        """Waits for a place on the device and calls to fill it. Empty when the work is over."""
        admission = self.admission
        with admission.lock:
            while not admission.is_over:
                calls, patience = self._choose()
                if not calls or patience > 0:
                    admission.launchable.wait(patience if calls else None)
                    calls = []  # they may be gone by now
                    continue
                bucket = self.model.layout.bucket_of([call.item for call in calls])
                for call in calls:
                    admission.dequeue(call)
                    call.stage = Stage.TAKEN
                    if not self.model.is_ready(bucket):
                        call.needs, call.held_since_ns = bucket, time.monotonic_ns()
                        admission.enqueue(call, Stage.HELD)
                if calls[0].stage is Stage.TAKEN:
                    return self._placed(calls)
            return []

    def add_and_take(self, call: Call) -> list[Call]:
        """Admits a call. If `take` would give it next, this does, and no thread is woken."""
        admission, model = self.admission, self.model
        with admission.lock:
            is_idle = not admission.places and not admission.backlog
            if not (is_idle and model.is_ready(model.layout.bucket_of([call.item]))):
                admission.add(call)
                return []
            admission.add(call, Stage.TAKEN)
            must_yield = admission.should_yield(call)
            admission.dequeue(call)
            if must_yield:
                admission.enqueue(call, Stage.WAITING)
            return [] if must_yield else self._placed([call])

    def commit(self, calls: Sequence[Call]) -> bool:
        """The point of no return. If a call was withdrawn meanwhile, the others go back in line."""
        with self.admission.lock:
            self.admission.expire()
            staying = [call for call in calls if call.stage is Stage.TAKEN]
            is_whole = len(staying) == len(calls)
            for call in staying:
                if is_whole:
                    call.note_launched()
                else:
                    self.admission.enqueue(call, Stage.WAITING)
            return is_whole

    def stop_when_unwanted(self, calls: Sequence[Call], stop: Callable[[], object]) -> None:
        """Has `stop` called once all of `calls` have ended without their outputs."""

        def stop_if_unwanted() -> None:
            if all(call.stage is Stage.ENDED for call in calls):
                stop()

        with self.admission.lock:
            for call in calls:
                call.stop = stop_if_unwanted if call.stage is Stage.LAUNCHED else None
            stop_if_unwanted()

    def release(self, calls: Sequence[Call], duration: float | None = None) -> None:
        """Frees the place of the list that `take` gave. `duration` is its seconds, if it ran."""
        admission = self.admission
        with admission.lock:
            admission.places.remove(id(calls))
            admission.end_charge(calls)
            if duration is not None:
                admission.backlog.note_execution(calls, duration, time.monotonic())
            if admission.backlog:
                admission.launchable.notify_all()

    def deliver(self, calls: Sequence[Call], outputs: Sequence[list[Any]]) -> None:
        """Gives each call its outputs, if they are in time."""
        with self.admission.lock:
            self.admission.expire()
            for call, own in zip(calls, outputs, strict=True):
                self.admission.end(call, own)

    def fail(self, calls: Sequence[Call], error: BaseException) -> None:
        """Ends a lone call. The members of a batch try again one by one, to find the culprit.

        If that would repeat a side effect, they all end, without the text, which may be another's.
        """
        is_final = len(calls) > 1 and has_side_effects(self.model.sample.program)
        final = shared_failures(calls, error) if is_final else {}
        with self.admission.lock:
            for call in calls:
                if len(calls) == 1:
                    self.admission.end(call, error)
                elif final and call.stage is Stage.LAUNCHED:
                    self.admission.end(call, final[call])
                elif call.stage is not Stage.ENDED:
                    call.alone = True
                    if call.stage is Stage.LAUNCHED:
                        call.has_run = True
                        call.members[0].wait_again()
                    self.admission.enqueue(call, Stage.WAITING)

    def next_held(self) -> Call | None:
        """Waits for a call that needs its inputs or a compile. None when the work is over."""
        admission = self.admission
        with admission.lock:
            while (call := next(admission.backlog.at(Stage.HELD), None)) is None:
                if admission.is_over:
                    break
                admission.has_held.wait()
            return call

    def prepared(self, call: Call) -> None:
        """A call from `next_held` can now be launched."""
        with self.admission.lock:
            if call.stage is Stage.HELD:
                call.stage = Stage.WAITING
                call.note_wait_for_compile()
                self.admission.launchable.notify_all()

    def _placed(self, calls: list[Call]) -> list[Call]:
        self.admission.places.add(id(calls))
        self.admission.begin_charge(calls)
        return calls

    def _choose(self) -> tuple[list[Call], float]:
        """The best next batch, and for how many seconds it should still wait."""
        admission, now = self.admission, time.monotonic()
        first, others = admission.next_in_line(now)
        if first is None:
            return [], 0
        if admission.should_yield(first):
            return [first], YIELD_SECONDS
        is_idle = not admission.places
        if self.batching is None or (is_idle and len(admission.backlog) == 1):
            return [first], 0
        calls, is_full = gather(first, others, self.model, self.batching)
        if is_full or is_idle or admission.closed:
            return calls, 0
        return calls, min(call.submitted for call in calls) + self.batching.max_delay - now
