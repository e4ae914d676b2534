"""Knows which running execution makes an array, so that a wait for it is not taken for a run."""

import collections
import weakref
from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias

MAX_IN_A_LANE = 1024

_Producer: TypeAlias = tuple[Any, list[weakref.ref[object]]]  # an `Execution`, and its outputs


class Producers:
    """The latest observed executions in flight in each lane, with their outputs.

    It goes by the arrays' identity. Asking an array whether it is ready would miss a donated one.

    Attributes:
        is_asked: Whether an estimate has needed it yet.
    """

    def __init__(self) -> None:
        self.is_asked = False
        self._lanes: dict[Hashable, collections.deque[_Producer]] = {}

    def add(self, execution: Any, outputs: Iterable[object]) -> None:
        """Only the lane's own thread calls this."""
        if (lane := self._lanes.get(execution.lane)) is None:
            lane = collections.deque(maxlen=MAX_IN_A_LANE)
        try:
            lane.append((execution, list(map(weakref.ref, outputs))))
        except TypeError:  # a backend's arrays may allow no weak references
            return
        self._lanes[execution.lane] = lane

    def forget_finished(self) -> None:
        """Only the recorder's thread calls this."""
        for name, lane in self._lanes.copy().items():
            while lane and lane[0][0].is_finished:
                lane.popleft()
            if not lane:
                del self._lanes[name]
                if lane:  # its thread has just added to it
                    self._lanes.setdefault(name, lane)

    def of(self, inputs: Iterable[object], own_lane: Hashable) -> list[Any]:
        """The executions of other lanes that make any of `inputs`. A lane runs in order anyway."""
        self.is_asked = True
        others = [lane.copy() for name, lane in self._lanes.copy().items() if name != own_lane]
        given = set(map(id, inputs)) - {id(None)} if others else set()
        return [
            execution
            for lane in others
            for execution, outputs in lane
            if not execution.is_finished and any(id(each()) in given for each in outputs)
        ]
