"""Bugs of the kinds that real devices have, with which `make planted-bugs` measures the suite."""

from planted_bugs import kernels, runtime

CAUGHT_BY = kernels.CAUGHT_BY | runtime.CAUGHT_BY
"""Each broken backend, and a part of the suite that has to fail on it.

Running only that part saves time: if a part fails, so does the whole.
"""
