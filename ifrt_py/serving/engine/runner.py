"""Decides what an engine launches next. One thread does all of this."""

import collections
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ifrt_py.core.events import PROMPT_TOKENS_COUNTER, REUSED_TOKENS_COUNTER, TOKENS_COUNTER
from ifrt_py.runtime.result import ExecuteResult
from ifrt_py.serving.admission.queued_request import Stage, shared_failures
from ifrt_py.serving.engine.device_state import DeviceState
from ifrt_py.serving.engine.generation import Generation, greedy
from ifrt_py.serving.engine.model import Shape
from ifrt_py.serving.engine.prefixes import Prefix, Prefixes
from ifrt_py.serving.engine.scheduler import SlotScheduler
from ifrt_py.serving.engine.sizes import round_up
from ifrt_py.serving.engine.startup import Ready

# While others stream, a chunk may take as long as this many steps, unless it is the smallest.
LONGEST_STALL = 2
# Before the first step after a rest, it reads short prompts of under so many largest chunks in all.
MOST_TOGETHER = 4
_IN_FLIGHT = 2  # the second runs while the host looks at the first
_MOST_PADDING = 4 / 3

_PROMPT = {PROMPT_TOKENS_COUNTER: 0}  # work for a prompt that reads none of it


class _Launched(NamedTuple):
    shape: Shape
    generations: Sequence[Generation]
    payers: Sequence[Generation]
    result: ExecuteResult
    since: float
    gives_tokens: bool


