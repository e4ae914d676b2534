"""An MLIR module as plain objects, which are quick to go through again and again."""

import functools
import json
import re
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir import ir

from ifrt_py.frontends.stablehlo import modules
from ifrt_py.serving.isolation.run import UndecidedError, spent_after
from ifrt_py.serving.isolation.values import DType, Shape, Value, constant, filled, is_real, unknown

_OUR_FILE = r"\bifrt_(py|xla)/"
_SEE_OUTSIDE = (".case", ".if", ".while")


class Type(NamedTuple):
    shape: Shape
    dtype: DType


class Op:
    """Its operands and results are numbered throughout the module."""

    def __init__(self, mlir: Any, module: "Module") -> None:
        self.mlir, self._module = mlir, module
        self.name: str = mlir.name.partition(".")[2]
        self.operands = module.numbers(mlir.operands)
        self.results = module.numbers(mlir.results)
        self.types = [module.type_of(result.type) for result in mlir.results]
        self._lists: dict[str, list[int]] = {}

    def __getitem__(self, name: str) -> Any:
        return self.mlir.attributes[name]

    def __contains__(self, name: str) -> bool:
        return name in self.mlir.attributes

    def integers(self, name: str) -> list[int]:
        """An attribute that lists them. Empty if it is absent."""
        if name not in self._lists:
            found = self[name] if name in self.mlir.attributes else ()
            is_dense = isinstance(found, ir.DenseElementsAttr)
            self._lists[name] = np.ravel(np.array(found)).tolist() if is_dense else list(found)
        return self._lists[name]

    @functools.cached_property
    def regions(self) -> list["Block"]:
        return [Block(region.blocks[0], self._module) for region in self.mlir.regions]

    @functools.cached_property
    def label(self) -> str:
        """What it does, for an op that has no rule of its own."""
        settings = (
            f"{name}={self[name]}" for name in self.mlir.attributes if "sharding" not in name
        )
        inner = (op.label for block in self.regions for op in block.ops)
        return " ".join([self.name, *settings, *inner])

    @functools.cached_property
    def value(self) -> Value:
        """That of a constant."""
        shape, dtype = self.types[0]
        if is_real(dtype) and isinstance(attribute := self["value"], ir.DenseElementsAttr):
            if attribute.is_splat and dtype.name != "uint64":
                return filled(
                    shape, np.array(attribute.get_splat_value().value).astype(dtype), dtype
                )
            if hasattr(np, dtype.name):  # the narrow types have no buffer
                data = np.asarray(attribute).astype(dtype, copy=False)
                return filled(shape, data.flat[0], dtype) if attribute.is_splat else constant(data)
        # Without its shape, so that it is the same at any size if all its elements are.
        text = re.sub(
            r"(?s)^.*?constant | : tensor<.*", "", self.mlir.get_asm(use_local_scope=True)
        )
        if dtype.name == "bfloat16" and text.startswith('dense<"0x'):
            return constant(np.frombuffer(bytes.fromhex(text[9:-2]), dtype).reshape(shape))
        if dtype.name == "bfloat16" and text.startswith("dense<[") and "x" not in text:
            return constant(np.array(json.loads(text[6:-1])).astype(dtype))
        return unknown(text, shape, dtype)

    @functools.cached_property
    def place(self) -> str:
        """Such as ` at model.py:12`, if that is known."""
        lines = re.finditer(r'"([^"]*)":(\d+)', str(self.mlir.location))
        line = next((each for each in lines if not re.search(_OUR_FILE, each[1])), None)
        if line is None:
            return ""
        return f" in line {line[2]}" if line[1] == "-" else f" at {line[1]}:{line[2]}"

    @property
    def title(self) -> str:
        """JAX's name for it, or else StableHLO's."""
        scoped = re.match(r'loc\("([^"]*)"\(', str(self.mlir.location))
        name = scoped and re.search(r"(?:^|/)(\w+):?$", scoped[1])
        return name[1] if name else self.name


class Block:
    def __init__(self, mlir: Any, module: "Module") -> None:
        self.arguments = module.numbers(mlir.arguments)
        *self.ops, ending = (Op(view.operation, module) for view in mlir.operations)
        self.results = ending.operands
        uses = [(op.operands, op.mlir.name.endswith(_SEE_OUTSIDE)) for op in self.ops]
        self.spent = spent_after(uses, self.results)


class Module:
    """Reads each function when it is first called."""

    def __init__(self, mlir: Any) -> None:
        self._mlir, self._symbols = mlir, ir.SymbolTable(mlir.operation)
        self._numbers: dict[Any, int] = {}
        self._types: dict[Any, Type] = {}
        self._functions: dict[str, Block] = {}

    def function(self, name: str) -> Block:
        if name not in self._functions:
            self._functions[name] = Block(self._symbols[name].regions[0].blocks[0], self)
        return self._functions[name]

    def numbers(self, values: Any) -> list[int]:
        numbers = self._numbers
        return [numbers.setdefault(value, len(numbers)) for value in values]

    def type_of(self, mlir: Any) -> Type:
        """Tokens, tuples and quantized elements count as complex, which has no numbers here."""
        if (found := self._types.get(mlir)) is None:
            dtype = modules.dtype_of(mlir.element_type) if hasattr(mlir, "shape") else None
            dtype = np.dtype(complex) if dtype is None else dtype
            found = Type(tuple(getattr(mlir, "shape", ())), dtype)
            if min(found.shape, default=0) < 0:
                raise UndecidedError("has a shape that depends on the data")
            self._types[mlir] = found
        return found
