"""Makes each `generate` of transformers one execution, with the work of its loop."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ifrt_profiling.instrumenters.pools import working_for
from ifrt_profiling.instrumenters.pytorch import calls
from ifrt_profiling.text import GENERATED_COUNTER
from ifrt_py.extend import AMBIENT, CURRENT_CALL, REQUEST, Patches

_STARTER = "_ifrt_starter"  # on a thread: the request and the options that it was started under


def patch(patches: Patches) -> None:
    mixin = sys.modules["transformers.generation.utils"].GenerationMixin
    patches.wrap(mixin, "generate", functools.partial(_recording, patches))
    patches.wrap(threading.Thread, "start", _noting_starter)


def _recording(patches: Patches, generate: Any) -> Callable[..., Any]:
    def counting(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = generate(model, *args, **kwargs)
        if (launch := CURRENT_CALL.launch) is not None and (
            count := _new_tokens(model, args, kwargs, result)
        ):
            launch.report(GENERATED_COUNTER, count)
        return result

    def recording(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_inside = is_dynamo_compiling() or calls.is_in_compiled_code()
        if is_inside or CURRENT_CALL.launch is not None or not patches.is_on:
            return generate(model, *args, **kwargs)
        with _for_starter():
            return calls.execute(f"{calls.name_of(model)}.generate", counting, model, args, kwargs)

    return calls.never_compiled(recording)


def _new_tokens(model: Any, args: Any, kwargs: Any, result: Any) -> int:
    """For each sequence, which is how many steps it took. 0 if that cannot be told."""
    sequences = getattr(result, "sequences", result)
    prompt = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    if type(sequences) is not torch.Tensor or sequences.ndim != 2:
        return 0
    has_prompt = type(prompt) is torch.Tensor and not model.config.is_encoder_decoder
    return max(int(sequences.shape[1] - (prompt.shape[-1] if has_prompt else 0)), 0)


def _noting_starter(start: Any) -> Callable[..., None]:
    def noting(thread: Any) -> None:
        if (request := REQUEST.get()) is not None:
            setattr(thread, _STARTER, (request, AMBIENT.get()))
        start(thread)

    return noting


def _for_starter() -> contextlib.AbstractContextManager[None]:
    """To stream a reply, a handler starts a thread for `generate`. That call is the request's.

    A later one is not, as the thread may be a worker that goes on to serve others.
    """
    # `current_thread` would add a stand-in to the threads that the program sees, for one of C's.
    threads = (each for each in threading.enumerate() if each.ident == threading.get_ident())
    starter = next((vars(each).pop(_STARTER, None) for each in threads), None)
    if starter is None or starter[0].ended_ns or REQUEST.get() is not None:
        return contextlib.nullcontext()
    return working_for(*starter)
