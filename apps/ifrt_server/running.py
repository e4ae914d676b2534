"""Runs the listeners on one event loop until a signal comes, and then lets them drain."""

import asyncio
import contextlib
import gc
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import uvicorn

from ifrt_py.system.heap import release_free_memory
from ifrt_server.server import MAX_CONNECTIONS, Settings

_GRACE_SECONDS = 5  # beyond the longest that a request gets
_KEEP_ALIVE_SECONDS = 75  # longer than a load balancer's usual 60, so that it hangs up first


class Listener(Protocol):
    async def start(self) -> str:
        """Begins to take requests, and gives its address."""

    async def stop(self, seconds: float) -> None:
        """Takes no more, and waits that long for those that it has."""


class HttpListener:
    """Serves an ASGI application on a socket that is bound already."""

    def __init__(self, app: Any, bound: socket.socket, settings: Settings) -> None:
        certificate, key = settings.access.tls or (None, None)
        self._socket, self._access = bound, settings.access
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            ssl_certfile=certificate,
            ssl_keyfile=key,
        )
        self._server = _Uvicorn(config)

    async def start(self) -> str:
        self._socket.listen(MAX_CONNECTIONS)
        self._serving = asyncio.create_task(self._server.serve([self._socket]))
        address = self._access.with_port(self._socket.getsockname()[1])
        return f"{'https' if self._access.tls else 'http'}://{address}"

    async def stop(self, seconds: float) -> None:
        self._server.config.timeout_graceful_shutdown = int(seconds)
        self._server.should_exit = True
        await self._serving


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are for all listeners, so `run` takes them."""
        yield


def run(listeners: Sequence[Listener], settings: Settings, say: Callable[[str], object]) -> None:
    """Until SIGTERM or Ctrl-C. A second signal ends the process at once."""

    async def serve() -> None:
        loop, told_to_stop = asyncio.get_running_loop(), asyncio.Event()
        for number in (signals := (signal.SIGTERM, signal.SIGINT)):
            loop.add_signal_handler(number, told_to_stop.set)
        started = []
        try:
            for listener in listeners:
                say(f"listening on {await listener.start()}")
                started.append(listener)
            await told_to_stop.wait()
        finally:
            for number in signals:
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_DFL)
            seconds = settings.timeout + _GRACE_SECONDS
            await asyncio.gather(*(listener.stop(seconds) for listener in started))

    release_free_memory()  # what loading and checking the models took
    gc.freeze()  # or each full collection walks all of JAX, and stalls every request
    # With a `log_config`, this would turn uvicorn's log of each request on again.
    new_loop = uvicorn.Config(None, log_config=None).get_loop_factory()  # type: ignore[arg-type]
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(serve())
