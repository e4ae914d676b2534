"""`instrument`: which libraries it knows, and for how long it covers them."""

import logging
import pkgutil
import threading
from typing import NamedTuple, Self

from ifrt_profiling.instrumenters import web
from ifrt_profiling.instrumenters.imports import ImportWatcher
from ifrt_py import FailedPreconditionError, extend


class _Instrumenter(NamedTuple):
    """`patch` names a function that takes `Patches`. `mark` is as in `ImportWatcher`."""

    mark: str
    patch: str


_OURS = "ifrt_profiling.instrumenters"
_INSTRUMENTERS = {
    "jax": _Instrumenter("numpy", "ifrt_xla.instrumentation:patch"),
    "onnxruntime": _Instrumenter("RunOptions", "ifrt_onnxruntime.instrumentation:patch"),
    "torch": _Instrumenter("compile", f"{_OURS}.pytorch.calls:patch"),
    "torch._dynamo": _Instrumenter("reset", f"{_OURS}.pytorch.compiles:patch"),
    "transformers.generation.utils": _Instrumenter(
        "GenerationMixin", f"{_OURS}.pytorch.generation:patch"
    ),
    "concurrent.futures.thread": _Instrumenter(
        "ThreadPoolExecutor", f"{_OURS}.pools:patch_threads"
    ),
    "concurrent.futures.process": _Instrumenter(
        "ProcessPoolExecutor", f"{_OURS}.pools:patch_processes"
    ),
    "multiprocessing.pool": _Instrumenter("ThreadPool", f"{_OURS}.pools:patch_multiprocessing"),
    "starlette.applications": _Instrumenter("Starlette", f"{_OURS}.web:patch_starlette"),
    "fastapi.routing": _Instrumenter("APIRouter", f"{_OURS}.web:patch_fastapi"),
    "flask.app": _Instrumenter("Flask", f"{_OURS}.web:patch_flask"),
    "django.core.handlers.base": _Instrumenter("BaseHandler", f"{_OURS}.web:patch_django"),
    "django.core.handlers.wsgi": _Instrumenter("WSGIHandler", f"{_OURS}.web:patch_django_wsgi"),
    "django.core.handlers.asgi": _Instrumenter("ASGIHandler", f"{_OURS}.web:patch_django_asgi"),
}

_lock = threading.RLock()
_users: set["Instrumentation"] = set()
_active: "_Active | None" = None


def instrument(*, tenant_header: str | None = None) -> "Instrumentation":
    """Has JAX, PyTorch and ONNX Runtime make records, and web applications make requests.

    It imports none of them, and covers each as soon as the program has. It lasts until the result's
    `close`, or for a `with` block. If it is called again, the last to close ends it.

    Args:
        tenant_header: The HTTP header whose value becomes each request's option `tenant`.
    """
    global _active
    header = None if tenant_header is None else web.checked_header(tenant_header)
    with _lock:
        if header is not None and web.TENANT.header not in (None, header):
            raise FailedPreconditionError(
                f"tenants already come from the header {web.TENANT.header}; close that first"
            )
        web.TENANT.header = header or web.TENANT.header
        _users.add(handle := Instrumentation())
        _active = active = _active or _Active()
    active.imports.catch_up()  # not under the lock, as it imports, and an import may come here
    return handle


class _Active:
    """The changes to all libraries, and the hook that waits for the rest."""

    def __init__(self) -> None:
        marks = {module: each.mark for module, each in _INSTRUMENTERS.items()}
        self.patches, self.imports = extend.Patches(), ImportWatcher(marks, self._patch)
        self.patches.callback(self.imports.close)

    def _patch(self, module: str) -> None:
        """A version of a library that we do not understand must not stop the program."""
        own = extend.Patches()
        try:
            pkgutil.resolve_name(_INSTRUMENTERS[module].patch)(own)
        except Exception as error:
            own.close()
            problem = extend.error_text(error)
            logging.getLogger("ifrt_profiling").warning("%s is not recorded: %s", module, problem)
        self.patches.callback(own.close)
        if not self.patches.is_on:  # another thread has closed it meanwhile
            own.close()


class Instrumentation:
    """What `instrument` gives. A context manager."""

    def close(self) -> None:
        """Puts back all that was changed. Executions in flight still get their records."""
        global _active
        with _lock:
            _users.discard(self)
            if not _users and _active is not None:
                active, _active, web.TENANT.header = _active, None, None
                active.patches.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Instrumentation{'' if self in _users else ' (closed)'}>"
