"""`ifrt serve`."""

import contextlib
import functools
import math
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import attrs
import click

import ifrt_py as ifrt
from ifrt_cli import parameters, serve_checkpoints, serve_files, trust
from ifrt_cli.display import echo_notes
from ifrt_profiling.instrumenters.web import checked_header
from ifrt_py.system import files
from ifrt_server.access import Access
from ifrt_server.openai.settings import Checkpoints

_PORT = click.IntRange(0, 65535)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command("serve", context_settings={"show_default": True})
@click.argument("models", nargs=-1, metavar="[NAME=FILE]...")
@click.option(
    "--socket",
    "socket_path",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="PATH",
    help="Serve your own workers there, through the backend remote.",
)
@click.option("--http", type=_PORT, metavar="PORT", help="Serve HTTP there. 0 takes a free port.")
@click.option("--grpc", type=_PORT, metavar="PORT", help="Serve gRPC there.")
@click.option("--host", default="127.0.0.1", help="Any other than the loopback needs a token.")
@click.option("--token-file", type=_FILE, help="Has the token that each request must carry.")
@click.option("--tls", type=(_FILE, _FILE), metavar="CERTIFICATE KEY", help="Two files in PEM.")
@click.option(
    "--ledger", type=click.Path(dir_okay=False, path_type=Path), help="Append the books to this."
)
@click.option("--otlp-endpoint", metavar="URL", help="Send spans to this collector's /v1/traces.")
@click.option("--tenant-header", metavar="NAME", help="The header that names a request's tenant.")
@click.option(
    "--timeout",
    type=click.FloatRange(0.001, 3600),
    show_default="60, or 300 with --chat",
    help="A request's most seconds.",
)
@click.option("--max-waiting", default=1024, type=click.IntRange(0), help="For each model.")
@click.option(
    "--worker-memory",
    type=click.FloatRange(0, min_open=True),
    metavar="GIB",
    show_default="half of the machine's",
    help="The most to hold for one worker.",
)
@serve_checkpoints.options
@parameters.backend_option
@trust.option
def command(
    models: Sequence[str],
    socket_path: Path | None,
    http: int | None,
    grpc: int | None,
    host: str,
    token_file: Path | None,
    tls: tuple[Path, Path] | None,
    ledger: Path | None,
    otlp_endpoint: str | None,
    tenant_header: str | None,
    timeout: float | None,
    max_waiting: int,
    worker_memory: float | None,
    checkpoints: Checkpoints,
    backend: str | None,
    is_trusted: bool,
) -> None:
    """Serve models to your workers, and to Triton's, KServe's and OpenAI's clients.

    FILE is ONNX, StableHLO, HLO, a jax.export, or a saved program or executable. Without NAME=, a
    model goes by the name of its file. The server runs until SIGTERM or Ctrl-C.

    \b
    Examples:
      ifrt serve --socket ifrt.sock --ledger ledger.jsonl
      ifrt serve embed=model.onnx --http 8000 --grpc 8001 --ledger ledger.jsonl
      ifrt serve --chat HuggingFaceTB/SmolLM2-135M-Instruct --http 8000
    """
    try:
        from ifrt_server import running, web
        from ifrt_server.inference import http_routes
        from ifrt_server.inference.model import Model
        from ifrt_server.inference.repository import Repository
        from ifrt_server.remote import listener, runners, socket_file
        from ifrt_server.server import Server, Settings

        if grpc is not None:
            from ifrt_server.inference import grpc_service
        if checkpoints:  # this imports jax
            from ifrt_server.openai import routes as openai
    except ImportError as missing:
        raise ifrt.UnavailableError(
            f'{missing}; the server needs an extra: pip install ".[server]" in a checkout'
        ) from missing

    paths = serve_files.paths_by_name(models)
    if not paths and not checkpoints and socket_path is None:
        raise click.UsageError(
            "name a model to serve, as in: ifrt serve embed=model.onnx --http 8000."
        )
    if http is None and grpc is None and socket_path is None:
        raise click.UsageError(
            "say where to listen: add --http 8000, --grpc 8001 or --socket PATH."
        )
    if socket_path is not None:
        backend = parameters.own_backend(backend)
    token = (
        None if token_file is None else "".join(files.read_text(token_file, limit=2**20)).strip()
    )
    header = None if tenant_header is None else checked_header(tenant_header)
    access, timeout = Access(host, token, tls), timeout or (300 if checkpoints.chat else 60)
    settings = Settings(access, timeout, max_waiting, header, ledger, otlp_endpoint)
    if worker_memory is not None:
        if math.isnan(worker_memory):
            raise click.UsageError("--worker-memory takes a number, such as 16.")
        settings = attrs.evolve(settings, worker_bytes=worker_memory * 2**30)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # while it starts, too, the books close
    with contextlib.ExitStack() as stack:
        # The ports before the compiles, so that a clash shows at once.
        bound = None if http is None else stack.enter_context(access.bind(http, "--http"))
        if grpc:
            access.bind(grpc, "--grpc").close()
        at_path = None
        if socket_path is not None:
            at_path = stack.enter_context(socket_file.listening_at(socket_path))
        server, served = stack.enter_context(Server(settings)), []
        for name, path in paths.items():
            program = parameters.load_program(path, ())
            if not is_trusted:
                trust.check(program, path)
            served.append(Model(server, name, program, parameters.backend_name(backend, program)))
            if (reason := served[-1].why_alone) is not None:
                echo_notes([f"each request to {name} runs alone: {reason}"])
        repository, listeners = Repository(served), list[running.Listener]()
        if at_path is not None:
            backend_for = functools.partial(parameters.backend_name, backend)
            named = {model.name: model for model in served}
            shared = runners.Runners(server, named, backend, backend_for, is_trusted=is_trusted)
            listeners.append(listener.SocketListener(server, shared, at_path))
        if bound is not None:
            routes = list(http_routes.routes(server, repository))
            if checkpoints:
                name = parameters.jax_backend_name(backend)
                routes += openai.start(server, checkpoints, name, serve_checkpoints.show_progress)
            listeners.append(running.HttpListener(web.application(server, routes), bound, settings))
        if grpc is not None:
            listeners.append(grpc_service.GrpcListener(server, repository, grpc))
        running.run(listeners, settings, click.echo)
