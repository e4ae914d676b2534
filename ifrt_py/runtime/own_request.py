"""Makes a call that is outside any request a request by itself."""

import contextlib
import threading
from collections.abc import Iterator

from ifrt_py.core import outcomes
from ifrt_py.core.execute_options import ExecuteOptions
from ifrt_py.runtime.execution.client_state import ClientState
from ifrt_py.runtime.request import REQUEST, Request


@contextlib.contextmanager
def ensure_request(client: ClientState, name: str, options: object = None) -> Iterator[None]:
    """For a call of `name` that may compile, wait or launch more than once.

    Inside a request, or where nobody observes, this does nothing. Otherwise the block is a request,
    which ends with an exception that leaves it, or else with the last execution that it launched.
    """
    if (request := _own_request(client, name, options)) is None:
        yield
        return
    token = REQUEST.set(request)
    try:
        yield
    except BaseException as error:
        request.end(error)
        raise
    finally:
        REQUEST.reset(token)
    latest = client.in_flight.last_of(threading.get_ident(), 0)
    if last := next((execution for execution in latest if execution.request is request), None):
        last.watch().when_open(lambda: request.end(last.error))
    else:
        request.end(None)


def record_refusal(client: ClientState, name: str, options: object, error: Exception) -> None:
    """For a call of `name` that raised `error`. Unless its work was accepted, it was refused."""
    is_new = outcomes.note_acceptance(error, was_accepted=False)
    if is_new and (request := _own_request(client, name, options)) is not None:
        request.end(error)


def _own_request(client: ClientState, name: str, options: object) -> Request | None:
    if client.inbox is None or REQUEST.get() is not None:
        return None
    request = Request(options if isinstance(options, ExecuteOptions) else None)
    request.hold()
    request.note_client_used(client, name)
    return request
