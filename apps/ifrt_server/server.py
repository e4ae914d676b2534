"""What all protocols share: the clients, the queues' settings, the books, and their lifetime."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
from prometheus_client import CollectorRegistry

import ifrt_py as ifrt
from ifrt_profiling.collect.ledger_writer import LedgerWriter
from ifrt_profiling.prometheus import PrometheusExporter
from ifrt_py import serving
from ifrt_server import spans
from ifrt_server.access import Access

MAX_CONNECTIONS = 2048
MAX_BODY_BYTES = 64 * 2**20
MAX_HELD_BYTES = 2**30
"""Of the bodies of all requests that have not been answered."""


@attrs.frozen
class Settings:
    """Those of `ifrt serve` that are not about one model.

    Attributes:
        timeout: The most seconds that any request gets.
        max_waiting: For each model, how many requests may wait.
        tenant_header: In lower case, the header that names a request's tenant, or None.
        otlp_endpoint: The URL of the collector that gets the spans, or None.
        worker_bytes: The most that it holds for one connection to its socket.
    """

    access: Access = attrs.Factory(Access)
    timeout: float = 60.0
    max_waiting: int = 1024
    tenant_header: str | None = None
    ledger: Path | None = None
    otlp_endpoint: str | None = None
    worker_bytes: float = attrs.Factory(
        lambda: os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2
    )


class Server(contextlib.ExitStack):
    """What is entered into it is closed with it, the latest first: queues, clients, the books.

    Attributes:
        fair: Shared by the queues of all models.
        registry: What `/metrics` gives.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings, self.fair = settings, serving.FairShare()
        self.registry = CollectorRegistry()
        self._clients: dict[str | None, ifrt.Client] = {}
        self._making_client, self._held_bytes = threading.Lock(), 0
        if settings.otlp_endpoint is not None:
            self.enter_context(spans.sent_to(settings.otlp_endpoint))
        if settings.ledger is not None:
            self.callback(LedgerWriter(None, settings.ledger).close)
        self.enter_context(PrometheusExporter(labels=["tenant"], registry=self.registry))

    def client(self, backend: str | None) -> ifrt.Client:
        """The one client of that backend. None is the best device's."""
        with self._making_client:
            if backend not in self._clients:
                self._clients[backend] = self.enter_context(ifrt.get_client(backend))
            return self._clients[backend]

    def memory_stats(self) -> dict[str, int | float]:
        """Those of the first device that has any."""
        each = (own for c in list(self._clients.values()) for own in c.memory_stats().values())
        return dict(next(filter(None, each), {}))

    def tenant(self, headers: Mapping[str, str]) -> Any:
        """A request's option `tenant`, as far as its headers say."""
        name = self.settings.tenant_header
        return None if name is None else headers.get(name) or None

    @contextlib.contextmanager
    def holding(self) -> Iterator["Holding"]:
        """For one request's body. Only the event loop's thread may use it."""
        holding = Holding(self)
        try:
            yield holding
        finally:
            self._held_bytes -= holding.size


class Holding:
    """The bytes that one request has the server hold."""

    def __init__(self, server: Server) -> None:
        self._server, self.size = server, 0

    def add(self, size: int) -> None:
        """A small request is never refused, so large ones cannot crowd out everyone else."""
        is_small = self.size + size <= MAX_HELD_BYTES // MAX_CONNECTIONS
        if not is_small and self._server._held_bytes + size > MAX_HELD_BYTES:
            raise ifrt.ResourceExhaustedError(
                f"the server holds {MAX_HELD_BYTES >> 20} MiB of requests already; try again later"
            )
        self.size += size
        self._server._held_bytes += size
