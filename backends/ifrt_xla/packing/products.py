"""Hands a product with a weight, and the formula that follows it, to the kernel."""

from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from ifrt_xla.packing import calls
from ifrt_xla.packing.formula import Formula
from ifrt_xla.packing.slices import integer, integers
from ifrt_xla.packing.values import Read, shape, stand_in, transposed
from ifrt_xla.packing.weights import Product


def loops_of(product: Product, formula: Formula, read: Read) -> calls.Loops | None:
    """If the kernel can work `formula` out, where `read` is the product among its inputs."""
    sizes = shape(formula.result.value)
    long = [axis for axis in formula.result.axes if axis is not None]
    columns = [axis for d in product.columns if (axis := read.axes[d]) is not None]
    split = len(long) - len(columns)
    loops = calls.Loops(dict(enumerate(sizes)), long[:split], columns)
    others = [each for each in formula.inputs if each != read]
    return loops if long[split:] == columns and loops.can_read(others) else None


def fused(product: Product, packed: Any, formula: Formula, read: Read, loops: calls.Loops) -> Any:
    """What replaces the formula's result."""
    other = product.other
    free = sorted(zip(product.rows, other.free, strict=True), key=lambda p: read.axes[p[0]] or 0)
    left = transposed(other.value, [d for _, d in free] + other.contracted)
    return calls.call(
        "product",
        formula,
        read,
        loops,
        rows=loops.joined_rows([each for each in formula.inputs if each != read]),
        operands=[(left, ()), (packed, ()), (_index(product), ())],
        depth=product.panels.depth,
        last_size=product.panels.format + 1,
        result=(formula.result.value.type, ()),
    )


def alone(product: Product, packed: Any) -> Any:
    """What replaces a product with no formula after it."""
    value, order = product.operation.result, [*product.rows, *product.columns]
    back = [order.index(d) for d in range(len(order))]
    # The kernel gives the rows and then the columns. XLA merges transpositions that follow.
    read, result = Read.of(value, back), Read.of(stand_in(value, order), range(len(order)))
    formula = Formula(result, {}, frozenset(), (read,))
    loops = loops_of(product, formula, read)
    assert loops is not None
    return transposed(fused(product, packed, formula, read, loops), back)


def _index(product: Product) -> Any:
    """An array whose first element says which matrix of the stack to use."""
    index = integer(product.index)
    if not product.shown_flops:
        return index
    longer = integers([product.shown_flops])
    with ir.Location.name("flops_for_async_launch"):
        unfolded = stablehlo.OptimizationBarrierOp([index]).results[0]
        repeated = stablehlo.broadcast_in_dim(longer, unfolded, [])
        return stablehlo.add(repeated, stablehlo.iota(longer, 0))
