"""The report as one web page that loads nothing from anywhere."""

import base64
import hashlib
import re
import shlex
import zlib
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import attrs

from ifrt_profiling.analysis.books import STATES
from ifrt_profiling.analysis.causes import CAUSES
from ifrt_profiling.analysis.changes.steps import Step, Steps
from ifrt_profiling.analysis.trace import Trace
from ifrt_profiling.analysis.view import View
from ifrt_profiling.analysis.wording import IDLE_WAIT
from ifrt_profiling.report import figures
from ifrt_profiling.report.all_requests import AllRequests, Lanes
from ifrt_profiling.report.page_data import PageData
from ifrt_profiling.store import schema
from ifrt_profiling.text import ROUTE
from ifrt_py.extend.helpers import files

MAX_LISTED, MAX_REQUESTS = 50_000, 2_000_000
MAX_BYTES = 19_500_000

_PACKED_SHARE = 3 / 4  # base64 takes four bytes for three
_COLUMNS_SHARE = 0.8
_MANY_REQUESTS = 500_000  # past this, a shorter list leaves time and memory for the figures
_MAX_PLAIN_BYTES, _MAX_JSON_BYTES = 1_000_000, 40_000_000
_SCRIPTS = (
    *("data.js", "elements.js", "search.js", "figures.js", "plots.js", "timeline.js"),
    *("detail.js", "tables.js", "page.js"),
)


def write_html(trace: Trace, path: files.FilePath, by: str = "tenant") -> None:
    """Writes the page, with its costs first grouped by the custom option `by`."""
    view = View(trace._books())
    write(view, figures.steps_of(view, by), path, by)


def write(
    view: View,
    steps: Steps,
    path: files.FilePath,
    by: str,
    chosen: Sequence[int] = (),
    sources: Sequence[str] = ("FILE",),
) -> None:
    """The page opens on the first of the requests `chosen`, or on the slowest.

    `sources` are the files, for the commands that it shows.
    """
    frame, style, *scripts = (
        (resources.files(__package__) / name).read_text(encoding="utf-8")
        for name in ("page.html", "page.css", *_SCRIPTS)
    )
    origin_ns = view.period()[0] // 10**9 * 10**9 if view.has.any() else 0
    lanes, room = Lanes(view.books), int(MAX_BYTES * _PACKED_SHARE)
    view, everything = _latest_that_fit(view, by, origin_ns, lanes, int(room * _COLUMNS_SHARE))
    whole = _overview(view, steps, by, origin_ns, sources) | {"all": everything.layout}
    listed = PageData(view, by, origin_ns, lanes)
    text, packed = _data_that_fit(
        lambda count: whole | listed.of(chosen, count) | {"laneSets": list(lanes.sets)},
        int(view.has.sum()),
        room - everything.size,
    )
    # A browser unpacks in the background. A small page needs none of that, and is whole at once.
    blocks, is_packed = everything.blocks, len(text) > _MAX_PLAIN_BYTES
    script = "\n".join(scripts).encode()
    parts = {
        "digest": base64.b64encode(hashlib.sha256(script).digest()),
        "style": style.encode(),
        "script": script,
        "data": b'"%s"' % base64.b64encode(packed) if is_packed else text,
        "columns": base64.b64encode(
            b"".join(blocks if is_packed else map(zlib.decompress, blocks))
        ),
    }
    with files.replacing(path) as file:
        for index, piece in enumerate(re.split(r"\$(\w+)", frame)):  # the odd ones are names
            file.write(parts[piece] if index % 2 else piece.encode())


def _data_that_fit(data_for: Callable[[int], object], size: int, room: int) -> tuple[bytes, bytes]:
    """The JSON for as many of `size` requests as fit in the list, and the same compressed."""
    count = MAX_LISTED if size <= _MANY_REQUESTS else MAX_LISTED * 2 // 5
    while True:
        # With "<" escaped, no text of a user's can end the element that holds the data.
        text = schema.encode(data_for(count)).replace(b"<", rb"\u003c")
        packed = zlib.compress(text, 4)
        if (fit := min(room / len(packed), _MAX_JSON_BYTES / len(text))) >= 1 or count <= 1:
            return text, packed
        count = int(min(count, size) * 0.8 * fit) or 1


def _latest_that_fit(
    view: View, by: str, origin_ns: int, lanes: Lanes, room: int
) -> tuple[View, AllRequests]:
    """The page's remarks say if this has shortened the period."""
    count = MAX_REQUESTS
    while True:
        if len(requests := view.requests) > count:
            since_ns = int(view.books.start[requests[-count]]) // 1000 * 1000
            view = attrs.evolve(view, since_ns=since_ns)
        everything = AllRequests(view, by, origin_ns, lanes, room)
        if everything.size <= room or count <= 1:
            return view, everything
        count = max(int(min(count, len(requests)) * 0.9 * room / everything.size), 1)


def _overview(
    view: View, steps: Steps, by: str, origin_ns: int, sources: Sequence[str]
) -> dict[str, Any]:
    bounds = (None if ns is None else ns - origin_ns for ns in (view.since_ns, view.until_ns))
    return {
        "originSeconds": origin_ns // 10**9,
        "by": by,
        "states": STATES,
        "causes": CAUSES,
        "idleWait": IDLE_WAIT,
        "remarks": [figures.period(view), *figures.remarks(view)] if view.has.any() else [],
        "steps": [step.at_ns - origin_ns for step in steps.found],
        "stepGroupings": [_grouping(step, by) for step in steps.found],
        "stepTexts": steps.sentences(),
        "sources": shlex.join(sources),
        "bounds": list(bounds),
        "where": [f"{name}={value}" for name, value in view.where],
    }


def _grouping(step: Step, by: str) -> str:
    """What to group the costs by, so that they show the step's cause."""
    scope = step.change.causes[0].scope if step.change.causes else {}
    if "host" in scope:
        return "worker"
    return by if by in scope else ROUTE if list(scope) == [ROUTE] else "executable"
