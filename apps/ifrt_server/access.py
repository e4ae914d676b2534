"""Who can reach the server: its address, its token and its certificate."""

import hmac
import ipaddress
import re
import socket
import ssl
from collections.abc import Mapping
from pathlib import Path

import attrs

import ifrt_py as ifrt
from ifrt_server.errors import UnauthenticatedError

MIN_TOKEN_CHARACTERS = 16

_MAKE_TOKEN = 'python -c "import secrets; print(secrets.token_hex(16))" > token'


@attrs.frozen
class Access:
    """It refuses to be made for another address than the loopback without a token.

    Attributes:
        token: What each request must carry as `Authorization: Bearer TOKEN`, or None.
        tls: The files of a certificate and of its key, or None.
    """

    host: str = "127.0.0.1"
    token: str | None = attrs.field(default=None, repr=False)
    tls: tuple[Path, Path] | None = None

    def __attrs_post_init__(self) -> None:
        if self.token is None and not ipaddress.ip_address(self.address).is_loopback:
            raise ifrt.InvalidArgumentError(
                f"others can reach {self.host or 'every address'}, so it needs a token; "
                f"run {_MAKE_TOKEN}, and add --token-file token"
            )
        if self.token is not None and not re.fullmatch(
            f"[!-~]{{{MIN_TOKEN_CHARACTERS},}}", self.token
        ):
            raise ifrt.InvalidArgumentError(
                f"the token should be one word of at least {MIN_TOKEN_CHARACTERS} ASCII "
                f"characters; make one with {_MAKE_TOKEN}"
            )
        if self.tls is not None:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*self.tls, password="")
            except OSError as error:
                raise ifrt.InvalidArgumentError(
                    f"cannot use {self.tls[0]} with the key {self.tls[1]}: {error}; "
                    "give a certificate and its key in PEM, with no password"
                ) from None

    @property
    def address(self) -> str:
        """The one numeric address that `host` stands for."""
        try:
            found = socket.getaddrinfo(self.host or "0.0.0.0", 0, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise ifrt.InvalidArgumentError(
                f"cannot find the address {self.host}: {error}; choose another --host"
            ) from None
        return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])

    def with_port(self, port: int) -> str:
        return f"[{self.address}]:{port}" if ":" in self.address else f"{self.address}:{port}"

    def check(self, headers: Mapping[str, str]) -> None:
        """Refuses a request that lacks the token. The headers' names are in lower case."""
        if self.token is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.strip().encode(), self.token.encode())
            if not (is_right and scheme.lower() == "bearer"):
                raise UnauthenticatedError("send the server's token as Authorization: Bearer TOKEN")

    def bind(self, port: int, option: str) -> socket.socket:
        """Takes a port. `option` is the flag that chose it."""
        family = socket.AF_INET6 if ":" in self.address else socket.AF_INET
        # asyncio turns off Nagle's 40 ms delay only on sockets that name their protocol.
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((self.address, port))
        except OSError as error:
            listener.close()
            raise self.cannot_listen(port, option, error.strerror or "") from error
        return listener

    def cannot_listen(self, port: int, option: str, reason: str) -> ifrt.Error:
        return ifrt.UnavailableError(
            f"cannot listen on {self.with_port(port)}: {reason}; choose another --host or {option}"
        )
