"""Lets each op use `@main`'s arguments directly, with no call and no loop's state between them."""

from typing import Any

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo

from ifrt_py.extend.jax import inlining
from ifrt_xla import mlir


def flatten(module: Any) -> Any:
    """Changes `@main`, and gives it."""
    functions = mlir.functions(module)
    _inline(functions["main"], functions, {"main"})
    for operation in mlir.operations(functions["main"]):  # inner loops come first
        if operation.name == "stablehlo.while" and not _has_shardings(operation):
            _drop_constant_state(operation)
    # This also drops the ops that nothing uses, whose weights would otherwise be kept for them.
    passmanager.PassManager.parse("builtin.module(symbol-dce,cse)").run(module.operation)
    return mlir.functions(module)["main"]


def _inline(function: Any, functions: dict[str, Any], seen: set[str]) -> None:
    for call in mlir.operations(function):
        # Other attributes may ask XLA to keep the call.
        if call.name != "func.call" or len(call.attributes) > 1:
            continue
        if (name := call.attributes["callee"].value) not in seen:
            seen.add(name)
            _inline(functions[name], functions, seen)
        if functions[name].is_external or functions[name] == function:
            continue
        copy = functions[name].operation.clone(ip=False)
        for operation in mlir.operations(copy):
            operation.location = _inside(call.location, operation.location)
        inlining.replace_call(call, copy)


def _inside(call: Any, own: Any) -> Any:
    """JAX gives an op its scopes and its stack only from the start of its function."""
    if not (_is_named(call) and _is_named(own)):
        return call if own == ir.Location.unknown() else own
    stack = ir.Location.callsite(own.child_loc, [call.child_loc])
    return ir.Location.name(f"{call.name_str}/{own.name_str}", stack)


def _is_named(location: Any) -> bool:
    return isinstance(location, ir.NameLoc)


def _has_shardings(loop: Any) -> bool:
    return any(name.endswith(".sharding") for name in loop.attributes)


def _drop_constant_state(loop: Any) -> None:
    """A loop may use values from outside, so what it passes on unchanged need not be state."""
    condition, body = (region.blocks[0] for region in loop.regions)
    ending = body.operations[len(body.operations) - 1]
    changing = [i for i, value in enumerate(ending.operands) if value != body.arguments[i]]
    if not 0 < len(changing) < len(loop.operands):
        return
    with ir.InsertionPoint(ending), ending.location:
        stablehlo.return_([ending.operands[i] for i in changing])
    ending.erase()
    for index in sorted(set(range(len(loop.operands))) - set(changing), reverse=True):
        loop.results[index].replace_all_uses_with(loop.operands[index])
        for block in (condition, body):
            block.arguments[index].replace_all_uses_with(loop.operands[index])
            block.erase_argument(index)
    state = [loop.operands[i] for i in changing]
    with ir.InsertionPoint(loop), loop.location:
        smaller = stablehlo.WhileOp([value.type for value in state], state)
    for name in loop.attributes:
        smaller.attributes[name] = loop.attributes[name]
    condition.append_to(smaller.cond)
    body.append_to(smaller.body)
    for index, result in zip(changing, smaller.results, strict=True):
        loop.results[index].replace_all_uses_with(result)
    loop.erase()
