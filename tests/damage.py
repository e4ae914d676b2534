"""Finds damage to bytecode on which jaxlib's reader crashes."""

import random

import pytest

SEARCH = """
import glob, os, resource, signal
import ifrt_py as ifrt

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
ifrt.Program.load("whole").text  # imports, once for all the children
for path in sorted(glob.glob("damaged-*")):
    if os.fork() == 0:
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.3)  # some damage hangs it, which is slow to tell
            ifrt.Program.load(path).text
        finally:
            os._exit(0)
    if os.wait()[1] in (signal.SIGSEGV, signal.SIGABRT):
        print(path)
        break
"""


def crashing_damage(whole, python, tmp_path):
    """The path of a file with such bytecode. The last two are the fixtures."""
    chance = random.Random(0)
    (tmp_path / "whole").write_bytes(whole)
    for index in range(300):
        data = bytearray(whole)
        for _ in range(3):
            data[chance.randrange(32, len(data))] = chance.randrange(256)
        (tmp_path / f"damaged-{index}").write_bytes(data)
    if not (crashing := python(SEARCH).strip()):
        pytest.skip("this jaxlib survives all of these")
    return tmp_path / crashing
