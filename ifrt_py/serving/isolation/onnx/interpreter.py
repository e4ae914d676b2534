"""Goes through a model's nodes, into its functions, branches and loops."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from ifrt_py.core.program import Program
from ifrt_py.frontends.onnx.graph import Graph, Model, Node, Reference
from ifrt_py.serving.isolation import run, values
from ifrt_py.serving.isolation.algebra import control, movement, reductions
from ifrt_py.serving.isolation.algebra.elementwise import apply
from ifrt_py.serving.isolation.onnx import arithmetic, attention, layers, shaping
from ifrt_py.serving.isolation.onnx.call import Call, present, weight
from ifrt_py.serving.isolation.run import MisfitError, UndecidedError
from ifrt_py.serving.isolation.values import Symbolic, Value

_RULES = {**arithmetic.RULES, **shaping.RULES, **layers.RULES, **attention.RULES}
_SIZED_BY_DATA = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


@attrs.frozen
class _Scope:
    """What a graph sees of what is around it. `sizes` are those of the model's dimensions."""

    values: Mapping[str, Value | None]
    attributes: Mapping[str, Any]
    sizes: Mapping[Any, int]


class _NamedError(Exception):
    """Carries an `UndecidedError` that has its op's name out through the nodes around that op."""


class OnnxInterpreter:
    """See `run.Interpreter`."""

    def __init__(self, program: Program) -> None:
        self._specs = program.inputs
        try:
            self._model = Model(program.bytecode, program.external_data)
            for graph in (self._model.graph, *self._model.functions.values()):
                _ = graph.weights, graph.defaults
        except ValueError as error:
            raise UndecidedError(f"its graph cannot be read ({error})") from error
        self._weights = functools.cache(lambda graph: {w.name: weight(w) for w in graph.weights})
        self._spent = functools.cache(_spent)
        self._constants: dict[Node, list[Value]] = {}

    def __call__(self, inputs: Sequence[Value]) -> list[Value]:
        pairs = list(zip(self._specs, inputs, strict=True))
        sizes = {n: size for s, v in pairs for n, size in zip(s.shape, v.shape, strict=False)}
        given = {spec.path: value for spec, value in pairs}
        try:
            return self._graph(self._model.graph, _Scope({}, {}, sizes), given)
        except _NamedError as error:
            raise error.args[0] from None

    def _graph(self, graph: Graph, outer: _Scope, given: Mapping[str, Any]) -> list[Value]:
        known: dict[str, Any] = {**outer.values, **self._weights(graph), **given, "": None}
        scope, log = attrs.evolve(outer, values=known), run.current().log
        for node, spent in zip(graph.nodes, self._spent(graph), strict=True):
            try:
                results = self._constants.get(node) or self._node(node, graph, scope)
            except UndecidedError as error:
                raise _NamedError(type(error)(f"{_described(node)} {error}")) from None
            except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
                problem = f"{_described(node)} could not be followed ({error})"
                raise _NamedError(MisfitError(problem)) from None
            known.update(zip(node.outputs, results, strict=False))
            for name in spent:
                del known[name]
            known[""] = None
            if log is not None:
                log.append((_described(node), results))
        return [known[name] for name in graph.outputs]

    def _node(self, node: Node, graph: Graph, scope: _Scope) -> list[Value]:
        inputs: list[Any] = [scope.values[name] for name in node.inputs]
        attributes = node.attributes
        if scope.attributes:
            attributes = {
                name: scope.attributes[value] if isinstance(value, Reference) else value
                for name, value in attributes.items()
                if not isinstance(value, Reference) or value in scope.attributes
            }
        call = Call(node.kind, attributes, self._model.opset, len(node.outputs))
        if (function := self._model.functions.get(node.kind)) is not None:
            given = dict.fromkeys(function.inputs) | dict(
                zip(function.inputs, inputs, strict=False)
            )
            inner = _Scope({}, {"": None, **function.defaults, **attributes}, scope.sizes)
            return self._graph(function, inner, given)
        if (rule := _RULES.get(node.kind)) is not None:
            results = rule(call, *inputs)
            results = results if isinstance(results, list) else [results]
            if node.kind == "Reshape" and shaping.is_regrouped(inputs[0], results[0]):
                run.current().regrouped = _described(node)
            if node.kind == "Constant" and not scope.attributes:
                self._constants[node] = results
            return results
        if node.kind == "If":
            run.current().has_threshold = True
            branches = (call.get("else_branch"), call.get("then_branch"))
            each = [functools.partial(self._graph, branch, scope, {}) for branch in branches]
            return control.branch(movement.reshape(inputs[0], ()), each)
        if node.kind in ("Loop", "Scan"):
            body = call.get("body")

            def turn(state: Sequence[Value]) -> list[Value]:
                return self._graph(body, scope, dict(zip(body.inputs, state, strict=True)))

            return _loop(call, turn, *inputs) if node.kind == "Loop" else _scan(call, turn, inputs)
        if node.kind in _SIZED_BY_DATA:
            raise UndecidedError("gives a shape that depends on the data")
        if "DynamicQuantize" in node.kind:
            raise UndecidedError("takes one scale for all rows")
        return _opaque(node, graph, scope, present(*inputs))


