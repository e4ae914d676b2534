"""The start and the end of clients, and what happens to them when the process forks or exits."""

import atexit
import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable

from ifrt_py.backend.streams import STREAMS
from ifrt_py.runtime.events.recorder import RECORDER
from ifrt_py.runtime.execution import state
from ifrt_py.runtime.execution.client_state import ClientState, Phase, all_clients, open_clients
from ifrt_py.system.once import once

_CALL_PATIENCE_SECONDS = 30.0
_GRACE_SECONDS = 0.05

_watchers: list[Callable[[ClientState], object]] = []
_exiting = threading.Event()
is_exiting = _exiting.is_set


def start(client: ClientState) -> None:
    """Has a new client observed like the others, closed at exit, and told of a fork."""
    watch_process()
    # Last in, first out: ours must run before the handlers that shut this backend down.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    for watcher in tuple(_watchers):
        watcher(client)
    RECORDER.note_new_client(client)


def close(client: ClientState, reason: str, patience: float = math.inf) -> None:
    """Refuses new calls, finishes the old, delivers their records, and closes the backend.

    If a call outlasts `patience` seconds, or is this thread's own, as under a signal handler, the
    last step is left to a later `close` or to the exit.
    """
    if client.phase in (Phase.CLOSED, Phase.FORKED):
        return
    is_idle = client.stop_calls(reason, patience)
    RECORDER.flush(client)
    if is_idle:
        RECORDER.close_all_of(client)
        client.close_backend()


def watch_clients(watcher: Callable[[ClientState], object]) -> Callable[[], None]:
    """Calls `watcher` with each open client, and with each later one before its first call.

    It may hear twice of a client that is being made just now. The result ends the watching.
    """

    def stop() -> None:
        with contextlib.suppress(ValueError):
            _watchers.remove(watcher)

    _watchers.append(watcher)
    try:
        for client in open_clients():
            watcher(client)
    except BaseException:
        stop()
        raise
    return stop


@once
def watch_process() -> None:
    """Has clients and subscriptions dealt with when the process forks or exits."""
    os.register_at_fork(after_in_child=_after_fork)
    atexit.register(_at_exit)


def _after_fork() -> None:
    for client in all_clients():
        client.after_fork(start)  # not at once: most children never use it, and need no ledger
    state.after_fork()
    STREAMS.reset()
    RECORDER.after_fork()


def _at_exit() -> None:
    _exiting.set()
    for client in all_clients():
        try:
            close(client, "the interpreter is exiting", _CALL_PATIENCE_SECONDS)
        except Exception:
            logging.getLogger("ifrt_py").exception("%r did not close", client.backend)
    RECORDER.close_all_of(None)
    STREAMS.drain()
    state.WAITERS.drain()
    # A daemon thread that returns from native code after shutdown has begun aborts the process.
    # All work has ended and new calls are refused, so a moment is enough for them to come out.
    if any(t.daemon and not t.name.startswith("ifrt-") for t in threading.enumerate()):
        time.sleep(_GRACE_SECONDS)
