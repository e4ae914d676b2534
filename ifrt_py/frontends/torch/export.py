"""Makes a program of a PyTorch module, through PyTorch's own ONNX exporter."""

import ast
import collections
import contextlib
import importlib.util
import json
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from ifrt_py.core.errors import CompileError, InvalidArgumentError, UnavailableError
from ifrt_py.core.program import Program
from ifrt_py.core.structure import Structure
from ifrt_py.frontends.onnx import model, reading
from ifrt_py.frontends.torch.call import Call, call_of

_SCOPES = "pkg.torch.onnx.name_scopes"


def from_torch(
    module: Any, examples: Sequence[Any], named: Mapping[str, Any], dynamic_shapes: Any
) -> Program:
    """See `Program.from_torch`."""
    torch = _torch()
    if not isinstance(module, torch.nn.Module):
        raise InvalidArgumentError(f"expected a torch.nn.Module, got {type(module).__name__}")
    name = type(module).__name__
    call = call_of(torch, module, examples, named, dynamic_shapes)
    with _passing(module, call.flags):
        return _program(torch, name, module, call)


def _program(torch: Any, name: str, module: Any, call: Call) -> Program:
    from ifrt_py.frontends.torch import check, state  # these import torch
    from ifrt_py.frontends.torch.sizes import Sizes

    with state.restored(module):
        exported = _export(torch, module, call)
    traced, graph = exported.exported_program, exported.model.graph
    _check_is_pure(name, traced)
    _check_has_no_dropout(name, module, traced)

    signature = traced.graph_signature
    user_inputs = [spec for spec in signature.input_specs if spec.kind.name == "USER_INPUT"]
    _, _, (args, kwargs) = _outline(name, traced.call_spec.in_spec, iter(user_inputs))
    parameters = tuple(map(Structure, [*args[2], *kwargs[2]]))
    result = Structure(_outline(name, traced.call_spec.out_spec, iter(signature.output_specs)))
    names = [each for each in call.names if each != "*"]
    inputs = [n + path for n, each in zip(names, parameters, strict=True) for path in each.paths()]
    output = "output"
    while output in names:
        output += "_"
    _name_ops(graph)
    _name_signature(graph, [*inputs, *(output + path for path in result.paths())])
    _check_stayed_open(name, graph, call.axes)

    sizes = Sizes(name, exported, call.axes)
    with state.restored(module):
        check.check(module, call, exported, sizes)
    _clear_notes(exported.model)
    if conditions := sizes.conditions():
        stored = {"version": model.CONDITIONS_VERSION, "conditions": conditions}
        exported.model.metadata_props[model.CONDITIONS_KEY] = json.dumps(stored)

    with tempfile.TemporaryDirectory() as folder:
        exported.save(path := Path(folder, "model.onnx"))  # with external data, if it is large
        program = reading.from_onnx(path, None)
    program = attrs.evolve(program, name=name)
    return program.with_signature(parameters=parameters, parameter_names=call.names, result=result)


@contextlib.contextmanager
def _passing(module: Any, flags: Mapping[str, bool]) -> Iterator[None]:
    """Adds `flags` to each call of `module`, out of the exporter's sight."""
    with contextlib.ExitStack() as stack:
        if flags:
            hook = module.register_forward_pre_hook(
                lambda _, args, kwargs: (args, {**kwargs, **flags}), with_kwargs=True
            )
            stack.callback(hook.remove)
        yield


def _torch() -> Any:
    try:
        import onnxscript  # noqa: F401 - the exporter needs it
        import torch
    except ModuleNotFoundError as error:
        raise UnavailableError(f'from_torch needs {error.name}: pip install ".[torch]"') from error
    return torch


