"""Has a scope of `jax.execution_options` set our ambient options too. jax has it from 0.12.2.

JAX keeps a scope's options in a variable of the thread, which all the thread's tasks share. Reading
that on each call would give one task's options to another. So we listen to the scopes being entered
and left instead, which happens in the right task.
"""

import contextlib
import logging
from collections.abc import Mapping
from contextvars import Token
from typing import Any, NamedTuple

from ifrt_py.core.ambient import AMBIENT
from ifrt_py.core.custom_options import CustomOptions
from ifrt_py.core.errors import InvalidArgumentError
from ifrt_py.frontends import jax_internals
from ifrt_py.system.once import once


@once
def thread_options() -> Any:
    """jaxlib's variable for IFRT's `custom_options`, or None if this jaxlib has none.

    From the first call on, JAX's scopes set the ambient options.
    """
    return jax_internals.wrap_execution_options(_Scopes)


class _Entered(NamedTuple):
    of_thread: Any
    of_task: Token[CustomOptions]


class _Scopes:
    """What `jax.execution_options` uses in place of jaxlib's variable. JAX sees no difference."""

    # JAX merges a new scope into this, so with None `swap_local` gets only the scope's own options.
    value = None

    def __init__(self, variable: Any) -> None:
        self._variable, self._has_warned = variable, False

    def swap_local(self, options: Mapping[str, Any]) -> _Entered:
        ambient = self._merged(AMBIENT.get(), options)
        previous = self._variable.swap_local({**(self._variable.value or {}), **options})
        return _Entered(previous, AMBIENT.set(ambient))

    def set_local(self, entered: Any) -> None:
        if not isinstance(entered, _Entered):  # the scope is older than our listening
            self._variable.set_local(entered)
            return
        self._variable.set_local(entered.of_thread)
        with contextlib.suppress(ValueError):  # a generator that another task closes
            AMBIENT.reset(entered.of_task)

    def _merged(self, ambient: CustomOptions, options: Mapping[str, Any]) -> CustomOptions:
        with contextlib.suppress(InvalidArgumentError):
            return ambient | options
        for key, value in options.items():  # a program that JAX accepts must not fail on our limits
            try:
                ambient = ambient | {key: value}
            except InvalidArgumentError as error:
                if not self._has_warned:
                    self._has_warned = True
                    message = "an option of jax.execution_options is left out of executions: %s"
                    logging.getLogger("ifrt_py").warning(message, error)
        return ambient
