"""One model over a set of padded shapes."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from ifrt_py.backend import Pack
from ifrt_py.core import checks
from ifrt_py.core.array import ArraySpec
from ifrt_py.core.compile_options import CompileOptions
from ifrt_py.core.errors import CompileError, InvalidArgumentError
from ifrt_py.core.execute_options import ExecuteOptions
from ifrt_py.core.program import Program
from ifrt_py.runtime.client import Client
from ifrt_py.runtime.executable import LoadedExecutable
from ifrt_py.runtime.own_request import ensure_request
from ifrt_py.serving.buckets.compiler import BucketCompiler, OpenCompiler
from ifrt_py.serving.buckets.layout import UNUSUAL, Bucket, Sizes
from ifrt_py.serving.buckets.model import Model
from ifrt_py.serving.compiling import Progress, checked_progress
from ifrt_py.serving.isolation.cuts import Cut
from ifrt_py.serving.isolation.padding import MAX_REMEMBERED_TRIALS, Padding
from ifrt_py.serving.isolation.proof import Proof
from ifrt_py.serving.isolation.subject import Subject
from ifrt_py.serving.weights import Weights


class Buckets:
    """A function compiled for every combination of `sizes`. Call it, or give it to a `Queue`.

    A request is padded to the smallest shape that holds it, and its outputs are cut to the shapes
    that the function gives for it alone. A function whose values the padding would change is
    refused, with the line that needs a mask. All methods are thread-safe.

    Args:
        client: Where to compile.
        fn: The function, as for `Program.from_jax`; or an ONNX `Program` with named dimensions.
        examples: Its arguments, with a `Padded` in place of each array whose size varies. A
            `Program` needs them only to pad with something other than 0.
        sizes: For each named dimension, the sizes to compile.
        donate_argnums: As for `Program.from_jax`.
        options: For each compile. With a `cache`, later starts only load.
        on_demand: Compiles only the smallest shape now, and each other when a request needs it.
        progress: Called with the number of shapes done and their total. By default, a line on
            standard error if that is a terminal.
        unchecked: Takes your word that the padding changes no output, and that a request's
            elements are at the start of each axis of each output.
    """

    def __init__(
        self,
        client: Client,
        fn: Callable[..., Any] | Program,
        *examples: Any,
        sizes: Mapping[str, Iterable[int]],
        donate_argnums: int | Iterable[int] = (),
        options: CompileOptions | None = None,
        on_demand: bool = False,
        progress: Progress | None = None,
        unchecked: bool = False,
    ) -> None:
        progress = checked_progress(client, progress)
        self._compiler: BucketCompiler | OpenCompiler
        if not isinstance(fn, Program):
            self._compiler = BucketCompiler(client, fn, examples, sizes, donate_argnums, options)
        elif donate_argnums != ():
            raise InvalidArgumentError(f"{fn.name}: donate_argnums is for functions, not programs")
        else:
            self._compiler = OpenCompiler(client, fn, examples, sizes, options)
        compiler = self._compiler
        self._subject = _subject_of(compiler, options)
        is_checked = not checks.flag("unchecked", unchecked)
        self._padding = Padding(self._subject, compiler.sizes) if is_checked else None
        proof = Proof(self._padding, {}, _fixed_data(compiler, examples)) if self._padding else None
        if proof is not None and isinstance(compiler, OpenCompiler):  # while it compiles
            for bucket in compiler.buckets:
                proof.coverage.try_sizes(dict(zip(compiler.sizes, bucket, strict=True)))
        if not on_demand:  # after the proof, so that a refusal is quick
            compiler.compile_all(progress)
        self._take((), Pack(), compiler.compiled, proof)

    def __call__(
        self, /, *pytrees: Any, options: ExecuteOptions | None = None, **named: Any
    ) -> Any:
        """Runs one request and waits for it.

        Outputs that vary are NumPy arrays, and the others stay on the device.
        """
        model, layout = self._model, self._model.layout
        with ensure_request(model.sample._shared.client, model.sample.name, options):
            try:
                item = model.admit(self.flatten(*pytrees, **named))
                model.fetch(item)
            except Exception as error:
                model.sample._record_refusal(options, error)
                raise
            bucket = layout.bucket_of([item])
            result = model.executable(bucket).execute(layout.pad([item], bucket), options)
            return self.unflatten(layout.cut([item], bucket, result.wait())[0])

    def flatten(self, /, *pytrees: Any, **named: Any) -> list[Any]:
        """The arguments of the function, as the flat list that `Queue.submit` takes."""
        return self._model.sample.flatten(*pytrees, **named)

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        """The flat outputs, in the structure that the function returned."""
        return self._model.sample.unflatten(outputs)

    def bind(self, *leading_pytrees: Any, pack: bool | str = False) -> "Buckets":
        """The same buckets with their first arguments fixed, and held once for all shapes.

        `pack` is as for `LoadedExecutable.bind`, so it may compile each shape again. Weights with
        which the padding would change an output are refused.
        """
        pytrees = (*self._weights.pytrees, *leading_pytrees)
        packed = self._weights.pack.extended(len(pytrees), pack)
        return copy.copy(self)._take(pytrees, packed, self._compiler.compiled)

    def rebind(self, *bound_pytrees: Any) -> "Buckets":
        """The same buckets with these in place of all the bound arguments. Nothing is compiled."""
        if len(bound_pytrees) != len(self._weights.pytrees):
            self._model.sample.rebind(*bound_pytrees)  # raises
        packed = self._weights.pack
        compiled = self._model.ready if packed.inputs else self._compiler.compiled
        return copy.copy(self)._take(bound_pytrees, packed, compiled)

    @property
    def name(self) -> str:
        """The function's name."""
        return self._model.sample.name

    @property
    def packed(self) -> tuple[ArraySpec, ...]:
        """`LoadedExecutable.packed` of the smallest shape."""
        return self._model.sample.packed

    @property
    def unpacked(self) -> dict[str, str]:
        """`LoadedExecutable.unpacked` of the smallest shape."""
        return self._model.sample.unpacked

    @property
    def sizes(self) -> dict[str, tuple[int, ...]]:
        """The sizes of each named dimension, in rising order."""
        return {name: tuple(each) for name, each in self._compiler.sizes.items()}

    def __repr__(self) -> str:
        compiled = f"{len(self._compiler.compiled)} of {len(self._compiler.buckets)} compiled"
        return f"<Buckets of {self.name} over {self.sizes}: {compiled}>"

    def _take(
        self,
        pytrees: Sequence[Any],
        packed: Pack,
        now: Iterable[Bucket],
        proof: Proof | None = None,
    ) -> "Buckets":
        """Makes `pytrees` the bound arguments of this new object, and binds the buckets `now`."""
        compiler, smallest = self._compiler, self._compiler.buckets[0]
        first = compiler.compile(smallest)
        self._weights = weights = Weights(compiler.client, first, pytrees, packed)
        bound = len(weights.arrays)
        if any(compiler.inputs[:bound]):
            raise InvalidArgumentError(
                f"{self.name}: a Padded argument cannot be bound; bind only those before it, "
                "and put the weights first among the function's arguments"
            )
        if proof is None and self._padding is not None:
            proof = Proof(self._padding, dict(enumerate(weights.arrays)), {})

        def bind(bucket: Bucket) -> LoadedExecutable:
            executable = weights.bind(compiler.compile(bucket))
            if packed.inputs:  # which is other code than was warmed
                executable._warm_up()
            return executable

        def checked(bucket: Bucket, executable: LoadedExecutable) -> LoadedExecutable:
            if proof is not None:
                sizes = dict(zip(compiler.sizes, bucket, strict=True))
                proof.prepare(sizes, lambda _, args: executable.execute(args[bound:]).wait())
            return executable

        if isinstance(compiler, OpenCompiler):
            sample, ready, make = bind(smallest), {}, None
            for bucket in compiler.buckets:
                checked(bucket, sample)
        else:
            ready = {bucket: checked(bucket, bind(bucket)) for bucket in list(now)}
            sample, make = ready[smallest], lambda bucket: checked(bucket, bind(bucket))
        layout = compiler.layout(proof.moved if proof else ())
        unusual = any(UNUSUAL in axes for axes in layout.outputs)
        cuts: Any = None
        if proof is None:
            cuts = _cuts_by_shape(compiler) if unusual else None
        elif (
            unusual
            or len(compiler.compiled) < len(compiler.buckets)
            or not proof.coverage.covers_all()
        ):
            cuts = functools.partial(proof.cuts, unusual=unusual)
        layout = attrs.evolve(layout, inputs=layout.inputs[bound:], cuts=cuts)
        layout = attrs.evolve(layout, if_finite=proof.if_finite if proof else ())
        guard = proof if proof and proof.guarded else None
        self._model = Model(layout, sample, ready, make, self._subject, guard)
        return self


