"""A server inside the test's process, a peer that speaks raw messages, and a server's books."""

import contextlib
import itertools
import math
import socket
import threading
import time

import ifrt_profiling
import ifrt_py as ifrt
from gates import PATIENCE
from ifrt_py.system.workers import Workers
from ifrt_remote import frames, messages
from ifrt_server.inference.model import Model
from ifrt_server.remote.profiler import Profiler
from ifrt_server.remote.runners import Runners
from ifrt_server.remote.session import Session, Shared
from ifrt_server.server import Server, Settings


class Peer:
    """A worker that may break every rule."""

    def __init__(self, own, hello=True):
        self.socket, self._reader, self.numbers = own, frames.Reader(own), itertools.count(1)
        own.settimeout(PATIENCE)
        if hello:
            assert type(self.ask(messages.Hello, messages.VERSIONS)) is messages.Welcome

    @classmethod
    def at(cls, address, hello=True):
        own = socket.socket(socket.AF_UNIX)
        own.connect(address)
        return cls(own, hello)

    def send(self, kind, *fields, **named):
        self.socket.sendall(frames.encode(kind(number := next(self.numbers), *fields, **named)))
        return number

    def read(self):
        return frames.decode(self._reader.next_frame(), messages.Answer)

    def ask(self, kind, *fields, **named):
        self.send(kind, *fields, **named)
        return self.read()

    def call(self, executable, args, outputs):
        """The fields of an `Execute`."""
        member = messages.Member(next(self.numbers), 0, {"k": "v"}, 1, "when told")
        return executable, args, [], outputs, [member], 0, 1, 0, math.inf, 0, 0, 0

    def close(self):
        self.socket.close()


@contextlib.contextmanager
def inner_server(**served):
    """Gives a function that makes a `Peer`, with the thread of its session."""

    with Server(Settings()) as server:
        models = {name: Model(server, name, p, "onnxruntime") for name, p in served.items()}
        runners = Runners(server, models, "onnxruntime", lambda _: "onnxruntime", is_trusted=False)
        shared = Shared(server, runners, Profiler(), Workers("test"), {})
        server.callback(shared.profiler.close)

        def connect(hello=True):
            own, theirs = socket.socketpair()
            (thread := threading.Thread(target=Session(theirs, shared).run, daemon=True)).start()
            return Peer(own, hello), thread

        yield connect


def until(condition):
    """Its first true answer. Nothing tells another process of such a change."""
    deadline = time.monotonic() + PATIENCE
    while not (answer := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return answer


def books(served, *keys):
    """The server's ledger, once the requests with these keys have ended in it."""

    def with_all():
        with contextlib.suppress(ifrt.Error):
            loaded = ifrt_profiling.load(served.folder / "ledger.jsonl")
            return {each.key for each in loaded.requests()} >= set(keys) and [loaded]

    return until(with_all)[0]
