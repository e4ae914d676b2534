"""The socket's file, which only its owner can use."""

import contextlib
import errno
import socket
import stat
from collections.abc import Iterator
from pathlib import Path

import ifrt_py as ifrt
from ifrt_py.system import permissions


@contextlib.contextmanager
def listening_at(path: Path) -> Iterator[socket.socket]:
    """A bound socket, whose file goes at the end. It takes the place of a dead server's."""
    path = path.expanduser().absolute()
    with socket.socket(socket.AF_UNIX) as bound:
        try:
            permissions.make_private_folder(path.parent)
            _remove_if_stale(path)
            bound.bind(str(path))
        except OSError as error:
            raise ifrt.UnavailableError(
                f"cannot listen at {path}: {error.strerror or error}; "
                "give --socket a short path in a folder of your own"
            ) from None
        try:
            path.chmod(0o600)  # nobody can connect before `listen`
            if (problem := permissions.exposure(path.resolve())) is not None:
                raise ifrt.FailedPreconditionError(f"the socket {path} is not safe: {problem}")
            bound.listen(socket.SOMAXCONN)
            yield bound
        finally:
            bound.close()
            with contextlib.suppress(OSError, ifrt.Error):  # the next server may be there already
                _remove_if_stale(path)


def _remove_if_stale(path: Path) -> None:
    if not path.exists():
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise ifrt.FailedPreconditionError(f"{path} exists, and is no socket; name another path")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
            raise ifrt.FailedPreconditionError(
                f"another server is listening at {path}; stop it, or name another path"
            )
    path.unlink()
