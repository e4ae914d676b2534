"""The trials of a model's padding, and what they need to know in order to pass."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from ifrt_py.core import arguments
from ifrt_py.core.errors import CompileError
from ifrt_py.serving.isolation import guides, probes, values
from ifrt_py.serving.isolation.guides import Guide
from ifrt_py.serving.isolation.run import MisfitError
from ifrt_py.serving.isolation.subject import OPEN_SIZES, Sizes, Subject, small_sizes
from ifrt_py.serving.isolation.trials import Finding, Trial

MAX_REMEMBERED_TRIALS = 4096


@attrs.frozen
class Basis:
    """What must be known, beyond the program, for the padding of a dimension to be hidden.

    `weights` are as `Case.given`.
    """

    weights: Mapping[int, Any] = attrs.Factory(dict)
    guide: Guide | None = None


class Padding:
    """Remembers the trials that hold for any weights, so that binding others repeats none.

    Attributes:
        sizes: Those to which each dimension is padded.
    """

    def __init__(self, subject: Subject, sizes: Mapping[str, Sequence[int]]) -> None:
        self.subject, self.sizes = subject, sizes
        self._base = small_sizes(sizes)
        self._for_any_weights = functools.lru_cache(MAX_REMEMBERED_TRIALS)(
            lambda real, bucket: Trial(subject, dict(real), dict(bucket)).finding({})
        )
        self.first_trial = functools.cache(self._first_trial)

    def trial(self, real: Sizes, bucket: Sizes) -> Trial:
        """The dimensions that are not named get small sizes, and no padding."""
        return Trial(self.subject, {**self._base, **real}, {**self._base, **bucket})

    def finding(self, trial: Trial, bases: Sequence[Basis] = ()) -> Finding:
        """With each value that is tried for a guide. It is the first that fails, if any does."""
        givens: list[dict[int, Any]] = [{i: w for own in bases for i, w in own.weights.items()}]
        for guide in (basis.guide for basis in bases if basis.guide):
            givens = [own | n for own in givens for n in guide.trials(trial.real[guide.dimension])]
        if givens == [{}]:
            return self._for_any_weights(tuple(trial.real.items()), tuple(trial.bucket.items()))
        for given in givens:
            if (finding := trial.finding(given)).cuts is None:
                break
        return finding

    def bases(
        self, name: str, trial: Trial, weights: probes.Weights, examples: probes.Weights
    ) -> Iterator[Basis]:
        """Those to try for a dimension, from the one that asks least. See `Proof`'s arguments."""
        yield Basis()
        subject, known = self.subject, as_constants(weights)
        yield from [Basis(known)] * bool(known)
        for guide in guides.candidates(subject, name, self.finding(trial).run, len(weights)):
            yield Basis({}, guide)
            yield from [Basis(known, guide)] * bool(known)
        # Weights that are not bound yet may still make it right, if any do.
        shapes = subject.shapes(trial.bucket)
        rest = [i for i, each in enumerate(subject.inputs) if each is None and i not in weights]
        for number, given in ((0, examples), (0, {}), (1, {})) if rest else ():
            even = {i: values.filled(shapes[i], number, subject.specs[i].dtype) for i in rest}
            yield Basis({**even, **as_constants(given), **known})

    def _first_trial(self, name: str, *, largest: bool) -> Trial | None:
        """That of a request with padding which the model takes, near the smallest or the largest.

        Raises `UndecidedError` if the program cannot be followed.
        """
        own, misfit = self.sizes[name], None
        gaps = [(low, high) for low, high in zip([0, *own], own, strict=False) if high - low > 1]
        # Some functions take only multiples. At a size of 1 or 2, much happens not to differ.
        tries = [
            (high - less, high)
            for low, high in (gaps[::-1] if largest else gaps)
            for less in (1, 2, 4, 8, 16, 32)
            if high - less > low
        ]
        others = [{"": size} for size in OPEN_SIZES] if self.subject.has_one_program else [{}]
        for real, size in sorted(tries, key=lambda each: each[0] < 3):
            for other in others:
                try:
                    self.finding(trial := self.trial({**other, name: real}, {**other, name: size}))
                except CompileError:
                    break
                except MisfitError as error:
                    misfit = misfit or error
                else:
                    self._base.update(other)
                    return trial
        if misfit is not None:
            raise misfit
        return None


def as_constants(arrays: probes.Weights) -> dict[int, values.Constant]:
    return {
        index: values.constant(arguments.to_host(array), f"input {index}")
        for index, array in arrays.items()
    }
