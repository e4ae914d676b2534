"""Plants each bug in a backend, and says whether the conformance suite catches it."""

import argparse
import sys

from ifrt_py import testing
from ifrt_py.testing.report import smallest_failures
from own_backends import registered
from planted_bugs import CAUGHT_BY, kernels, runtime


def failures(backend, only):
    with registered(backend) as name:
        return testing.run(name, only=only).with_status(testing.Status.FAILED)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("word", nargs="?", default="", help="only the bugs with this in their name")
    word = parser.parse_args().word.lower()
    bugs = {bug: only for bug, only in CAUGHT_BY.items() if word in bug.__name__.lower()}
    if not bugs:
        parser.error(f"no bug has {word!r} in its name")
    # A test that fails without the bug would prove nothing.
    if spurious := failures(runtime.Tampered, set(bugs.values())):
        sys.exit(f"{spurious[0].test} fails with no bug planted: {spurious[0].detail}")

    missed = need_size = 0
    for bug, only in bugs.items():
        found = failures(bug, only)
        if bug in kernels.CAUGHT_BY:  # If the planted code merely raises, the suite saw nothing.
            found = [each for each in found if each.detail.startswith(("output", "in call"))]
        missed += not found
        need_size += bool(found) and all(each.test.sample.startswith("large_") for each in found)
        verdict = smallest_failures(found)[0].test if found else f"MISSED by {only}"
        print(f"{bug.__name__:<56} {verdict}", flush=True)
    print(f"caught {len(bugs) - missed} of {len(bugs)}; {need_size} only by large op samples")
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
