"""Takes a worker's calls to the queues, and answers them, in the order of each of its streams."""

import collections
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import ifrt_py as ifrt
from ifrt_remote import messages, tensors
from ifrt_server.errors import as_error
from ifrt_server.remote.call import Call
from ifrt_server.remote.handles import Handles
from ifrt_server.remote.profiler import Traces
from ifrt_server.remote.runners import Runner


class Worker(Protocol):
    """What streams use of their session."""

    handles: Handles
    traces: Traces

    def check_memory(self, more: int = 0) -> None:
        """Raises if it holds too much, or would with `more` bytes."""

    def later(self, job: Callable[[], object]) -> None:
        """Has `job` called under the session's lock. It does not block."""

    def answer(self, answer: messages.Answer) -> None:
        """Has it sent after the earlier answers. It does not block."""


class _Stream:
    def __init__(self) -> None:
        self.waiting, self.submitted = collections.deque[Call](), collections.deque[Call]()
        self.runner: Runner | None = None  # of those that are submitted
        self.waits_for: object = None


class Streams:
    """Calls in a row to one executable enter its queue together, so that they can share a batch.

    A program has no effects, so only the order of its answers shows. A failure is told at once.
    The session's lock is held in all methods.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._streams: dict[tuple[int, int], _Stream] = {}
        self._calls: dict[int, Call] = {}

    def add(self, call: Call, check: Callable[[], object], *, is_alone: bool) -> None:
        """`check` may refuse it, once it has its handles.

        If it `is_alone`, its worker has nothing else for this thread to do, so it may run here.
        """
        self._calls[call.message.id] = call
        try:
            call.take_handles(self._worker.handles)
            check()
        except Exception as error:
            self._end(call, as_error(error))
            return
        key = _stream_of(call)
        stream = self._streams.get(key) or self._streams.setdefault(key, _Stream())
        stream.waiting.append(call)
        self._advance(key, here=is_alone)
        if is_alone:
            self._collect(call.message.id)

    def cancel(self, number: int) -> None:
        if (call := self._calls.get(number)) is None:
            return
        if call.ticket is not None:
            call.ticket.cancel()
        else:
            self._end(call, ifrt.CancelledError("it was cancelled by its caller"))
            self._advance(_stream_of(call))

    def fail_all(self, error: ifrt.Error) -> None:
        """It waits for nothing that runs."""
        for call in list(self._calls.values()):
            if call.ticket is not None:
                call.ticket.cancel()
            self._end(call, error)
        for stream in self._streams.values():
            for call in stream.submitted:
                call.end_requests()
        self._streams.clear()

    def _advance(self, key: tuple[int, int], *, here: bool = False) -> None:
        if (stream := self._streams.get(key)) is None:
            return
        waiting, submitted = stream.waiting, stream.submitted
        while submitted and submitted[0].answer:
            if (call := submitted.popleft()).error is None:
                self._answer(call)
        while waiting and (waiting[0].answer or self._can_go(key, stream, waiting[0])):
            if not (call := waiting.popleft()).answer and self._submit(call, here):
                submitted.append(call)
                stream.runner = call.runner
        if not waiting and not submitted:
            del self._streams[key]

    def _can_go(self, key: tuple[int, int], stream: _Stream, call: Call) -> bool:
        if stream.submitted and stream.runner is not call.runner:
            return False
        for value in call.inputs:
            if not value.is_open:
                if stream.waits_for is not value:
                    stream.waits_for, advance = value, functools.partial(self._advance, key)
                    value.when_open(functools.partial(self._worker.later, advance))
                return False
        stream.waits_for = None
        return True

    def _submit(self, call: Call, here: bool) -> bool:
        try:
            requests = call.requests()
            if trace := call.message.trace:
                self._worker.traces.want(trace, call.message.id, requests[0])
            ticket = call.submit(requests, here=here)
        except Exception as error:
            self._end(call, as_error(error))
            return False
        if not (here and ticket.done()):
            collect = functools.partial(self._collect, call.message.id)
            ticket.when_done(functools.partial(self._worker.later, collect))
        return True

    def _collect(self, number: int) -> None:
        if (
            (call := self._calls.get(number)) is None
            or call.ticket is None
            or not call.ticket.done()
        ):
            return
        try:
            outputs = call.ticket.result()
            if not all(call.runner.output_sizes):  # so they could not be counted when it came
                counted = sum(call.runner.output_sizes)
                self._worker.check_memory(sum(map(tensors.size_of, outputs)) - counted)
            result: Sequence[Any] | ifrt.Error = outputs
        except Exception as error:
            result = as_error(error)
        self._end(call, result)
        self._advance(_stream_of(call))

    def _end(self, call: Call, result: Sequence[Any] | ifrt.Error) -> None:
        number = call.message.id
        del self._calls[number]
        call.end(result, self._worker.handles)
        if call.message.trace:
            self._worker.traces.note_end(number)
        if call.error is not None:
            self._answer(call)

    def _answer(self, call: Call) -> None:
        answer = call.answer
        assert answer is not None
        if isinstance(answer, messages.Done):
            answer.answered_ns = time.monotonic_ns()
        call.end_requests()
        self._worker.answer(answer)


def _stream_of(call: Call) -> tuple[int, int]:
    return call.message.thread, call.message.stream
