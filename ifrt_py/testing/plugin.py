"""The pytest options for `pytest --pyargs ifrt_py.testing --ifrt-backend NAME`.

pytest loads this in every run where the library is installed, so it stays light.
"""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    """Adds the suite's options."""
    group = parser.getgroup("ifrt", "the IFRT conformance suite")
    group.addoption(
        "--ifrt-backend",
        action="append",
        default=[],
        metavar="NAME",
        help="A backend to test; may be repeated.",
    )
    group.addoption(
        "--ifrt-quick",
        action="store_true",
        help="Take a few cases, and fewer random examples.",
    )
