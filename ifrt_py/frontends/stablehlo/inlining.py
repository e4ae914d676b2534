"""Puts the body of a function or a region in place of the op that runs it."""

from typing import Any


def move_body(block: Any, op: Any) -> list[Any]:
    """Moves the ops of `block` in front of `op`, on its operands, and gives what it returns."""
    for argument, operand in zip(block.arguments, op.operands, strict=True):
        argument.replace_all_uses_with(operand)
    *body, ending = block.operations
    for inner in body:
        inner.move_before(op)
    return list(ending.operands)


def replace_call(call: Any, copy: Any) -> None:
    """Replaces `call` by the body of `copy`, a clone of the function that it calls. Erases both."""
    returned = move_body(copy.regions[0].blocks[0], call)
    for result, value in zip(call.results, returned, strict=True):
        result.replace_all_uses_with(value)
    copy.erase()
    call.erase()
