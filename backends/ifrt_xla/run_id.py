"""XLA's 32-bit number for an execution, and how a program can learn its own."""

import itertools
import re
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir as jax_mlir

from ifrt_py import extend
from ifrt_py.extend.helpers import once
from ifrt_xla import mlir, probes

_MARK = "ifrt.run_id"
_shared_launches, _untracked_launches = itertools.count(1), itertools.count(1)


def of_launch(launch_id: int) -> int:
    """Never 0, which tells XLA to pick one. It repeats after 2**31 - 1 launches.

    The caller's own `launch_id` is not used: collectives that share one crash the process.
    """
    return (launch_id - 1) % (2**31 - 1) + 1


def may_be_ours(number: int) -> bool:
    """Whether one of our latest launches had it. JAX's own are spread over all 32 bits."""
    return (of_launch(extend.next_id()) - number) % (2**31 - 1) < 2**18 and number > 0


def of_shared_launch() -> int:
    """For a launch that other processes take part in. A runtime may check that theirs agree.

    They do if each makes the same such launches. Being negative, it is never one of the above.
    """
    return -of_launch(next(_shared_launches))


def of_untracked_launch() -> int:
    """For a run that is nobody's. XLA's own choice could be the number of one in flight."""
    return -(2**31) + next(_untracked_launches) % 2**30


def current() -> Any:
    """In a traced function: the run id of the execution, or 0 outside `execute`."""
    return _primitive().bind()


def is_asked_for(bytecode: bytes) -> bool:
    """Whether a module uses `current`."""
    return _MARK.encode() in bytecode


def read_from_xla(module: Any) -> None:
    """Feeds the uses of `current` from an FFI call, for a module whose signature must stay."""
    for operation in [op for op in mlir.operations(module) if _MARK in op.attributes]:
        with ir.InsertionPoint(operation):
            asked = probes.call("run_id", [mlir.int32_scalar()], [], [])
        operation.results[0].replace_all_uses_with(asked.results[0])


def add_argument(module: Any) -> bool:
    """Feeds the uses of `current` from a new last argument of `@main`. False if there are none.

    An argument works on every platform, and needs no extension.
    """
    marked = [op for op in mlir.operations(module) if _MARK in op.attributes]
    arguments: dict[Any, Any] = {}

    def visible_at(operation: Any) -> Any:
        scope = operation.parent
        while scope.name not in ("func.func", "sdy.manual_computation"):
            scope = scope.parent
        block = scope.regions[0].blocks[0]
        if block not in arguments:
            arguments[block] = block.add_argument(mlir.int32_scalar(), scope.location)
            if scope.name == "func.func":
                _extend_signature(scope, block)
                for call in _calls_of(module, scope):
                    _append_operand(call, visible_at(call))
            else:
                _extend_shardings(scope)
                _append_operand(scope, visible_at(scope))
        return arguments[block]

    for operation in marked:
        operation.results[0].replace_all_uses_with(visible_at(operation))
    return bool(arguments.get(mlir.functions(module)["main"].entry_block))


def _calls_of(module: Any, function: Any) -> list[Any]:
    name = function.attributes["sym_name"].value
    calls = [op for op in mlir.operations(module) if op.name == "func.call"]
    return [call for call in calls if call.attributes["callee"].value == name]


def _extend_signature(function: Any, block: Any) -> None:
    results = ir.FunctionType(function.attributes["function_type"].value).results
    type_ = ir.FunctionType.get([argument.type for argument in block.arguments], results)
    function.attributes["function_type"] = ir.TypeAttr.get(type_)
    if "arg_attrs" in function.attributes:
        marks = [*function.attributes["arg_attrs"], ir.DictAttr.get({})]
        function.attributes["arg_attrs"] = ir.ArrayAttr.get(marks)


def _extend_shardings(manual: Any) -> None:
    given = str(manual.attributes["in_shardings"])
    mesh = re.search(r"<(@\w+|mesh<[^>]*>)", given + str(manual.attributes["out_shardings"]))
    replicated = f"<{mesh[1] if mesh else '@mesh'}, []>"
    separator = "" if given.endswith("[]>") else ", "
    manual.attributes["in_shardings"] = ir.Attribute.parse(f"{given[:-2]}{separator}{replicated}]>")


def _append_operand(operation: Any, value: Any) -> None:
    """MLIR's bindings cannot add an operand, so this builds the operation anew."""
    with ir.InsertionPoint(operation):
        rebuilt = ir.Operation.create(
            operation.name,
            results=[result.type for result in operation.results],
            operands=[*operation.operands, value],
            attributes={name: operation.attributes[name] for name in operation.attributes},
            regions=len(operation.regions),
            loc=operation.location,
        )
    for old, new in zip(operation.regions, rebuilt.regions, strict=True):
        old.blocks[0].append_to(new)
    for old, new in zip(operation.results, rebuilt.results, strict=True):
        old.replace_all_uses_with(new)
    operation.erase()


@once
def _primitive() -> Any:
    def lower(context: Any) -> Any:
        barrier = stablehlo.OptimizationBarrierOp([jax_mlir.ir_constant(np.int32(0))])
        barrier.attributes[_MARK] = ir.UnitAttr.get()
        return barrier.results

    primitive = Primitive("ifrt_run_id")
    primitive.def_impl(lambda: jax.numpy.int32(0))
    primitive.def_abstract_eval(lambda: jax.typeof(np.int32(0)))
    jax_mlir.register_lowering(primitive, lower)
    return primitive
