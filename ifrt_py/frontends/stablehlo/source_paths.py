"""Takes this machine's folders out of a module's source locations, for files that are passed on."""

import collections
import hashlib
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jax.extend.mlir import ir

LIBRARY = "<library>/"
"""Stands for the folder of installed packages, so that their lines are still told from a user's."""

_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")


def shorten(module: Any) -> dict[str, str]:
    """Gives each absolute path in `module` a short name. Returns the paths by those names."""
    places = [(holder, holder.location) for holder in _holders(module)]
    files: dict[str, str] = {}
    finding = _Renaming(lambda file: files.setdefault(file, file))
    with module.context:
        for _, location in places:
            finding.of(location)
        if names := _short_names(files):
            renaming = _Renaming(lambda file: names.get(file, file))
            for holder, location in places:
                if isinstance(holder, ir.BlockArgument):
                    holder.set_location(renaming.of(location))
                else:
                    holder.location = renaming.of(location)
    return {name: path for path, name in names.items()}


def is_absolute(file: str) -> bool:
    """On any system, as a module may have been made on another."""
    return _ABSOLUTE.match(file) is not None


def _short_names(files: Iterable[str]) -> Mapping[str, str]:
    """A user's file keeps only its name. Namesakes get made-up folders, and so stay apart."""
    # In an editable install, our own packages are not among the installed ones.
    ours = filter(None, map(sys.modules.get, ("ifrt_py", "ifrt_xla")))
    folders = [
        *(Path(str(each.__file__)).parent for each in ours),
        Path(sysconfig.get_path("stdlib")),
    ]
    prefixes = {f"{folder}/": f"{LIBRARY}{folder.name}/" for folder in folders}

    def short(path: str) -> str:
        if installed := _INSTALLED.match(path):
            return LIBRARY + path[installed.end() :]
        for prefix, replacement in prefixes.items():
            if path.startswith(prefix):
                return replacement + path.removeprefix(prefix)
        return re.split(r"[/\\]", path)[-1]

    names = {file: short(file) if is_absolute(file) else file for file in files}
    uses = collections.Counter(names.values())
    return {
        path: name if uses[name] == 1 else f"{hashlib.sha256(path.encode()).hexdigest()[:6]}/{name}"
        for path, name in names.items()
        if name != path
    }


def _holders(module: Any) -> Iterator[Any]:
    """Each operation and each block's argument."""
    waiting = [module.operation]
    while waiting:
        yield (operation := waiting.pop())
        for region in operation.regions:
            for block in region.blocks:
                yield from block.arguments
                waiting += [child.operation for child in block.operations]


class _Renaming:
    """Makes locations again with other files. Ops share most of their stacks, so it remembers."""

    def __init__(self, rename: Callable[[str], str]) -> None:
        self._rename = rename
        self._known: dict[Any, Any] = {}

    def of(self, location: Any) -> Any:
        calls = []  # a loop and not recursion, as a stack may be deep
        while (made := self._known.get(key := location.attr)) is None:
            if not isinstance(location, ir.CallSiteLoc):
                made = self._known[key] = self._of_one(location)
                break
            calls.append((key, location.callee))
            location = location.caller
        for key, callee in reversed(calls):
            made = self._known[key] = ir.Location.callsite(self.of(callee), [made])
        return made

    def _of_one(self, location: Any) -> Any:
        if isinstance(location, ir.FileLineColLoc):
            span = location.start_line, location.start_col, location.end_line, location.end_col
            return ir.Location.file(self._rename(location.filename), *span)
        if isinstance(location, ir.NameLoc):
            return ir.Location.name(location.name_str, self.of(location.child_loc))
        if isinstance(location, ir.FusedLoc):
            return ir.Location.fused(list(map(self.of, location.locations)), location.metadata)
        return location
