"""Whether every request gets in a bucket what it would get at its own sizes.

Each dimension is tried by itself, at each pair of neighbouring sizes. A function that passes those
has no branch on a size between them, so requests need no trial of their own. Where one fails, or
the function strides along the dimension, each new size of request is tried when it first comes.
"""

import bisect
import contextlib
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from ifrt_py.core import arguments
from ifrt_py.core.errors import CompileError, InvalidArgumentError
from ifrt_py.serving.isolation import probes
from ifrt_py.serving.isolation.cuts import Cut
from ifrt_py.serving.isolation.padding import MAX_REMEMBERED_TRIALS, Basis, Padding, as_constants
from ifrt_py.serving.isolation.run import MisfitError, Run, UndecidedError
from ifrt_py.serving.isolation.subject import Execute, Sizes
from ifrt_py.serving.isolation.trials import Trial

MAX_REMEMBERED_WEIGHTS = 64

_MASK_IT = (
    "pass a mask as a Padded argument of ones, and hide the padding with it, as in "
    "where(mask, x, 0) before a sum, where(mask, x, -inf) before a maximum or a softmax, and "
    "mask.sum() in place of the size; or give that axis a fixed size in place of a name"
)
_DO_NOT_PAD = "compile it at each request's own size, or pass unchecked=True if you know better"


class _Shown(NamedTuple):
    """A dimension's first trial, which has passed."""

    trial: Trial
    basis: Basis
    cuts: Sequence[Cut]
    run: Run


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
        self._padding, self._subject, self._weights = padding, padding.subject, weights
        self._remembered = functools.lru_cache(MAX_REMEMBERED_TRIALS)(self._cuts)
        self._holds_up_to = functools.cache(self._holds)
        self._for_calls: dict[bytes, Proof] = {}
        self._shown = {
            name: shown for name in padding.sizes if (shown := self._first_shown(name, examples))
        }
        every = self._shown.values()
        self.moved = {
            (index, axis)
            for shown in every
            for index, cut in enumerate(shown.cuts)
            for axis, part in enumerate(cut)
            if type(part) is not slice
        }
        self._guides = [shown.basis.guide for shown in every if shown.basis.guide]
        self._unbound = sorted({i for own in every for i in own.basis.weights} - weights.keys())
        guarded = {*self._unbound, *(index for guide in self._guides for index in guide.inputs)}
        self.guarded = [index - len(weights) for index in sorted(guarded)]
        can_run = all(own or i in weights for i, own in enumerate(self._subject.inputs))
        self._may_be_nan = {
            name
            for name, (*_, run) in self._shown.items()
            if can_run and run.has_masked and run.has_crossed and not (run.effects or self.moved)
        }

    def prepare(self, bucket: Sizes, execute: Execute) -> None:
        """Makes the trials that this bucket's requests rely on. `execute` runs it."""
        for name, own in self._padding.sizes.items():
            if bucket[name] > 1 and bucket[name] - 1 not in own:
                self._holds_up_to(name, bucket[name])
        for name in list(self._may_be_nan):
            if (size := self._shown[name].trial.real[name]) < bucket[name]:
                trial = self._padding.trial({**bucket, name: size}, bucket)
                given = trial.real, trial.bucket, self._shown[name].cuts, self._weights
                if not probes.stays_finite(attrs.evolve(self._subject, execute=execute), *given):
                    problem = "it becomes NaN or infinite, which no product with 0 hides"
                    raise self._refusal(trial, problem, _MASK_IT)
                self._may_be_nan.discard(name)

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

    def _first_shown(self, name: str, examples: probes.Weights) -> _Shown | None:
        """On the least that must be known. None if no request that it takes would be padded."""
        padding, failed = self._padding, []
        with self._unless_undecided(f"for any {name}"):
            for largest in False, True:
                if (trial := padding.first_trial(name, largest=largest)) is None:
                    return None
                for basis in padding.bases(name, trial, self._weights, examples):
                    cuts, run = padding.finding(trial, [basis])
                    if cuts is not None:
                        self._probe(shown := _Shown(trial, basis, cuts, run), examples)
                        return shown
                failed.append(trial)
            raise self._failure(failed[0])

    def _probe(self, shown: _Shown, examples: probes.Weights) -> None:
        trial, _, cuts, run = shown
        given = self._subject, trial.real, trial.bucket, cuts, {**examples, **self._weights}
        if run.opaque and (run.effects or not probes.ignores_padding(*given)):
            problem = f"{run.opaque} cannot be seen into, and was not shown to ignore it"
            raise self._refusal(trial, problem, _DO_NOT_PAD)

    def _holds(self, name: str, size: int) -> bool:
        """Whether it is safe to pad to `size` from any size that is no less than the one before."""
        own, shown = self._padding.sizes[name], self._shown.get(name)
        before = [1, *own][own.index(size)]
        if shown is None or shown.run.has_stride:
            return False
        is_uniform = self._subject.has_one_program and not shown.run.has_threshold
        if before == size or (is_uniform and before > 1):
            return True
        try:
            trial = self._padding.trial({name: before}, {name: size})
            cuts = self._padding.finding(trial, [shown.basis]).cuts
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
        trial = self._padding.trial(real, bucket)
        bases = [self._shown[name].basis for name in padded if name in self._shown]
        with self._unless_undecided(f"for {real}"), contextlib.suppress(CompileError):
            if (cuts := self._padding.finding(trial, bases).cuts) is None:
                raise self._failure(trial)
            return cuts
        return None

    @contextlib.contextmanager
    def _unless_undecided(self, sizes: str) -> Iterator[None]:
        try:
            yield
        except UndecidedError as error:
            raise InvalidArgumentError(
                f"the padding cannot be cut out of {self._subject.sample.name}: {sizes}, {error}; "
                "give its executable to a Queue, which pads nothing"
            ) from None

    def _failure(self, trial: Trial) -> InvalidArgumentError:
        problem, can_be_masked = trial.culprit(as_constants(self._weights))
        return self._refusal(trial, problem, _MASK_IT if can_be_masked else _DO_NOT_PAD)

    def _refusal(self, trial: Trial, problem: str, remedy: str) -> InvalidArgumentError:
        real, bucket = ({k: v for k, v in own.items() if k} for own in (trial.real, trial.bucket))
        return InvalidArgumentError(
            f"the padding cannot be cut out of {self._subject.sample.name}: for {real} in the "
            f"bucket {bucket}, {problem}; {remedy}"
        )
