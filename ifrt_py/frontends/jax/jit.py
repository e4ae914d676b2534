"""`jax.jit`, with each call an execution of a client."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.runtime.client import Client, default_client
from ifrt_py.runtime.jitted_function import JittedFunction

_first_calls = threading.RLock()


def jit(
    fn: Callable[..., Any] | None = None, /, *, client: Client | None = None, **jit_arguments: Any
) -> Any:
    """`jax.jit(fn, **jit_arguments)`, with each call an execution under the ambient options.

    It runs on `client`, or else on the default one, which is not made before the first call.
    Inside `jit`, `grad`, `vmap` or `scan` it is `jax.jit`. Without `fn`, it gives a decorator.
    """
    import jax

    from ifrt_py.frontends.jax.execution_options import thread_options

    thread_options()  # now, as the first call may be inside a scope of JAX's
    if not isinstance(client, Client | None):
        raise InvalidArgumentError(
            f"client should be a Client from get_client, got {type(client).__name__}"
        )
    if fn is None:
        return functools.partial(jit, client=client, **jit_arguments)
    jitted = jax.jit(fn, **jit_arguments)
    return _Function(jitted.jitted if isinstance(jitted, JittedFunction) else jitted, client)


class _Function(JittedFunction):
    __slots__ = ("_client",)

    def __init__(self, jitted: Any, client: Client | None) -> None:
        self._client = client
        super().__init__(jitted, self._first_call)

    def clear_cache(self) -> None:
        """Forgets what it has traced and compiled."""
        self.__call__ = self._first_call
        self.jitted.clear_cache()

    def __reduce__(self) -> Any:
        return _Function, (self.jitted, self._client)

    def _first_call(self, /, *args: Any, **kwargs: Any) -> Any:
        with _first_calls:
            if self.__call__ == self._first_call:
                self.__call__ = self._new_dispatch()
        return self.__call__(*args, **kwargs)

    def _new_dispatch(self) -> Any:
        from ifrt_py.frontends.jax.portable_jit import PortableJit

        # A backend that can run what JAX itself compiles keeps all of JAX's behaviour.
        backend = (self._client or default_client()).runtime.backend
        return backend.adopt(self.jitted, self._client) or PortableJit(self.jitted, self._client)
