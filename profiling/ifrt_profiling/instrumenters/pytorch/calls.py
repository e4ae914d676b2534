"""Makes each outermost call of a module or of a compiled function an execution.

It wraps those calls, and uses no hooks: torch.compile would trace them into the user's graphs.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.compiler import is_dynamo_compiling, is_exporting

from ifrt_profiling.instrumenters.pytorch import cuda, inputs, modules
from ifrt_profiling.instrumenters.pytorch.backend import LIBRARY
from ifrt_py import extend
from ifrt_py.extend import CURRENT_CALL
from ifrt_py.extend.library import CPU

is_in_compiled_code = eval_frame.get_eval_frame_callback
_is_jit_tracing = torch._C._is_tracing


def patch(patches: extend.Patches) -> None:
    patches.wrap(torch.nn.Module, "__call__", functools.partial(_recording_module, patches))


def patch_compiled_functions(patches: extend.Patches) -> None:
    """It leaves `torch.compile` itself alone, as Dynamo knows that function by its identity."""
    context = sys.modules["torch._dynamo.eval_frame"]._TorchDynamoContext
    patches.wrap(context, "__call__", functools.partial(_recording_results, patches))


# While torch.compile watches frames, it would compile any Python function that a wrapper called. So
# each wrapper first asks, with built-ins alone, whether it should stand aside.


def _recording_module(patches: extend.Patches, call: Any) -> Callable[..., Any]:
    def recording(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or is_in_compiled_code():
            return call(module, *args, **kwargs)
        if CURRENT_CALL.launch is not None:
            if modules.TIMED and (timing := modules.TIMED.get(CURRENT_CALL.launch.id)):
                return timing.call(call, module, args, kwargs)
        elif patches.is_on:
            return execute(name_of(module), call, module, args, kwargs)
        return call(module, *args, **kwargs)

    return never_compiled(recording)


def _recording_results(patches: extend.Patches, apply: Any) -> Callable[..., Any]:
    def applying(context: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiled = apply(context, *args, **kwargs)
        # A compiled module's calls are recorded like any other module's.
        is_function = type(compiled) is types.FunctionType and not context.export
        if not is_function or is_dynamo_compiling() or is_in_compiled_code():
            return compiled
        return _recording_function(patches, compiled)

    return never_compiled(applying)


def _recording_function(patches: extend.Patches, compiled: Any) -> Callable[..., Any]:
    name, module = compiled.__name__.strip("<>"), getattr(compiled.__wrapped__, "__self__", None)
    if isinstance(module, torch.nn.Module):
        name = type(module).__name__

    @functools.wraps(compiled)
    def recording(*args: Any, **kwargs: Any) -> Any:
        if (
            is_dynamo_compiling()
            or is_in_compiled_code()
            or CURRENT_CALL.launch is not None
            or not patches.is_on
        ):
            return compiled(*args, **kwargs)
        return execute(name, compiled, None, args, kwargs)

    # By this PyTorch knows its own wrappers, and looks through them to the user's function.
    vars(recording).update(_torchdynamo_wrapper_id=id(recording), __wrapped__=compiled.__wrapped__)
    return never_compiled(recording)


def never_compiled(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """The frames below it are compiled as they would be without it."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    eval_frame.set_code_exec_strategy(wrapper.__code__, strategy)
    return wrapper


def execute(
    name: str, function: Any, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Calls `function` as an execution. `owner` is the module that it is a method of, or None."""
    whole = args if owner is None else (owner, *args)
    if _is_jit_tracing() or is_exporting() or CURRENT_CALL.is_compiling:
        return function(*whole, **kwargs)
    place, shapes = inputs.describe((*args, *kwargs.values()) if kwargs else args)
    if (code := LIBRARY.code(name, place)) is None:
        return function(*whole, **kwargs)
    if place is not CPU:
        return cuda.call(code, place, shapes, function, whole, kwargs)
    return code.call(shapes, modules.call_outermost, (name, owner, function, whole, kwargs))


def name_of(module: Any) -> str:
    """Its class's, or that of the module which it is the compiled or the scripted form of."""
    if not (name := type(module).__name__).endswith("Module"):
        return name
    if name == "OptimizedModule":
        return type(module._orig_mod).__name__
    return str(module.original_name) if name.endswith(("ScriptModule", "TracedModule")) else name
