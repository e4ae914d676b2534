"""Makes each run of the program's own `InferenceSession`s an execution. `instrument` calls it."""

import collections
import contextlib
import functools
import operator
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ifrt_onnxruntime import python_run_options
from ifrt_onnxruntime.tracer import Tracer, profiled
from ifrt_py import ExecutionError, extend
from ifrt_py.backend import Launch
from ifrt_py.extend import CURRENT_CALL
from ifrt_py.extend.helpers import once
from ifrt_py.extend.library import CPU, KNOWN_SHAPES, MAX_NAMES, LibraryCode, Place, shared_shapes

_ON_GPU = ("CUDA", "Tensorrt", "NvTensorRT", "ROCM", "MIGraphX")
# For each kind of run: where its inputs are among its arguments, and where its options are.
_RUNS = {
    "run": ((1, "input_feed"), 2),
    "run_with_ort_values": ((1, "input_dict_ort_values"), 2),
    "run_with_iobinding": ((0, "iobinding"), 1),
    "run_with_ortvaluevector": ((2, "feeds"), 0),
}
_shape = operator.attrgetter("shape")
_NAME, _BOUND_SHAPES = "_ifrt_name", "_ifrt_shapes"  # what we note on a session and on a binding


class _Backend(extend.LibraryBackend):
    name = "onnxruntime-python"

    def target(self) -> Mapping[str, str]:
        return {"onnxruntime": sys.modules["onnxruntime"].__version__}

    def start_trace(self) -> Tracer:
        return Tracer(_TRACERS, "cpu:0")

    @property
    def trace_scope(self) -> type:
        return _Backend


_UNNAMED = (0, "", CPU)
_TRACERS: list[Tracer] = []
_LIBRARY = extend.Library(_Backend)
_paths: dict[str, str] = {}  # by name, the first file that had it
_loads = collections.Counter[str]()  # by file


def patch(patches: extend.Patches) -> None:
    """Covers sessions that were made earlier too."""
    session = sys.modules["onnxruntime"].InferenceSession
    patches.wrap(session, "__init__", _noting_load)
    for name, (inputs, options) in _RUNS.items():
        patches.wrap(
            session.__base__, name, functools.partial(_recording, patches, inputs, options)
        )
    patches.wrap(session.__base__, "run_async", functools.partial(_recording_async, patches))
    binding = sys.modules["onnxruntime"].IOBinding
    for name in ("bind_cpu_input", "bind_input", "bind_ortvalue_input", "clear_binding_inputs"):
        patches.wrap(binding, name, _noting_shape)


# Runs


def _recording(
    patches: extend.Patches, inputs: tuple[int, str], options: int, run: Any
) -> Callable[..., Any]:
    position, keyword = inputs

    def recording(session: Any, /, *args: Any, **kwargs: Any) -> Any:
        if CURRENT_CALL.launch or not patches.is_on or (code := _code_of(session)) is None:
            return run(session, *args, **kwargs)
        shapes = _shapes_of(args[position] if len(args) > position else kwargs.get(keyword))
        return code.call(shapes, _run, (run, options, session, args, kwargs))

    return recording


