"""The coordination service's key-value store: all that the processes use to talk."""

import json
import time
from collections.abc import Callable
from typing import Any

from ifrt_py import UnavailableError


class Store:
    """The keys under one prefix."""

    def __init__(self, client: Any, prefix: str) -> None:
        self._client = client
        self._prefix = prefix

    def under(self, name: object) -> "Store":
        return Store(self._client, f"{self._prefix}/{name}")

    def put(self, key: object, value: bytes) -> None:
        self._call(self._client.key_value_set_bytes, key, value, True)

    def put_json(self, key: object, value: object) -> None:
        self.put(key, json.dumps(value).encode())

    def get(self, key: object, timeout: float) -> bytes | None:
        """The value as soon as it is there, or None after `timeout` seconds."""
        milliseconds = max(int(timeout * 1000), 1)
        found: bytes | None = self._call(
            self._client.blocking_key_value_get_bytes, key, milliseconds
        )
        return found

    def wait_for(self, key: object, check: Callable[[], None]) -> bytes:
        """The value, for as long as `check`, which is called each second, does not raise."""
        while (value := self.get(key, 1)) is None:
            check()
        return value

    def collect(self, processes: list[int], timeout: float, doing: str) -> list[bytes]:
        """The value that each process puts under its index. Names the first that does not."""
        deadline, values = time.monotonic() + timeout, []
        for process in processes:
            if (value := self.get(process, max(deadline - time.monotonic(), 0.5))) is None:
                raise UnavailableError(f"process {process} did not {doing} within {timeout:g} s")
            values.append(value)
        return values

    def listing(self, folder: str) -> dict[str, bytes]:
        pairs = self._call(self._client.key_value_dir_get_bytes, folder) or ()
        return {key.rpartition("/")[2]: value for key, value in pairs}

    def delete(self, key: object = "") -> None:
        """Removes a key and all under it."""
        self._call(self._client.key_value_delete, key)

    def _call(self, method: Any, key: object, *args: object) -> Any:
        try:
            return method(f"{self._prefix}/{key}", *args)
        except RuntimeError as error:
            if str(error).startswith("DEADLINE_EXCEEDED") and "GetKeyValue" in str(error):
                return None
            raise UnavailableError(
                f"the coordinator, process 0, did not answer: {error}"
            ) from error