def _spent(graph: Graph) -> list[set[str]]:
    uses = [(node.inputs, node.kind in ("If", "Loop", "Scan")) for node in graph.nodes]
    return run.spent_after(uses, graph.outputs)


def _loop(call: Call, turn: control.Body, most: Any, goes_on: Any, *carried: Value) -> list[Value]:
    """The state is the turn's number, whether to go on, and what is carried."""
    kept = 2 + len(carried)
    stacked: list[list[Value]] = [[] for _ in range(call.outputs - len(carried))]
    state = [values.constant(np.int64(0)), goes_on or values.constant(True), *carried]

    def condition(state: Sequence[Value]) -> Value:
        answer = movement.reshape(state[1], ())
        if most is None:
            return answer
        below = apply("less", state[0], movement.reshape(most, ()), dtype=answer.dtype)
        return below if goes_on is None else apply("and", below, answer)

    def body(state: Sequence[Value]) -> list[Value]:
        after = [apply("add", values.constant(1), state[0]), *turn(state)]
        for column, value in zip(stacked, after[kept:], strict=True):
            column.append(value)
        return [after[0], movement.reshape(after[1], state[1].shape), *after[2:kept]]

    if not stacked:
        return control.loop(condition, body, state, range(kept))[2:]
    state, has_ended = control.followed(condition, body, state, control.MAX_TURNS)
    if not has_ended:
        raise UndecidedError("gives a shape that depends on the data")
    return [*state[2:], *(shaping.stack(column, 0) for column in stacked)]


def _scan(call: Call, turn: control.Body, inputs: Sequence[Value]) -> list[Value]:
    count = len(inputs) - call.get("num_scan_inputs")
    state, scanned = list(inputs[:count]), inputs[count:]

    def setting(name: str) -> Mapping[int, int]:
        return collections.defaultdict(int, enumerate(call.get(f"scan_{name}", ())))

    axes, backwards = setting("input_axes"), setting("input_directions")
    columns = [
        shaping.unstack(value, axes[index])[:: -1 if backwards[index] else 1]
        for index, value in enumerate(scanned)
    ]
    made = []
    for elements in zip(*columns, strict=True):
        after = turn([*state, *elements])
        state = after[:count]
        made.append(after[count:])
    axes, backwards = setting("output_axes"), setting("output_directions")
    return state + [
        shaping.stack(column[:: -1 if backwards[index] else 1], axes[index])
        for index, column in enumerate(zip(*made, strict=True))
    ]


def _opaque(node: Node, graph: Graph, scope: _Scope, inputs: Sequence[Value]) -> list[Value]:
    """Takes it to treat apart the axes that it keeps. Only a probe can tell whether it does."""
    results: list[Value] = []
    given = [value for value in inputs if isinstance(value, Symbolic)]
    for index, name in enumerate(node.outputs):
        spec = graph.declared(name)
        sizes = (
            [size if type(size) is int else scope.sizes.get(size or "") for size in spec.shape]
            if spec
            else [None]
        )
        shape = [size for size in sizes if size is not None]
        if spec is None or shape != sizes:
            raise UndecidedError("is not known here, and the model does not declare its shape")
        results.append(reductions.keeping(index, given, range(len(shape)), shape, spec.dtype))
    run.current().opaque = run.current().opaque or _described(node)
    return results


def _described(node: Node) -> str:
    return f"the {node.kind} {node.name or next(iter(node.outputs), '')!r}"