class Runner:
    """Takes turns between a step of all streams and a chunk of one prompt.

    Attributes:
        streaming: The generations that are past their prompts. Each is in the slot of its index.
    """

    def __init__(self, ready: Ready, scheduler: SlotScheduler, prefixes: Prefixes | None) -> None:
        self._prefixes, self._scheduler = prefixes, scheduler
        self._prompt = ready.programs.new_state(of_prompt=True)
        self._slots = ready.programs.new_state(of_prompt=False)
        self.streaming: list[Generation] = []
        self._reading: Generation | None = None
        self._launched = collections.deque[_Launched]()
        self._seconds: dict[Shape, float] = {}
        self._last_step: Shape | None = None
        self._is_prompts_turn = True
        self._tokens_before_step = 0  # of prompts, that it may still read before it has to step
        self._free_since = 0.0
        self._offered = collections.deque[Ready]()
        self._take(ready)
        self._seconds |= ready.programs.warm_up(self._prompt, self._slots)
        for state in self._prompt, self._slots:
            state.lose()
            state.arrays[0].block_until_ready()

    def offer(self, ready: Ready) -> None:
        """From any thread: more programs, which it uses from its next turn on."""
        self._offered.append(ready)

    def _take(self, ready: Ready) -> None:
        self._programs, self._sizes = ready.programs, ready.programs.sizes
        self._may_shorten_chunks, self._only_appends = ready.may_shorten_chunks, ready.only_appends
        self._prefixes = self._prefixes if ready.reuses_prefixes else None
        self._seconds |= ready.seconds

    def run(self) -> None:
        """Serves until the admission is closed and empty, and then frees the states."""
        while self._advance() or self._scheduler.wait_for_work():
            self._scheduler.cancel_dropped()
        self._prompt.lose()
        self._slots.lose()
        self._prefixes = None

    def _advance(self) -> bool:
        """Launches something or waits for something. False if there was neither."""
        try:
            if self._offered:
                self._take(self._offered.pop())
            self._fill_gaps()
            is_busy = sum(each.shape.takes_weights for each in self._launched)
            if is_busy < _IN_FLIGHT and self._launch_next():
                return True
            if not self._launched:
                return False
            self._finish_first()
        except _Failure as failure:
            self._fail_all(failure.state, failure.__cause__ or failure)
        except Exception as error:  # such as a MemoryError: streams must not be left waiting
            self._fail_all(self._prompt, error)
            self._fail_all(self._slots, error)
        return True

    def _launch_next(self) -> bool:
        # A cancelled prompt's last chunks could still fail, and spoil the state for the next.
        # And the next prompt may go on from a slot that is being kept just now.
        if not self._reading and not self._using(self._prompt) and not self._is_keeping():
            self._reading = self._scheduler.assign_slot()
            self._count_together(self._reading)
        generation = self._reading
        has_chunk = generation is not None and generation.position < len(generation.params.prompt)
        if generation and has_chunk and (self._is_prompts_turn or not self._has_to_step()):
            self._is_prompts_turn = False
            self._read_chunk(generation)
        elif self._has_to_step():
            self._is_prompts_turn, self._tokens_before_step = True, 0
            self._step()
        else:
            return False
        return True

    def _count_together(self, generation: Generation | None) -> None:
        """Short prompts that wait together start to stream together, so that steps are full."""
        smallest, largest = self._sizes.chunk[0], self._sizes.chunk[-1]
        if not self.streaming:
            self._tokens_before_step = MOST_TOGETHER * largest
        elif generation is not None and (count := len(generation.params.prompt)) <= largest:
            self._tokens_before_step -= max(count, smallest)
        else:
            self._tokens_before_step = 0

    def _has_to_step(self) -> bool:
        return bool(self.streaming) and self._tokens_before_step <= 0

    def _fill_gaps(self) -> None:
        """Keeps the streams in the first slots, so that a step computes no more than those."""
        if self._reading is not None and self._reading.stage is Stage.ENDED:
            self._reading = None
        for slot in reversed(range(len(self.streaming))):
            if not self.streaming[slot].needs_steps:
                self._keep(slot)
                self._scheduler.free_slot(self.streaming[slot])
                last = self.streaming.pop()
                if slot < (source := len(self.streaming)):
                    self.streaming[slot] = last
                    end = self._overwrite(self._slots, slot, self._slots.reach[source])
                    self._launch(Shape("move"), [last], [end, slot, source], {})

    def _read_chunk(self, generation: Generation) -> None:
        if generation.position == 0 and not self._reuse(generation) and self._prompt.reach[0]:
            end = self._overwrite(self._prompt, 0, 0)
            self._launch(Shape("clear"), [generation], [end], _PROMPT)
        start, prompt = generation.position, generation.params.prompt
        shape = self._chunk(start, len(prompt) - start)
        tokens = prompt[start : start + shape.size]
        generation.position += len(tokens)
        is_last = generation.position == len(prompt)
        padded = np.pad(tokens, (0, shape.size - len(tokens)), "edge")
        args = [padded, start, len(tokens), *_sampling([generation] * is_last, 1)]
        self._prompt.note_written(0, start + shape.size)
        self._launch(
            shape,
            [generation],
            args,
            {PROMPT_TOKENS_COUNTER: len(tokens), TOKENS_COUNTER: int(is_last)},
        )

    def _reuse(self, generation: Generation) -> bool:
        """Its last token is always read, for the logits. Chunks begin where they always could."""
        if self._prefixes is None:
            return False
        tenant = self._prefixes.tenant_of(generation.request.custom_options)
        prefix, count = self._prefixes.find(tenant, generation.params.prompt[:-1])
        if prefix is None or not (count := count - count % self._sizes.chunk[0]):
            return False
        self._prefixes.note_used(prefix)
        generation.position = generation.reused = count
        counters = {**_PROMPT, REUSED_TOKENS_COUNTER: count}
        args = [self._overwrite(self._prompt, 0, count), count, *prefix.arrays]
        self._launch(Shape("reuse", prefix.length), [generation], args, counters)
        return True

    def _keep(self, slot: int) -> None:
        """Copies a slot for the cache, unless that has its tokens or could not hold them."""
        generation, prefixes = self.streaming[slot], self._prefixes
        count = generation.position - generation.position % self._sizes.chunk[0]
        if prefixes is None or generation.has_failed:
            return
        length = round_up(self._programs.kept_lengths, count)
        copy = self._prefix_of(generation, length, self._programs.model.state.specs(1, length))
        if prefixes.find(copy.tenant, copy.tokens)[1] < count and copy.size <= prefixes.max_bytes:
            self._launch(Shape("keep", length), [generation], [slot], {})

    def _prefix_of(self, generation: Generation, length: int, arrays: list[Any]) -> Prefix:
        """Its tokens are all known only once the steps before the copy have ended."""
        assert self._prefixes is not None
        known = np.append(generation.params.prompt, np.array(generation.tokens, np.int32))
        count = min(generation.position, len(known))
        tokens = known[: count - count % self._sizes.chunk[0]]
        tenant = self._prefixes.tenant_of(generation.request.custom_options)
        return Prefix(tenant, tokens, length, arrays)

    def _chunk(self, start: int, left: int) -> Shape:
        lengths = self._sizes.context
        smallest, *others = (
            Shape("prefill", round_up(lengths, start + size), size)
            for size in self._sizes.chunk
            if start + size <= lengths[-1]
        )
        step = self._last_step or Shape("step", lengths[0], self._sizes.slots[0])
        is_hurried = self._has_to_step() and self._may_shorten_chunks
        patience = LONGEST_STALL * self._seconds.get(step, 0) if is_hurried else np.inf
        fitting = [s for s in others if s.size <= left * _MOST_PADDING]
        return [smallest, *(s for s in fitting if self._seconds[s] <= patience)][-1]

    def _step(self) -> None:
        generations = list(self.streaming)
        rows = round_up(self._sizes.slots, len(generations))
        positions = np.zeros(rows, np.int32)
        for slot, generation in enumerate(generations):
            positions[slot], generation.position = generation.position, generation.position + 1
        length = round_up(self._sizes.context, int(positions.max()) + 1)
        for slot in self._slots.used.intersection(range(len(generations), rows)):
            self._slots.used.remove(slot)
            end = self._overwrite(self._slots, slot, 0)
            self._launch(Shape("wipe"), generations, [end, slot], {})
        for slot, position in enumerate(positions.tolist()):
            self._slots.note_written(slot, position + 1)
        self._last_step = shape = Shape("step", length, rows)
        self._launch(
            shape, generations, [positions, *_sampling(generations, rows)], {TOKENS_COUNTER: 1}
        )

    def _start_streaming(self, generation: Generation) -> None:
        """Only once the prompt has succeeded, or its failure would spread to all slots."""
        self._reading, slot = None, len(self.streaming)
        if not generation.needs_steps and (self._prefixes is None or generation.has_failed):
            return  # or else it passes through a slot, from which it is kept
        self.streaming.append(generation)
        self._slots.used.add(slot)
        end = self._overwrite(self._slots, slot, self._prompt.reach[0])
        args = [end, slot, generation.tokens[0] if generation.tokens else 0, *self._prompt.arrays]
        self._launch(Shape("insert"), [generation], args, _PROMPT)

    def _overwrite(self, state: DeviceState, slot: int, reach: int) -> int:
        end = state.overwrite(slot, reach)
        return end if self._only_appends else self._sizes.context[-1]

    def _launch(
        self,
        shape: Shape,
        generations: Sequence[Generation],
        args: list[Any],
        counters: Mapping[str, int],
    ) -> None:
        state, members = self._state_of(shape), [generation.request for generation in generations]
        for member in members:
            member.count_in_next_step(counters)
        try:
            result = self._programs.executables[shape].execute_for(members, [*args, *state.arrays])
        except Exception as cause:
            raise _Failure(state) from cause
        if shape.kind != "keep":
            state.replace(result.outputs)
        payers, gives_tokens = (
            self._scheduler.begin_charge(generations),
            bool(counters.get(TOKENS_COUNTER)),
        )
        self._launched.append(
            _Launched(shape, generations, payers, result, time.monotonic(), gives_tokens)
        )

    def _finish_first(self) -> None:
        shape, generations, payers, result, since, gives_tokens = self._launched[0]
        try:
            outputs = result.wait()
            tokens = np.asarray(outputs[0]).tolist() if gives_tokens else []
        except Exception as cause:
            raise _Failure(self._state_of(shape)) from cause
        self._launched.popleft()
        self._scheduler.end_charge(payers)
        began, self._free_since = max(since, self._free_since), time.monotonic()
        usual = self._seconds.get(shape, taken := self._free_since - began)
        self._seconds[shape] = usual + (taken - usual) / 4
        self._scheduler.deliver(generations, tokens)
        if shape.kind == "keep" and self._prefixes is not None and not generations[0].has_failed:
            self._prefixes.add(self._prefix_of(generations[0], shape.length, outputs))
        if gives_tokens and shape.kind == "prefill" and generations[0] is self._reading:
            self._start_streaming(generations[0])

    def _fail_all(self, state: DeviceState, cause: BaseException) -> None:
        """Ends the requests whose state is lost."""
        lost = self._using(state)
        generations = [generation for each in lost for generation in each.generations]
        generations += self.streaming if state is self._slots else filter(None, [self._reading])
        for each in lost:
            self._launched.remove(each)
            self._scheduler.end_charge(each.payers)
        if len(set(generations)) > 1:
            errors = shared_failures(generations, cause)
        else:
            errors = {generation: generation.failure(cause) for generation in generations}
        for generation, error in errors.items():
            self._scheduler.admission.end(generation, error)
        state.lose()

    def _is_keeping(self) -> bool:
        return any(each.shape.kind == "keep" for each in self._launched)

    def _using(self, state: DeviceState) -> list[_Launched]:
        return [each for each in self._launched if self._state_of(each.shape) is state]

    def _state_of(self, shape: Shape) -> DeviceState:
        return self._prompt if shape.is_of_prompt else self._slots


class _Failure(Exception):  # noqa: N818 - it never leaves this module
    def __init__(self, state: DeviceState) -> None:
        self.state = state


def _sampling(generations: Sequence[Generation], rows: int) -> tuple[Any, Any]:
    seeds, settings = greedy(rows)
    for row, params in enumerate(generation.params for generation in generations):
        seeds[row], settings[row] = divmod(params.seed, 2**32), params.sampling
    return seeds, settings
