"""The numbers of requests and executions."""

import itertools
import os
import secrets

from ifrt_py.system.once import once

# Requests and executions share one sequence, so an id also says which of two came first.
IDS = itertools.count(1)
next_id = IDS.__next__

_origin = 0


def across_processes(number: int) -> int:
    """An id that no other process has, for when several ledgers are read together."""
    return (_origin or _first_origin()) + number


@once
def _first_origin() -> int:
    os.register_at_fork(after_in_child=_new_origin)
    return _new_origin()


def _new_origin() -> int:
    global _origin
    _origin = secrets.randbits(52)  # JSON's readers keep 53 bits
    return _origin
