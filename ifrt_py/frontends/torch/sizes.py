"""The open sizes of an exported module, and what PyTorch's exporter assumed about them.

ONNX has no place for those assumptions, so the exporter drops them. They are read here from the
`ShapeEnv` in which it traced the module, as SymPy's expressions.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import sympy
from torch.utils._sympy.functions import FloorDiv

from ifrt_py.core.errors import CompileError

Point: TypeAlias = dict[Any, int]
"""A value for some of the variables."""

_SEARCHED = 64
# SymPy's and PyTorch's names for the operators of `core.conditions`.
_OPERATORS = {
    "Add": "+",
    "Mul": "*",
    "IntTrueDiv": "/",
    "FloatTrueDiv": "/",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "Equality": "==",
    "Unequality": "!=",
    "StrictLessThan": "<",
    "LessThan": "<=",
    "StrictGreaterThan": ">",
    "GreaterThan": ">=",
    "And": "and",
    "Or": "or",
    "Not": "not",
    "Abs": "abs",
    "Min": "min",
    "Max": "max",
    "floor": "floor",
    "FloorToInt": "floor",
    "ceiling": "ceil",
    "CeilToInt": "ceil",
    "TruncToInt": "trunc",
    "RoundToInt": "round",
    "ToFloat": "float",
    "Pow": "pow",
    "PowByNatural": "pow",
    "FloatPow": "pow",
}


class Sizes:
    """There is a variable for each name among the dimensions of the graph's inputs.

    Attributes:
        example: The sizes of the examples.
    """

    def __init__(self, name: str, exported: Any, axes: Sequence[Mapping[int, Any]]) -> None:
        """`axes` is what `dynamic_shapes` says of each input."""
        self._name = name
        traced = exported.exported_program
        values = {node.name: node.meta.get("val") for node in traced.graph.nodes}
        tensors = [values[n] for n in traced.graph_signature.user_inputs if isinstance(n, str)]
        self.example: Point = {}
        self._shapes: list[list[Any]] = []
        self._places: dict[Any, tuple[int, int]] = {}
        self._declared: list[Any] = []
        self._traced: dict[Any, Any] = {}
        traced_sizes = []
        for index, (value, tensor) in enumerate(
            zip(exported.model.graph.inputs, tensors, strict=True)
        ):
            self._shapes.append(shape := [])
            for axis, size in enumerate(tensor.shape):
                if isinstance(value.shape[axis], int):
                    shape.append(value.shape[axis])
                    continue
                shape.append(variable := sympy.Symbol(str(value.shape[axis]), integer=True))
                self._places.setdefault(variable, (index, axis))
                self._traced.setdefault(variable, size.node.expr)
                self.example[variable] = size.node.hint
                self._declared += _bounds_of_dim(variable, axes[index].get(axis))
                traced_sizes.append((variable, size.node))
        self._assumed = list(dict.fromkeys(_assumptions(traced_sizes)))

    def shapes(self, point: Point) -> list[list[int]]:
        """Of the inputs."""
        return [[point.get(size, size) for size in shape] for shape in self._shapes]

    def others(self) -> Iterator[Point]:
        """For each variable in turn, allowed sizes with the next larger and the least above 1."""
        for variable, size in self.example.items():
            for values in range(size + 1, size + _SEARCHED + 1), range(2, min(size, _SEARCHED)):
                points = (self.around({variable: value}) for value in values)
                yield from itertools.islice(filter(None, points), 1)

    def small(self) -> Iterator[Point]:
        """Sets of sizes of 1, and then of 0. The exporter does not trace those as they run."""
        variables = list(self.example)
        ones, zeros = self._where_symbols_are(1), self._where_symbols_are(0)
        for count in sorted({1, 2, 3, len(variables)} - {0}):
            for chosen in itertools.islice(itertools.combinations(variables, count), _SEARCHED):
                yield {variable: ones[variable] for variable in chosen}
        for variable in variables:
            yield {variable: zeros[variable]}
            if len(variables) > 1:
                yield ones | {variable: zeros[variable]}

    def around(self, fixed: Point) -> Point | None:
        """Allowed sizes with those in `fixed`, and otherwise the examples' but for at most one."""
        if self.rules_out(fixed):
            return None
        point = self.example | fixed
        if not (broken := self._broken(point)):
            return point
        tied = set.intersection(*(condition.free_symbols for condition in broken)) - set(fixed)
        for variable in sorted(tied, key=str):
            size = self.example[variable]
            for value in sorted(range(max(size - _SEARCHED, 0), size + _SEARCHED), reverse=True):
                if not self._broken(point | {variable: value}, first=broken[0]):
                    return point | {variable: value}
        return None

    def rules_out(self, fixed: Point) -> bool:
        """Whether no call can have the sizes in `fixed`, whatever its others."""
        return any(each.free_symbols <= set(fixed) for each in self._broken(self.example | fixed))

    def allow(self, point: Point) -> None:
        """Lifts the assumptions that `point` breaks only by having sizes of 0 or 1."""
        twos = self._where_symbols_are(2)
        for index, condition in enumerate(self._assumed):
            if _holds(condition, point):
                continue
            small = [v for v in condition.free_symbols if point[v] < twos[v]]
            if len(small) == 1 and condition == (small[0] >= (size := point[small[0]]) + 1):
                self._assumed[index] = small[0] >= size if size else sympy.true
            else:
                self._assumed[index] |= sympy.And(*(sympy.Eq(v, point[v]) for v in small))

    def forbid(self, fixed: Point) -> None:
        """Adds the condition that a call does not have all of these sizes."""
        if not self.rules_out(fixed):
            self._declared.append(sympy.Or(*(sympy.Ne(v, size) for v, size in fixed.items())))

    def conditions(self) -> list[Any]:
        """As expressions of `core.conditions`. An error quotes the first, so short ones lead."""
        every = sorted({*self._declared, *self._assumed}, key=lambda c: (len(str(c)), str(c)))
        return [self._expression(each) for each in every if each is not sympy.true]

    def _where_symbols_are(self, number: int) -> Point:
        """An axis such as `8 * Dim("k")` is small for the exporter when `k` is."""
        return {
            variable: max(int(traced.xreplace(dict.fromkeys(traced.free_symbols, number))), 0)
            for variable, traced in self._traced.items()
        }

    def _broken(self, point: Point, first: Any = sympy.true) -> list[Any]:
        """The conditions that `point` breaks, less those that `allow` could lift."""
        if not _holds(first, point):
            return [first]
        twos = self._where_symbols_are(2)
        at_least_two = {variable: max(size, twos[variable]) for variable, size in point.items()}
        broken = [each for each in self._declared if not _holds(each, point)]
        return broken + [
            each
            for each in self._assumed
            if not _holds(each, point)
            and (isinstance(each, sympy.Eq) or not _holds(each, at_least_two))
        ]

    def _expression(self, term: Any) -> Any:
        kind = type(term).__name__
        if term in self._places:
            return ["size", *self._places[term]]
        if term.is_Number and term.is_finite:
            return int(term) if term.is_Integer else float(term)
        if kind not in _OPERATORS:
            raise CompileError(
                f"{self._name} depends on its open sizes through {term}, which a program cannot "
                "check; leave those sizes out of dynamic_shapes"
            )
        return [_OPERATORS[kind], *map(self._expression, term.args)]


