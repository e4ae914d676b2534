"""Tells whether another user could have changed a file, for files whose contents get run."""

import grp
import os
import pwd
import shlex
import stat
from pathlib import Path


def exposure(path: Path) -> str | None:
    """How another user could change what is at `path`, with a remedy; or None if nobody could.

    `path` is absolute and has no links. Whoever can write a folder can replace what it holds, so
    those above count too. Root is trusted. It raises `OSError` if there is nothing at `path`.
    """
    for part in (*reversed(path.parents), path):
        status = part.lstat()
        if status.st_uid not in (0, os.geteuid()):
            return f"{part} belongs to another user; choose a folder of your own"
        writers = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        # In a sticky folder, such as /tmp, nobody can replace what is another user's.
        if writers and part != path:
            is_own_group = writers == stat.S_IWGRP and _is_own_group(part, status.st_gid)
            writers = 0 if status.st_mode & stat.S_ISVTX or is_own_group else writers
        if writers:
            command = shlex.join(["chmod", "go-w", str(part)])
            return f"other users can write {part}; choose another folder, or run: {command}"
    return None


def make_private_folder(path: Path) -> None:
    """Makes `path` and any missing folders above it, each for its owner alone."""
    for part in (*reversed(path.parents), path):
        if not part.exists():
            part.mkdir(mode=0o700, exist_ok=True)


def _is_own_group(folder: Path, number: int) -> bool:
    """Many systems give each user a group of one, and let it write all that the user makes."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(number)
        # With an access list, the group's bits stand for all who are on it.
        has_list = hasattr(os, "listxattr") and "system.posix_acl_access" in os.listxattr(folder)
    except (KeyError, OSError):
        return False
    is_alone = group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
    return is_alone and number == user.pw_gid != 0 and not has_list
