"""The part of `ifrt record` that runs inside the program, once that has imported JAX or us."""

import itertools
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from ifrt_profiling import Ledger
from ifrt_py import Client, Error
from ifrt_py.client import ON_NEW_CLIENT
from ifrt_py.system.once import once

LEDGER, FIRST = "IFRT_RECORD", "IFRT_RECORD_FIRST"
"""The variables that name the file, and the id of the program's first Python process."""

_SAVE_SECONDS = 2.0

_ledgers = weakref.WeakKeyDictionary[Ledger, int]()  # and the process of each
_counts: dict[int, "itertools.count[int]"] = {}  # of clients, by process


def start(on_new_client: Callable[[Client], object]) -> None:
    """Gives each client a ledger, and has the default one take all that JAX executes."""
    if _keep_ledger not in ON_NEW_CLIENT:
        ON_NEW_CLIENT.extend([_keep_ledger, on_new_client])
    if "jax" in sys.modules:
        _instrument()


def save() -> None:
    """For a process that is about to end with no exit handlers, and may hold any lock."""

    def write() -> None:
        for ledger, process in list(_ledgers.items()):
            if process == os.getpid() and ledger._writer:
                ledger._writer.prepare_to_end()

    (writing := threading.Thread(target=write, name="ifrt-save", daemon=True)).start()
    writing.join(_SAVE_SECONDS)


@once
def _instrument() -> Any:
    return import_module("ifrt_xla").instrument()


def _keep_ledger(client: Client) -> None:
    path, process = Path(os.environ[LEDGER]), os.getpid()
    count = next(_counts.setdefault(process, itertools.count(1)))
    if count > 1 or os.environ[FIRST] != str(process):
        path = path.with_stem(f"{path.stem}.{process}" + f"-{count}" * (count > 1))
    try:
        _ledgers[Ledger(client, capacity=1, path=path)] = process
    except Error as error:
        logging.getLogger("ifrt_py").error("not recording %r: %s", client, error)
    if count == 1 and (util := sys.modules.get("multiprocessing.util")) is not None:
        util.Finalize(None, save, exitpriority=0)  # a forked worker ends with `os._exit`
