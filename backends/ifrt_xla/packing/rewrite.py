"""Goes through a program from its end, and gives the kernels what they can take."""

import io
import math
from collections.abc import Mapping
from typing import Any

from jax.extend.mlir import ir

from ifrt_py import Program, backend
from ifrt_xla import mlir, shardings
from ifrt_xla.packing import (
    attention,
    calls,
    lookups,
    products,
    rows,
    simplified,
    stores,
    unpacked,
)
from ifrt_xla.packing.flatten import flatten
from ifrt_xla.packing.formats import NARROWER
from ifrt_xla.packing.formula import Formula, ending_in
from ifrt_xla.packing.panels import Panels
from ifrt_xla.packing.values import has_type, maker, opcode, shape
from ifrt_xla.packing.weights import Product, product_of, widen

_LONG = 2**20  # multiplications that take longer than handing a run to another thread
_REARRANGING = ("broadcast_in_dim", "convert", "dynamic_slice", "reshape", "slice", "transpose")


def packing(program: Program, bound: int, narrow: str | None) -> backend.Packing:
    """See `Backend.packing`."""
    if program.device_count > 1 or calls.instruction_set() is None:
        lack = "there are no kernels here: they need the C++ extension, and AVX2 or NEON"
        why = "the program is sharded" if program.device_count > 1 else lack
        return backend.Packing.nothing(dict.fromkeys(range(bound), why))
    module, format = program.module(), None if narrow is None else NARROWER[narrow]
    with module.context, ir.Location.unknown():
        main = flatten(module)
        kept = {*program.donated_inputs, *shardings.memory_kinds(program, "arg_attrs")}
        weights = {main.arguments[i]: i for i in range(bound) if i not in kept}
        for operation in [op for op in mlir.operations(main) if opcode(op).startswith("dot")]:
            widen(operation, weights)
        found = {
            v: each for v in _in_order(main) if (each := product_of(maker(v), weights, format))
        }
        taken = {product.input for product in found.values()}
        reasons = dict.fromkeys(kept, "it is donated, or has a kind of memory of its own")
        reasons |= {i: unpacked.reason(value) for value, i in weights.items() if i not in taken}
        if not found:
            return backend.Packing.nothing(reasons)
        for operation in [op for op in mlir.operations(main) if opcode(op) in stores.OPCODES]:
            stores.hand_to_kernel(operation)
        rewrite = _Rewrite(main, _shown_to_be_long(found, main))
        rewrite.run()
        inputs = rewrite.set_signature(bound)
    module.operation.write_bytecode(bytecode := io.BytesIO())
    key = f"{inputs} {calls.described(main)}"
    return backend.Packing(bytecode.getvalue(), inputs, key, reasons)


def _in_order(main: Any) -> dict[Any, int]:
    """Each value that is its op's only result, with its place."""
    values = (op.result for op in mlir.operations(main) if len(op.results) == 1)
    return {value: place for place, value in enumerate(values)}


def _shown_to_be_long(found: dict[Any, Product], main: Any) -> dict[Any, Product]:
    """XLA runs a program of under 1,000 flops inside the call that launches it, and counts -1 for
    a kernel of ours. So a long program gets enough flops that `execute` does not wait for it."""
    work = sum(math.prod(shape(value)) * each.panels.depth for value, each in found.items())
    if work < _LONG and all(maker(value).parent == main.operation for value in found):
        return found
    last = next(reversed(found))
    return found | {last: found[last]._replace(shown_flops=1024 + len(list(mlir.operations(main))))}


class _Rewrite:
    def __init__(self, main: Any, found: Mapping[Any, Product]) -> None:
        self._main, self._products = main, found
        self._arguments = list(main.arguments)
        self._replaced: set[Any] = set()
        self._packed = {
            key: main.entry_block.add_argument(_words(key[1].words), ir.Location.unknown())
            for key in dict.fromkeys((p.input, p.panels) for p in found.values())
        }
        self._look_up_in_packed_tables()
        self._order = _in_order(main)

    def run(self) -> None:
        simplified.mark(self._order)
        for value in reversed(list(self._order)):
            if value not in self._replaced and has_type(value, "f32"):
                with ir.InsertionPoint(maker(value)):
                    self._visit(value)
        made = [op.result for op in mlir.operations(self._main) if len(op.results) == 1]
        spare = [v for v in made if v in self._replaced or opcode(maker(v)) in _REARRANGING]
        for value in reversed(spare):
            if not any(value.uses):
                maker(value).erase()

    def set_signature(self, bound: int) -> tuple[tuple[int, Panels | None], ...]:
        """Puts the packed weights among the bound inputs, and drops what they made needless."""
        main, block = self._main, self._main.entry_block
        marks = list(main.arg_attrs) if "arg_attrs" in main.attributes else None
        inputs: list[tuple[int, Panels | None, Any]] = []
        for index, plain in enumerate(self._arguments):
            forms = [(*key, value) for key, value in self._packed.items() if key[0] == index]
            inputs += [(index, None, plain), *forms] if any(plain.uses) or not forms else forms
        old = len(block.arguments)
        for _, _, value in inputs:
            value.replace_all_uses_with(block.add_argument(value.type, value.location))
        for index in reversed(range(old)):
            block.erase_argument(index)
        types = [argument.type for argument in block.arguments]
        main.function_type = ir.TypeAttr.get(ir.FunctionType.get(types, main.type.results))
        if marks is not None:
            main.arg_attrs = [ir.DictAttr.get({}) if form else marks[i] for i, form, _ in inputs]
        return tuple((index, form) for index, form, _ in inputs if index < bound)

    def _look_up_in_packed_tables(self) -> None:
        packed = {self._arguments[i]: (panels, v) for (i, panels), v in self._packed.items()}
        for operation in [op for op in mlir.operations(self._main) if opcode(op) == "gather"]:
            if (new := lookups.replacement(operation, packed)) is not None:
                operation.result.replace_all_uses_with(new)
                operation.erase()

    def _visit(self, value: Any) -> None:
        operation = maker(value)
        if (product := self._products.get(value)) is not None:
            with operation.location:
                self._replace(value, products.alone(product, self._weight(product)))
        elif found := attention.ending_with(operation, self._order, self._products):
            with maker(found.scores.value).location:
                self._replace(value, found.call(), found.scores.value, *found.formula.covered)
        elif value.type.rank and opcode(operation) not in _REARRANGING:
            formula = ending_in(value, value.type.rank - 1, self._order)
            if formula is not None:
                (self._give_rows if formula.reduces else self._give_product)(formula)

    def _give_rows(self, formula: Formula) -> None:
        if (new := rows.fused(formula, self._order, self._products)) is not None:
            self._replace(formula.result.value, new, *formula.covered)

    def _give_product(self, formula: Formula) -> None:
        for read in formula.inputs:
            product = self._products.get(read.value)
            if product is None or not formula.can_take_over(read):
                continue
            if (loops := products.loops_of(product, formula, read)) is not None:
                with product.operation.location:
                    new = products.fused(product, self._weight(product), formula, read, loops)
                self._replace(formula.result.value, new, read.value, *formula.covered)
                return

    def _weight(self, product: Product) -> Any:
        return self._packed[product.input, product.panels]

    def _replace(self, value: Any, new: Any, *covered: Any) -> None:
        value.replace_all_uses_with(new)
        self._replaced.update((value, *covered))


def _words(count: int) -> Any:
    """As integers, since XLA would widen an array of narrow floats before it did anything else."""
    return ir.RankedTensorType.get([count], ir.IntegerType.get_unsigned(32))
