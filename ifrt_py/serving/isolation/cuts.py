"""Where a request's elements lie in a padded output."""

from typing import TypeAlias

from ifrt_py.core.array import HostArray

Cut: TypeAlias = tuple[slice | HostArray, ...]
"""For each axis, their positions."""


def cut_out(array: HostArray, cut: Cut) -> HostArray:
    """It may be a view."""
    for axis, positions in enumerate(cut):
        array = array[(*[slice(None)] * axis, positions)]
    return array
