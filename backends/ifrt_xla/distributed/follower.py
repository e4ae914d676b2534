"""A process that repeats what the leader does, through an ordinary client."""

import functools
import itertools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from ifrt_py import (
    Client,
    CompileOptions,
    Error,
    ExecuteOptions,
    ExecutionRecord,
    Program,
    Request,
    UnavailableError,
)
from ifrt_xla.distributed import messages
from ifrt_xla.store import Store

BEAT_SECONDS = 0.2


def follow(store: Store, index: int, client: Client, shared: Sequence[Any]) -> None:
    """See `Job.follow`."""
    follower = _Follower(store, index, client, shared)
    stopped = threading.Event()
    heart = threading.Thread(target=follower.beat, args=(stopped,), name="ifrt-beat", daemon=True)
    heart.start()
    try:
        with client.observe(follower.note_failures):
            follower.serve()
            client.wait()
    except BaseException as error:
        follower.failure = follower.failure or f"{type(error).__name__}: {error}"
        raise
    finally:
        stopped.set()
        heart.join()


class _Follower:
    def __init__(self, store: Store, index: int, client: Client, shared: Sequence[Any]) -> None:
        self.failure: str | None = None
        self._store = store
        self._index = index
        self._client = client
        self._values: dict[int, Any] = dict(enumerate(shared))
        self._done = 0
        self._devices = {device.id: device for device in client.devices}
        self._sharding = functools.lru_cache(4096)(
            lambda text: messages.sharding_from_json(text, self._devices)
        )

    def serve(self) -> None:
        actions = {"put": self._put, "move": self._move, "compile": self._compile}
        actions |= {"run": self._run, "free": self._free}
        for number in itertools.count():
            for fields, data in messages.receive(self._store, number):
                if fields["do"] == "stop":
                    if fields["reason"] is not None:
                        raise UnavailableError(f"the leader stopped the job: {fields['reason']}")
                    return
                actions[fields["do"]](fields, data)
            self._done = number + 1

    def beat(self, stopped: threading.Event) -> None:
        """Tells the leader that this process lives, how far it is, and whether it has failed."""
        for count in itertools.count():
            last = stopped.wait(BEAT_SECONDS if count else 0)
            status = {"beat": count, "done": self._done, "failure": self.failure, "left": last}
            self._store.put_json(f"status/{self._index}", status)
            if last:
                return

    def note_failures(self, records: Sequence[ExecutionRecord]) -> None:
        self.failure = self.failure or next((r.error for r in records if r.error), None)

    def _put(self, fields: dict[str, Any], data: memoryview) -> None:
        host = np.frombuffer(data, fields["dtype"]).reshape(fields["shape"])
        self._place(fields, host)

    def _move(self, fields: dict[str, Any], data: memoryview) -> None:
        self._place(fields, self._values.get(fields["source"]))

    def _place(self, fields: dict[str, Any], value: Any) -> None:
        if (sharding := self._sharding(fields["sharding"])).addressable_devices:
            self._values[fields["number"]] = self._client.put(value, sharding)

    def _compile(self, fields: dict[str, Any], data: memoryview) -> None:
        devices = [self._devices[number] for number in fields["devices"]]
        refusal = None
        if any(device.process_index == self._index for device in devices):
            try:
                program = (
                    Program.from_bytes(data)
                    if fields["shared"] is None
                    else self._values[fields["shared"]]
                )
                options = CompileOptions(devices, fields["compiler_options"])
                self._values[fields["number"]] = self._client.compile(program, options)
            except Error as error:
                refusal = str(error)
        self._store.put_json(f"compiled/{fields['number']}/{self._index}", refusal)

    def _run(self, fields: dict[str, Any], data: memoryview) -> None:
        if (executable := self._values.get(fields["executable"])) is None:
            return  # none of its devices is here
        args = [self._values[number] for number in fields["args"]]
        options = [
            ExecuteOptions(launch_id=fields["launch_id"], custom_options=member)
            for member in fields["members"]
        ]
        if len(options) == 1:
            result = executable.execute(args, options[0])
        else:
            result = executable.execute_for([Request(member) for member in options], args)
        self._values.update(zip(fields["outputs"], result.outputs, strict=True))

    def _free(self, fields: dict[str, Any], data: memoryview) -> None:
        self._values.pop(fields["number"], None)
