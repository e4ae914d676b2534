"""An executable on the server, and a call's way there and back."""

import functools
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ifrt_py import Program, Request, UnimplementedError, backend, extend
from ifrt_remote import messages, tensors
from ifrt_remote.buffers import Buffer, argument
from ifrt_remote.connection import error_of
from ifrt_remote.link import Handle
from ifrt_remote.tracer import RemoteTracer

_MOST = 2**63 - 1  # that a message can hold


class RemoteExecutable(backend.BaseExecutable):
    """`launch` sends one message and returns. The server keeps the order of each stream."""

    cancellable = True

    def __init__(
        self, program: Program, handle: Handle, tracers: Sequence[RemoteTracer], bound: int = 0
    ) -> None:
        """The server has its first `bound` arguments."""
        super().__init__(program)
        self._handle, self._link, self._tracers, self._bound = handle, handle.link, tracers, bound
        self._donatable = [index - bound for index in program.donated_inputs if index >= bound]

    def bind(self, arrays: Sequence[Any], pack: backend.Pack) -> "RemoteExecutable":
        handle, places = Handle(self._link), [_buffer_of(array).place for array in arrays]
        bind = messages.Bind(handle.number, self._handle.number, [*map(argument, places)], *pack)
        bound = RemoteExecutable(self.program, handle, self._tracers, len(arrays))
        made = self._link.connection.ask(bind)
        bound.devices, bound.packed, bound.unpacked = self.devices, made.packed, made.unpacked
        return bound

    def launch(self, args: Sequence[Any], launch: backend.Launch) -> list[backend.BufferArray]:
        self._check(args)
        link, connection = self._link, self._link.connection
        if connection.is_full:
            launch.mark_queued()
            connection.wait_for_room()
        sent_ns, options, requests = time.monotonic_ns(), launch.options, extend.requests_of(launch)
        inputs = list(map(_buffer_of, args[self._bound :]))
        places = [buffer.place for buffer in inputs]
        handles = [Handle(link) for _ in self.program.outputs]
        outputs = [
            Buffer(handle, spec.shape, spec.dtype)
            for handle, spec in zip(handles, self.program.outputs, strict=True)
        ]
        call = messages.Execute(
            id=(number := next(link.numbers)),
            executable=self._handle.number,
            args=list(map(argument, places)),
            donated=[index for index in self._donatable if not inputs[index].is_shared],
            outputs=[handle.number for handle in handles],
            members=[link.ends.member(request, launch) for request in requests],
            launch_id=options.launch_id,
            thread=threading.get_ident(),
            stream=options.execution_stream_id,
            deadline=max(request.deadline for request in requests),
            priority=min(max(-_MOST, *(request.priority for request in requests)), _MOST),
            trace=self._trace_of(launch, number) if self._tracers else 0,
            sent_ns=sent_ns,
        )
        arrays = self.pending_outputs(launch, outputs)
        connection.ask_later(call, functools.partial(_finish, launch, requests, outputs, sent_ns))
        launch.on_cancel(lambda: connection.tell_soon(messages.Cancel(number)))
        return arrays

    def cost_analysis(self) -> Mapping[str, float]:
        return self._measure("cost_analysis")

    def memory_stats(self) -> Mapping[str, int]:
        return self._measure("memory_stats")

    def _measure(self, figures: Literal["cost_analysis", "memory_stats"]) -> dict[str, Any]:
        question = messages.Measure(next(self._link.numbers), figures, self._handle.number)
        return dict(self._link.connection.ask(question).figures)

    def _check(self, args: Sequence[Any]) -> None:
        for array in args[: self._bound]:
            if array.slot is None:
                array.live_slot()  # raises, as on any backend, although the server still has it
        if len(args) > len(self.program.inputs):
            name = next(iter(_buffer_of(args[-1]).values().item()))
            shape = next(spec.shape for spec in self.program.optional_inputs if spec.path == name)
            raise UnimplementedError(
                f"{name!r} has a default, which a server's queue cannot replace; make it an "
                f"ordinary input with Program.from_onnx(..., dims={{{name!r}: {shape}}})"
            )

    def _trace_of(self, launch: backend.Launch, call: int) -> int:
        """Of several traces that want a call, the server is told of the first."""
        tracers = [tracer for tracer in tuple(self._tracers) if tracer.wants(launch.id)]
        for tracer in tracers:
            tracer.expect(call, launch.id, tracers[0])
        return tracers[0].number if tracers else 0


def _buffer_of(array: backend.BufferArray) -> Buffer:
    """It waits for nothing. Only the output of a call that was never sent has no buffer."""
    slot = array.live_slot()
    buffer: Buffer = slot.buffer or slot.get()
    return buffer


def _finish(
    launch: backend.Launch,
    requests: Sequence[Request],
    outputs: Sequence[Buffer],
    sent_ns: int,
    answer: messages.Done | messages.Failed,
) -> None:
    if isinstance(answer, messages.Failed):
        launch.finish(error_of(answer))
        return
    for buffer, output in zip(outputs, answer.outputs, strict=True):
        if isinstance(output, tensors.Tensor):
            assert isinstance(buffer.place, Handle)
            buffer.place.is_large = False
            buffer.place, buffer.shape = tensors.from_wire(output), output.shape
        else:
            buffer.shape = output["shape"]
    now, timed = time.monotonic_ns(), answer.timing
    for request in requests:
        request.note_wire(sent_ns, answer.arrived_ns)
        request.note_wire(answer.answered_ns, now)
    counters = timed.counters or None
    launch.finish(
        None, backend.Timing(timed.start_ns, timed.end_ns, counters, (), timed.is_estimate)
    )
