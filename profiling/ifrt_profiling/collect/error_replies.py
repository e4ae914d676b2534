"""Reaches the 500 that Starlette makes of an exception, outside all middleware that was added.

Sending a 500 from inside would take the place of the application's own, and of its debug page.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

TAG = "ifrt.tag"
"""In a request's scope: a function that takes a message to send, and gives it our headers."""

_MAKERS = ("debug_response", "error_response", "handler")


def tag_those_of(application: Any) -> None:
    """Has each `ServerErrorMiddleware` of an application put its replies through the `TAG`."""
    layer = getattr(application, "middleware_stack", None)
    while layer is not None and layer is not application:
        if all(hasattr(layer, name) for name in _MAKERS) and not hasattr(layer, "ifrt_is_tagged"):
            layer.ifrt_is_tagged = True
            for name in _MAKERS:
                if (make := getattr(layer, name)) is not None:
                    setattr(layer, name, _tagging(make))
        layer = vars(layer).get("app") if hasattr(layer, "__dict__") else None


def _tagging(make: Any) -> Callable[..., Any]:
    """Starlette awaits a maker that is asynchronous, and gives any other handler a thread."""

    def plain(*args: Any) -> Any:
        return _tagged(make(*args))

    async def asynchronous(*args: Any) -> Any:
        return _tagged(await make(*args))

    return asynchronous if any(map(inspect.iscoroutinefunction, (make, make.__call__))) else plain


def _tagged(response: Any) -> Callable[..., Any]:
    async def reply(scope: Mapping[str, Any], receive: Any, send: Any) -> None:
        tag = scope.get(TAG, dict)
        await response(scope, receive, lambda message: send(tag(message)))

    return reply
