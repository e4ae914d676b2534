"""The way of a jitted function's call: the table of signatures, or else JAX's Python code."""

import contextlib
import functools
import logging
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import attrs
import jax

from ifrt_py import Client, Error, default_client, extend
from ifrt_py.backend import Backend
from ifrt_py.extend.helpers import once
from ifrt_py.extend.jax import recompiles
from ifrt_xla.jit import jax_internals
from ifrt_xla.jit.code import JittedCode, function_name
from ifrt_xla.jit.compiling import Codes
from ifrt_xla.jit.signatures import Signatures

_codes = weakref.WeakKeyDictionary[Any, Codes]()  # by backend

FOLLOWS_JAX = ContextVar("ifrt_follows_jax", default=False)
"""Whether a client is being made only for what JAX runs anyway, in a forked child too."""


@attrs.frozen
class Target:
    """Whose executions the calls become.

    Attributes:
        client: None for the default one, which is not made before it is needed.
        is_instrument: Whether to take what JAX has compiled, and to go on if the client closes.
    """

    client: Client | None
    is_instrument: bool

    def open_client(self) -> extend.ClientState | None:
        """None if calls are to be plain JAX's, as they are while the interpreter exits."""
        token = FOLLOWS_JAX.set(self.is_instrument)
        try:
            client = self.client or default_client()
        except Error as error:
            if not self.is_instrument:
                raise
            _say_unrecorded(str(error))
            return None
        finally:
            FOLLOWS_JAX.reset(token)
        state = client.runtime
        if self.is_instrument and not runs_jaxs_code(state.backend):
            _say_unrecorded(f"the default client is of the backend {client.name!r}")
            return None
        is_exiting = self.client is None and extend.is_exiting()
        if state.refusal is not None and (self.is_instrument or is_exiting):
            if self.is_instrument and is_exiting:
                _say_unrecorded(state.refusal)
            return None
        state.check_open("ifrt.jit")
        return state


def runs_jaxs_code(backend: Backend) -> bool:
    return type(backend).adopt is not Backend.adopt


@functools.lru_cache(16)
def _say_unrecorded(reason: str) -> None:
    logging.getLogger("ifrt_xla").warning("what JAX executes is not recorded: %s", reason)


@attrs.define
class _Call:
    """A call that is in JAX's Python code. `explain` says what is new about it."""

    client: extend.ClientState | None
    reuse_jax_executable: bool
    explain: Callable[[], str] = str
    name: str = ""
    began_ns: int = attrs.Factory(time.monotonic_ns)
    code: JittedCode | None = None

    def run(self, work: Callable[[], Any]) -> Any:
        client = self.client
        with extend.ensure_request(client, self.name) if client else contextlib.nullcontext():
            token = _CALL.set(self)  # only now: the request's context outlives the call
            try:
                return work()
            finally:
                _CALL.reset(token)


_CALL: ContextVar[_Call | None] = ContextVar("ifrt_jit_call", default=None)