def _holds(condition: Any, point: Point) -> bool:
    try:
        return condition.xreplace({v: sympy.Integer(n) for v, n in point.items()}) is sympy.true
    except (ArithmeticError, AssertionError):  # PyTorch's `Mod` asserts that nothing is negative
        return False


def _bounds_of_dim(variable: Any, dim: Any) -> Iterator[Any]:
    least, most = getattr(dim, "min", None), getattr(dim, "max", None)
    if isinstance(least, int) and least > 0:
        yield variable >= least
    if isinstance(most, int):
        yield variable <= most


def _assumptions(sizes: Sequence[tuple[Any, Any]]) -> Iterator[Any]:
    """From each variable with the `SymNode` of an axis that has it."""
    if not sizes:
        return
    environment = sizes[0][1].shape_env
    meanings: dict[Any, Any] = {}
    for variable, node in sorted(sizes, key=lambda pair: not pair[1].expr.is_Symbol):
        # An axis has one of the exporter's symbols, or a multiple of one plus a number.
        for symbol in node.expr.free_symbols - meanings.keys():
            offset, step = node.expr.subs(symbol, 0), node.expr.coeff(symbol)
            meanings[symbol] = FloorDiv(variable - offset, step)
    found = [guard.expr for guard in environment.guards]
    found += [
        each.expr for group in environment.deferred_runtime_asserts.values() for each in group
    ]
    for symbol, bounds in environment.var_to_range.items():
        if bounds.lower.is_Integer and bounds.lower > 0:
            found.append(sympy.Ge(symbol, bounds.lower, evaluate=False))
        if bounds.upper.is_Integer:
            found.append(sympy.Le(symbol, bounds.upper, evaluate=False))
    # First in the variables, as SymPy takes the exporter's own symbols to be above 0.
    meanings |= {
        symbol: other.xreplace(meanings)
        for symbol in environment.replacements
        if (other := environment.replace(symbol)).free_symbols <= meanings.keys()
    }
    for variable, node in sizes:
        yield sympy.Eq(variable, node.expr.xreplace(meanings))
    for condition in found:
        if condition.free_symbols <= meanings.keys():  # the others are about values, not sizes
            yield from sympy.And.make_args(condition.xreplace(meanings))
