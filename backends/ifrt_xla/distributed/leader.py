"""Puts the leader's work in one order, and tells it to the followers before doing it."""

import collections
import contextlib
import itertools
import json
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from ifrt_py import CompileError, Error, UnavailableError
from ifrt_xla.distributed import messages
from ifrt_xla.distributed.follower import BEAT_SECONDS
from ifrt_xla.distributed.followers import Followers
from ifrt_xla.store import Store

# How far a follower may lag before the leader waits for it.
MAX_LAG_MESSAGES = 4096
MAX_LAG_BYTES = 256 * 2**20

_T = TypeVar("_T")


class Leader:
    """Callers never enter XLA or wait on it themselves, so a lost follower cannot hang them.

    One thread sends and launches, one waits for executions to end, and one watches the followers.
    Any failure ends the job: after one, collectives could pair up wrongly with no sign.
    """

    def __init__(
        self, store: Store, process_count: int, patience: float, stall: float, shared: Sequence[Any]
    ) -> None:
        self.failure: str | None = None
        self._store = store
        self._patience = patience
        self._followers = Followers(store, process_count, patience, stall)
        self._changed = threading.Condition()
        self._unsettled: set[Future[Any]] = set()
        self._outbox: collections.deque[messages.Command] = collections.deque()
        self._sending = threading.Lock()
        self._sent = self._forgotten = self._lag_bytes = 0
        self._sizes: collections.deque[int] = collections.deque()
        self._stopped = threading.Event()

        self._numbers: dict[int, int] = {}
        self._next_number = itertools.count().__next__
        for value in shared:
            self.name(value, self.new_number())

        self._steps: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._endings: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        for tasks in (self._steps, self._endings):
            threading.Thread(target=_serve, args=(tasks,), name="ifrt-lead", daemon=True).start()
        self._watcher = threading.Thread(target=self._watch, name="ifrt-watch", daemon=True)
        self._watcher.start()

    # Names for arrays, programs and executables

    def new_number(self) -> int:
        return self._next_number()

    def name(self, value: _T, number: int) -> _T:
        """Notes that followers know `value` as `number`, and has them drop it when we do."""
        if self._numbers.setdefault(id(value), number) == number:
            weakref.finalize(value, self._forget, id(value)).atexit = False
        return value

    def number_of(self, value: object) -> int | None:
        return self._numbers.get(id(value))

    def _forget(self, identity: int) -> None:
        self._outbox.append(({"do": "free", "number": self._numbers.pop(identity)}, b""))

    # Work

    def tell_later(self, command: messages.Command) -> None:
        """Has `command` ride with the next message, unless it is large or many are waiting."""
        self._outbox.append(command)
        if len(command[1]) > messages.PART_BYTES // 16 or len(self._outbox) > 1024:
            self.do(None, lambda: None)

    def do(self, command: messages.Command | None, action: Callable[[], _T]) -> _T:
        """Sends `command` and calls `action`, after all earlier ones and before all later ones."""
        done: Future[_T] = self._new_future()

        def step() -> None:
            try:
                self._wait_for_room()
                self._send([] if command is None else [command])
                self._settle(done, action())
            except Exception as error:
                self._fail(self._explanation(error))

        self._steps.put(step)
        return done.result()

    def watch(self, completion: Any) -> "Future[None]":
        """A future for an execution's end, which fails if the job does. Call it inside `do`."""
        ended: Future[None] = self._new_future()

        def wait() -> None:
            try:
                completion.block_until_ready()
                self._settle(ended, None)
            except Exception as error:
                self._fail(self._explanation(error))

        self._endings.put(wait)
        return ended

    def wait_until_compiled(self, number: int) -> None:
        for index in self._followers.indices:
            answer = self._store.wait_for(f"compiled/{number}/{index}", self.check)
            if (refusal := json.loads(answer)) is not None:
                raise CompileError(f"process {index} could not compile it: {refusal}")
        self._store.delete(f"compiled/{number}")

    def check(self) -> None:
        if self.failure is not None:
            raise UnavailableError(f"{self.failure}; the job has stopped and must be started again")

    def stop(self) -> None:
        """Lets the followers finish and return. Raises if one of them fails at the last."""
        healthy = self.failure is None
        if healthy:
            self.do(({"do": "stop", "reason": None}, b""), lambda: None)
            with self._changed:
                self._changed.wait_for(lambda: self.failure or self._followers.all_left())
        self._stopped.set()
        self._watcher.join()
        for tasks in (self._steps, self._endings):
            tasks.put(None)
        if healthy:
            self.check()
            self._store.delete()

    def _new_future(self) -> "Future[Any]":
        with self._changed:
            self.check()
            self._unsettled.add(future := Future[Any]())
            return future

    def _settle(self, future: "Future[_T]", value: _T) -> None:
        with self._changed:
            if future in self._unsettled:
                self._unsettled.remove(future)
                future.set_result(value)

    def _send(self, commands: list[messages.Command]) -> None:
        with self._sending:
            waiting = [self._outbox.popleft() for _ in range(len(self._outbox))]
            size = messages.send(self._store, self._sent, [*waiting, *commands])
            with self._changed:
                self._sizes.append(size)
                self._lag_bytes += size
                self._sent += 1

    def _wait_for_room(self) -> None:
        with self._changed:
            while len(self._sizes) >= MAX_LAG_MESSAGES or self._lag_bytes >= MAX_LAG_BYTES:
                self.check()
                self._changed.wait()
            self.check()

    # Failure

    def _watch(self) -> None:
        try:
            while self.failure is None and not self._stopped.wait(BEAT_SECONDS):
                if problem := self._followers.poll(self._sent):
                    self._fail(problem)
                self._delete_what_all_have_done()
        except Error as error:
            self._fail(str(error))

    def _delete_what_all_have_done(self) -> None:
        first, done = self._forgotten, self._followers.done(self._sent)
        with self._changed:
            sizes = [self._sizes.popleft() for _ in range(min(done, self._sent) - first)]
            self._forgotten += len(sizes)
            self._lag_bytes -= sum(sizes)
            self._changed.notify_all()
        for number, size in enumerate(sizes, first):
            if (number + 1) % messages.MESSAGES_PER_FOLDER == 0:
                self._store.delete(messages.key(number).rpartition("/")[0])
            elif size > messages.PART_BYTES // 16:
                self._store.delete(messages.key(number))

    def _explanation(self, error: Exception) -> str:
        """A broken collective is usually a lost follower, so wait until that is known."""
        settled = time.monotonic() + 3 * BEAT_SECONDS
        with self._changed:
            self._changed.wait_for(
                lambda: self.failure or self._followers.all_heard_since(settled), 2 * self._patience
            )
        return f"process 0 failed: {type(error).__name__}: {error}"

    def _fail(self, reason: str) -> None:
        with self._changed:
            if self.failure is not None:
                return
            self.failure = reason
            while self._unsettled:
                self._unsettled.pop().set_exception(UnavailableError(reason))
            self._changed.notify_all()
        with contextlib.suppress(Error):
            self._outbox.clear()
            self._send([({"do": "stop", "reason": reason}, b"")])


def _serve(tasks: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    while (task := tasks.get()) is not None:
        task()
        del task  # it holds arrays
