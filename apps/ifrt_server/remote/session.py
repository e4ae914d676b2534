"""One worker's connection: what it asks, what it holds, and the bounds on both."""

import functools
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import ifrt_py as ifrt
from ifrt_py.backend import Pack
from ifrt_py.system.heap import release_free_memory
from ifrt_py.system.workers import Workers
from ifrt_remote import frames, messages, served, tensors
from ifrt_remote.connection import PATIENCE_SECONDS
from ifrt_server.remote.call import Call
from ifrt_server.remote.handles import Handles
from ifrt_server.remote.profiler import Profiler, Traces
from ifrt_server.remote.requests import Requests, worker_gone
from ifrt_server.remote.runners import Runner, Runners
from ifrt_server.remote.streams import Streams
from ifrt_server.remote.values import Value
from ifrt_server.remote.writer import Writer, failed
from ifrt_server.server import Server

MAX_FORKS = 16

_HELLO_BYTES = 4096
_QUIET_SECONDS = 0.25  # a worker may yet come for a large output


class Shared(NamedTuple):
    """What all sessions have in common.

    Attributes:
        slow_work: For compiles and the like, with a lane for each session.
        inheritances: The handles for forked children that have yet to connect, by token.
    """

    server: Server
    runners: Runners
    profiler: Profiler
    slow_work: Workers
    inheritances: dict[bytes, Handles]