def _run(
    run: Any, position: int, session: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if not _TRACERS:  # only now, as a sampler starts its tracer at the launch
        return run(session, *args, **kwargs)
    is_positional = len(args) > position
    given = args[position] if is_positional else kwargs.get("run_options")
    with _profiling(session, given, CURRENT_CALL.launch) as options:
        if is_positional:
            return run(session, *args[:position], options, *args[position + 1 :], **kwargs)
        return run(session, *args, **{**kwargs, "run_options": options})


def _recording_async(patches: extend.Patches, run_async: Any) -> Callable[..., Any]:
    def start(session: Any, names: Any, feed: Any, callback: Any, data: Any, given: Any) -> Any:
        if (launch := CURRENT_CALL.launch) is None:
            return run_async(session, names, feed, callback, data, given)
        finish, profiling = launch.finish_later(), contextlib.ExitStack()

        def on_end(outputs: Any, user_data: Any, error: str) -> Any:
            profiling.close()
            finish(ExecutionError(error) if error else None)
            return callback(outputs, user_data, error)

        with contextlib.ExitStack() as on_failure:
            on_failure.push(profiling)
            options = profiling.enter_context(_profiling(session, given, launch))
            started = run_async(session, names, feed, on_end, data, options)
            on_failure.pop_all()
        return started

    def recording(
        self: Any,
        output_names: Any,
        input_feed: Any,
        callback: Any,
        user_data: Any,
        run_options: Any = None,
    ) -> Any:
        args = self, output_names, input_feed, callback, user_data, run_options
        is_ours = patches.is_on and callable(callback) and not CURRENT_CALL.launch
        if not is_ours or (code := _code_of(self)) is None:
            return run_async(*args)
        return code.call(_shapes_of(input_feed), start, args)

    return recording


def _code_of(session: Any) -> LibraryCode | None:
    # `set_providers` may move it, and makes a new list of providers.
    providers, name, place = getattr(session, _NAME, _UNNAMED)
    if providers is not getattr(session, "_providers", None):
        if not getattr(session, "_sess", None):  # which is for its own call to complain of
            return None
        name, place = _name_of(session), _place_of(session)
        setattr(session, _NAME, (session._providers, name, place))
    return _LIBRARY.code(name, place)


def _name_of(session: Any) -> str:
    """The file's name. So many are called model.onnx that a second one goes by its whole path."""
    if not (path := _path_of(session)):
        return str(session.get_modelmeta().graph_name) or "InferenceSession"
    name = Path(path).name
    first = _paths.setdefault(name, path) if len(_paths) < MAX_NAMES else _paths.get(name)
    return name if first == path else path


def _path_of(session: Any) -> str:
    path = getattr(session, "_model_path", None)
    return str(Path(os.fsdecode(path)).absolute()) if path else ""


def _place_of(session: Any) -> Place:
    first = session.get_providers()[0]
    if not first.startswith(_ON_GPU):
        return CPU
    return "gpu", int(session.get_provider_options().get(first, {}).get("device_id", 0))


# Shapes


def _shapes_of(inputs: Any) -> extend.Shapes:
    """Whatever is wrong with them is for ONNX Runtime to say."""
    try:  # the usual case: NumPy arrays, in shapes that have come before
        return KNOWN_SHAPES[tuple(map(_shape, inputs.values()))]
    except Exception:
        pass
    with contextlib.suppress(Exception):
        if hasattr(inputs, "get_outputs"):
            return extend.recorded_shapes(vars(inputs).get(_BOUND_SHAPES, {}).values())
        values: Iterable[Any] = inputs.values() if isinstance(inputs, Mapping) else inputs
        shapes = map(_shape_of, values if hasattr(values, "__len__") else ())
        return shared_shapes(tuple(map(tuple, shapes)))
    return ()


def _shape_of(value: Any) -> Iterable[object]:
    if hasattr(value, "is_tensor"):  # an OrtValue
        return value.shape() if value.is_tensor() else ()
    return (len(value),) if isinstance(value, list) else getattr(value, "shape", ())


def _noting_shape(bind: Any) -> Callable[..., Any]:
    """A binding does not tell what its inputs are."""

    def noting(binding: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = bind(binding, *args, **kwargs)
        given = dict(zip(bind.__code__.co_varnames[1:], args, strict=False), **kwargs)
        shapes = vars(binding).setdefault(_BOUND_SHAPES, {})
        if "name" not in given:
            shapes.clear()
        elif "shape" in given:
            shapes[given["name"]] = tuple(given["shape"])
        else:
            shapes[given["name"]] = _shape_of(given.get("ortvalue", given.get("arr_on_cpu")))
        return result

    return noting


# Loading


def _noting_load(make: Any) -> Callable[..., None]:
    def noting(session: Any, /, *args: Any, **kwargs: Any) -> None:
        began = time.monotonic_ns()
        make(session, *args, **kwargs)
        name, cause = _name_of(session), "a session was made for it"
        if _loads[name] and _path_of(session):
            cause = "a session was made anew for the same file; make one and keep it"
        _loads[name] += len(_loads) < MAX_NAMES
        _LIBRARY.note_compile("compile", name, began, cause, _place_of(session))

    return noting


# Ops


@contextlib.contextmanager
def _profiling(session: Any, given: Any, launch: Launch | None) -> Iterator[Any]:
    """Gives the run options to use in place of the caller's."""
    tracers = [tracer for tracer in tuple(_TRACERS) if launch and tracer.wants(launch.id)]
    if launch is None or not tracers:
        yield given
    elif obstacle := _obstacle(session, given):
        for tracer in tracers:
            tracer.add_obstacle(launch.id, obstacle)
        yield given
    else:
        options = sys.modules["onnxruntime"].RunOptions()
        with profiled(python_run_options.handle_of(options), launch, tracers):
            yield options


def _obstacle(session: Any, given: Any) -> str | None:
    if given is not None:
        return "the run has RunOptions of its own, which other runs may share"
    if session.get_session_options().enable_profiling:
        return "its session has enable_profiling, so ONNX Runtime keeps the ops in its own profile"
    if session.get_providers() != ["CPUExecutionProvider"]:
        return "only ONNX Runtime's CPU provider is known to profile several runs at once safely"
    return _obstacle_of_build()


@once
def _obstacle_of_build() -> str | None:
    return python_run_options.obstacle(sys.modules["onnxruntime"])