def _subject_of(compiler: BucketCompiler | OpenCompiler, options: CompileOptions | None) -> Subject:
    def bucket(sizes: Mapping[str, int]) -> Bucket:
        return tuple(sizes[name] for name in compiler.sizes)

    def execute(sizes: Mapping[str, int], args: list[Any]) -> Sequence[Any]:
        kept = ExecuteOptions(non_donatable_input_indices=range(len(args)))  # some are the user's
        return compiler.executable(bucket(sizes)).execute(args, kept).wait()

    def program(sizes: Mapping[str, int]) -> Program:
        return compiler.program(bucket(sizes))

    return Subject(
        compiler.program(compiler.buckets[0]), program, execute, compiler.inputs, options
    )


def _fixed_data(compiler: BucketCompiler | OpenCompiler, examples: Sequence[Any]) -> dict[int, Any]:
    """The examples that do not vary and are more than a type, by their index."""
    leaves = compiler.compile(compiler.buckets[0]).flatten(*examples) if examples else ()
    return {
        index: leaf
        for index, leaf in enumerate(leaves)
        if compiler.inputs[index] is None and (np.isscalar(leaf) or hasattr(leaf, "__array__"))
    }


def _cuts_by_shape(compiler: BucketCompiler | OpenCompiler) -> Callable[[Sizes, Sizes], Any]:
    """`Layout.cuts`, if a request's elements are at the start."""

    @functools.lru_cache(MAX_REMEMBERED_TRIALS)
    def cuts(real: Bucket) -> list[Cut] | None:
        try:
            return [tuple(map(slice, spec.shape)) for spec in compiler.program(real).outputs]
        except CompileError:
            return None

    return lambda real, _: cuts(tuple(real.values()))
