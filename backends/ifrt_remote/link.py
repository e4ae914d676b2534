"""A client's hold on its server, which lasts through forks, and the handles that it has there."""

import collections
import contextlib
import itertools
import os
import socket
import threading
import time
import weakref
from typing import Any

from ifrt_py import Error, FailedPreconditionError, UnavailableError, extend
from ifrt_py.extend.helpers import once
from ifrt_remote import messages
from ifrt_remote.connection import PATIENCE_SECONDS, Connection, connect
from ifrt_remote.ends import Ends


class Link:
    """Each process has a connection of its own, which closes when nothing needs it any more.

    A parent opens its child's connection just before the fork, with a copy of all its handles. So
    the child loses nothing if the parent goes first, and what it holds is freed when it dies.

    Attributes:
        formats: The program formats that the server takes.
        numbers: For questions and handles.
    """

    _connection: Connection | None

    def __init__(self, address: str) -> None:
        peer, welcome = connect(address)
        self.address, self.formats, self.numbers = address, welcome.formats, itertools.count(1)
        self._for_children: dict[int, int | str] = {}  # by the thread that is forking
        self._released = collections.deque[int](maxlen=messages.MAX_HANDLES)
        self._inherit(peer.detach())
        _ = self.connection
        _watch_forks().add(self)

    @property
    def connection(self) -> Connection:
        """A child makes its threads at first use, by when gevent may have patched them."""
        if self._process != os.getpid():
            raise FailedPreconditionError(
                "this process was forked behind Python's back, so it has no connection to the "
                "server; make the client after forking, or have uWSGI use --py-call-fork-hooks"
            )
        if self._connection is None:
            with self._starting.setdefault("lock", threading.RLock()):  # gevent's, if it is there
                if isinstance(self._inherited, str):
                    raise UnavailableError(self._inherited)
                if self._connection is None:
                    peer = socket.socket(fileno=self._inherited)
                    peer.settimeout(None)
                    connection = Connection(self.address, peer, self._released)
                    self._closing.detach()
                    self._close_with(connection.close)
                    self.ends, self._connection = Ends(connection), connection
        return self._connection

    def ask(self, question: messages.Question) -> Any:
        """For a question whose answer takes only the time on the wire, which a request is told."""
        if self.connection.is_full:
            self.connection.wait_for_room()
        began = time.monotonic_ns()
        answer = self.connection.ask(question)
        if (request := extend.REQUEST.get()) is not None:
            request.note_wire(began, time.monotonic_ns())
        return answer

    def release(self, handle: int, is_urgent: bool) -> None:
        """Lets go of a handle, with the next message unless it `is_urgent`. It takes no lock."""
        self._released.append(handle)
        if is_urgent and self._connection is not None:
            self._connection.tell_soon()

    def before_fork(self) -> None:
        try:
            forked = self.connection.ask(messages.Fork(next(self.numbers)), PATIENCE_SECONDS)
            inheritance: int | str = connect(self.address, forked.token)[0].detach()
        except Error as error:
            inheritance = f"this process was forked with no connection to its server: {error}"
        self._for_children[threading.get_ident()] = inheritance

    def after_fork_in_parent(self) -> None:
        _close(self._for_children.pop(threading.get_ident(), ""))

    def after_fork_in_child(self) -> None:
        own = self._for_children.pop(threading.get_ident(), "it was made during a fork")
        while self._for_children:
            _close(self._for_children.popitem()[1])
        self._closing.detach()
        if self._connection is not None:
            self._connection.disown()
        self._inherit(own)

    def _inherit(self, inherited: int | str) -> None:
        """Takes a connected socket's descriptor, or why there is none."""
        self._process, self._inherited = os.getpid(), inherited
        self._starting: dict[str, threading.RLock] = {}
        self._connection = None
        self._close_with(_close, inherited)

    def _close_with(self, close: Any, *args: Any) -> None:
        self._closing = weakref.finalize(self, close, *args)
        self._closing.atexit = False  # the last requests' ends are sent at the exit


class Handle:
    """Something that the server holds for as long as this lives."""

    __slots__ = ("is_large", "link", "number")

    def __init__(self, link: Link) -> None:
        self.link, self.number, self.is_large = link, next(link.numbers), True

    def __del__(self) -> None:
        self.link.release(self.number, self.is_large)


def _close(inheritance: int | str) -> None:
    if isinstance(inheritance, int):
        with contextlib.suppress(OSError):
            os.close(inheritance)


@once
def _watch_forks() -> "weakref.WeakSet[Link]":
    links = weakref.WeakSet[Link]()

    def for_each(method: Any) -> Any:
        return lambda: [method(link) for link in list(links)]

    os.register_at_fork(
        before=for_each(Link.before_fork),
        after_in_parent=for_each(Link.after_fork_in_parent),
        after_in_child=for_each(Link.after_fork_in_child),
    )
    return links
