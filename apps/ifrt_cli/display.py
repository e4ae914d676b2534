"""Results go to standard output, as a table or as JSON; progress goes to standard error."""

import json
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

import click

from ifrt_py.core.tables import table_text

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def echo_json(value: Any) -> None:
    """Prints strict JSON."""
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def echo_table(rows: Iterable[Sequence[object]]) -> None:
    """Prints rows with their columns lined up."""
    click.echo(table_text(rows, limit=2000))


def echo_notes(notes: Iterable[str]) -> None:
    """Prints what a reader should know before trusting the result."""
    for note in notes:
        click.echo(f"ifrt: note: {note}", err=True)


class Progress:
    """Shows what is going on, once it has taken long enough to wonder.

    On a terminal it rewrites one line every second; elsewhere it adds a line every ten.

    Attributes:
        doing: The text to show. Set it as the work goes on.
    """

    def __init__(self, doing: str) -> None:
        self.doing = doing
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._show, name="ifrt-progress", daemon=True)

    def __enter__(self) -> "Progress":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def _show(self) -> None:
        began, on_terminal = time.monotonic(), sys.stderr.isatty()
        erase = "\r\x1b[K" if on_terminal else ""
        while not self._done.wait(1 if on_terminal else 10):
            line = f"{erase}{self.doing} ({time.monotonic() - began:.0f} s)"
            click.echo(line, err=True, nl=not on_terminal)
        click.echo(erase, err=True, nl=False)
