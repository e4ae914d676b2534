"""Messages on a socket: each is its length in four bytes, and then MessagePack."""

import functools
import os
import socket
import struct
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from ifrt_py import DataLossError, ResourceExhaustedError

MAX_BYTES = 2**31

_LENGTH = struct.Struct("<I")
_CREDENTIALS = struct.Struct("iII")  # the process, the user and the group
_PIECE = 128 * 1024


def encode(message: object) -> bytearray:
    """The frame of a message."""
    frame = bytearray()
    try:
        _encoder().encode_into(message, frame, _LENGTH.size)
    except msgspec.EncodeError as error:  # MessagePack's own limit
        raise _too_large(MAX_BYTES) from error
    if len(frame) > MAX_BYTES:
        raise _too_large(MAX_BYTES)
    _LENGTH.pack_into(frame, 0, len(frame) - _LENGTH.size)
    return frame


def decode(data: memoryview, kind: Any) -> Any:
    """The message in a frame, less its length. Its tensors share the memory of `data`."""
    try:
        return _decoder(kind)(data)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise DataLossError(f"a message is malformed: {str(error)[:200]}") from None


class Reader:
    """Takes frames from a socket, small ones with one system call.

    A buffered file would have a lock, which a forked child could find held for ever.
    """

    def __init__(self, source: socket.socket) -> None:
        self._source, self._unread = source, memoryview(b"")

    def next_frame(self, limit: int = MAX_BYTES) -> memoryview:
        """Raises `EOFError` once the peer has hung up."""
        (size,) = _LENGTH.unpack(self._take(_LENGTH.size))
        if size > limit:
            raise _too_large(limit)
        return self._take(size)

    @property
    def has_more(self) -> bool:
        """Whether some of the next frame has been read already."""
        return bool(self._unread)

    def _take(self, size: int) -> memoryview:
        if not self._unread and 0 < size <= _PIECE:
            self._unread = memoryview(self._source.recv(_PIECE))
        taken, self._unread = self._unread[:size], self._unread[size:]
        if len(taken) == size:
            return taken
        whole = np.empty(size, np.uint8).data  # it takes memory only as the bytes come
        whole[: (filled := len(taken))] = taken
        while filled < size:
            if not (count := self._source.recv_into(whole[filled:])):
                raise EOFError
            filled += count
        return whole


def is_same_user(peer: socket.socket) -> bool:
    """Where the system does not say, the socket's mode has kept other users out."""
    if not hasattr(socket, "SO_PEERCRED"):
        return True
    found = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(found)[1] == os.geteuid())


@functools.cache
def _encoder() -> msgspec.msgpack.Encoder:
    return msgspec.msgpack.Encoder()


@functools.cache
def _decoder(kind: Any) -> Callable[[memoryview], Any]:
    return msgspec.msgpack.Decoder(kind).decode


def _too_large(limit: int) -> ResourceExhaustedError:
    return ResourceExhaustedError(
        f"a message is larger than {limit:,} bytes; split the array, or have the server load "
        "the model, with ifrt serve NAME=FILE"
    )
