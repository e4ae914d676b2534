"""The protocol's gRPC service."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import grpc

from ifrt_profiling.collect import http
from ifrt_profiling.text import ROUTE
from ifrt_server import errors, web
from ifrt_server.inference import grpc_messages
from ifrt_server.inference.grpc_messages import messages, parse, text
from ifrt_server.inference.repository import Repository
from ifrt_server.server import MAX_BODY_BYTES, MAX_CONNECTIONS, Server

SERVICE = "inference.GRPCInferenceService"

_Method: TypeAlias = Callable[[bytes, Mapping[str, str]], Awaitable[bytes]]
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    ("grpc.so_reuseport", 0),  # or a second server could take the port, and half of the requests
)
_OPEN = ("ServerLive", "ServerReady")


class GrpcListener:
    """See `running.Listener`."""

    def __init__(self, server: Server, models: Repository, port: int) -> None:
        self._server, self._models, self._port = server, models, port

    async def start(self) -> str:
        handlers = {name: self._handler(name, method) for name, method in self._methods().items()}
        self._grpc = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(SERVICE, handlers)],
            options=_OPTIONS,
            maximum_concurrent_rpcs=MAX_CONNECTIONS,
        )
        access = self._server.settings.access
        address = access.with_port(self._port)
        try:
            if access.tls is None:
                port = self._grpc.add_insecure_port(address)
            else:
                certificate, key = (path.read_bytes() for path in access.tls)
                credentials = grpc.ssl_server_credentials([(key, certificate)])
                port = self._grpc.add_secure_port(address, credentials)
        except RuntimeError as error:
            raise access.cannot_listen(self._port, "--grpc", "gRPC could not bind it") from error
        await self._grpc.start()
        return f"{'grpcs' if access.tls else 'grpc'}://{access.with_port(port)}"

    async def stop(self, seconds: float) -> None:
        await self._grpc.stop(seconds)

    def _methods(self) -> dict[str, _Method]:
        models = self._models
        answers: dict[str, Callable[[str, str], Mapping[str, Any]]] = {
            "ServerLive": lambda *_: {"live": True},
            "ServerReady": lambda *_: {"ready": True},
            "ServerMetadata": lambda *_: models.metadata(),
            "ModelReady": lambda *which: {"ready": models.has(*which)},
            "ModelMetadata": lambda *which: models.find(*which).metadata(),
            "ModelStatistics": models.statistics,
        }
        return {name: _asking(name, each) for name, each in answers.items()} | {
            "ModelInfer": self._infer
        }

    def _handler(self, name: str, method: _Method) -> Any:
        async def handle(data: bytes, context: Any) -> bytes:
            pairs = ((k, v) for k, v in context.invocation_metadata() if isinstance(v, str))
            headers = http.headers_of((k.encode(), v.encode(errors="replace")) for k, v in pairs)
            try:
                if name not in _OPEN:
                    self._server.settings.access.check(headers)
                return await method(data, headers)
            except Exception as error:
                code, message = (
                    grpc.StatusCode[errors.grpc_code(error)],
                    errors.message_for_caller(error),
                )
            await context.abort(code, message.encode(errors="replace").decode())
            raise AssertionError("abort raises")

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _infer(self, data: bytes, headers: Mapping[str, str]) -> bytes:
        http.inherit_nothing()
        request, _ = http.request_for(headers, self._server.tenant)
        with request, self._server.holding() as holding:
            request.add_options({ROUTE: "ModelInfer"})
            try:
                holding.add(len(data))
                message = parse("ModelInferRequest", data)
                model = self._models.find(text(message.model_name), text(message.model_version))
                with model.counting_failure():
                    answer = await model.infer(grpc_messages.query_of(message))
                return grpc_messages.reply_of(model, answer)
            except Exception as error:
                web.end_request(error)
                raise


def _asking(name: str, answer: Callable[[str, str], Mapping[str, Any]]) -> _Method:
    """For a method whose request is empty, or else has a model's name and its version."""

    async def method(data: bytes, headers: Mapping[str, str]) -> bytes:
        asked = parse("ModelMetadataRequest", data)
        reply = getattr(messages(), f"{name}Response")(
            **answer(text(asked.name), text(asked.version))
        )
        return bytes(reply.SerializeToString())

    return method
