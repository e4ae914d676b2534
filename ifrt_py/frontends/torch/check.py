"""Runs an export beside its module, as PyTorch's exporter can be wrong with no error."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree

from ifrt_py.core.errors import CompileError
from ifrt_py.frontends.onnx import libraries
from ifrt_py.frontends.onnx.graph import CRASH_WHEN_EMPTY
from ifrt_py.frontends.torch import state, tensors
from ifrt_py.frontends.torch.call import Call
from ifrt_py.frontends.torch.sizes import Point, Sizes
from ifrt_py.system import user_warnings

_RANDOM_OPS = ("Random", "Bernoulli", "Multinomial")
_REWRITE = "write that part of the module with other ops"


class _ModuleFailedError(Exception):
    """The module itself does not take some inputs."""


def check(module: Any, call: Call, exported: Any, sizes: Sizes) -> None:
    """Raises `CompileError` if they differ. Tells `sizes` which sizes of 0 and 1 are right."""
    name = type(module).__name__
    with _like_the_exporter(), contextlib.closing(_Pair(module, call, exported)) as pair:
        pair.check_examples()
        for point in (sizes.example, *sizes.others()):
            with contextlib.suppress(_ModuleFailedError):
                if problem := pair.difference_at(sizes.shapes(point)):
                    where = f" with {_text(point)}" if point else ""
                    remedy = f"{_REWRITE}, or fix those sizes" if point else _REWRITE
                    raise CompileError(f"{name}: for other inputs{where}, {problem}; {remedy}")
        _check_small_sizes(name, pair, sizes)


def _check_small_sizes(name: str, pair: "_Pair", sizes: Sizes) -> None:
    """Allows each set of sizes of 0 and 1 at which the two agree, and forbids the others."""
    right: list[Point] = []
    unreached: list[Point] = []
    for small in sizes.small():
        if (point := sizes.around(small)) is None:
            unreached.append(small)
        elif _agree(name, pair, sizes.shapes(point), small):
            sizes.allow(point)
            right.append(point)
        else:
            sizes.forbid(small)
    for small in unreached:
        if not any(small.items() <= point.items() for point in right):
            sizes.forbid(small)


def _agree(name: str, pair: "_Pair", shapes: Sequence[Sequence[int]], small: Point) -> bool:
    is_empty = any(0 in shape for shape in shapes)
    if is_empty and pair.has_op(*CRASH_WHEN_EMPTY):
        return False
    try:
        problem = pair.difference_at(shapes)
    except _ModuleFailedError:
        return False
    if problem and not is_empty:
        user_warnings.warn(
            f"{name}: the program will refuse calls with {_text(small)}, because there {problem}; "
            "look for a branch on that size in the module"
        )
    return not problem


class _Pair:
    """A module and its export, on ONNX Runtime."""

    def __init__(self, module: Any, call: Call, exported: Any) -> None:
        self._module, self._exported, self._name = module, exported, type(module).__name__
        self._leaves, self._structure = pytree.tree_flatten((call.args, call.kwargs))
        self._examples = [leaf for leaf in self._leaves if leaf is not None]
        self._graph = exported.model.graph
        self._random = _random_outputs(self._graph)
        values = (node.meta.get("val") for node in exported.exported_program.graph.nodes)
        self._epsilon = tensors.coarsest_epsilon(values)
        try:
            exported.initialize_inference_session(_QuietSession)
        except Exception as error:
            raise CompileError(f"{self._name}: ONNX Runtime refused its export: {error}") from error

    def close(self) -> None:
        self._exported.release()

    def has_op(self, *names: str) -> bool:
        return any(node.op_type in names for node in self._graph.all_nodes())

    def check_examples(self) -> None:
        """Twice, as a program has no state."""
        try:
            problem = self._difference(self._examples)
            before = state.counters(self._module)  # a first call may fill a cache
            again = self._difference(self._examples)
            for path, now in state.counters(self._module).items():
                if now != before.get(path, now):
                    self._check_is_not_read(path)
            self._check_repeats()
        except _ModuleFailedError as error:
            raise CompileError(f"{self._name} fails on its examples: {error}") from error.__cause__
        if problem := problem or again:
            raise CompileError(
                f"{self._name}: for the examples, {problem}; either the module keeps something "
                f"from an earlier call, or PyTorch exported an op wrongly: {_REWRITE}"
            )

    def difference_at(self, shapes: Sequence[Sequence[int]]) -> str | None:
        """For made-up inputs. Integers may be indices, so the second try has 0 for them all."""
        pairs = list(zip(self._examples, shapes, strict=True))
        inputs = [tensors.like(example, shape) for example, shape in pairs]
        try:
            return self._difference(inputs, are_made_up=True)
        except _ModuleFailedError:
            inputs = [x if x.is_floating_point() else torch.zeros_like(x) for x in inputs]
            return self._difference(inputs, are_made_up=True)

    def _check_repeats(self) -> None:
        first, second = (self._run_module(self._examples) for _ in range(2))
        for index, (value, *pair) in enumerate(
            zip(self._graph.outputs, first, second, strict=False)
        ):
            if index not in self._random and tensors.mismatch(pair[0], pair[1], self._epsilon):
                raise CompileError(
                    f"{self._name} gives another {value.name} when it is called again, and a "
                    "program has no state; take what changes, such as a counter or a number from "
                    "outside PyTorch, as an argument"
                )

    def _check_is_not_read(self, path: str) -> None:
        """A counter that is read may change the answer only after many calls."""
        with state.restored(self._module):
            state.forbid_reading(self._module, path)
            try:
                self._run_module(self._examples)
            except _ModuleFailedError:
                raise CompileError(
                    f"{self._name} changes {path} on each call, and a program has no state; "
                    "take it as an argument and return its new value, or remove it"
                ) from None

    def _difference(self, inputs: list[Any], *, are_made_up: bool = False) -> str | None:
        expected = self._run_module(inputs)
        try:
            found = self._exported(*inputs)
        except Exception as error:
            return f"its export fails, and the module does not: {error}"
        if len(found) != len(expected):
            return f"its export has {len(found)} outputs, and the module {len(expected)}"
        nearby: list[list[Any]] = []
        has_nan = any(x.isnan().any() for x in expected)
        is_outside_domain = are_made_up and has_nan and all(x.numel() for x in inputs)
        for index, value in enumerate(self._graph.outputs):
            ours, theirs, is_random = found[index], expected[index], index in self._random
            if is_random and not tensors.can_compare_draws(ours, theirs):
                continue
            if is_outside_domain and ours.shape == theirs.shape:
                continue
            if problem := tensors.mismatch(ours, theirs, self._epsilon):
                again = theirs if is_random else self._run_module(inputs)[index]
                if tensors.mismatch(again, theirs, self._epsilon):
                    return f"{value.name} {problem}"  # or its state would pass for rounding
                nearby = nearby or [self._run_nudged(inputs) for _ in range(tensors.NUDGES)]
                others = [outputs[index] for outputs in nearby]
                if problem := tensors.mismatch(ours, theirs, self._epsilon, others):
                    return f"{value.name} {problem}"
        self._open_wrong_sizes(inputs, found)
        return None

    def _run_module(self, inputs: Sequence[Any], weights: Any = None) -> list[Any]:
        rest = (each.clone() for each in inputs)
        leaves = [None if leaf is None else next(rest) for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        try:
            with (
                warnings.catch_warnings(action="ignore"),  # about inputs that the user never gave
                _FirstOfEquals() if self.has_op("TopK") else contextlib.nullcontext(),
            ):
                if weights is None:
                    result = self._module(*args, **kwargs)
                else:
                    result = torch.func.functional_call(self._module, weights, args, kwargs)
        except Exception as error:
            raise _ModuleFailedError(f"{type(error).__name__}: {error}") from error
        outputs = [torch.as_tensor(x).cpu() for x in pytree.tree_leaves(result) if x is not None]
        return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in outputs]

    def _run_nudged(self, inputs: Sequence[Any]) -> list[Any]:
        """Shows how far rounding, or another draw, can move the module's own outputs."""
        weights = {
            name: tensors.nudged(weight, self._epsilon)
            for name, weight in self._module.named_parameters()
        }
        return self._run_module([tensors.nudged(x, self._epsilon) for x in inputs], weights)

    def _open_wrong_sizes(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Leaves a size of an output open if the export declares another than it gives."""
        sizes = {
            str(name): size
            for value, tensor in zip(self._graph.inputs, inputs, strict=True)
            for name, size in zip(value.shape, tensor.shape, strict=False)
        }
        for value, tensor in zip(self._graph.outputs, outputs, strict=True):
            if value.shape is None or len(value.shape) != tensor.ndim:
                value.shape = None
            else:
                value.shape = type(value.shape)(
                    name
                    if size == (name if type(name) is int else sizes.get(str(name), size))
                    else None
                    for name, size in zip(value.shape, tensor.shape, strict=True)
                )


class _QuietSession:
    """The exporter's own options for a run would print each failure, and some are expected."""

    def __init__(self, model: bytes | str) -> None:
        self._session = libraries.session(model)

    def run_with_ort_values(self, outputs: Any, inputs: Any, run_options: Any) -> Any:
        run_options.log_severity_level = libraries.FATAL
        return self._session.run_with_ort_values(outputs, inputs, run_options)


class _FirstOfEquals(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Has `topk` take the first of equal values, as ONNX does. PyTorch may take any."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        chosen = _stable_topk if func in (torch.topk, torch.Tensor.topk) else func
        return chosen(*args, **kwargs or {})


def _stable_topk(
    input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    ordered = torch.sort(input, dim=dim, descending=largest, stable=True)
    return torch.return_types.topk([each.narrow(dim, 0, k) for each in ordered])


@contextlib.contextmanager
def _like_the_exporter() -> Iterator[None]:
    """With random numbers of its own, and without the fused attention that zeroes padding."""
    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)


def _random_outputs(graph: Any) -> set[int]:
    """The indices of the outputs that depend on random numbers."""
    random: set[Any] = set()
    for node in graph:
        inner = [a.value.all_nodes() for a in node.attributes.values() if a.type.name == "GRAPH"]
        parts = [node, *(each for nodes in inner for each in nodes)]
        if any(p.op_type.startswith(_RANDOM_OPS) or random.intersection(p.inputs) for p in parts):
            random.update(node.outputs)
    return {index for index, value in enumerate(graph.outputs) if value in random}


def _text(point: Point) -> str:
    return " and ".join(f"{variable} = {size}" for variable, size in point.items())
