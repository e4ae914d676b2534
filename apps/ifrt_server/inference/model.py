"""One served model: its queue, and a request's way through it, whichever way that came."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

import ifrt_py as ifrt
from ifrt_profiling.collect.http import bounded
from ifrt_py import extend, serving
from ifrt_py.core import arguments
from ifrt_server import queues
from ifrt_server.inference import parameters
from ifrt_server.inference.statistics import Statistics
from ifrt_server.inference.tensors import Port, Tensor
from ifrt_server.server import Server

VERSION = "1"
"""The only version of each model."""

_SMALL_BYTES = 64 * 1024  # the event loop can afford to launch so much itself


class Query(NamedTuple):
    """An inference request. With no `outputs`, it asks for all."""

    id: str
    parameters: Mapping[str, Any]
    inputs: Sequence[Tensor]
    outputs: Sequence[str]


class Answer(NamedTuple):
    """`id` finds the request in the ledger. Each output has the dtype of its port's datatype."""

    id: str
    parameters: Mapping[str, int]
    outputs: Sequence[tuple[Port, np.ndarray[Any, Any]]]

    def head(self, model: "Model") -> dict[str, Any]:
        return {"model_name": model.name, "model_version": VERSION, "id": self.id}


class Model:
    """Compiles a program, and batches its requests if that is shown to change no answer.

    Attributes:
        why_alone: Why each of its requests runs alone, or None if they are batched.
    """

    def __init__(self, server: Server, name: str, program: ifrt.Program, backend: str) -> None:
        if others := [spec.path for spec in program.inputs if spec.dtype.kind == "O"]:
            raise ifrt.UnimplementedError(
                f"{name}: its input {others[0]} is a sequence, a map or optional, and the protocol "
                "has only tensors; export it with tensors as inputs"
            )
        self.name, self.statistics, self._server = name, Statistics(), server
        self._backend, self._format = backend, program.format
        self.program, self.client = attrs.evolve(program, name=name), server.client(backend)
        self.executable = self.client.compile(queues.flattened(self.program))
        self.queue, self.why_alone = queues.batching_queue(self.executable, server, to_host=True)
        server.enter_context(self.queue)
        self._inputs, self._outputs = (
            _ports(program.inputs, "input"),
            _ports(program.outputs, "output"),
        )

    def metadata(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "versions": [VERSION],
            "platform": self._format,
            "inputs": [port.metadata() for port in self._inputs.values()],
            "outputs": [port.metadata() for port in self._outputs.values()],
        }

    @contextlib.contextmanager
    def counting_failure(self) -> Iterator[None]:
        """For the whole of a request, from before it is decoded."""
        began = time.monotonic_ns()
        try:
            yield
        except BaseException:
            self.statistics.add_failure(time.monotonic_ns() - began)
            raise

    async def infer(self, query: Query) -> Answer:
        """Inside the query's `ifrt.request`, which gets its id and its parameters as options."""
        request = extend.REQUEST.get()
        assert request is not None
        if key := bounded(query.id):
            request.add_options({ifrt.PROFILING_KEY: key})
        given = parameters.read(query.parameters, self._backend)
        options = dict(given.custom_options)
        if self._server.settings.tenant_header is not None:  # a proxy sets it, and a caller cannot
            options.pop("tenant", None)
        request.add_options(options)

        args, wanted = self._arguments(query.inputs), self._wanted(query.outputs)
        timeout, is_small = (
            self._server.settings.timeout,
            sum(a.nbytes for a in args) <= _SMALL_BYTES,
        )
        ticket = self.queue.submit_for((), args, None, timeout, given.priority, here=is_small)
        outputs = dict(zip(self._outputs, await _result(ticket, given.patience), strict=True))
        found = [(port, port.stand_in(arguments.to_host(outputs[port.name]))) for port in wanted]

        times = ticket.times
        assert times is not None  # the server's exporter observes every client
        rows = 1 if self.why_alone or not found[0][1].ndim else len(found[0][1])
        self.statistics.add_success(time.monotonic_ns() - request.received_ns, rows, times)
        own_id = query.id or str(request.custom_options[ifrt.PROFILING_KEY])
        return Answer(own_id, times._asdict(), found)

    def _arguments(self, inputs: Sequence[Tensor]) -> list[Any]:
        named = {tensor.name: tensor for tensor in inputs}
        if len(named) < len(inputs):
            raise ifrt.InvalidArgumentError(
                f"{self.name} got two inputs of one name; send each once"
            )
        tensors = arguments.in_order(self.name, list(self._inputs), named)
        return [port.read(each) for port, each in zip(self._inputs.values(), tensors, strict=True)]

    def _wanted(self, names: Sequence[str]) -> list[Port]:
        if unknown := [name for name in names if name not in self._outputs]:
            listed = ", ".join(map(repr, list(self._outputs)[:16]))
            raise ifrt.InvalidArgumentError(
                f"{self.name} has no output {unknown[0]!r:.100}; it has {listed}"
            )
        return [self._outputs[name] for name in dict.fromkeys(names) or self._outputs]


async def _result(ticket: serving.Ticket, patience: float | None) -> list[Any]:
    """As in Triton, `patience` is only for the queue: a request that was launched is answered."""
    if patience is None:
        return await ticket
    has_expired = False

    def expire() -> None:
        nonlocal has_expired
        has_expired = ticket.waited is None and ticket.cancel()

    timer = asyncio.get_running_loop().call_later(patience, expire)
    try:
        return await ticket
    except ifrt.CancelledError:
        if has_expired:
            late = f"the request's timeout of {patience:g} s passed while it was queued"
            raise ifrt.DeadlineExceededError(late) from None
        raise
    finally:
        timer.cancel()


def _ports(specs: Sequence[ifrt.ArraySpec], role: str) -> dict[str, Port]:
    """By the program's own names, or else as input0, input1 and so on."""
    names = [spec.path for spec in specs]
    if not all(names) or len(set(names)) < len(names):
        names = [f"{role}{index}" for index in range(len(specs))]
    return {
        name: Port(name, spec.dtype, _shape_of(spec))
        for name, spec in zip(names, specs, strict=True)
    }


def _shape_of(spec: ifrt.ArraySpec) -> tuple[int, ...] | None:
    if ... in spec.shape or spec.dtype.kind == "O":
        return None
    return tuple(size if isinstance(size, int) else -1 for size in spec.shape)
