"""Makes each outermost call of a module, a compiled function or `generate` an execution.

It wraps those calls, and uses no hooks: torch.compile would trace them into the user's graphs.
"""

import functools
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.compiler import is_dynamo_compiling, is_exporting

from ifrt_profiling.instrumenters.pytorch import cuda, modules
from ifrt_profiling.instrumenters.pytorch.backend import LIBRARY
from ifrt_py import extend
from ifrt_py.extend import CURRENT_CALL
from ifrt_py.extend.library import CPU, Place

_MAX_DEPTH, _MAX_ITEMS = 3, 64  # of the containers in which it looks for tensors
_PLAIN = (torch.Tensor, torch.nn.Parameter)  # a subclass would see that we read its shape

_is_in_compiled_code = eval_frame.get_eval_frame_callback
_is_jit_tracing = torch._C._is_tracing


def patch(patches: extend.Patches) -> None:
    patches.wrap(torch.nn.Module, "__call__", functools.partial(_recording_module, patches))


def patch_compiled_functions(patches: extend.Patches) -> None:
    """It leaves `torch.compile` itself alone, as Dynamo knows that function by its identity."""
    context = sys.modules["torch._dynamo.eval_frame"]._TorchDynamoContext
    patches.wrap(context, "__call__", functools.partial(_recording_results, patches))


def patch_generate(patches: extend.Patches) -> None:
    """Its loop's own work, such as choosing tokens, belongs with the model's."""
    mixin = sys.modules["transformers.generation.utils"].GenerationMixin
    patches.wrap(mixin, "generate", functools.partial(_recording_generate, patches))


# While torch.compile watches frames, it would compile any Python function that a wrapper called. So
# each wrapper first asks, with built-ins alone, whether it should stand aside.


def _recording_module(patches: extend.Patches, call: Any) -> Callable[..., Any]:
    def recording(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or _is_in_compiled_code():
            return call(module, *args, **kwargs)
        if CURRENT_CALL.launch is not None:
            if modules.TIMED and (timing := modules.TIMED.get(CURRENT_CALL.launch.id)):
                return timing.call(call, module, args, kwargs)
        elif patches.is_on:
            return _execute(_name_of(module), call, module, args, kwargs)
        return call(module, *args, **kwargs)

    return _never_compiled(recording)


def _recording_generate(patches: extend.Patches, generate: Any) -> Callable[..., Any]:
    def recording(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (
            is_dynamo_compiling()
            or _is_in_compiled_code()
            or CURRENT_CALL.launch is not None
            or not patches.is_on
        ):
            return generate(model, *args, **kwargs)
        return _execute(f"{_name_of(model)}.generate", generate, model, args, kwargs)

    return _never_compiled(recording)


def _recording_results(patches: extend.Patches, apply: Any) -> Callable[..., Any]:
    def applying(context: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiled = apply(context, *args, **kwargs)
        # A compiled module's calls are recorded like any other module's.
        is_function = type(compiled) is types.FunctionType and not context.export
        if not is_function or is_dynamo_compiling() or _is_in_compiled_code():
            return compiled
        return _recording_function(patches, compiled)

    return _never_compiled(applying)


def _recording_function(patches: extend.Patches, compiled: Any) -> Callable[..., Any]:
    name, module = compiled.__name__.strip("<>"), getattr(compiled.__wrapped__, "__self__", None)
    if isinstance(module, torch.nn.Module):
        name = type(module).__name__

    @functools.wraps(compiled)
    def recording(*args: Any, **kwargs: Any) -> Any:
        if (
            is_dynamo_compiling()
            or _is_in_compiled_code()
            or CURRENT_CALL.launch is not None
            or not patches.is_on
        ):
            return compiled(*args, **kwargs)
        return _execute(name, compiled, None, args, kwargs)

    # By this PyTorch knows its own wrappers, and looks through them to the user's function.
    vars(recording).update(_torchdynamo_wrapper_id=id(recording), __wrapped__=compiled.__wrapped__)
    return _never_compiled(recording)


def _never_compiled(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """The frames below it are compiled as they would be without it."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    eval_frame.set_code_exec_strategy(wrapper.__code__, strategy)
    return wrapper


def _execute(
    name: str, function: Any, owner: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """`owner` is the module that `function` is a method of, or None."""
    tensors = _tensors_in((*args, *kwargs.values()) if kwargs else args, _MAX_DEPTH)
    place = _place_of(tensors)
    if owner is not None:
        args = (owner, *args)
    is_traced = _is_jit_tracing() or is_exporting() or CURRENT_CALL.is_compiling
    if is_traced or (code := LIBRARY.code(name, place)) is None:
        return function(*args, **kwargs)
    if place != CPU:
        return cuda.call(code, place, _shapes_of(tensors), function, args, kwargs)
    return code.call(
        _shapes_of(tensors), modules.call_outermost, (name, owner, function, args, kwargs)
    )


def _name_of(module: Any) -> str:
    """Its class's, or that of the module which it is the compiled or the scripted form of."""
    name = type(module).__name__
    if name == "OptimizedModule":
        return type(module._orig_mod).__name__
    return str(module.original_name) if name.endswith(("ScriptModule", "TracedModule")) else name


def _tensors_in(values: Iterable[Any], depth: int) -> list[Any]:
    found = []
    for value in values:
        if type(value) in _PLAIN:
            found.append(value)
        elif depth and isinstance(value, (tuple, list, Mapping)) and len(value) <= _MAX_ITEMS:
            found += _tensors_in(value.values() if isinstance(value, Mapping) else value, depth - 1)
    return found


def _place_of(tensors: Iterable[Any]) -> Place:
    for tensor in tensors:
        if not tensor.is_cpu:
            device = tensor.device
            return "gpu" if device.type == "cuda" else device.type, device.index or 0
    return CPU


def _shapes_of(tensors: list[Any]) -> extend.Shapes:
    shapes = [() if tensor.is_nested else tuple(tensor.shape) for tensor in tensors]
    return tuple(shapes) if len(shapes) <= extend.MAX_SHAPES else extend.recorded_shapes(shapes)
