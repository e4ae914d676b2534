"""A server in a process of its own, with workers that come and go, for the soak."""

import itertools
import subprocess
import sys
import threading

import numpy as np
import psutil

import ifrt_profiling
import ifrt_py as ifrt
import ifrt_remote
import onnx_models
from remote_workers import until

DOOMED = """
import sys, numpy as np, ifrt_py as ifrt, ifrt_remote
client = ifrt.get_client("remote", address=sys.argv[1])
count, held = ifrt_remote.served_model(client, "count"), client.put(np.ones(2**20))
with ifrt.request(sys.argv[2]):
    count.execute([np.int64([1])]).wait()
    print(flush=True)
    while True:
        count.execute([np.int64([1000])])
"""
ALLOWED_MEGABYTES = 64


class RemoteWorkers:
    def __init__(self, folder):
        self._address, self._ledger = str(folder / "socket"), folder / "server-ledger"
        onnx_models.program(onnx_models.COUNT).save(folder / "count.ifrt")
        settings = [folder / "count.ifrt", "--socket", self._address, "--ledger", self._ledger]
        command = [sys.executable, "-m", "ifrt_cli", "serve", *settings]
        self._server = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert self._server.stdout.readline()
        self._add = onnx_models.program(onnx_models.ADD)
        self._numbers, self._killed, self._killing = itertools.count(), [], threading.Lock()
        self._files, self._megabytes = psutil.Process(self._server.pid).num_fds(), []

    def come_and_go(self, random):
        weights = np.full((6000, 3), number := random.randrange(3), np.float32)
        with ifrt.get_client("remote", address=self._address) as client:
            count, add = ifrt_remote.served_model(client, "count"), client.compile(self._add)
            value, add = weights, add.bind(weights)
            with ifrt.request(next(self._numbers)):
                endless = count.execute([onnx_models.FOREVER], ifrt.ExecuteOptions(0, (), False, 1))
                for _ in range(steps := random.randrange(5)):
                    value = add(value)
                assert endless.cancel() and (np.asarray(value) == number * (steps + 1)).all()

    def be_killed(self, random):
        """One at a time, as starting a process is slow."""
        if self._killing.acquire(blocking=False):
            command = [
                sys.executable,
                "-c",
                DOOMED,
                self._address,
                key := f"killed-{random.random()}",
            ]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
                assert worker.stdout.readline()
                worker.kill()
            self._killed.append(key)
            self._killing.release()

    def check(self):
        """With no worker, the server holds what it began with, and the reader of programs."""
        process = psutil.Process(self._server.pid)
        until(lambda: process.num_fds() <= self._files + 8)
        self._megabytes.append(process.memory_info().rss >> 20)
        if len(self._megabytes) > 5:
            assert self._megabytes[-1] <= max(self._megabytes[:5]) + ALLOWED_MEGABYTES

    def close(self):
        with self._server:
            self._server.terminate()
        ledger = ifrt_profiling.load(*self._ledger.parent.glob("server-ledger*"))
        outcomes = {request.key: request.outcome for request in ledger.requests()}
        assert self._server.returncode == 0 and outcomes[self._killed[-1]] == "cancelled"
        assert {record.key for record in ledger.records()} - {None} <= outcomes.keys()