class Dispatch:
    """Of one jitted function, or of one that was compiled ahead of time."""

    def __init__(
        self,
        target: Target,
        name: str,
        cache_miss: Callable[[], Callable[..., tuple[Any, Any, bool]]],
        info: Any = None,
    ) -> None:
        self._target, self._name, self._cache_miss = target, name, cache_miss
        static: tuple[Any, Any] = (info.static_argnums, info.static_argnames) if info else ((), ())
        origin = info.fun_sourceinfo if info else ""
        self._calls = recompiles.Calls(info and info.fun_signature, *static, origin=origin)
        self._seen = weakref.WeakSet[JittedCode]()
        self.signatures = Signatures(self._in_python, *static)

    @classmethod
    def of(cls, target: Target, fun: Callable[[], Any], info: Any) -> "Dispatch":
        """`fun` gives the function, so that a table by function need not keep it alive."""
        name = info.fun_sourceinfo.partition(" at ")[0].strip("<>")

        def cache_miss() -> Callable[..., tuple[Any, Any, bool]]:
            if jax.config.jax_disable_jit:
                return lambda *args, **kwargs: (fun()(*args, **kwargs), None, False)
            return _python_dispatch().cache_miss(fun(), info)

        return cls(target, name, cache_miss, info)

    def _in_python(self, miss: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        work = functools.partial(self._cache_miss(), *args, **kwargs)
        if jax_internals.is_tracing() or jax.config.jax_disable_jit:
            return work()[0]
        client = self._target.open_client()
        explain = functools.cache(lambda: self._calls.add(args, kwargs, client))
        call = _Call(client, self._target.is_instrument, explain, self._name)
        learn = miss and self.signatures.learner(miss)
        result, plan, goes_stale = call.run(work)
        if call.code is not None and call.code not in self._seen:
            self._seen.add(call.code)
            explain()
        if learn and plan and not goes_stale and call.code is not None:
            learn(result, plan, call.code)
        return result


def of_function(jitted: Any, client: Client | None, home: Any) -> Callable[..., Any]:
    """For `ifrt.jit`. `home` is the device for uncommitted arrays, if that is not JAX's default."""
    jax_internals.check()
    fun, info = jax_internals.parts_of(jitted)
    dispatch = Dispatch.of(Target(client, is_instrument=False), lambda: fun, info)
    call = dispatch.signatures.call
    if home is None:
        return call

    def at_home(*args: Any, **kwargs: Any) -> Any:
        is_chosen = jax.config.jax_default_device is not None
        with contextlib.nullcontext() if is_chosen else jax.default_device(home):
            return call(*args, **kwargs)

    return at_home


def run_traced(target: Target, *args: Any, **params: Any) -> Any:
    """What `grad`, `vmap` and the like end in, outside any `jit`."""
    work = functools.partial(_python_dispatch().run_traced, *args, **params)
    name = params["name"].strip("<>")
    explain = functools.cache(lambda: _calls_under_transformations(name).add(args, {}))
    return _Call(target.open_client(), True, explain, name).run(work)


@functools.lru_cache(1024)
def _calls_under_transformations(name: str) -> recompiles.Calls:
    """By then a function has only its name, and flat arguments."""
    return recompiles.Calls(None, (), ())


def execute(target: Target, executor: Any, *args: Any) -> Any:
    """Any other call of one of JAX's executors."""
    if (client := target.open_client()) is None:
        return jax_internals.plain_execute(executor, args)
    code = _codes_of(client).of_executor(client, executor)
    if (call := _CALL.get()) is not None:
        call.code = code
    return code(*args)


def compile_ahead(target: Target, name: str, work: Callable[[], Any]) -> Any:
    began = time.monotonic_ns()
    try:
        return work()
    finally:
        extend.note_compile("compile", function_name(name), began, target.open_client())


@once
def _python_dispatch() -> jax_internals.PythonDispatch:
    return jax_internals.PythonDispatch(_compiled)


def _compiled(computation: Any) -> Any:
    if (call := _CALL.get()) is None or (client := call.client) is None:
        return _inherited(computation) or jax_internals.plain_compile(computation)

    def note(kind: Any, began: int) -> None:
        with extend.explaining_compiles(call.explain() if kind == "compile" else ""):
            if kind == "compile":
                extend.note_compile("trace", call.name, call.began_ns, client, until_ns=began)
            since = began if kind == "compile" else call.began_ns
            extend.note_compile(kind, call.name, since, client)

    codes = _codes_of(client)
    executable, call.code = codes.of_computation(
        client, computation, note, reuse_jax_executable=call.reuse_jax_executable
    )
    return jax_internals.diverted(executable, call.code)


def _codes_of(client: extend.ClientState) -> Codes:
    return _codes.get(client.backend) or _codes.setdefault(client.backend, Codes(_inherited))


def _inherited(computation: Any) -> Any:
    """What was compiled for it before a fork, if anything. A compile would hang in the child."""
    return next(
        filter(None, (c.from_before_fork(computation) for c in list(_codes.values()))), None
    )
