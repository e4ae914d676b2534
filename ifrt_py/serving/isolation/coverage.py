"""Which sizes of request the trials at the start speak for.

Each dimension is tried by itself, at each pair of neighbouring sizes. A function that passes those
has no threshold on a size between them, so requests need no trial of their own. Where one fails,
or the function strides along the dimension, each new size of request needs one.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ifrt_py.core.errors import CompileError
from ifrt_py.serving.isolation.cuts import Cut
from ifrt_py.serving.isolation.padding import Basis, Padding
from ifrt_py.serving.isolation.run import MisfitError, Run, UndecidedError
from ifrt_py.serving.isolation.subject import Sizes, small_sizes
from ifrt_py.serving.isolation.trials import Trial


class Shown(NamedTuple):
    """A dimension's first trial, which has passed."""

    trial: Trial
    basis: Basis
    cuts: Sequence[Cut]
    run: Run


class Coverage:
    """Makes each trial at most once.

    Args:
        shown: For each dimension that can be padded.
        passes_probe: Whether real executions bear a trial out, where it needs that.
    """

    def __init__(
        self,
        padding: Padding,
        shown: Mapping[str, Shown],
        passes_probe: Callable[[Trial, Sequence[Cut], Run], bool],
    ) -> None:
        self._padding, self._shown, self._passes_probe = padding, shown, passes_probe
        self._pads = functools.cache(self._can_be_padded)
        has_threshold = any(each.run.has_threshold for each in shown.values())
        # Whether the function could treat one dimension otherwise at other sizes of another.
        self._may_branch = len(padding.sizes) > 1 and (
            has_threshold or not padding.subject.has_one_program
        )

    def try_sizes(self, bucket: Sizes) -> None:
        """Makes the trials that this bucket's requests rely on, so that none waits for them."""
        for name, own in self._padding.sizes.items():
            if bucket[name] > 1 and (self._may_branch or bucket[name] - 1 not in own):
                self._holds(name, bucket[name])
            if self._may_branch:
                self._pads_beside_largest(name)

    def covers_all(self) -> bool:
        """Whether no request needs a trial of its own."""
        return all(self._is_covered(name, 0, own[-1]) for name, own in self._padding.sizes.items())

    def covers(self, real: Sizes, bucket: Sizes) -> bool:
        """Whether a request of these sizes needs none."""
        small = small_sizes(self._padding.sizes)
        padded = [name for name in small if real[name] != bucket[name]]
        # Each was tried beside a small size of the others, so those must act as they do there.
        others = [name for name in small if self._may_branch and padded != [name]]
        return all(self._is_covered(name, real[name], bucket[name]) for name in padded) and all(
            self._holds_between(name, *sorted([small[name], bucket[name]])) for name in others
        )

    def _is_covered(self, name: str, size: int, padded: int) -> bool:
        """Whether the trials at the start have shown that such padding is safe."""
        is_plain = name in self._shown and not self._shown[name].run.has_stride
        is_plain = is_plain and (not self._may_branch or self._pads_beside_largest(name))
        return is_plain and self._holds_between(name, size, padded)

    def _holds_between(self, name: str, low: int, high: int) -> bool:
        return all(self._holds(name, n) for n in self._padding.sizes[name] if low < n <= high)

    def _holds(self, name: str, size: int) -> bool:
        """Whether it is safe to pad to `size` from any size that is no less than the one before."""
        own, shown = self._padding.sizes[name], self._shown.get(name)
        before = [1, *own][own.index(size)]
        # One program with no threshold can differ only in how far it reaches.
        is_uniform = self._padding.subject.has_one_program and shown and not shown.run.has_threshold
        if before == size or (is_uniform and self._pads(name, 1, own[-1])):
            return True
        verdict = self._pads(name, before, size)
        return before == 1 if verdict is None else verdict

    def _pads_beside_largest(self, name: str) -> bool:
        """Small sizes of the other dimensions may hide what is done along this one."""
        if name not in self._shown:
            return True
        own, trial = self._padding.sizes[name], self._shown[name].trial
        pair = [size for size in own if size > 1][:2]
        if len(pair) < 2:  # two buckets need no further trace
            pair = [trial.real[name], trial.bucket[name]]
        return self._pads(name, *pair, beside_largest=True) is not False

    def _can_be_padded(
        self, name: str, size: int, padded: int, *, beside_largest: bool = False
    ) -> bool | None:
        """None if the function does not take one of those sizes."""
        others = {n: own[-1] for n, own in self._padding.sizes.items() if beside_largest}
        bases = [self._shown[name].basis] if name in self._shown else []
        trial = self._padding.trial({**others, name: size}, {**others, name: padded})
        try:
            cuts, run = self._padding.finding(trial, bases)
        except (CompileError, MisfitError):
            return None
        except UndecidedError:
            return False
        if cuts is None or any(type(part) is not slice for cut in cuts for part in cut):
            return False
        return size == 1 or self._passes_probe(trial, cuts, run)
