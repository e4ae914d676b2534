"""One copy of a model's weights for all its shapes."""

import functools
from collections.abc import Sequence
from typing import Any

from ifrt_py.backend import Pack
from ifrt_py.core.pytrees import leading_pytrees
from ifrt_py.runtime.client import Client
from ifrt_py.runtime.executable import LoadedExecutable


class Weights:
    """Leading arguments, checked and placed through `first`, that bind to the other shapes too.

    `pack` counts pytrees. If nothing is packed, only `first` warns.
    """

    def __init__(
        self, client: Client, first: LoadedExecutable, pytrees: Sequence[Any], pack: Pack
    ) -> None:
        self._client, self.pack = client, pack
        self.arrays = self._bound(first, pytrees, warns=True).bound_arrays
        self._unflatten = functools.partial(leading_pytrees, first.program, len(pytrees))
        self._copies = dict(zip(enumerate(first.input_shardings), self.arrays, strict=False))

    @property
    def pytrees(self) -> tuple[Any, ...]:
        """The arguments, on the device."""
        return self._unflatten(self.arrays)

    def bind(self, executable: LoadedExecutable) -> LoadedExecutable:
        """`executable` with these weights."""
        places = list(enumerate(executable.input_shardings[: len(self.arrays)]))
        for index, where in places:
            # Where a program leaves a weight's sharding open, shapes may get different ones.
            if (index, where) not in self._copies:
                self._copies[index, where] = self._client.put(self.arrays[index], where)
        bound = self._bound(executable, self._unflatten([self._copies[p] for p in places]))
        if self.pack.inputs:
            # This shape may have added a layout to a weight, which later shapes can share.
            self._copies.update(zip(places, bound.bound_arrays, strict=True))
        return bound

    def _bound(
        self, executable: LoadedExecutable, pytrees: Sequence[Any], *, warns: bool = False
    ) -> LoadedExecutable:
        if self.pack.inputs:
            bind = executable.bind if warns else executable._bind_quietly
            executable = bind(*pytrees[: self.pack.inputs], pack=self.pack.argument)
        return executable.bind(*pytrees[self.pack.inputs :])
