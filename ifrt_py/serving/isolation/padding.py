"""Whether every request gets in a bucket what it would get at its own sizes.

Each dimension is tried by itself, at each pair of neighbouring sizes. A function that passes those
has no branch on a size between them, so requests need no trial of their own. Where one fails, or
the function strides along the dimension, each new size of request is tried when it first comes.
"""

import bisect
import contextlib
import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from ifrt_py.core import arguments
from ifrt_py.core.errors import CompileError, InvalidArgumentError
from ifrt_py.serving.isolation import guides, probes, values
from ifrt_py.serving.isolation.cuts import Cut
from ifrt_py.serving.isolation.guides import Guide
from ifrt_py.serving.isolation.run import MisfitError, Run, UndecidedError
from ifrt_py.serving.isolation.subject import OPEN_SIZES, Execute, Sizes, Subject, small_sizes
from ifrt_py.serving.isolation.trials import Finding, Trial

MAX_REMEMBERED_TRIALS = 4096
MAX_REMEMBERED_WEIGHTS = 64

_MASK_IT = (
    "pass a mask as a Padded argument of ones, and hide the padding with it, as in "
    "where(mask, x, 0) before a sum, where(mask, x, -inf) before a maximum or a softmax, and "
    "mask.sum() in place of the size; or give that axis a fixed size in place of a name"
)


class Padding:
    """The trials of a model, as far as they do not depend on its weights.

    Attributes:
        sizes: Those to which each dimension is padded.
    """

    def __init__(self, subject: Subject, sizes: Mapping[str, Sequence[int]]) -> None:
        self.subject, self.sizes = subject, sizes
        self._base = small_sizes(sizes)
        self.finding = functools.lru_cache(MAX_REMEMBERED_TRIALS)(self._finding)
        self.first_trial = functools.cache(self._first_trial)

    def trial(self, name: str, real: int, size: int) -> Trial:
        return Trial(self.subject, {**self._base, name: real}, {**self._base, name: size})

    def at(self, real: Sizes, bucket: Sizes) -> Trial:
        return Trial(self.subject, {**self._base, **real}, {**self._base, **bucket})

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
        for real, size in sorted(tries, key=lambda each: each[0] < 3):
            for other in OPEN_SIZES if self.subject.has_one_program else [0]:
                if self.subject.has_one_program:
                    self._base[""] = other
                try:
                    self.finding(_key(trial := self.trial(name, real, size)))
                    return trial
                except CompileError:
                    break
                except MisfitError as error:
                    misfit = misfit or error
        if misfit is not None:
            raise misfit
        return None

    def _finding(self, key: Any) -> Finding:
        """With the weights as symbols, so for any weights."""
        return Trial(self.subject, *map(dict, key)).finding({})


def _key(trial: Trial) -> Any:
    return tuple(trial.real.items()), tuple(trial.bucket.items())


@attrs.frozen
class _Basis:
    """What must be known, beyond the program, for the padding of a dimension to be hidden."""

    weights: Mapping[int, Any] = attrs.Factory(dict)
    guide: Guide | None = None


