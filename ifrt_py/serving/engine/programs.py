"""The executables of an engine."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from ifrt_py.backend import Pack
from ifrt_py.core import custom_calls
from ifrt_py.core.compile_options import CompileOptions
from ifrt_py.core.program import Program
from ifrt_py.core.pytrees import leading_pytrees
from ifrt_py.frontends.stablehlo.payload import StableHloPayload
from ifrt_py.runtime.client import Client
from ifrt_py.runtime.executable import LoadedExecutable, remembered
from ifrt_py.serving.compiling import Compile, compile_in_parallel
from ifrt_py.serving.engine.device_state import DeviceState
from ifrt_py.serving.engine.model import Model, Shape
from ifrt_py.serving.engine.sizes import Sizes
from ifrt_py.serving.isolation.subject import verdict_name


@attrs.frozen
class Programs:
    """What is compiled of a model. With it, an engine can serve any request.

    Attributes:
        sizes: Those of its steps and prefills.
        kept_lengths: Those at which it can keep and reuse a prefix, if at any.
    """

    client: Client
    model: Model
    options: CompileOptions | None
    pack: Pack
    sizes: Sizes
    kept_lengths: Sequence[int]
    executables: Mapping[Shape, LoadedExecutable] = attrs.Factory(dict)

    @property
    def shapes(self) -> list[Shape]:
        """The first takes the weights."""
        return list(_shapes(self.sizes, self.kept_lengths))

    @property
    def sample(self) -> LoadedExecutable:
        """One that has the weights."""
        return next(iter(self.executables.values()))

    @property
    def weights(self) -> Any:
        """Their pytree, on the device."""
        return leading_pytrees(self.sample.program, 1, self.sample.bound_arrays)[0]

    def new_state(self, *, of_prompt: bool) -> DeviceState:
        """For a prompt, or for all slots."""
        put = functools.partial(self.client.put, where=self.sample.devices[0])
        return DeviceState(lambda: put(self.model.initial(of_prompt=of_prompt)))

    def for_one_slot(self) -> "Programs":
        """With nothing compiled."""
        model, sizes = self.model.for_one_slot(), attrs.evolve(self.sizes, slots=[1])
        return attrs.evolve(self, model=model, sizes=sizes, executables={})

    def with_weights(self, weights: Any, *, warns: bool) -> "Programs":
        """With its first executable, whose weights all others will share."""
        shape = self.shapes[0]
        plain = self.client.compile(self.model.program(shape), self.options)
        bind = plain.bind if warns else plain._bind_quietly
        return attrs.evolve(self, executables={shape: bind(weights, pack=self.pack.argument)})

    def completed(self, show: Callable[[int], None], *, on_this_thread: bool = False) -> "Programs":
        """With all `shapes`. It gives `show` how many are ready.

        This thread traces, and another compiles, unless that core is better left to requests.
        """
        made = dict(self.executables)
        latest = [exe for shape, exe in made.items() if shape.takes_weights][-1]

        def with_weights(program: Program) -> LoadedExecutable:
            nonlocal latest  # as it may add a layout to a weight, which later ones can share
            latest = latest._compile_alike(program)
            return latest

        def trace(shape: Shape) -> Compile:
            program = self.model.program(shape)
            if self.sample.devices[0].platform == "cpu":
                program = _without_trace(program)
            if shape.takes_weights:
                return functools.partial(with_weights, program)
            return functools.partial(self.client.compile, program, self.options)

        missing = [shape for shape in self.shapes if shape not in made]
        if on_this_thread:
            for shape in missing:
                made[shape] = trace(shape)()
                show(len(made))
        else:
            take = made.__setitem__
            compile_in_parallel(
                missing, trace, take, lambda *_: show(len(made)), threads=1, ahead=4
            )
        return attrs.evolve(self, executables=made)

    def holds(self, question: str, kinds: Sequence[str], check: Callable[[], bool]) -> bool:
        """A cache keeps that the programs of these kinds have passed, which spares the check."""
        own = {shape: exe.program for shape, exe in self.executables.items() if shape.kind in kinds}
        if any(custom_calls.others(program.custom_calls) for program in own.values()):
            return check()  # as no fingerprint covers a callback's code

        def name() -> str:
            programs = [(shape, program.fingerprint) for shape, program in own.items()]
            return verdict_name(question, programs, self.model.state.leaves, self.pack.narrow)

        return bool(remembered(self.options, name, lambda: check() or None))

    def warm_up(self, prompt: DeviceState, slots: DeviceState | None = None) -> dict[Shape, float]:
        """Runs each program that has its state here, so that no request pays for a first run.

        It gives how long each took. All their arguments are zeros.
        """
        seconds = {}
        for shape, executable in self.executables.items():
            if (state := prompt if shape.is_of_prompt else slots) is None:
                continue
            given = [*(prompt.arrays if shape.kind == "insert" else ()), *state.arrays]
            zeros = [np.zeros(spec.shape, spec.dtype) for spec in executable.inputs[: -len(given)]]
            began = time.monotonic()
            outputs = executable.execute([*zeros, *given]).wait()
            if shape.kind != "keep":
                state.replace(outputs)
            seconds[shape] = time.monotonic() - began
        return seconds


def _without_trace(program: Program) -> Program:
    """That takes megabytes, and is needed only for another platform, or by custom calls."""
    if program.custom_calls or program.device_count > 1:
        return program
    assert isinstance(program.payload, StableHloPayload)
    payload = attrs.evolve(program.payload, lowerings=None, lowered=None)
    return Program(program.name, program.signature, payload)


def _shapes(sizes: Sizes, kept_lengths: Sequence[int]) -> Iterator[Shape]:
    for length in sizes.context:
        yield from (Shape("step", length, rows) for rows in sizes.slots)
        yield from (Shape("prefill", length, n) for n in sizes.chunk if n <= length)
    for length in kept_lengths:
        yield from (Shape("keep", length), Shape("reuse", length))
    yield from (Shape("clear"), Shape("insert"))
    if sizes.slots[-1] > 1:
        yield from (Shape("move"), Shape("wipe"))
