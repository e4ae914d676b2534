"""The report as one web page that loads nothing from anywhere."""

import base64
import hashlib
import json
import string
from collections.abc import Sequence
from importlib import resources

from ifrt_profiling.analysis.books import Books
from ifrt_profiling.analysis.trace import Trace
from ifrt_profiling.report.page_data import PageData
from ifrt_py.extend.helpers import files

MAX_REQUESTS = 50_000
MAX_BYTES = 19_000_000

_SCRIPTS = ("elements.js", "search.js", "timeline.js", "detail.js", "page.js")


def write_html(trace: Trace, path: files.FilePath, by: str = "tenant") -> None:
    """Writes the page, with its costs first grouped by the custom option `by`."""
    write(trace._books(), path, by)


def write(books: Books, path: files.FilePath, by: str, chosen: Sequence[int] = ()) -> None:
    """The page opens on the first of the requests `chosen`, or on the slowest."""
    frame, style, *scripts = (
        (resources.files(__package__) / name).read_text(encoding="utf-8")
        for name in ("page.html", "page.css", *_SCRIPTS)
    )
    script, source, count = (
        "\n".join(['"use strict";', *scripts]),
        PageData(books, by),
        MAX_REQUESTS,
    )
    while True:
        # With "<" escaped, no text of a user's can end the element that holds the data.
        data = json.dumps(source.of(chosen, count), separators=(",", ":")).replace("<", "\\u003c")
        if len(data) <= MAX_BYTES or count <= 1:
            break
        count = int(min(count, books.size) * 0.8 * MAX_BYTES / len(data)) or 1
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    parts = {"digest": digest, "style": style, "script": script, "data": data}
    with files.replacing(path) as file:
        file.write(string.Template(frame).substitute(parts).encode())
