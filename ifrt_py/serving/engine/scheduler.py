"""Gives an engine's slots to waiting requests, and their tokens to those that have one."""

import collections
import time
from collections.abc import Sequence

from ifrt_py.core.errors import ExecutionError
from ifrt_py.serving.admission.admission import YIELD_SECONDS, Admission
from ifrt_py.serving.admission.queued_request import Stage
from ifrt_py.serving.engine.generation import Generation


class SlotScheduler:
    """The `Runner`'s side of the admission, whose places are slots.

    A generation holds its slot until it needs no more launches, or until it ends.
    """

    def __init__(self, admission: Admission[Generation]) -> None:
        self.admission = admission
        self._dropped = collections.deque[int]()

    def assign_slot(self) -> Generation | None:
        """Gives a free slot to the next generation, if there are both."""
        with self.admission.lock:
            self.admission.expire()
            if (generation := self._next()) is not None:
                self.admission.dequeue(generation)
                self.admission.places.add(generation)
                generation.note_launched()
            return generation

    def free_slot(self, generation: Generation) -> None:
        """It needs no more launches."""
        with self.admission.lock:
            self.admission.places.discard(generation)

    def wait_for_work(self) -> bool:
        """For a runner that is idle. Waits until it should look again; False if it should leave."""
        admission = self.admission
        with admission.lock:
            if admission.closed and not admission.backlog:
                return False
            if self._next() is None:
                admission.launchable.wait(YIELD_SECONDS if admission.backlog else None)
            return True

    def begin_charge(self, generations: Sequence[Generation]) -> Sequence[Generation]:
        """Starts to charge their tenants for an execution. Give `end_charge` what this returns."""
        with self.admission.lock:
            if payers := [each for each in generations if each.stage is not Stage.ENDED]:
                self.admission.begin_charge(payers)
            return payers

    def end_charge(self, payers: Sequence[Generation]) -> None:
        with self.admission.lock:
            if payers:
                self.admission.end_charge(payers)

    def deliver(self, generations: Sequence[Generation], tokens: Sequence[int]) -> None:
        """Gives each its next token, and ends those for which that is the last."""
        now = time.monotonic()
        with self.admission.lock:
            self.admission.expire()
            # Any further tokens belong to rows of padding.
            for generation, token in zip(generations, tokens, strict=False):
                if generation.stage is not Stage.ENDED:
                    self._deliver(generation, token, now)

    def note_dropped(self, request_id: int) -> None:
        """Nobody holds its stream any more. It takes no lock, so the collector may call it."""
        self._dropped.append(request_id)

    def cancel_dropped(self) -> None:
        """Cancels those of `note_dropped` that have not ended."""
        while self._dropped:
            self.admission.cancel(self._dropped.popleft(), "as nobody held its stream")

    def _next(self) -> Generation | None:
        first, _ = self.admission.next_in_line(time.monotonic())
        return None if first is None or self.admission.should_yield(first) else first

    def _deliver(self, generation: Generation, token: int, now: float) -> None:
        if token < 0:
            problem = f"its logits had a NaN after {len(generation.tokens)} tokens"
            self.admission.end(generation, ExecutionError(f"{generation.label} failed: {problem}"))
            return
        generation.add_token(token, now)
        if generation.finish_reason:
            self.admission.end(generation, generation.tokens)
