"""What happens to clients when the process forks or exits."""

import atexit
import logging
import os
import threading
import time
import weakref

from ifrt_py.runtime.execution import state
from ifrt_py.runtime.execution.client_state import DROPPED, ClientState
from ifrt_py.runtime.execution.streams import STREAMS
from ifrt_py.system.once import once

_CALL_PATIENCE_SECONDS = 30.0
_GRACE_SECONDS = 0.05

_clients: weakref.WeakKeyDictionary[ClientState, None] = weakref.WeakKeyDictionary()
_exiting = threading.Event()
is_exiting = _exiting.is_set


def register(client: ClientState) -> None:
    """Has `client` close at exit, and refuse to work in a forked child."""
    _clients[client] = None
    _watch_forks()
    # Last in, first out: ours must run before the handlers that shut a backend down.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


@once
def _watch_forks() -> None:
    os.register_at_fork(after_in_child=_after_fork)


def _all_clients() -> list[ClientState]:
    """The newest first, as one may be built on another."""
    alive = (reference() for reference in reversed(_clients.keyrefs()))
    return [*filter(None, alive), *DROPPED]


def _after_fork() -> None:
    for client in _all_clients():
        client.after_fork()
    state.after_fork()
    STREAMS.reset()


def _at_exit() -> None:
    _exiting.set()
    for client in _all_clients():
        try:
            client.close("the interpreter is exiting", _CALL_PATIENCE_SECONDS)
        except Exception:
            logging.getLogger("ifrt_py").exception("%r did not close", client.backend)
    STREAMS.drain()
    state.WAITERS.drain()
    # A daemon thread that returns from native code after shutdown has begun aborts the process.
    # All work has ended and new calls are refused, so a moment is enough for them to come out.
    if any(t.daemon and not t.name.startswith("ifrt-") for t in threading.enumerate()):
        time.sleep(_GRACE_SECONDS)
