"""The result of one compilation."""

import hashlib
import json
from collections.abc import Mapping

import attrs

from ifrt_py.backend import Backend, Packing
from ifrt_py.core.compile_options import CompileOptions, Setting
from ifrt_py.core.program import Program


@attrs.frozen(eq=False)
class Compilation:
    """All that shapes an executable's code.

    Attributes:
        options: With the devices filled in.
        values: The backend's options when the compile began.
        target: The backend's target at that time.
    """

    backend: Backend
    program: Program
    options: CompileOptions
    values: Mapping[str, Setting]
    target: Mapping[str, str]

    @property
    def fingerprint(self) -> str:
        """See `LoadedExecutable.fingerprint`."""
        given = dict(self.options.compiler_options)
        return _hash(self.program.fingerprint, self.backend.name, given, self._compile_values())

    def built_for(self) -> dict[str, Setting]:
        """What native code must agree on to be loaded in place of this compilation."""
        return {
            **self.target,
            **{f"compiler option {k}": v for k, v in self.options.compiler_options.items()},
            **{f"option {name}": value for name, value in self._compile_values().items()},
        }

    def cache_key(self) -> str:
        """A hash of the program and of `built_for`."""
        return _hash(*self._identity(), self.backend.name, self.built_for())

    def packed(self, packing: Packing, bound: int) -> "Compilation":
        """The compilation of what the backend has made of the program, for `bound` inputs."""
        origins = [*(i for i, _ in packing.inputs), *range(bound, len(self.program.inputs))]
        fingerprint = _hash(*self._identity(), packing.key)
        old = self.backend.lower(self.program)
        new, payload = old.payload.rewritten(packing.source, fingerprint)
        inputs = tuple(
            attrs.evolve(old.inputs[origin], shape=spec.shape, dtype=spec.dtype)
            for spec, origin in zip(new.inputs, origins, strict=True)
        )
        program = Program(old.name, attrs.evolve(new, inputs=inputs, outputs=old.outputs), payload)
        return attrs.evolve(self, program=program, target=self.backend.target())

    def _identity(self) -> tuple[str, str | None]:
        # The fingerprint cannot see code that only this backend's platform is given.
        lowered = self.backend.lower(self.program)
        return self.program.fingerprint, None if lowered is self.program else lowered.text

    def _compile_values(self) -> dict[str, Setting]:
        return {
            o.name: self.values[o.name]
            for o in type(self.backend).options
            if o.applies_to == "compile"
        }


def _hash(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
