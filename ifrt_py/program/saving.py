"""Programs in files."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from ifrt_py.core.array import ArraySpec
from ifrt_py.core.errors import (
    CompileError,
    DataLossError,
    InvalidArgumentError,
    UnimplementedError,
)
from ifrt_py.program import archive, signature, stablehlo
from ifrt_py.program.archive import VARIANT, Archive
from ifrt_py.program.contents import Contents, host_callbacks
from ifrt_py.program.structure import Structure
from ifrt_py.system.files import FilePath


@attrs.frozen
class _Lowerings:
    """What a loaded program has in place of a `Trace`.

    Attributes:
        modules: The bytecode for each platform that has its own, and under "" that for the rest.
    """

    only: tuple[str, ...] | None
    modules: Mapping[str, bytes]

    def for_platform(self, contents: Contents, platform: str) -> Contents:
        if self.only is not None and platform not in self.only:
            raise CompileError(
                f"{contents.name} was exported for {', '.join(self.only)}, and not for {platform}; "
                "export it again with that among its platforms"
            )
        if (bytecode := self.modules.get(platform, self.modules[""])) == contents.bytecode:
            return contents
        calls = signature.describe(stablehlo.parse(bytecode)).custom_calls
        return attrs.evolve(contents, bytecode=bytecode, custom_calls=calls)

    def variants(self, contents: Contents) -> Mapping[str, bytes]:
        platforms = {*self.modules, *(self.only or ["cpu"])} - {""}
        own = {platform: self.modules.get(platform, self.modules[""]) for platform in platforms}
        return {platform: code for platform, code in own.items() if code != contents.bytecode}


class CallbacksCannotBeSavedError(UnimplementedError, InvalidArgumentError):
    """The program calls Python functions, which no file can hold."""


def to_archive(program: Contents) -> Archive:
    """Everything that `from_archive` needs."""
    if callbacks := host_callbacks(program.custom_calls):
        raise CallbacksCannotBeSavedError(
            f"{program.name} cannot be saved: it has host callbacks "
            f"({', '.join(sorted(callbacks))}), which live in this process; "
            "remove its jax.debug.print and callback calls"
        )
    description = {
        "name": program.name,
        "fingerprint": program.fingerprint,
        "inputs": [_spec_to_json(spec) for spec in program.inputs],
        "outputs": [_spec_to_json(spec) for spec in program.outputs],
        "donated_inputs": program.donated_inputs,
        "parameters": [parameter.outline for parameter in program.parameters],
        "result": program.result.outline,
        "exact": all(parameter.exact for parameter in program.parameters),
        "platforms": program.trace and program.trace.only,
    }
    variants = program.trace.variants(program) if program.trace else {}
    modules = {"program": program.bytecode} | {VARIANT + p: code for p, code in variants.items()}
    sections = {name: stablehlo.to_portable(bytecode) for name, bytecode in modules.items()}
    return Archive({"program": description}, sections)


def from_archive(stored: Archive, path: FilePath, section: str = "program") -> Contents:
    """The program in an archive that was read from `path`."""
    with archive.malformed_as_damaged(path):
        description = stored.header["program"]
        plain = _described(stored.sections[section], path)
        donated = {range(len(plain.inputs))[i] for i in description["donated_inputs"]}
        exact = bool(description.get("exact"))
        program = attrs.evolve(
            plain,
            name=str(description["name"]),
            fingerprint=str(description["fingerprint"]),
            inputs=_annotated(plain.inputs, description["inputs"]),
            outputs=_annotated(plain.outputs, description["outputs"]),
            donated_inputs=tuple(sorted({*donated, *plain.donated_inputs})),
            parameters=tuple(Structure(each, exact=exact) for each in description["parameters"]),
            trace=_lowerings(stored, path, plain) if section == "program" else None,
            result=Structure(description["result"]),
        )
        program.check_structures()
    return program


def _lowerings(stored: Archive, path: FilePath, plain: Contents) -> _Lowerings:
    only = stored.header["program"].get("platforms")
    modules = {
        name.removeprefix(VARIANT): _described(module, path).bytecode
        for name, module in stored.sections.items()
        if name.startswith(VARIANT)
    }
    return _Lowerings(tuple(map(str, only)) if only else None, {**modules, "": plain.bytecode})


def _described(module: bytes, path: FilePath) -> Contents:
    try:
        return signature.describe(stablehlo.parse(module))
    except CompileError as error:
        raise DataLossError(
            f"{path} holds a program that this jaxlib cannot read ({error}); "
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
