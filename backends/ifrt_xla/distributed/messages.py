"""What the leader tells its followers.

A message is a list of commands, each a JSON object with some bytes, to be done in order. Arrays
and executables are known by numbers that the leader gives them. Nothing is pickled.
"""

import base64
import hashlib
import itertools
import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from ifrt_py import Client, InvalidArgumentError, Program, __version__
from ifrt_xla import jaxlib_api, native
from ifrt_xla.placement import on_host
from ifrt_xla.store import Store

Command: TypeAlias = tuple[dict[str, Any], bytes]

MESSAGES_PER_FOLDER = 64
PART_BYTES = 2**20

_SIZES = struct.Struct("<QQ")  # of the whole message, and of its JSON


def key(number: int) -> str:
    """Messages lie in folders, so that one call deletes many."""
    return "messages/{}/{}".format(*divmod(number, MESSAGES_PER_FOLDER))


def send(store: Store, number: int, commands: Sequence[Command]) -> int:
    """Publishes a message, in parts that any RPC can carry, and returns its size."""
    header = json.dumps([[fields, len(data)] for fields, data in commands]).encode()
    body = b"".join([header, *(data for _, data in commands)])
    store.put(f"{key(number)}/0", _SIZES.pack(len(body), len(header)) + body[:PART_BYTES])
    for part, start in enumerate(range(PART_BYTES, len(body), PART_BYTES), 1):
        store.put(f"{key(number)}/{part}", body[start : start + PART_BYTES])
    return len(body)


def receive(store: Store, number: int) -> Iterator[tuple[dict[str, Any], memoryview]]:
    """Waits for a message for as long as the coordinator lives, and gives its commands."""

    def part(index: int) -> bytes:
        while (data := store.get(f"{key(number)}/{index}", 600)) is None:
            pass
        return data

    first = part(0)
    size, offset = _SIZES.unpack_from(first)
    rest = map(part, range(1, -(-size // PART_BYTES)))
    body = memoryview(b"".join([first[_SIZES.size :], *rest]))
    for fields, length in json.loads(bytes(body[:offset])):
        yield fields, body[offset : offset + length]
        offset += length


def sharding_to_json(sharding: Any, rank: int) -> str:
    """Text from which a follower makes a sharding that puts each element in the same place."""
    devices, proto = jaxlib_api.sharding_to_bytes(sharding, rank)
    axes = dict(sharding.mesh.shape) if isinstance(sharding, jax.sharding.NamedSharding) else None
    return json.dumps([[device.id for device in devices], axes, base64.b64encode(proto).decode()])


def sharding_from_json(text: str, devices_by_id: dict[int, Any]) -> Any:
    ids, axes, proto = json.loads(text)
    devices = np.array([devices_by_id[number] for number in ids])
    mesh = axes and jax.sharding.Mesh(devices.reshape(list(axes.values())), tuple(axes))
    return jaxlib_api.sharding_from_bytes(list(devices), base64.b64decode(proto), mesh)


def introduction(client: Client, shared: Sequence[Any]) -> dict[str, Any]:
    """The facts on which all processes must agree, and a hash of each part of a shared array."""
    if not isinstance(client, Client) or not isinstance(client.devices[0], jax.Device):
        raise InvalidArgumentError(f"expected a client of the XLA backend, got {client!r}")
    if len(client.local_devices) == len(client.devices) and jaxlib_api.job_position()[1] > 1:
        raise InvalidArgumentError(f"{client!r} is private to this process; leave device_count out")
    facts = [f"ifrt-py {__version__} on {jaxlib_api.versions()}"]
    facts.append("the C++ extension" if native.has_probes() else "no C++ extension")
    facts.append(f"{len(client.devices)} {client.devices[0].platform} devices")
    parts = []
    for index, value in enumerate(shared):
        if isinstance(value, Program):
            facts.append(f"shared value {index}: {value.name} ({value.fingerprint[:12]})")
        elif isinstance(value, jax.Array):
            place = sharding_to_json(value.sharding, value.ndim)
            facts.append(f"shared value {index}: {value.dtype}{list(value.shape)} at {place}")
            parts += [(index, *part) for part in _hashed_parts(value)]
        else:
            raise InvalidArgumentError(
                f"shared value {index} should be a Program or an array from client.put, "
                f"got {type(value).__name__}"
            )
    return {"facts": facts, "parts": parts}


def difference(process: int, own: dict[str, Any], others: Mapping[int, Any]) -> str | None:
    """How the introductions of other processes differ from this one's, or from each other."""
    for other, theirs in others.items():
        for a, b in itertools.zip_longest(
            own["facts"], theirs["facts"], fillvalue="no more values"
        ):
            if a != b:
                return f"process {other} has {b}, and process {process} has {a}"
    first: dict[tuple[int, str], tuple[int, str]] = {}
    for other, theirs in sorted({process: own, **others}.items()):
        for index, where, digest in theirs["parts"]:
            holder, wanted = first.setdefault((index, where), (other, digest))
            if digest != wanted:
                return (
                    f"process {other} has other values in shared value {index} than process "
                    f"{holder}; load the same checkpoint in every process"
                )
    return None


def _hashed_parts(array: Any) -> Iterator[tuple[str, str]]:
    """Where each of this process's shards lies, and a hash of its values."""
    is_key = jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key)
    for shard in (jax.random.key_data(array) if is_key else array).addressable_shards:
        data = np.ravel(on_host(shard.data)).view(np.uint8).data
        yield str(shard.index), hashlib.sha256(data).hexdigest()[:16]
