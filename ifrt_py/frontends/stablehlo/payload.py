"""The payload of a StableHLO program, and its form in a saved file."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

import attrs

from ifrt_py.core.array import ArraySpec
from ifrt_py.core.custom_calls import is_host_callback
from ifrt_py.core.errors import CompileError, DataLossError, InvalidArgumentError
from ifrt_py.core.payload import Payload, Sections
from ifrt_py.core.signature import Signature
from ifrt_py.frontends.jax_structure import JaxStructure
from ifrt_py.frontends.stablehlo import modules, own_options, resources
from ifrt_py.frontends.stablehlo.signature import Description, describe
from ifrt_py.runtime.archive import VARIANT


class Lowerings(Protocol):
    """Where a payload gets its code for another platform: a traced function, or a saved file."""

    @property
    def only(self) -> tuple[str, ...] | None:
        """The platforms that it can run on, or None for any."""

    def for_platform(
        self, payload: "StableHloPayload", name: str, platform: str
    ) -> "StableHloPayload":
        """See `Program.for_platform`."""

    def variants(self, payload: "StableHloPayload", name: str) -> Mapping[str, bytes]:
        """The bytecode for each platform on which the function computes something else."""


@attrs.frozen(eq=False, repr=False)
class StableHloPayload(Payload):
    """A module whose entry is `@main`, with fixed shapes and without tokens or tuples.

    Attributes:
        digest: The fingerprint, which stays the same when it is lowered for another platform.
    """

    format = "stablehlo"

    bytecode: bytes = attrs.field()
    custom_calls: frozenset[str] = attrs.field()
    digest: str = attrs.field()
    lowerings: Lowerings | None = None
    lowered: Any = None

    @classmethod
    def of(cls, found: Description, digest: str | None = None) -> Self:
        """The payload for a module. `digest` is its fingerprint, if that is known already."""
        digest = digest or modules.fingerprint(found.module)
        return cls(modules.to_bytecode(found.module), found.custom_calls, digest)

    def fingerprint(self, signature: Signature) -> str:
        return self.digest

    def text(self) -> str:
        return str(self.module())

    def module(self) -> Any:
        return modules.parse(self.bytecode)

    def op_counts(self) -> dict[str, int]:
        return modules.op_counts(self.module())

    def compiler_options(self) -> dict[str, Any]:
        return own_options.of(self.module()) if own_options.NAME.encode() in self.bytecode else {}

    def sources(self) -> str:
        return modules.sources(self.module())

    def for_platform(self, name: str, platform: str) -> "StableHloPayload":
        return self.lowerings.for_platform(self, name, platform) if self.lowerings else self

    def rewritten(self, source: bytes, fingerprint: str) -> tuple[Signature, Self]:
        found = describe(resources.parse_with_weights(source))
        return found.signature, attrs.evolve(self.of(found, fingerprint), lowered=self.lowered)

    def to_sections(self, name: str, signature: Signature) -> Sections:
        if callbacks := sorted(filter(is_host_callback, self.custom_calls)):
            raise InvalidArgumentError(
                f"{name} cannot be saved: it has host callbacks ({', '.join(callbacks)}), which "
                "live in this process; remove its jax.debug.print and callback calls"
            )
        description = {
            "name": name,
            "fingerprint": self.digest,
            "inputs": [_spec_to_json(spec) for spec in signature.inputs],
            "outputs": [_spec_to_json(spec) for spec in signature.outputs],
            "donated_inputs": signature.donated_inputs,
            "parameters": [parameter.outline for parameter in signature.parameters],
            "result": signature.result.outline,
            "exact": all(p.exact for p in signature.parameters if isinstance(p, JaxStructure)),
            "platforms": self.lowerings and self.lowerings.only,
        }
        variants = self.lowerings.variants(self, name) if self.lowerings else {}
        code = {"program": self.bytecode} | {VARIANT + p: each for p, each in variants.items()}
        return Sections(description, {key: modules.to_portable(each) for key, each in code.items()})

    @classmethod
    def from_sections(cls, stored: Sections, entry: str, origin: str) -> tuple[Signature, Self]:
        description, found = stored.description, _read(stored.data[entry], origin)
        plain, exact = found.signature, bool(description.get("exact"))
        donated = {range(len(plain.inputs))[i] for i in description["donated_inputs"]}
        signature = attrs.evolve(
            plain,
            inputs=_annotated(plain.inputs, description["inputs"]),
            outputs=_annotated(plain.outputs, description["outputs"]),
            donated_inputs=tuple(sorted({*donated, *plain.donated_inputs})),
            parameters=tuple(JaxStructure(each, exact=exact) for each in description["parameters"]),
            result=JaxStructure(description["result"]),
        )
        payload = cls.of(found, str(description["fingerprint"]))
        if entry != "program":  # it was lowered for the platform that now loads it
            return signature, payload
        only = tuple(map(str, description.get("platforms") or ())) or None
        variants = {
            name.removeprefix(VARIANT): modules.to_bytecode(_read(data, origin).module)
            for name, data in stored.data.items()
            if name.startswith(VARIANT)
        }
        lowerings = _SavedLowerings(only, {**variants, "": payload.bytecode})
        return signature, attrs.evolve(payload, lowerings=lowerings)


@attrs.frozen
class _SavedLowerings:
    """The `Lowerings` of a loaded program.

    Attributes:
        code: The bytecode for each platform that has its own, and under "" that for the rest.
    """

    only: tuple[str, ...] | None
    code: Mapping[str, bytes]

    def for_platform(self, payload: StableHloPayload, name: str, platform: str) -> StableHloPayload:
        if self.only is not None and platform not in self.only:
            raise CompileError(
                f"{name} was exported for {', '.join(self.only)}, and not for {platform}; "
                "export it again with that among its platforms"
            )
        if (bytecode := self.code.get(platform, self.code[""])) == payload.bytecode:
            return payload
        calls = describe(modules.parse(bytecode)).custom_calls
        return attrs.evolve(payload, bytecode=bytecode, custom_calls=calls)

    def variants(self, payload: StableHloPayload, name: str) -> Mapping[str, bytes]:
        platforms = {*self.code, *(self.only or ["cpu"])} - {""}
        own = {platform: self.code.get(platform, self.code[""]) for platform in platforms}
        return {platform: code for platform, code in own.items() if code != payload.bytecode}


def _read(artifact: bytes, origin: str) -> Description:
    try:
        return describe(modules.parse(artifact))
    except CompileError as error:
        raise DataLossError(
            f"{origin} holds a program that this jaxlib cannot read ({error}); "
            "if a newer one wrote it, upgrade jax and jaxlib"
        ) from error


def _spec_to_json(spec: ArraySpec) -> dict[str, Any]:
    return {"type": str(spec), "path": spec.path, "key_impl": spec.key_impl}


def _annotated(specs: Sequence[ArraySpec], stored: Sequence[Any]) -> tuple[ArraySpec, ...]:
    return tuple(
        attrs.evolve(
            spec, path=str(extra["path"]), key_impl=extra["key_impl"] and str(extra["key_impl"])
        )
        for spec, extra in zip(specs, stored, strict=True)
    )