class Session:
    """One thread reads and one writes, so a peer that is slow or silent holds up only its own.

    Attributes:
        is_draining: Whether it takes calls only for the requests that are open.
    """

    def __init__(self, peer: socket.socket, shared: Shared) -> None:
        self._socket, self._reader, self._shared = peer, frames.Reader(peer), shared
        self.handles, self.traces = Handles(), Traces(shared.profiler)
        self._writer = Writer(peer, lock := threading.Lock())
        self.later, self.answer, self.hang_up = (
            self._writer.later,
            self._writer.answer,
            self._writer.hang_up,
        )
        self._lock, self._requests, self._streams = lock, Requests(), Streams(self)
        self._tokens, self.is_draining = list[bytes](), False

    def run(self) -> None:
        """Reads until the peer is gone, and then frees all that it held."""
        try:
            self._greet()
            while True:
                self._take(self._reader.next_frame())
        except (OSError, EOFError):
            self.hang_up()
        except Exception as error:
            with self._lock:
                self.answer(failed(0, error))
        finally:
            self._free_all()
            self._writer.close()
            self._socket.close()

    @property
    def is_idle(self) -> bool:
        is_quiet = time.monotonic() - self._writer.answered_at > _QUIET_SECONDS
        return is_quiet and not self._writer.questions and not len(self._requests)

    # The reading thread

    def _greet(self) -> None:
        self._socket.settimeout(PATIENCE_SECONDS)
        hello = frames.decode(self._reader.next_frame(_HELLO_BYTES), messages.Hello)
        self._socket.settimeout(None)
        (oldest, newest), (own_oldest, own_newest) = hello.versions, messages.VERSIONS
        if (version := min(newest, own_newest)) < max(oldest, own_oldest):
            raise ifrt.FailedPreconditionError(
                f"it speaks the versions {own_oldest} to {own_newest} of the protocol, and this "
                f"client {oldest} to {newest}; install one release of ifrt-py for both"
            )
        if hello.token is not None:
            if (inherited := self._shared.inheritances.pop(hello.token, None)) is None:
                raise ifrt.NotFoundError("no connection has left its handles to this one")
            self.handles = inherited
        with self._lock:
            self.answer(messages.Welcome(hello.id, version, self._shared.runners.formats))

    def _take(self, frame: memoryview) -> None:
        message = frames.decode(frame, messages.FromWorker)
        with self._lock:
            match message:
                case messages.Release():
                    for handle in message.handles:
                        self.handles.release(handle)
                case messages.Cancel():
                    self._streams.cancel(message.call)
                case messages.Unfinished():
                    self._requests.forget(message.request_ids)
                case messages.Ended():
                    self._requests.end(message)
                case _:
                    self._writer.expect(message.id, len(frame))
                    try:
                        slow_part = self._begin(message)
                    except Exception as error:
                        self.answer(failed(message.id, error))
                    else:
                        if slow_part is not None:
                            work = functools.partial(self._do_slow_part, message.id, slow_part)
                            self._shared.slow_work.submit(self, work)

    def _begin(self, question: Any) -> Callable[[], messages.Answer] | None:
        """Does what depends on the order of messages. It may give the rest of the work."""
        number, handles, runners = question.id, self.handles, self._shared.runners
        match question:
            case messages.Execute():
                is_late = self.is_draining and not any(map(self._requests.has, question.members))
                call = Call(question, self._requests)
                check = _refuse_as_stopping if is_late else self.check_memory
                is_alone = len(self._writer.questions) == 1 and not self._reader.has_more
                self._streams.add(call, check, is_alone=is_alone)
            case messages.Put():
                self.check_memory()
                handles.add(number, Value.of(question.tensor))
                self.answer(messages.Made(number))
            case messages.Fetch():
                value = handles.get(question.array, Value)
                if not value.is_open:
                    raise ifrt.FailedPreconditionError("the array has not been computed yet")
                value.readers += 1
                self._writer.answer_with(number, functools.partial(self._fetch, number, value))
            case messages.Open():
                program, runner = runners.named(question.name)
                handles.add(number, runner)
                signature = served.signature_to_wire(program.signature)
                self.answer(messages.Opened(number, program.fingerprint, signature))
            case messages.Fork():
                token = self._leave_handles()
                self.answer(messages.Forked(number, token))
            case messages.Compile():
                self.check_memory()
                handles.add(number, None)
                return functools.partial(self._compile, question)
            case messages.Bind():
                self.check_memory()
                runner = handles.get(question.executable, Runner)
                values = [
                    handles.get(each, Value) if isinstance(each, int) else Value.of(each)
                    for each in question.arrays
                ]
                for value in values:
                    value.is_shared = True
                handles.add(number, None)
                return functools.partial(self._bind, question, runner, values)
            case messages.Collect():
                return self.traces.take(question.trace, number)
            case messages.Measure(executable=None):
                self.answer(messages.Measured(number, self._shared.server.memory_stats()))
            case messages.Measure(executable=int(handle)):
                measure = getattr(handles.get(handle, Runner).executable, question.figures)
                return lambda: messages.Measured(number, dict(measure()))
            case _:
                raise ifrt.InvalidArgumentError("a connection says hello only once")
        return None

    def check_memory(self, more: int = 0) -> None:
        if self.handles.bytes + self._writer.question_bytes + more > (
            limit := self._shared.server.settings.worker_bytes
        ):
            raise ifrt.ResourceExhaustedError(
                f"the server would hold more than {limit / 2**30:.3g} GiB for this client; delete "
                "arrays that it no longer needs, or raise the server's --worker-memory"
            )

    def _leave_handles(self) -> bytes:
        inheritances = self._shared.inheritances
        self._tokens = [token for token in self._tokens if token in inheritances]
        if len(self._tokens) >= MAX_FORKS:
            inheritances.pop(self._tokens.pop(0), None)
        self._tokens.append(token := secrets.token_bytes(16))
        inheritances[token] = self.handles.copy()
        return token

    def _free_all(self) -> None:
        with self._lock:
            self._streams.fail_all(worker_gone())
            self._requests.end_all()
            for token in self._tokens:
                self._shared.inheritances.pop(token, None)
            was_tracing, self.handles = bool(self.traces), Handles()
            self.traces = Traces(self._shared.profiler)
        if was_tracing:
            self._shared.profiler.stop()
        release_free_memory()

    # The threads for slow work

    def _do_slow_part(self, number: int, make: Callable[[], messages.Answer]) -> None:
        try:
            made = make()
        except Exception as error:
            made = failed(number, error)
        with self._lock:
            self.answer(made)
        release_free_memory()

    def _compile(self, question: messages.Compile) -> messages.Made:
        runner = self._shared.runners.compile(question.program, question.compiler_options)
        with self._lock:
            self.handles.replace(question.id, None, runner)
        return messages.Made(question.id)

    def _bind(self, question: messages.Bind, runner: Runner, values: list[Value]) -> messages.Made:
        bound, weights = self._shared.runners.bind(
            runner, values, Pack(question.packable, question.narrow)
        )
        with self._lock:
            self.handles.replace(question.id, None, bound)
            for given, own, shared in zip(question.arrays, values, weights, strict=True):
                if isinstance(given, int):
                    self.handles.replace(given, own, shared)
        binding = bound.executable._bound()
        return messages.Made(question.id, tuple(binding.packed), binding.unpacked)

    # The writing thread

    def _fetch(self, number: int, value: Value) -> messages.Fetched:
        self.later(value.note_read)  # once the answer, which shares its memory, has been sent
        return messages.Fetched(number, tensors.to_wire(value.on_host()))


def _refuse_as_stopping() -> None:
    raise ifrt.UnavailableError("the server is stopping; make a new client once it is back")
