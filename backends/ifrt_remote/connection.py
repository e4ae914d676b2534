"""One process's socket to the server, with the threads that read and write it."""

import collections
import contextlib
import os
import queue
import socket
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

from ifrt_py import DeadlineExceededError, Error, UnavailableError, extend
from ifrt_py.extend.helpers import OwnThread
from ifrt_remote import frames, messages

PATIENCE_SECONDS = 10
"""For the server's first answer, and before a fork."""

_WHOLE_BYTES = 16 * 1024  # the system sends so many at once or not at all
_Bell: TypeAlias = "queue.SimpleQueue[None]"


def connect(address: str, token: bytes | None = None) -> tuple[socket.socket, messages.Welcome]:
    """A socket on which the server has said welcome."""
    with contextlib.ExitStack() as on_failure:
        peer = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        try:
            peer.settimeout(PATIENCE_SECONDS)
            peer.connect(address)
            if not frames.is_same_user(peer):
                raise PermissionError
            with contextlib.suppress(BrokenPipeError):  # it may have said why it hung up
                peer.sendall(frames.encode(messages.Hello(1, messages.VERSIONS, token)))
            answer = frames.decode(frames.Reader(peer).next_frame(2**16), messages.Answer)
            peer.settimeout(None)
        except PermissionError:
            raise UnavailableError(
                f"the server at {address} is another user's; run it and its workers as one user"
            ) from None
        except (OSError, EOFError, Error) as error:
            raise UnavailableError(
                f"no server answers at {address} ({str(error) or 'it hung up'}); "
                f"start one with: ifrt serve --socket {address}"
            ) from None
        if not isinstance(answer, messages.Welcome):
            raise UnavailableError(f"the server at {address} refuses: {answer.message}")
        on_failure.pop_all()
        return peer, answer


class Connection:
    """Once it has failed, so do all its questions, those in progress too. It never reconnects.

    Args:
        released: Handles that are no longer needed. Each message takes them along.
    """

    def __init__(self, address: str, peer: socket.socket, released: collections.deque[int]) -> None:
        self._address, self._socket, self._released = address, peer, released
        self._failure: str | None = None
        self._waiting: dict[int, Callable[[Any], object]] = {}
        self._sending, self._room = threading.RLock(), threading.Condition()
        self._unsent = collections.deque[tuple[bytearray, "_Bell | None"]]()
        self._wake_sender: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False is the last
        self._reader = OwnThread(self._read, "ifrt-remote-read")
        OwnThread(self._send_queued, "ifrt-remote-send")

    def ask(self, question: messages.Question, timeout: float | None = None) -> Any:
        """Waits for the answer, and raises if it is a failure."""
        answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.ask_later(question, answers.put)
        try:
            answer = answers.get(timeout=timeout)
        except queue.Empty:
            raise DeadlineExceededError(f"the server at {self._address} does not answer") from None
        if type(answer) is messages.Failed:
            raise error_of(answer)
        return answer

    def ask_later(self, question: messages.Question, take: Callable[[Any], object]) -> None:
        """Has `take` called with the answer, on the reading thread. It must not block."""
        frame = frames.encode(question)
        self._waiting[question.id] = take
        if self._failure is None:
            try:
                self._send(frame)
            except BaseException:  # Ctrl-C: it may never be answered
                self._forget(question.id)
                raise
        elif self._waiting.pop(question.id, None) is not None:
            take(messages.Failed(question.id, "UNAVAILABLE", self._failure))

    def tell(self, *news: messages.FromWorker) -> None:
        """Sends messages that get no answer."""
        self._send(bytearray().join(map(frames.encode, news)))

    def tell_soon(self, *news: messages.FromWorker) -> None:
        """The same on another thread. It takes no lock, so a finalizer may call it."""
        if self._failure is None:
            self._queue(self._after_releases(bytearray().join(map(frames.encode, news))), None)

    @property
    def is_full(self) -> bool:
        return len(self._waiting) >= messages.MAX_CALLS

    def wait_for_room(self) -> None:
        with self._room:
            self._room.wait_for(lambda: not self.is_full)

    @property
    def is_reading_thread(self) -> bool:
        return self._reader.is_current()

    def close(self) -> None:
        """The reading thread does the rest."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def disown(self) -> None:
        """In a forked child, which must neither use its parent's socket nor keep it open."""
        if (descriptor := self._socket.detach()) >= 0:
            os.close(descriptor)

    def _send(self, frame: bytearray) -> None:
        """Frames leave in the order of these calls, so a release never overtakes its handle."""
        frame = self._after_releases(frame)
        if len(frame) <= _WHOLE_BYTES and not self._unsent:
            self._write(frame)
            return
        # On this thread, Ctrl-C could leave half of it sent, and nothing after it readable.
        sent: _Bell = queue.SimpleQueue()
        self._queue(frame, sent)
        if self._failure is None:
            sent.get()

    def _after_releases(self, frame: bytearray) -> bytearray:
        handles = []
        with contextlib.suppress(IndexError):  # another thread has taken the last
            while self._released:
                handles.append(self._released.popleft())
        return frames.encode(messages.Release(handles)) + frame if handles else frame

    def _queue(self, frame: bytearray, sent: "_Bell | None") -> None:
        self._unsent.append((frame, sent))
        self._wake_sender.put(True)

    def _write(self, frame: bytearray) -> None:
        with self._sending:
            try:
                self._socket.sendall(frame)
            except OSError as error:
                if error.errno is None:  # it is a signal handler's, such as a timeout
                    raise
                self.close()  # the reading thread then fails all that waits

    def _send_queued(self) -> None:
        is_open = True
        while is_open:
            is_open = self._wake_sender.get()
            while self._unsent:
                self._write(self._unsent[0][0])
                if (sent := self._unsent.popleft()[1]) is not None:
                    sent.put(None)
        with self._sending:
            self._socket.close()

    def _forget(self, number: int) -> None:
        self._waiting.pop(number, None)
        if len(self._waiting) == messages.MAX_CALLS - 1:
            with self._room:
                self._room.notify_all()

    def _read(self) -> None:
        reader, reason = frames.Reader(self._socket), "it has stopped"
        try:
            while (refusal := self._deliver(reader.next_frame())) is None:
                pass
            reason = refusal
        except (OSError, EOFError):
            pass
        except Error as error:
            reason = str(error)
        finally:
            self._fail_all(
                f"the connection to the server at {self._address} is lost: {reason}; "
                "make a new client once it is back"
            )

    def _deliver(self, frame: memoryview) -> str | None:
        """Gives the server's reason if it is hanging up."""
        answer = frames.decode(frame, messages.Answer)
        if answer.id == 0:
            return str(answer.message)
        if (take := self._waiting.get(answer.id)) is not None:
            take(answer)
        self._forget(answer.id)
        return None

    def _fail_all(self, failure: str) -> None:
        self._failure = failure
        self.close()
        self._wake_sender.put(False)
        for number in list(self._waiting):
            if (take := self._waiting.pop(number, None)) is not None:
                take(messages.Failed(number, "UNAVAILABLE", failure))
        with self._room:
            self._room.notify_all()


def error_of(answer: messages.Failed) -> Error:
    return extend.error_from_code(answer.code, answer.message)