def _export(torch: Any, module: Any, call: Call) -> Any:
    from ifrt_py.frontends.torch.attention import ZeroWhereAllMasked  # it imports torch

    # Without keywords, the exporter takes a last dict for those.
    args = (*call.args, {}) if not call.kwargs else call.args
    try:
        with (
            warnings.catch_warnings(),
            torch.no_grad(),  # or it fails on attention that has a learned bias, as in T5 and Swin
            _recurrent_layers_as_loops(torch, call),
            ZeroWhereAllMasked(),
        ):
            warnings.simplefilter("ignore")  # those that matter are errors of ours
            return torch.onnx.export(
                module,
                args,
                kwargs=call.kwargs,
                dynamic_shapes=call.dynamic_shapes,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        cause = error.__cause__ or error
        gist = str(cause).strip().partition("\n\n")[0][:1000]
        if "transformers.cache_utils" in gist:
            raise CompileError(
                f"{type(module).__name__} returns a cache object, and a program has only tensors; "
                "pass use_cache=False to from_torch, or if forward takes no such argument, to the "
                "from_pretrained that makes the model, which sets its config.use_cache"
            ) from error
        raise CompileError(
            f"{type(module).__name__}: PyTorch could not export it: {type(cause).__name__}: {gist}"
        ) from error


@contextlib.contextmanager
def _recurrent_layers_as_loops(torch: Any, call: Call) -> Iterator[None]:
    """The exporter does this for its first pass alone. Its second would fix a sequence's length."""
    names = [f"register_{layer}_while_loop_decomposition" for layer in ("lstm", "gru")]
    patches = importlib.util.find_spec("torch.export._patches")  # which not every version has

    def forget_kernels() -> None:  # an op keeps the one that an earlier export gave it
        for op in torch.ops.aten.lstm.input, torch.ops.aten.gru.input:
            vars(op).get("_dispatch_cache", {}).clear()

    with contextlib.ExitStack() as stack:
        if patches and any(call.axes):
            stack.callback(forget_kernels)
            for name in names:
                module = importlib.import_module(patches.name)
                stack.enter_context(getattr(module, name, contextlib.nullcontext)())
            forget_kernels()
        yield


def _check_is_pure(name: str, traced: Any) -> None:
    """ONNX has no state, so the exporter drops what a call would change."""
    for spec in traced.graph_signature.output_specs:
        if spec.kind.name != "USER_OUTPUT":
            raise CompileError(
                f"{name} changes {spec.target} when it is called, and a program has no state; "
                "call module.eval() first, or return the new value"
            )


def _check_has_no_dropout(name: str, module: Any, traced: Any) -> None:
    """The exporter keeps some kinds and drops others."""
    training = [part for part in module.modules() if part.training]
    rates = [
        getattr(part, "p" if "Dropout" in type(part).__name__ else "dropout", 0)
        for part in training
    ]
    calls = (node.args[1:] for node in traced.graph.nodes if "dropout" in str(node.target))
    rates += [args[0] for args in calls if args[1:] == (True,)]
    if any(isinstance(rate, float) and rate > 0 for rate in rates):
        raise CompileError(f"{name} has dropout in training mode; call module.eval() first")


def _outline(name: str, tree: Any, leaves: Iterator[Any]) -> Any:
    """A `Structure`'s outline for PyTorch's `TreeSpec`, given the specs of its leaves."""
    if tree.is_leaf():
        value = getattr(next(leaves).arg, "value", "*")
        if value not in ("*", None):
            raise CompileError(f"{name} returns the constant {value!r}; return only tensors")
        return value or ["none", [], []]
    children = [_outline(name, tree.child(i), leaves) for i in range(tree.num_children)]
    if tree.type in (tuple, list):
        return [tree.type.__name__, list(range(len(children))), children]
    if tree.type is collections.namedtuple:
        return [f"namedtuple {tree.context.__name__}", list(tree.context._fields), children]
    if issubclass(tree.type, tuple):  # such as what `torch.max` returns
        return [f"namedtuple {tree.type.__name__}", list(tree.type.__match_args__), children]
    keys = tree.context if issubclass(tree.type, Mapping) else None
    if not isinstance(keys, list) or not all(isinstance(key, str | int) for key in keys):
        raise CompileError(
            f"{name} takes or returns a {tree.type.__name__}; use tuples, lists or dicts"
        )
    return ["dict", keys, children]


def _name_ops(graph: Any) -> None:
    """Names nodes by module path. Values too, as ONNX Runtime names some fused ops after those."""
    taken = collections.Counter[str]()
    for node in graph.all_nodes():
        paths = ast.literal_eval(node.metadata_props.get(_SCOPES, "[]"))[:-1]  # the last is the op
        name = "/".join([*_steps(paths), node.op_type])
        taken[name] += 1
        node.name = name if taken[name] == 1 else f"{name}_{taken[name]}"
        for index, value in enumerate(node.outputs):
            if value.name:  # an optional output that is left out has none
                value.name = f"{node.name}:{index}"


def _clear_notes(exported: Any) -> None:
    """Drops the exporter's notes, which have stack traces with the paths of this machine."""
    graphs = [exported.graph, *(function.graph for function in exported.functions.values())]
    graphs += [inner for graph in graphs for inner in graph.subgraphs()]
    for graph in graphs:
        values = [*graph.inputs, *graph.initializers.values()]
        values += [value for node in graph for value in node.outputs]
        for part in (exported, graph, *graph, *values):
            part.metadata_props.clear()
            part.doc_string = None


def _steps(paths: Sequence[str]) -> Iterator[str]:
    """`encoder`, `layer.0`, `query` for `encoder`, `encoder.layer.0`, `encoder.layer.0.query`."""
    outer = ""
    for path in filter(None, paths):
        yield path.removeprefix(outer)
        outer = path + "."


def _name_signature(graph: Any, names: Sequence[str]) -> None:
    for value, name in zip([*graph.inputs, *graph.outputs], names, strict=True):
        if (weight := graph.initializers.get(name, value)) is not value:
            weight.name = f"{name}:weight"
        value.name = name


def _check_stayed_open(subject: str, graph: Any, axes: Sequence[Mapping[int, Any]]) -> None:
    """The exporter fixes, with no error, a size that the module's code depends on."""
    for value, wanted in zip(graph.inputs, axes, strict=True):
        shape = [size if type(size) is int else str(size) for size in value.shape]
        for axis, dimension in wanted.items():
            size, name = shape[axis], getattr(dimension, "__name__", dimension)  # of a `Dim`
            if isinstance(name, str) and (size != name if name is dimension else type(size) is int):
                raise CompileError(
                    f"{subject}: the dimension {name!r} did not stay open, and {value.name} has "
                    f"the shape {shape}: the module fixes it or ties it to another; give axes "
                    "that must agree one name, and examples a size above 1"
                )