class Proof:
    """Refuses a model whose padding, with these weights, is not shown to leave requests alone.

    Args:
        weights: Those that are bound, by their index.
        examples: For the other inputs that do not vary, where they are known.

    Attributes:
        moved: The outputs and their axes on which a request's elements are not at the start.
        guarded: The arguments, after those that are bound, whose values `guard` needs.
    """

    def __init__(self, padding: Padding, weights: probes.Weights, examples: probes.Weights) -> None:
        self._padding, self._subject = padding, padding.subject
        self._weights, self._examples = weights, examples
        self._bases: dict[str, _Basis] = {}
        self._strided: set[str] = set()
        self._plain: set[str] = set()
        self._unbound: list[int] = []
        self._for_calls: dict[bytes, Proof] = {}
        self.moved: set[tuple[int, int]] = set()
        self._remembered = functools.lru_cache(MAX_REMEMBERED_TRIALS)(self._cuts)
        self._maybe_not_finite: dict[str, tuple[int, Sequence[Cut]]] = {}
        self._holds_up_to = functools.cache(self._holds)
        for name in padding.sizes:
            with self._refusing(f"for any {name}"):
                self._settle(name)
        self._guides = [basis.guide for basis in self._bases.values() if basis.guide]
        guarded = {*self._unbound, *(index for guide in self._guides for index in guide.inputs)}
        self.guarded = [index - len(weights) for index in sorted(guarded)]

    def prepare(self, bucket: Sizes, execute: Execute) -> None:
        """Makes the trials that this bucket's requests rely on. `execute` runs it."""
        for name, own in self._padding.sizes.items():
            if bucket[name] > 1 and bucket[name] - 1 not in own:
                self._holds_up_to(name, bucket[name])
        for name, (size, cuts) in list(self._maybe_not_finite.items()):
            if size < bucket[name]:
                trial = self._padding.at({**bucket, name: size}, bucket)
                bound = attrs.evolve(self._subject, execute=execute)
                if not probes.padding_stays_finite(
                    bound, trial.real, trial.bucket, cuts, self._weights
                ):
                    problem = "the padding becomes NaN or infinite, which only a where can hide"
                    raise self._refusal(trial, problem)
                self._maybe_not_finite.pop(name, None)

    def cuts(self, real: Sizes, bucket: Sizes, *, unusual: bool = False) -> Sequence[Cut] | None:
        """Where a request's elements are in each output. It is refused if they are not all there.

        None if the function does not take it by itself; or, unless the outputs' shapes are
        `unusual`, if trials have shown them to be at the start.
        """
        return self._remembered(tuple(real.items()), tuple(bucket.items()), unusual)

    def guard(self, given: Sequence[Any], real: Sizes, bucket: Sizes) -> None:
        """Refuses a request that what was shown does not cover."""
        program, args = self._subject.sample.program, dict(enumerate(given, len(self._weights)))
        for guide in self._guides:
            for index in guide.inputs if real[guide.dimension] else ():
                try:
                    guide.check(args[index], real[guide.dimension])
                except InvalidArgumentError as problem:
                    place, spec = index - len(self._weights), program.inputs[index]
                    raise arguments.refusal(program.name, place, spec, str(problem)) from None
        if self._unbound:
            arrays = {index: arguments.to_host(args[index]) for index in self._unbound}
            digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays.values())).digest()
            if (proof := self._for_calls.get(digest)) is None:
                if len(self._for_calls) >= MAX_REMEMBERED_WEIGHTS:
                    self._for_calls.clear()
                proof = Proof(self._padding, {**self._weights, **arrays}, {})
                self._for_calls[digest] = proof
            proof.cuts(real, bucket)

    def _settle(self, name: str) -> None:
        """Finds the least that must be known for the dimension's padding to be hidden."""
        failed = None
        for largest in False, True:
            if (trial := self._padding.first_trial(name, largest=largest)) is None:
                return
            plain = self._padding.finding(_key(trial)).run
            for basis in self._possible_bases(name, plain):
                cuts, run = self._finding(trial, [basis])
                if cuts is not None:
                    self._accept(name, trial, basis, Finding(cuts, run))
                    return
            failed = failed or trial
        assert failed is not None
        raise self._refusal(failed, failed.culprit(_known(self._weights)))

    def _possible_bases(self, name: str, run: Run) -> Iterator[_Basis]:
        yield _Basis()
        subject, known = self._subject, _known(self._weights)
        program = subject.sample.program
        yield from [_Basis(known)] * bool(known)
        for guide in guides.candidates(program, subject.inputs, name, run, len(self._weights)):
            yield _Basis({}, guide)
            yield from [_Basis(known, guide)] * bool(known)
        # Weights that are not bound yet may still make it right, if any do.
        rest = [i for i, each in enumerate(subject.inputs) if each is None and i not in known]
        specs = {index: program.inputs[index] for index in rest}
        if rest and all(type(size) is int for spec in specs.values() for size in spec.shape):
            for number, examples in (0, self._examples), (0, {}), (1, {}):
                even = {
                    i: values.filled(spec.shape, number, spec.dtype) for i, spec in specs.items()
                }
                yield _Basis({**even, **_known(examples), **known})

    def _accept(self, name: str, trial: Trial, basis: _Basis, finding: Finding) -> None:
        cuts, run = finding.cuts or (), finding.run
        self._bases[name] = basis
        self._unbound = sorted({*self._unbound, *basis.weights.keys() - self._weights.keys()})
        self._strided.update([name] * run.has_stride)
        self._plain.update([name] * (self._subject.has_one_program and not run.has_threshold))
        for index, cut in enumerate(cuts):
            self.moved |= {(index, a) for a, part in enumerate(cut) if type(part) is not slice}
        weights = {**self._examples, **self._weights}
        given = self._subject, trial.real, trial.bucket, cuts, weights
        if run.opaque and (run.effects or not probes.ignores_padding(*given)):
            problem = (
                f"{run.opaque} cannot be seen into, and trials did not show that it ignores it"
            )
            raise self._refusal(trial, problem)
        has_weights = all(own or i in self._weights for i, own in enumerate(self._subject.inputs))
        if run.has_masked and has_weights and not run.effects and not self.moved:
            self._maybe_not_finite[name] = trial.real[name], cuts

    def _finding(self, trial: Trial, bases: Sequence[_Basis]) -> Finding:
        """With each value that is tried for a guide. It is the first that fails, if any does."""
        givens = [{index: own for basis in bases for index, own in basis.weights.items()}]
        for guide in (basis.guide for basis in bases if basis.guide):
            tried = sorted(guide.values(trial.real[guide.dimension]))
            givens = [g | dict.fromkeys(guide.inputs, value) for g in givens for value in tried]
        if givens == [{}]:
            return self._padding.finding(_key(trial))
        for given in givens:
            if (finding := trial.finding(given)).cuts is None:
                break
        return finding

    def _holds(self, name: str, size: int) -> bool:
        """Whether requests that are padded to `size`, from no less than the size before, are safe."""
        own = self._padding.sizes[name]
        before = [1, *own][own.index(size)]
        if name in self._strided or name not in self._bases:
            return False
        if before == size or (name in self._plain and before > 1):
            return True
        try:
            cuts = self._finding(self._padding.trial(name, before, size), [self._bases[name]]).cuts
        except (CompileError, MisfitError):  # as it takes nothing so small
            return before == 1
        except UndecidedError:
            return False
        return cuts is not None and all(type(part) is slice for cut in cuts for part in cut)

    def _cuts(self, real_items: Any, bucket_items: Any, unusual: bool) -> Sequence[Cut] | None:
        real, bucket = dict(real_items), dict(bucket_items)
        padded = [name for name in self._padding.sizes if real[name] != bucket[name]]

        def is_covered(name: str) -> bool:
            own = self._padding.sizes[name]
            passed = own[bisect.bisect_right(own, real[name]) : own.index(bucket[name]) + 1]
            return all(self._holds_up_to(name, size) for size in passed)

        if not unusual and all(map(is_covered, padded)):
            return None
        trial = self._padding.at(real, bucket)
        bases = [self._bases[name] for name in padded if name in self._bases]
        with (
            self._refusing(f"for {real} in the bucket {bucket}"),
            contextlib.suppress(CompileError),
        ):
            if (cuts := self._finding(trial, bases).cuts) is None:
                raise self._refusal(trial, trial.culprit(_known(self._weights)))
            return cuts
        return None

    @contextlib.contextmanager
    def _refusing(self, sizes: str) -> Iterator[None]:
        try:
            yield
        except UndecidedError as error:
            raise InvalidArgumentError(
                f"the padding cannot be cut out of {self._subject.sample.name}: {sizes}, {error}; "
                "give the executable to a Queue, which pads nothing"
            ) from None

    def _refusal(self, trial: Trial, problem: str) -> InvalidArgumentError:
        real, bucket = ({k: v for k, v in s.items() if k} for s in (trial.real, trial.bucket))
        return InvalidArgumentError(
            f"the padding cannot be cut out of {self._subject.sample.name}: for {real} in the "
            f"bucket {bucket}, {problem}; {_MASK_IT}"
        )


def _known(arrays: probes.Weights) -> dict[int, values.Constant]:
    return {
        index: values.constant(np.asarray(array), f"input {index}")
        for index, array in arrays.items()
        if not arguments.is_typed_key(array)
    }
