"""Takes workers' connections, and lets them drain at the end."""

import asyncio
import contextlib
import socket
import threading
import time

from ifrt_py.system.workers import Workers
from ifrt_remote import frames, messages
from ifrt_server.remote.profiler import Profiler
from ifrt_server.remote.runners import Runners
from ifrt_server.remote.session import Session, Shared
from ifrt_server.remote.writer import MAX_QUESTIONS
from ifrt_server.server import Server

MAX_WORKERS = 512

_POLL_SECONDS = 0.02


class SocketListener:
    """Serves the backend `remote` on a socket that listens already."""

    def __init__(self, server: Server, runners: Runners, bound: socket.socket) -> None:
        slow_work = Workers("ifrt-session-work", MAX_WORKERS, max_depth=MAX_QUESTIONS + 1)
        self._shared = Shared(server, runners, Profiler(), slow_work, {})
        self._socket, self._sessions = bound, dict[socket.socket, Session | None]()
        server.callback(self._shared.profiler.close)

    async def start(self) -> str:
        self._socket.setblocking(False)
        self._accepting = asyncio.create_task(self._accept_all())
        return str(self._socket.getsockname())

    async def stop(self, seconds: float) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._socket.close()
        deadline = time.monotonic() + seconds
        while self._sessions:
            for session in filter(None, list(self._sessions.values())):
                session.is_draining = True
                if session.is_idle or time.monotonic() > deadline:
                    session.hang_up()
            await asyncio.sleep(_POLL_SECONDS)

    async def _accept_all(self) -> None:
        while True:
            try:
                peer, _ = await asyncio.get_running_loop().sock_accept(self._socket)
            except OSError:  # it has no descriptor to spare
                await asyncio.sleep(_POLL_SECONDS)
            else:
                self._admit(peer)

    def _admit(self, peer: socket.socket) -> None:
        if not frames.is_same_user(peer):
            return _turn_away(
                peer, "it belongs to another user; run it and its workers as one user"
            )
        if len(self._sessions) >= MAX_WORKERS:
            return _turn_away(
                peer, f"it has {MAX_WORKERS} clients; close those that are not in use"
            )
        self._sessions[peer] = None
        try:
            threading.Thread(
                target=self._run, args=[peer], name="ifrt-session", daemon=True
            ).start()
        except RuntimeError:
            del self._sessions[peer]
            _turn_away(peer, "it cannot start a thread")

    def _run(self, peer: socket.socket) -> None:
        try:
            self._sessions[peer] = session = Session(peer, self._shared)
            session.run()
        finally:
            peer.close()
            del self._sessions[peer]


def _turn_away(peer: socket.socket, reason: str) -> None:
    with peer, contextlib.suppress(OSError):
        peer.send(frames.encode(messages.Failed(0, "UNAVAILABLE", reason)))
