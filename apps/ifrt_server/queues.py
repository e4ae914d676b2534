"""The queue that an executable gets, whichever way its requests come."""

import threading
import warnings

import ifrt_py as ifrt
from ifrt_py import extend, serving
from ifrt_server.server import Server

_MAX_IN_FLIGHT = 2
_filtering_warnings = threading.Lock()  # the filters are the whole process's


def flattened(program: ifrt.Program) -> ifrt.Program:
    """The same with one array for each argument, as pytrees stay with the caller."""
    leaves = (extend.Structure.leaf(),) * len(program.inputs)
    names = tuple(spec.path for spec in program.inputs) if program.signature.takes_names else ()
    return program.with_signature(parameters=leaves, parameter_names=names)


def plain_queue(executable: ifrt.LoadedExecutable, server: Server) -> serving.Queue:
    return _queue(executable, server, None)


def batching_queue(
    executable: ifrt.LoadedExecutable, server: Server, *, to_host: bool = False
) -> tuple[serving.Queue, str | None]:
    """It batches if that is shown to change no answer. Otherwise the text says why it does not."""
    if executable.inputs and all(spec.shape[:1] == (1,) for spec in executable.outputs):
        return _queue(executable, server, None, to_host), "it was made for one row"
    try:
        with _filtering_warnings, warnings.catch_warnings():
            warnings.filterwarnings("error", "each request to .* runs alone")
            return _queue(executable, server, serving.Batching(), to_host), None
    except RuntimeWarning as warning:
        reason = str(warning).partition("runs alone, as ")[2]
    except ifrt.InvalidArgumentError as error:
        reason = str(error).partition("cannot be batched: ")[2].partition(";")[0] or str(error)
    return _queue(executable, server, None, to_host), reason


def _queue(
    executable: ifrt.LoadedExecutable,
    server: Server,
    batching: serving.Batching | None,
    to_host: bool = False,
) -> serving.Queue:
    bounds = _MAX_IN_FLIGHT, server.settings.max_waiting
    return serving.Queue(executable, *bounds, batching=batching, to_host=to_host, fair=server.fair)
