"""Sends one connection's answers, and never lets a slow peer hold up another thread."""

import contextlib
import functools
import logging
import queue
import socket
import threading
import time
from collections.abc import Callable

import ifrt_py as ifrt
from ifrt_remote import frames, messages
from ifrt_server.errors import as_error

MAX_QUESTIONS = 4 * messages.MAX_CALLS
"""That a connection has asked, and whose answers it has not read."""


class Writer:
    """Its thread sends what could not be sent at once, and does its session's other small jobs.

    `lock` is the session's. It is held in the calls of `expect` and of the two that answer.

    Attributes:
        questions: The bytes of each that has not been answered, by its id.
        question_bytes: Their sum.
        answered_at: When it last sent an answer, on the clock of `time.monotonic`.
    """

    def __init__(self, peer: socket.socket, lock: threading.Lock) -> None:
        self._socket, self._lock = peer, lock
        self.questions: dict[int, int] = {}
        self.question_bytes, self.answered_at = 0, 0.0
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._unsent = 0  # the answers among the jobs, which a later one must not overtake
        self._thread = threading.Thread(target=self._run, name="ifrt-session-write", daemon=True)
        self._thread.start()

    def expect(self, number: int, size: int) -> None:
        """Notes a question. What it raises ends the connection."""
        if not number or number in self.questions:
            raise ifrt.InvalidArgumentError(f"a question cannot have the id {number}")
        if len(self.questions) >= MAX_QUESTIONS:
            raise ifrt.ResourceExhaustedError(f"this client has {MAX_QUESTIONS:,} answers unread")
        self.questions[number] = size
        self.question_bytes += size

    def answer(self, answer: messages.Answer) -> None:
        frame, sent = _frame_of(answer.id, lambda: answer), 0
        if not self._unsent:
            with contextlib.suppress(OSError):
                sent = self._socket.send(frame, socket.MSG_DONTWAIT)
        if sent == len(frame):
            self._note_answered(answer.id)
        else:
            self._queue(answer.id, lambda: frame[sent:])

    def answer_with(self, number: int, make: Callable[[], messages.Answer]) -> None:
        """For an answer that is large, or slow to make. `make` is called without the lock."""
        self._queue(number, functools.partial(_frame_of, number, make))

    def later(self, job: Callable[[], object]) -> None:
        """Has `job` called under the lock. Any thread may ask."""
        self._jobs.put(functools.partial(self._locked, job))

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Gives the peer a second to take what is left."""
        self._jobs.put(None)
        self._thread.join(1)
        self.hang_up()
        self._thread.join()

    def _queue(self, number: int, frame: Callable[[], bytearray]) -> None:
        self._unsent += 1
        self._jobs.put(functools.partial(self._send, number, frame))

    def _run(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                job()
            except Exception:
                logging.getLogger("ifrt_server").exception("a worker's connection failed")
                self.hang_up()
            del job  # it may hold a large array

    def _locked(self, job: Callable[[], object]) -> None:
        with self._lock:
            job()

    def _send(self, number: int, frame: Callable[[], bytearray]) -> None:
        with contextlib.suppress(OSError):  # the reading thread finds that the peer is gone
            self._socket.sendall(frame())
        with self._lock:
            self._unsent -= 1
            self._note_answered(number)

    def _note_answered(self, number: int) -> None:
        self.question_bytes -= self.questions.pop(number, 0)
        self.answered_at = time.monotonic()


def failed(number: int, cause: Exception) -> messages.Failed:
    error = as_error(cause)
    return messages.Failed(number, error.code, messages.as_text(str(error)))


def _frame_of(number: int, make: Callable[[], messages.Answer]) -> bytearray:
    try:
        return frames.encode(make())
    except Exception as error:
        return frames.encode(failed(number, error))
