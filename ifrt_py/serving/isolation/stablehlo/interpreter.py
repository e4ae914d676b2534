"""Goes through a module's ops, into its calls, branches and loops."""

import functools
import re
from collections.abc import Sequence

from ifrt_py.core import custom_calls
from ifrt_py.core.program import Program
from ifrt_py.serving.isolation import run
from ifrt_py.serving.isolation.algebra import control, elementwise, reductions
from ifrt_py.serving.isolation.stablehlo import rules
from ifrt_py.serving.isolation.stablehlo.reader import Block, Module, Op
from ifrt_py.serving.isolation.values import Symbolic, Value

_EFFECTS = ("infeed", "outfeed", "recv", "send")
_ANNOTATIONS = ("Sharding", "LayoutConstraint", "annotate_device_placement")
# What these see of a request goes to a person who is debugging, and to no answer.
_DEBUGGING = ("debug_callback", "debug_print")


class StableHloInterpreter:
    """See `run.Interpreter`."""

    def __init__(self, program: Program) -> None:
        self._module = Module(program.module())

    def __call__(self, inputs: Sequence[Value]) -> list[Value]:
        return self._block(self._module.function("main"), {}, "", inputs)

    def _block(
        self, block: Block, outer: dict[int, Value], place: str, arguments: Sequence[Value] = ()
    ) -> list[Value]:
        """`place` is that of the call, for the ops of JAX's own functions, which have none."""
        values, log = outer | dict(zip(block.arguments, arguments, strict=True)), run.current().log
        for op, spent in zip(block.ops, block.spent, strict=True):
            operands = [values[number] for number in op.operands]
            if (rule := rules.RULES.get(op.name)) is not None:
                results = rule(op, *operands)
                results = results if isinstance(results, list) else [results]
            else:
                results = self._other(op, operands, values, place)
            values.update(zip(op.results, results, strict=True))
            if log is not None and op.name not in ("call", "case", "if"):
                log.append((_described(op, place), results))
            for number in spent:
                values.pop(number, None)
        return [values[number] for number in block.results]

    def _other(
        self, op: Op, operands: list[Value], values: dict[int, Value], place: str
    ) -> list[Value]:
        match op.name:
            case "composite" if op["name"].value.endswith("top_k"):
                return rules.top_k(op, *operands)
            case "call" | "composite":
                name = op["callee" if op.name == "call" else "decomposition"].value
                return self._block(self._module.function(name), {}, op.place or place, operands)
            case "case" | "if" | "while":
                blocks = [functools.partial(self._block, b, values, place) for b in op.regions]
                if op.name != "while":
                    return control.branch(operands[0], blocks[:: -1 if op.name == "if" else 1])
                body = op.regions[1]
                pairs = enumerate(zip(body.arguments, body.results, strict=True))
                changing = [index for index, (before, after) in pairs if before != after]
                try:
                    return control.loop(lambda s: blocks[0](s)[0], blocks[1], operands, changing)
                except run.UndecidedError as error:
                    raise run.UndecidedError(f"{_described(op, place)} {error}") from None
            case "custom_call":
                return _custom_call(op, operands, place)
            case "manual_computation":
                return _opaque(op, operands, place)
        if op.name in _EFFECTS:
            _note_effect(op, operands, place)
        return rules.mixing(op.label, op, operands, ())


def _custom_call(op: Op, operands: list[Value], place: str) -> list[Value]:
    target = op["call_target_name"].value
    if custom_calls.others([target]):
        if "has_side_effect" in op and op["has_side_effect"].value:
            _note_effect(op, operands, place)
        return _opaque(op, operands, place)
    if target in _ANNOTATIONS or target.startswith("xla.sdy."):
        return operands
    if target.lower().endswith("topk") and len(operands) == 1:
        return rules.top_k(op, *operands)
    if target.startswith("mhlo.") and [o.shape for o in operands] == [op.types[0].shape]:
        return [elementwise.apply(target.removeprefix("mhlo."), *operands)]
    if target.endswith(("threefry2x32_ffi", "gamma_ffi")):
        return rules.mixing(target, op, operands, range(len(op.types[0].shape)))
    if target.endswith("trsm_ffi"):
        is_left = op["mhlo.backend_config"]["side"].value == ord("L")
        return rules.triangular_solve(op, *operands[:2], is_left=is_left)
    if re.match(r"lapack_|blas_|(cu|hip)(solver|blas|hybrid)_", target):  # on the last two axes
        return rules.mixing(target, op, operands, range(max(len(o.shape) for o in operands) - 2))
    return _opaque(op, operands, place)


def _opaque(op: Op, operands: Sequence[Value], place: str) -> list[Value]:
    """Takes it to treat apart the axes that it keeps. Only a probe can tell whether it does."""
    given = [operand for operand in operands if isinstance(operand, Symbolic)]
    if op.types and op.title not in _DEBUGGING:
        run.current().opaque = run.current().opaque or _described(op, place)
    return [
        reductions.keeping(("opaque", index), given, range(len(shape)), shape, dtype)
        for index, (shape, dtype) in enumerate(op.types)
    ]


def _note_effect(op: Op, operands: Sequence[Value], place: str) -> None:
    seen = [] if op.title in _DEBUGGING else list(operands)
    run.current().effects.append((_described(op, place), seen))


def _described(op: Op, place: str) -> str:
    return f"the {op.title}{op.place or place}"
