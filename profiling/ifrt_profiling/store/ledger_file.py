"""The file that a ledger appends to."""

import bisect
import collections
import contextlib
import errno
import fcntl
import itertools
import math
import os
import stat
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ifrt_profiling.store import ledger_lines, rotation, schema
from ifrt_profiling.store.gaps import Gaps
from ifrt_py import Error, ExecutionRecord, FailedPreconditionError, InvalidArgumentError
from ifrt_py.extend import Event, RequestEnd
from ifrt_py.extend.helpers import files, once

MAX_BYTES, BACKUPS = 64 * 2**20, 9

_REMEMBERED = 65_536
_LONGEST_MARK = 192  # without the file's name
_MOST_REOPENINGS = 3  # for one batch


class LedgerFile:
    """Appends events to whatever file `path` leads to at the time, and rotates that.

    No two ledgers write one file. With `spare_paths`, this one gives way: it takes the next of
    those if its file is in use, or if a ledger of this process asks for the file later.
    `describe` gives the writer as it stands. Each file has that, and has it again when it changes.

    Attributes:
        lost: How many records could not be written, and how many other requests' outcomes.
        removed: How many records its rotation has deleted.
        missed: Gives how many never came to it.
    """

    def __init__(
        self,
        path: files.FilePath,
        describe: Callable[[], schema.Writer],
        max_bytes: int = MAX_BYTES,
        backups: int = BACKUPS,
        spare_paths: Iterable[Path] | None = None,
    ) -> None:
        self.lost = self.removed = 0
        self.missed: Callable[[], int] = int
        self._counted: dict[int | None, None] = {}  # the latest requests with a loss
        self._max_bytes, self._backups = max_bytes, backups
        self._spare_paths = None if spare_paths is None else iter(spare_paths)
        self._describe, self._writer, self._numbers = describe, describe().writer, itertools.count()
        self._untold = [0, 0]  # the records and requests that went since the last mark
        self._file: _HeldFile | None = None
        self._lock = threading.RLock()
        with files.explained(path, "write"):
            self._path = Path(path).absolute()
            self._current()
        with contextlib.suppress(OSError):  # a full disk shows in `lost`
            self._mark(self._current(), is_closed=False)
        _all_files().add(self)

    def append(self, events: Sequence[Event]) -> None:
        """Hands the events to the system at once, so that a kill does not lose them."""
        lines: collections.deque[bytes] = collections.deque()
        unwritten = len(events)
        with self._lock:
            try:
                stored = (schema.stored(event, self._writer) for event in events)
                lines.extend(map(ledger_lines.line_of, stored))
                try:
                    self._write_all(lines)
                finally:
                    unwritten = len(lines)
            except BaseException:
                self._count(events[len(events) - unwritten :])
                self._let_go()
                raise

    def close(self) -> None:
        """Says in the file that it is whole. A later `append` opens it again."""
        with self._lock:
            with contextlib.suppress(OSError, Error):
                if self._file or self.lost:  # a failure has let go of the file
                    self._mark(self._file or self._current(), is_closed=True)
            self._let_go()

    def _let_go(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _count(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, ExecutionRecord | RequestEnd):
                is_counted = isinstance(event, RequestEnd) and event.request_id in self._counted
                self.lost += not is_counted
                self._counted[event.request_id] = None
        if len(self._counted) > 2 * _REMEMBERED:
            self._counted = dict.fromkeys(list(self._counted)[-_REMEMBERED:])

    def _mark(self, file: "_HeldFile", *, is_closed: bool) -> None:
        place = self._writer, next(self._numbers), file.name, time.time_ns()
        mark = schema.FileMark(*place, is_closed, self.lost + self.missed(), *self._untold)
        file.write(collections.deque([ledger_lines.line_of(mark)]), 1)
        self._untold, file.is_marked = [0, 0], True

    def _write_all(self, lines: collections.deque[bytes]) -> None:
        """Opens the file again if the program closes all descriptors meanwhile, as daemons do."""
        reopenings = 0
        while lines:
            try:
                self._write_what_fits(lines)
            except OSError as error:
                if error.errno != errno.EBADF or reopenings == _MOST_REOPENINGS:
                    raise
                reopenings += 1
                self._let_go()

    def _write_what_fits(self, lines: collections.deque[bytes]) -> None:
        """Takes from `lines` those that reach the file whole."""
        file = self._current()
        if os.path.samestat(file.status(), Path(os.devnull).stat()):
            raise OSError(f"{self._path} leads to {os.devnull}")
        if not file.is_marked or file.size() == 0:  # logrotate may have emptied it
            self._mark(file, is_closed=False)
            file.writer = None
        writer = self._describe()
        heading = [] if writer == file.writer else [ledger_lines.line_of(writer)]
        size = file.size()
        room = math.inf if size is None else self._max_bytes - size - _LONGEST_MARK - len(file.name)
        room -= sum(map(len, heading))
        count = bisect.bisect(list(itertools.accumulate(map(len, lines))), room)
        if count or file.is_new:
            file.write(collections.deque(heading), len(heading))
            file.is_new, file.writer = False, writer
            file.write(lines, max(count, 1))
        else:
            rotation.rotate(self._path.resolve(), self._backups, self._note_removal)

    def _note_removal(self, contents: Gaps, earlier: Gaps) -> None:
        self.removed += contents.removed_records
        self._untold[0] += contents.removed_records + earlier.removed_records
        self._untold[1] += contents.removed_requests + earlier.removed_requests

    def _current(self) -> "_HeldFile":
        """The file at the path, which may have been moved or deleted since the last write."""
        if self._file is not None and not self._file.is_at(self._path):
            untold, self._untold = self._untold, [0, 0]  # for the new file, which lasts longer
            self.close()
            self._untold = untold
        while self._file is None:
            try:
                self._file = _HeldFile(self._path)
            except BlockingIOError:
                self._settle_conflict()
        return self._file

    def _settle_conflict(self) -> None:
        if self._spare_paths is not None:
            self._path = next(self._spare_paths)
        elif not any(other._gives_way(self._path) for other in list(_all_files())):
            raise FailedPreconditionError(
                f"another ledger is writing {self._path}; give each process a file of its own"
            ) from None

    def _gives_way(self, path: Path) -> bool:
        if self._spare_paths is None or not ((file := self._file) and file.is_at(path)):
            return False
        with self._lock:
            self.close()
            self._path = next(self._spare_paths)
        return True


def check(path: Path) -> None:
    """Raises what a `LedgerFile` that gives way would, and leaves no new file behind."""
    with files.explained(path, "write"), contextlib.suppress(BlockingIOError):
        is_new, file = not os.path.lexists(path), _HeldFile(path)
        if is_new and file.is_new:
            path.unlink()
        file.close()


class _HeldFile:
    """An open ledger file, for its owner alone. Raises `BlockingIOError` if another has it.

    Attributes:
        is_new: Whether it was empty, and has had no event since.
        is_marked: Whether its ledger has said in it that it is writing.
        writer: The latest description of that ledger that it holds.
    """

    def __init__(self, path: Path) -> None:
        self._path, self.name, self.is_marked = path, path.resolve().name, False
        self.writer: schema.Writer | None = None
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, files.OWNER_ONLY)
        self._identity = os.fstat(self._descriptor)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            size = self.size()
            self.is_new = not size
            if size is not None:
                self._take_over(path, size)
        except BaseException:
            self.close()
            raise

    def status(self) -> os.stat_result:
        """Raises if the program has closed all descriptors, as ours may then be its own file's."""
        if not os.path.samestat(status := os.fstat(self._descriptor), self._identity):
            raise OSError(errno.EBADF, f"{self.name} was closed")
        return status

    def size(self) -> int | None:
        """None for a pipe or a device."""
        status = self.status()
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def is_at(self, path: Path) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(path.stat(), self.status())
        return False

    def write(self, lines: collections.deque[bytes], count: int) -> None:
        """Writes the first `count` lines, and takes away those that reach the file whole."""
        chosen, before = list(itertools.islice(lines, count)), self.status()
        data, done = memoryview(b"".join(chosen)), 0
        try:
            while done < len(data):
                done += os.write(self._descriptor, data[done:])
        finally:
            file: int | Path = self._descriptor
            try:
                status = self.status()
            except OSError:  # it was closed meanwhile, so only the file knows what reached it
                file, status = self._path, self._path.stat()
                is_short = stat.S_ISREG(status.st_mode) and status.st_size < before.st_size + done
                if is_short or not os.path.samestat(status, before):
                    raise
            ends = list(itertools.accumulate(map(len, chosen)))
            whole = bisect.bisect(ends, done)
            if status.st_nlink or not before.st_nlink:  # or it was just deleted
                for _ in range(whole):
                    lines.popleft()
            if torn := done - (ends[whole - 1] if whole else 0):
                os.truncate(file, status.st_size - torn)

    def close(self, *, unlock: bool = True) -> None:
        """A child that was just forked may still share the lock, so closing alone is too little."""
        with contextlib.suppress(OSError):
            self.status()
            if unlock:
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            os.close(self._descriptor)

    def _take_over(self, path: Path, size: int) -> None:
        head = os.pread(self._descriptor, 4096, 0).decode(errors="replace")
        if not ledger_lines.has_a_line(head) and not ledger_lines.begins_a_line(head):
            raise InvalidArgumentError(f"{path} is not a ledger; choose another path")
        if self._identity.st_mode & 0o077:
            if os.geteuid() not in (0, self._identity.st_uid):
                raise InvalidArgumentError(
                    f"{path} belongs to another user, and others can read it; choose another path"
                )
            os.fchmod(self._descriptor, self._identity.st_mode & files.OWNER_ONLY)
        if size and os.pread(self._descriptor, 1, size - 1) != b"\n":
            os.write(self._descriptor, b"\n")


@once
def _all_files() -> "weakref.WeakSet[LedgerFile]":
    os.register_at_fork(after_in_child=_leave_files_to_parent)
    return weakref.WeakSet()


def _leave_files_to_parent() -> None:
    """A child can write none of them, and would keep their locks after its parent has gone."""
    for each in _all_files():
        if each._file is not None:
            each._file.close(unlock=False)
            each._file = None
    _all_files().clear()
