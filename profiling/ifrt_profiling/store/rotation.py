"""Makes room for a new ledger file. It moves and deletes only that ledger's own older files."""

import contextlib
import itertools
import os
import re
import shlex
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ifrt_profiling.store import ledger_lines, schema
from ifrt_profiling.store.gaps import Gaps, gaps_of
from ifrt_profiling.store.schema import FileMark
from ifrt_profiling.text import counted
from ifrt_py.extend.helpers import files


def rotate(target: Path, backups: int, note_removal: Callable[[Gaps, Gaps], None]) -> None:
    """Renames `target` to `target.1`, and each older file to the next name that is not another's.

    If that deletes the oldest, `note_removal` gets what was in it, and what its marks said.
    """
    numbered = (Path(f"{target}.{number}") for number in itertools.count(1))
    usable = (name for name in numbered if not os.path.lexists(name) or _is_own(name, target))
    names = [target]
    # Up to the first gap, so that trying again after a failure pushes nothing more out.
    while names[-1].exists() and len(names) <= backups:
        names.append(next(usable))
    if names[-1].exists():
        contents = _contents(names[-1])
        names[-1].unlink()
        note_removal(*contents)
    for newer, older in reversed(list(itertools.pairwise(names))):
        newer.chmod(
            newer.stat().st_mode & files.OWNER_ONLY
        )  # earlier releases let others read them
        newer.replace(older)


def remarks(paths: Sequence[Path]) -> Iterator[str]:
    """One for each ledger among `paths` that has older files which are not among them."""
    given = {path.resolve() for path in paths}
    for target in sorted(filter(Path.is_file, given)):
        with contextlib.suppress(OSError):
            numbered = re.compile(rf"{re.escape(target.name)}\.\d+").fullmatch
            others = {each for each in target.parent.iterdir() if numbered(each.name)} - given
            if count := sum(_is_own(each, target) for each in others):
                yield (
                    f"This leaves out {counted(count, 'older file')} of {target.name}; "
                    f"for all of them, name {shlex.quote(str(target))}*"
                )


def _is_own(path: Path, target: Path) -> bool:
    """Whether it was once `target`. A ledger from before there were marks is taken to have been."""
    status = path.lstat()
    if stat.S_ISREG(status.st_mode) and status.st_uid == target.stat().st_uid:
        with contextlib.suppress(OSError, schema.NewerFormatError):
            with path.open(encoding="utf-8", errors="replace") as file:
                lines, _ = ledger_lines.read_lines([file.readline(2**20)])
            return any(not isinstance(e, FileMark) or e.name == target.name for e in lines)
    return False


def _contents(path: Path) -> tuple[Gaps, Gaps]:
    """What is lost with the file, and what its marks say was lost before."""
    records, requests, marks = 0, 0, []
    with path.open(encoding="utf-8", errors="replace") as file:
        while lines := file.readlines(2**17):
            for event in ledger_lines.read_lines(lines)[0]:
                if isinstance(event, schema.Record):
                    records += 1
                    requests += event.request_id is None
                elif isinstance(event, schema.End):
                    requests += not event.is_revision
                elif isinstance(event, FileMark):
                    marks.append(event)
    return Gaps(records, requests), gaps_of(marks)
