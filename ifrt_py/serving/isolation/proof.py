"""Whether every request gets in a bucket what it would get at its own sizes.

What trials at the start do not settle is looked at when a request comes: its sizes if they are new
and not covered, and those of its values that the padding's being hidden rests on.
"""

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from ifrt_py.core import arguments
from ifrt_py.core.errors import CompileError, InvalidArgumentError
from ifrt_py.serving.isolation import guides, probes
from ifrt_py.serving.isolation.coverage import Coverage, Shown
from ifrt_py.serving.isolation.cuts import Cut
from ifrt_py.serving.isolation.masks import PossibleMask
from ifrt_py.serving.isolation.padding import MAX_REMEMBERED_TRIALS, Basis, Padding, as_constants
from ifrt_py.serving.isolation.run import Run, UndecidedError
from ifrt_py.serving.isolation.subject import Execute, Mask, Sizes
from ifrt_py.serving.isolation.trials import Trial

MAX_REMEMBERED_WEIGHTS = 64

_MASK_IT = (
    "pass a mask as a Padded argument of ones, and hide the padding with it, as in "
    "where(mask, x, 0) before a sum, where(mask, x, -inf) before a maximum or a softmax, and "
    "mask.sum() in place of the size; or give that axis a fixed size in place of a name; or pass "
    "unchecked=True if you know that the padding cannot matter"
)
_DO_NOT_PAD = "compile it at each request's own size, or pass unchecked=True if you know better"


class Proof:
    """Refuses a model whose padding, with these weights, is not shown to leave requests alone.

    Args:
        weights: Those that are bound, by their index.
        examples: For the other inputs that do not vary, where they are known.

    Attributes:
        coverage: The sizes that need no trial of their own.
        moved: The outputs and their axes on which a request's elements are not at the start.
        guarded: The arguments, after those that are bound, whose values `guard` needs.
        if_finite: The dimensions whose padding is hidden only where it has not become NaN or
            infinite. If it has, it leaves NaN in the outputs.
    """

    def __init__(self, padding: Padding, weights: probes.Weights, examples: probes.Weights) -> None:
        self._padding, self._subject, self._weights = padding, padding.subject, weights
        self._remembered = functools.lru_cache(MAX_REMEMBERED_TRIALS)(self._cuts)
        self._examples = examples
        self._for_calls: dict[bytes, Proof] = {}
        self._shown = {name: shown for name in padding.sizes if (shown := self._first_shown(name))}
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
        runs = {name: shown.run for name, shown in self._shown.items()}
        self.if_finite = [name for name, run in runs.items() if run.has_masked and run.has_crossed]
        self._masks = [
            PossibleMask(index, name, axis, functools.partial(self._holds_for_mask, name, index))
            for name in self.if_finite
            for index, axis in guides.possible_masks(self._subject, name, len(weights)).items()
            if not any(index in guide.inputs for guide in self._guides)
        ]
        guarded = {*self._unbound, *(mask.index for mask in self._masks)}
        guarded.update(index for guide in self._guides for index in guide.inputs)
        self.guarded = [index - len(weights) for index in sorted(guarded)]
        can_run = all(own or i in weights for i, own in enumerate(self._subject.inputs))
        can_run = can_run and all(run.can_be_probed for run in runs.values())
        self._may_be_nan = set(self.if_finite if can_run else ())
        self.coverage = Coverage(padding, self._shown, self._passes_probe)

    def prepare(self, bucket: Sizes, execute: Execute) -> None:
        """Makes the trials and probes that this bucket's requests rely on. `execute` runs it."""
        self.coverage.try_sizes(bucket)
        for name in list(self._may_be_nan):
            if (size := self._shown[name].trial.real[name]) < bucket[name]:
                trial = self._padding.trial({**bucket, name: size}, bucket)
                if not self._stays_finite(self._shown[name], trial, execute):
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
        program, args = self._subject.sample, dict(enumerate(given, len(self._weights)))
        try:
            for guide in self._guides:
                for index in guide.inputs if real[guide.dimension] else ():
                    guide.check(args[index], real[guide.dimension])
            for mask in self._masks:
                if real[mask.dimension] < self._padding.sizes[mask.dimension][-1]:
                    mask.check(args[index := mask.index])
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

    def _first_shown(self, name: str) -> Shown | None:
        """On the least that must be known. None if no request that it takes would be padded."""
        padding, failed = self._padding, []
        with self._unless_undecided(f"for any {name}"):
            for largest in False, True:
                if (trial := padding.first_trial(name, largest=largest)) is None:
                    return None
                for basis in padding.bases(name, trial, self._weights, self._examples):
                    cuts, run = padding.finding(trial, [basis])
                    if cuts is not None:
                        self._probe(trial, cuts, run)
                        return Shown(trial, basis, cuts, run)
                failed.append(trial)
            raise self._failure(failed[0])

    def _passes_probe(self, trial: Trial, cuts: Sequence[Cut], run: Run) -> bool:
        given = self._subject, trial.real, trial.bucket, cuts, {**self._examples, **self._weights}
        return not run.opaque or (run.can_be_probed and bool(probes.ignores_padding(*given)))

    def _probe(self, trial: Trial, cuts: Sequence[Cut], run: Run) -> None:
        if not self._passes_probe(trial, cuts, run):
            problem = f"{run.opaque} cannot be seen into, and was not shown to ignore it"
            raise self._refusal(trial, problem, _DO_NOT_PAD)

    def _holds_for_mask(self, name: str, index: int, mask: Mask) -> bool:
        trial, basis, *_ = self._shown[name]
        return self._padding.finding(trial, [basis, Basis({index: mask})]).cuts is not None

    def _stays_finite(self, shown: Shown, trial: Trial, execute: Execute) -> bool:
        """Where NaN would not show in the outputs, it takes a compile at the request's own size."""
        subject, outputs = self._subject, self._subject.sample.outputs
        if self.moved or any(arguments.kind_of(spec.dtype) != "f" for spec in outputs):
            given = shown.trial.real, shown.trial.bucket, shown.cuts, self._weights
            return probes.ignores_padding(subject, *given) is not False
        bound = attrs.evolve(subject, execute=execute)
        return probes.stays_finite(bound, trial.real, trial.bucket, shown.cuts, self._weights)

    def _cuts(self, real_items: Any, bucket_items: Any, unusual: bool) -> Sequence[Cut] | None:
        real, bucket = dict(real_items), dict(bucket_items)
        if (is_covered := self.coverage.covers(real, bucket)) and not unusual:
            return None
        padded = [name for name in self._padding.sizes if real[name] != bucket[name]]
        trial = self._padding.trial(real, bucket)
        bases = [self._shown[name].basis for name in padded if name in self._shown]
        with self._unless_undecided(f"for {real}"), contextlib.suppress(CompileError):
            cuts, run = self._padding.finding(trial, bases)
            if cuts is None:
                raise self._failure(trial)
            if not is_covered:
                self._probe(trial, cuts, run)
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
