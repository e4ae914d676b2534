"""The numbers of requests and executions."""

import itertools
import os
import secrets

from ifrt_py.system.once import once

# Requests and executions share one sequence, so an id also says which of two came first.
IDS = itertools.count(1)
next_id = IDS.__next__

origin = 0
"""What this process adds to an id to make it unique; 0 until `draw` has been called."""


def across_processes(number: int) -> int:
    """An id that no other process has, for when several ledgers are read together."""
    return (origin or draw()) + number


@once
def draw() -> int:
    """Draws `origin` at random, now and in each forked child."""
    os.register_at_fork(after_in_child=_new_origin)
    return _new_origin()


def _new_origin() -> int:
    global origin
    origin = secrets.randbits(52)  # JSON's readers keep 53 bits
    return origin
