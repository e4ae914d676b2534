"""Lets `ifrt record` write its last records before a call after which the process may be gone.

It handles no signal, so a signal does to the program just what it would do unrecorded. Each of
these wrappers only waits for a moment, and then makes the program's call as it was.
"""

import functools
import importlib
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

_HARMLESS = {signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH}
_HARMLESS |= {signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


def before_ending(call: Callable[[], object]) -> None:
    """For the ways to end that skip Python's exit handlers, as uvicorn's after SIGTERM does."""
    for name in ("_exit", "abort"):
        _Preceded(os, name, lambda *_: call())
    _Preceded(signal, "raise_signal", lambda *args: _is_fatal(*args[:1]) and call())
    for name, is_ours in {"kill": _includes_us, "killpg": _is_our_group}.items():
        _Preceded(os, name, lambda *a, ours=is_ours: _is_fatal(*a[1:2]) and ours(a[0]) and call())


def before_becoming_another_program(call: Callable[[], object]) -> None:
    for name in ("execv", "execve"):  # all others call these
        _Preceded(os, name, lambda *_: call())


def before_answering_its_parent(call: Callable[[], object]) -> None:
    """For a worker of `multiprocessing`. A `Pool` kills those as soon as it has their answers."""
    package = sys.modules.get("multiprocessing")
    if package is None or package.current_process().name == "MainProcess":
        return
    connection = importlib.import_module("multiprocessing.connection").Connection
    send = vars(connection)[name := "_send_bytes"]
    send = getattr(send, "__wrapped__", send)  # its parent may be a worker too

    @functools.wraps(send)
    def preceded(*args: Any) -> Any:
        call()
        return send(*args)

    setattr(connection, name, preceded)


class _Preceded:
    """Takes the place of a built-in function. As that does, it binds to no object, and pickles."""

    def __init__(self, module: Any, name: str, first: Callable[..., object]) -> None:
        self._function, self._name, self._first = getattr(module, name), name, first
        functools.update_wrapper(self, self._function)
        self.__module__ = module.__name__
        setattr(module, name, self)
        if self._function in os.supports_fd:
            os.supports_fd.add(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._first(*args)
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return repr(self._function)


def _is_fatal(number: Any = None) -> bool:
    is_signal = isinstance(number, int) and number in signal.valid_signals() - _HARMLESS
    return is_signal and signal.getsignal(number) is signal.SIG_DFL


def _includes_us(process: Any) -> bool:
    return process in (os.getpid(), 0, -os.getpgrp())


def _is_our_group(group: Any) -> bool:
    return group in (0, os.getpgrp())
