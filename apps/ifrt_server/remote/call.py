"""One call of a worker, from its message to its answer."""

import functools
import math
import re
import time
from collections.abc import Sequence
from typing import Any

import ifrt_py as ifrt
from ifrt_py import serving
from ifrt_py.core.custom_options import common_options
from ifrt_remote import messages, tensors
from ifrt_server.errors import as_error
from ifrt_server.remote.handles import Handles
from ifrt_server.remote.requests import Requests
from ifrt_server.remote.runners import Runner
from ifrt_server.remote.values import Value


class Call:
    """The session's lock guards it.

    Attributes:
        ticket: Once it is in its runner's queue.
        answer: Once it has ended.
        error: If it has failed.
    """

    runner: Runner

    def __init__(self, message: messages.Execute, requests: Requests) -> None:
        self.message, self.arrived_ns = message, time.monotonic_ns()
        self._options = [ifrt.CustomOptions(member.custom_options) for member in message.members]
        self._wholes = list(map(requests.of, message.members, self._options))
        self.inputs, self.outputs = list[Value](), list[Value]()
        self.ticket: serving.Ticket | None = None
        self.error: ifrt.Error | None = None
        self.answer: messages.Done | messages.Failed | None = None
        for whole in self._wholes:
            whole.note_wire(message.sent_ns, self.arrived_ns)

    def take_handles(self, handles: Handles) -> None:
        """The outputs come first, so that a call which takes one learns why this one failed."""
        message = self.message
        for handle in message.outputs:
            handles.add(handle, output := Value())
            self.outputs.append(output)
        self.runner = handles.get(message.executable, Runner)
        if len(self.outputs) != len(self.runner.output_sizes):
            raise ifrt.InvalidArgumentError("the call does not have one handle for each output")
        for handle, output, size in zip(
            message.outputs, self.outputs, self.runner.output_sizes, strict=True
        ):
            output.size = size
            handles.replace(handle, output, output)
        for arg in message.args:
            value = handles.get(arg, Value) if isinstance(arg, int) else Value.of(arg)
            value.readers += 1
            self.inputs.append(value)

    def requests(self) -> list[ifrt.Request]:
        """One for each member. Its inputs have been computed."""
        message = self.message
        own = [i for i in message.donated if 0 <= i < len(self.inputs)]
        given_up = {i for i in own if self.inputs[i].readers == 1 and not self.inputs[i].is_shared}
        kept = self.runner.donatable - given_up
        return [
            whole.part(
                ifrt.ExecuteOptions(message.launch_id, kept, False, message.stream, options),
                member.weight,
                self.arrived_ns,
            )
            for whole, member, options in zip(
                self._wholes, message.members, self._options, strict=True
            )
        ]

    def submit(self, requests: Sequence[ifrt.Request], *, here: bool) -> serving.Ticket:
        message, runner = self.message, self.runner
        for value in self.inputs:
            if value.error is not None:
                raise _failed_input(value.error)
        args = [
            value.for_call(runner.client, keep_there=isinstance(arg, int) and not runner.is_batched)
            for arg, value in zip(message.args, self.inputs, strict=True)
        ]
        options = requests[0].options
        if len(requests) > 1:
            options = ifrt.ExecuteOptions(custom_options=common_options(self._options))
        seconds = max(message.deadline - time.monotonic(), 0)
        timeout = None if seconds == math.inf else seconds
        submit = functools.partial(runner.queue.submit_for, here=here)
        self.ticket = requests[0].run(submit, requests, args, options, timeout, message.priority)
        return self.ticket

    def end(self, result: Sequence[Any] | ifrt.Error, handles: Handles) -> None:
        """It makes the answer now, as a later call may donate the outputs before that is sent."""
        while self.inputs:
            self.inputs.pop().note_read()
        for index, output in enumerate(self.outputs):
            if isinstance(result, ifrt.Error):
                output.fail(result)
            else:
                output.set(result[index], self.runner.client)
            handles.replace(self.message.outputs[index], output, output)
        try:
            self.answer = self._failed(result) if isinstance(result, ifrt.Error) else self._done()
        except Exception as error:
            self.answer = self._failed(as_error(error))

    def end_requests(self) -> None:
        """Those that are nothing but this call."""
        for whole, member in zip(self._wholes, self.message.members, strict=True):
            if member.ends == "with the call":
                whole.end(self.error)

    def _failed(self, error: ifrt.Error) -> messages.Failed:
        self.error, cause = error, str(error)
        if self.ticket is not None:  # the worker's runtime names the executable and the key itself
            name = re.escape(self.runner.executable.name)
            cause = re.sub(rf"^{name}( \(profiling key .*?\))? failed: ", "", cause)
        return messages.Failed(self.message.id, error.code, messages.as_text(cause))

    def _done(self) -> messages.Done:
        assert self.ticket is not None
        timing, times = self.ticket.timing, self.ticket.times
        assert timing is not None and times is not None  # the server's exporter observes all
        counters = dict(timing.counters or {}) if times.batch_size == 1 else {}
        timed = messages.Timed(timing.start_ns, timing.end_ns, counters, timing.is_estimate)
        outputs: list[Any] = [
            tensors.to_wire(output.on_host().copy())
            if output.size <= messages.INLINE_BYTES
            else {"shape": output.array.shape}
            for output in self.outputs
        ]
        return messages.Done(self.message.id, outputs, timed, self.arrived_ns, 0)


def _failed_input(error: ifrt.Error) -> ifrt.Error:
    """It quotes the first failure alone, or a long chain would repeat every link."""
    opening = "an input comes from a failed execution: "
    return ifrt.ExecutionError(opening + str(error).removeprefix(opening))
