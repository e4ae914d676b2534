"""Turns a program into a module that IREE either runs rightly or refuses."""

from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from ifrt_iree.rewriting import find_ops, rewrite
from ifrt_iree.rules import RULES
from ifrt_py import Program

PORTABLE_CALLS = {"cpu_digamma_ffi": "chlo.digamma", "cpu_lgamma_ffi": "chlo.lgamma"}
"""The custom calls that JAX emits for a CPU, and the op that means the same anywhere."""

NO_OPS = ("annotate_device_placement",)  # there is only one memory


def prepared_text(program: Program) -> str:
    """The text to give to the compiler. The program has no custom calls but portable ones."""
    module = program.module()
    for call in find_ops(module, "stablehlo.custom_call"):
        if (target := call.attributes["call_target_name"].value) in NO_OPS:
            call.result.replace_all_uses_with(call.operands[0])
            call.erase()
        else:
            _rename(call, PORTABLE_CALLS[target])
    rewrite(module, RULES)
    for product in find_ops(
        module, "stablehlo.dot_general", "stablehlo.dot", "stablehlo.convolution"
    ):
        _widen_unsigned_operands(product)
        _sum_in_float32(product)
    for mesh in find_ops(module, "sdy.mesh"):
        mesh.erase()
    for function in find_ops(module, "func.func"):
        # Donation marks would let IREE write to a buffer, which other arrays may share.
        # Those of shardings name a mesh that is gone.
        for marks in {"arg_attrs", "res_attrs"}.intersection(function.attributes):
            del function.attributes[marks]
    return str(module)


def _rename(op: Any, name: str) -> None:
    with op.context, op.location, ir.InsertionPoint(op):
        new = ir.Operation.create(name, [op.result.type], list(op.operands))
    op.result.replace_all_uses_with(new.result)
    op.erase()


def _widen_unsigned_operands(op: Any) -> None:
    """IREE extends them with a sign, even if it has to undo a conversion to do so."""
    element_type = op.result.type.element_type
    for index, operand in enumerate(list(op.operands)):
        own = operand.type.element_type
        if own != element_type and (str(own).startswith("ui") or str(own) == "i1"):
            with op.context, op.location, ir.InsertionPoint(op):
                wide = ir.RankedTensorType.get(operand.type.shape, element_type)
                op.operands[index] = stablehlo.optimization_barrier(
                    [stablehlo.convert(wide, operand)]
                )


def _sum_in_float32(op: Any) -> None:
    """IREE adds in the result's type, and a bfloat16 sum of ones stops growing at 256."""
    narrow = op.result.type
    if str(narrow.element_type) not in ("bf16", "f16"):
        return

    def widened(kind: Any) -> Any:
        return ir.RankedTensorType.get(kind.shape, ir.F32Type.get())

    with op.context, op.location, ir.InsertionPoint(op):
        operands = [stablehlo.convert(widened(x.type), x) for x in op.operands]
        if op.name == "stablehlo.convolution":
            # IREE would fold the conversions in, and then fail to compile a depthwise one.
            operands = [stablehlo.optimization_barrier([x]) for x in operands]
        attributes = {name: op.attributes[name] for name in op.attributes}
        wide = ir.Operation.create(op.name, [widened(narrow)], operands, attributes)
        op.result.replace_all_uses_with(stablehlo.convert(narrow, wide.result))
    op.erase()
