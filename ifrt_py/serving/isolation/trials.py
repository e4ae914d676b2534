"""One request at its own sizes and in a bucket: does it get the same, and where does that lie?"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from ifrt_py.core.errors import CompileError
from ifrt_py.serving.isolation import comparing, probes
from ifrt_py.serving.isolation.cuts import Cut
from ifrt_py.serving.isolation.run import Run
from ifrt_py.serving.isolation.subject import PADDING, Case, Outcome, Sizes, Subject
from ifrt_py.serving.isolation.values import Constant


class Finding(NamedTuple):
    """`cuts` has one for each output, or is None if the request's elements are not all there.

    `run` is that in the bucket. From a cache, it has only the notes that are flags.
    """

    cuts: Sequence[Cut] | None
    run: Run


@attrs.frozen
class Trial:
    subject: Subject
    real: Sizes
    bucket: Sizes

    def finding(self, given: Mapping[int, Any]) -> Finding:
        """`given` is as in `Case`. Raises `UndecidedError` or `CompileError` if there is none."""
        found = functools.cache(lambda: self._probed_at_one(self._finding(given), given))

        def to_keep() -> list[Any] | None:
            cuts, run = found()
            if cuts is None or any(type(part) is not slice for cut in cuts for part in cut):
                return None
            if run.opaque or run.effects:  # whose code is no part of the program's fingerprint
                return None
            shapes = [[part.stop for part in cut] for cut in cuts]  # type: ignore[union-attr]
            return [shapes, {name: getattr(run, name) for name in _FLAGS}]

        if (kept := self.subject.remembered("padding", self._cases(given), to_keep)) is None:
            return found()
        return Finding([tuple(map(slice, shape)) for shape in kept[0]], Run(**kept[1]))

    def culprit(self, given: Mapping[int, Any]) -> tuple[str, bool]:
        """For a trial that has failed, a clause on what goes wrong, and whether a mask can help."""
        alone, padded = self._outcomes(given, log=True)
        if (op := _effect_on_padding(padded.run, alone.run)) is not None:
            return f"{op} has side effects, and would be given the padding", False
        types = [[(len(v.shape), v.dtype) for v in each.outputs] for each in (alone, padded)]
        if types[0] != types[1]:
            return "it gives another number, rank or dtype of outputs", False
        op = comparing.first_to_differ(padded.run, alone.run) or "an output"
        return f"{op} takes in the padding, or goes by the padded size", True

    def _cases(self, given: Mapping[int, Any]) -> tuple[Case, Case]:
        padded = [name for name, size in self.real.items() if size != self.bucket[name]]

        def case(sizes: Sizes) -> Case:
            places = {
                name: [n if n < self.real[name] else PADDING for n in range(sizes[name])]
                for name in padded
            }
            return Case(sizes, places, given)

        return case(self.real), case(self.bucket)

    def _outcomes(
        self, given: Mapping[int, Any], *, exact: bool = False, log: bool = False
    ) -> list[Outcome]:
        return self.subject.outcomes(self._cases(given), masks=True, exact=exact, log=log)

    def _finding(self, given: Mapping[int, Any]) -> Finding:
        alone, padded = self._outcomes(given)
        run = padded.run
        for step in alone.run.steps ^ run.steps:
            run.has_threshold = True
            run.has_stride |= not step.is_monotone
        if (
            [value.dtype for value in alone.outputs] != [value.dtype for value in padded.outputs]
            or not comparing.carries_alike(run, alone.run)
            or _effect_on_padding(run, alone.run)
        ):
            return Finding(None, run)
        with run.active():
            pairs = zip(padded.outputs, alone.outputs, strict=True)
            cuts: list[Any] = [
                tuple(map(slice, own.shape)) if comparing.begins_with(whole, own) else None
                for whole, own in pairs
            ]
            if any(cut is None for cut in cuts):
                alone, padded = self._outcomes(given, exact=True)
                each = zip(cuts, padded.outputs, alone.outputs, strict=True)
                cuts = [comparing.locate(*pair) if cut is None else cut for cut, *pair in each]
        return Finding(None if any(cut is None for cut in cuts) else cuts, run)

    def _probed_at_one(self, finding: Finding, given: Mapping[int, Any]) -> Finding:
        """At the size 1, the same thing is often computed in another way, and so hashed in another.

        So if all is well at 2, real executions decide.
        """
        ones = [name for name, size in self.real.items() if size == 1 < self.bucket[name]]
        if finding.cuts is not None or not ones or not finding.run.can_be_probed:
            return finding
        real = {**self.real, **dict.fromkeys(ones, 2)}
        bucket = {**self.bucket, **{name: max(self.bucket[name], 3) for name in ones}}
        try:
            if Trial(self.subject, real, bucket).finding(given).cuts is None:
                return finding
        except CompileError:
            return finding
        (alone,) = self.subject.outcomes(self._cases(given)[:1])
        cuts = [tuple(map(slice, value.shape)) for value in alone.outputs]
        weights = {i: own.whole for i, own in given.items() if isinstance(own, Constant)}
        is_same = probes.ignores_padding(self.subject, self.real, self.bucket, cuts, weights)
        return Finding(cuts if is_same else None, finding.run)


_FLAGS = ("has_crossed", "has_masked", "has_stride", "has_threshold", "may_not_end")


def _effect_on_padding(padded: Run, alone: Run) -> str | None:
    for index, (op, given) in enumerate(padded.effects):
        own = alone.effects[index][1] if index < len(alone.effects) else []
        with padded.active():
            is_alike = [v.shape for v in given] == [v.shape for v in own]
            if not (is_alike and all(map(comparing.begins_with, given, own))):
                return op
    return None
