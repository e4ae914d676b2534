"""What the soak's threads do. Each activity makes a few requests and checks their answers."""

import asyncio
import contextlib
import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ifrt_profiling
import ifrt_py as ifrt
import ifrt_xla
from ifrt_py import serving
from stress.books import Books, key_of
from stress.workers import RemoteWorkers

MATRIX = np.eye(48, dtype=np.float32)
SCALAR = np.zeros((), np.int32)
ROW = np.zeros((1, 4), np.int32)


def increment(x):
    return x + 1


def spin(number, rounds):
    step = jax.named_scope("step")(lambda _, x: x @ MATRIX.T)
    return jax.lax.fori_loop(0, rounds, step, jnp.full((48, 48), number % 1000, jnp.float32))


def echo(matrix):
    def kernel(options, _):
        if options.get("fail"):
            raise RuntimeError("this kernel was asked to fail")
        return np.int32(options["number"])

    return ifrt_xla.host_callback(kernel, SCALAR, matrix)


def stamp(first, second, rows):
    """Each row, and the version of both weights: they differ if a swap was torn."""
    return rows, rows * 0 + first, rows * 0 + second


def rounds_in(ops):
    return sum("step" in op.source and op.source.endswith("dot_general") for op in ops)


def broken_exporter(records):
    raise ConnectionError("this exporter always fails")


class Workload:
    """One XLA client and one synchronous client, under the same books."""

    def __init__(self, folder):
        self.books = Books()
        self._folder = folder
        self._stack = contextlib.ExitStack()
        enter = self._stack.enter_context
        self._client = client = enter(ifrt.get_client())
        reference = enter(ifrt.get_client("reference"))
        self._subscriptions = [enter(c.observe(self.books)) for c in (client, reference)]
        self.broken = enter(client.observe(broken_exporter))
        self.ledger = enter(
            ifrt_profiling.Ledger(client, 1000, path=folder / "ledger", max_bytes=2**20, backups=1)
        )

        small = ifrt.Program.from_jax(increment, SCALAR)
        donating = ifrt.Program.from_jax(increment, SCALAR, donate_argnums=0)
        self._small = [c.compile(small) for c in (client, reference)]
        self._donating = [(c, c.compile(donating)) for c in (client, reference)]
        self._spin = client.compile(ifrt.Program.from_jax(spin, SCALAR, SCALAR))
        self._echo = client.compile(ifrt.Program.from_jax(echo, MATRIX))
        self._plain = jax.jit(spin)

        rows = serving.Padded(["batch", 4], np.int32, fill=0)
        buckets = serving.Buckets(client, stamp, ROW, ROW, rows, sizes={"batch": [1, 8]})
        fair, batching = serving.FairShare(by="number"), serving.Batching()
        self._batched = enter(serving.Queue(buckets.bind(ROW, ROW), batching=batching, fair=fair))
        self._queued = enter(serving.Queue(self._spin, max_in_flight=1, fair=fair))
        self.workers = enter(contextlib.closing(RemoteWorkers(folder)))
        self._versions = itertools.count(1)
        self._profiler = threading.Lock()  # XLA allows one at a time

    def activities(self):
        return [
            *(self.execute, self.donate, self.read_options, self.fail, self.wait_briefly),
            *(self.run_tasks, self.cancel_and_time_out, self.batch, self.swap_weights),
            *(self.trace, self.sample, self.save_and_load, self.run_plain_jax, self.change_threads),
            *(self.reuse_arrays, self.explain, self.workers.come_and_go, self.workers.be_killed),
        ]

    def flush(self):
        for subscription in self._subscriptions:
            subscription.flush()
        self.workers.check()

    def close(self):
        self._stack.close()

    def execute(self, random):
        exe, launched = random.choice(self._small), []
        buffer = np.zeros((), np.int32)
        for _ in range(random.randrange(100)):
            number, options = self.books.open(stream=random.choice([0, 0, 0, 1, 2]))
            buffer[...] = number
            launched.append((number, exe.execute([buffer], options)))
        for number, result in launched[:: random.choice([1, 3])]:  # the others are abandoned
            assert np.asarray(result.wait()[0]) == number + 1

    def explain(self, random):
        key, steps = f"whole-{random.random()}", random.randrange(4)
        with ifrt_profiling.Ledger(self._client) as ledger, ifrt.request(key):
            for _ in range(steps):
                number, options = self.books.open()
                self._check_spun(number, self._queued.submit([number, 5], options).result())
                self._small[0].execute([number], self.books.open()[1]).wait()
        why = ledger.explain(key)
        assert (why.request.outcome, why.request.executions) == ("ok", 2 * steps)
        assert sum(why.parts.values()) == why.request.latency_ns and "unrecorded" not in why.parts

    def reuse_arrays(self, random):
        start = random.randrange(10**6)
        state = self._client.put(np.int32(start))
        for _ in range(20):
            given, (state,) = state, self._small[0].execute([state], self.books.open()[1]).wait()
            if random.random() < 0.2:
                given.delete()
                with pytest.raises(ifrt.InvalidArgumentError, match="was deleted"):
                    self._small[0].execute([given])
        assert np.asarray(state) == start + 20

    def donate(self, random):
        client, exe = random.choice(self._donating)
        start = random.randrange(10**6)
        state = client.put(np.int32(start))
        results = []
        for _ in range(10):
            results.append(exe.execute([state], self.books.open()[1]))
            given, (state,) = state, results[-1].outputs
            assert given.is_deleted()
        assert random.choice(results[:-1]).wait(random.choice([None, 600]))[0].is_deleted()
        assert np.asarray(state) == start + 10

    def read_options(self, random):
        launched = [self._launch_echo(random, fail=False) for _ in range(4)]
        for number, result in launched:
            assert np.asarray(result.wait()[0]) == number

    def fail(self, random):
        (bad, failing), (good, passing) = (self._launch_echo(random, f) for f in (True, False))
        with pytest.raises(ifrt.ExecutionError, match=f"'{key_of(bad)}'"):
            failing.wait()
        assert np.asarray(passing.wait()[0]) == good

    def wait_briefly(self, random):
        number, options = self.books.open(fill_status=True)
        result = self._spin.execute([number, random.randrange(200)], options)
        with contextlib.suppress(ifrt.DeadlineExceededError):
            result.wait(timeout=random.random() / 1000)
        assert result.status.result() is None
        self._check_spun(number, result.outputs)

    def run_tasks(self, random):
        async def request():
            number, options = self.books.open()
            with ifrt.custom_options(options.custom_options):
                bare = ifrt.ExecuteOptions(launch_id=options.launch_id)
                result = self._spin.execute([number, random.randrange(50)], bare)
            self._check_spun(number, await result)

        async def serve():
            tasks = [asyncio.create_task(request()) for _ in range(8)]
            await asyncio.sleep(0)
            tasks.pop(random.randrange(8)).cancel()
            await asyncio.gather(*tasks)

        asyncio.run(serve())

    def cancel_and_time_out(self, random):
        tickets = []
        for _ in range(8):
            number, options = self.books.open(fails=None)
            timeout = random.choice([None, 0.001, 0.01])
            ticket = self._queued.submit([number, random.randrange(50)], options, timeout)
            tickets.append((number, ticket, timeout, random.random() < 0.3 and ticket.cancel()))
        for number, ticket, timeout, cancelled in tickets:
            try:
                self._check_spun(number, ticket.result())
                assert not cancelled
            except ifrt.CancelledError:
                assert cancelled
            except ifrt.DeadlineExceededError:
                assert timeout is not None

    def batch(self, random):
        opened = [self.books.open() for _ in range(random.randrange(12))]
        tickets = [(n, self._batched.submit([ROW + n], options)) for n, options in opened]
        for number, ticket in tickets:
            rows, first, second = map(np.asarray, ticket.result())
            assert rows.tolist() == [[number] * 4] and first.tolist() == second.tolist()

    def swap_weights(self, random):
        version = next(self._versions)
        self._batched.swap_weights(ROW + version, ROW + version)

    def trace(self, random):
        with self._profiler:
            with ifrt_profiling.trace(self._client) as trace:
                rounds = dict(self._launch_spin(random) for _ in range(4))
            assert {key: rounds_in(trace.ops(key)) for key in rounds} == rounds
            trace.save(self._folder / "trace.json")
            assert ifrt_profiling.load(self._folder / "trace.json").keys() == trace.keys()

    def sample(self, random):
        with self._profiler, ifrt_profiling.Sampler(self._client) as sampler:
            rounds = dict(self._launch_spin(random, profile=True) for _ in range(2))
            assert {key: rounds_in(sampler.ops(key)) for key in rounds} == rounds

    def save_and_load(self, random):
        self._spin.save(self._folder / "shared.ifrt")  # other threads replace it meanwhile
        loaded = self._client.load(self._folder / "shared.ifrt", strict=True)
        number, options = self.books.open()
        result = loaded.execute([number, 20], options)
        loaded.delete()
        self._check_spun(number, result.wait())

    def run_plain_jax(self, random):
        self._check_spun(7, [self._plain(7, random.randrange(20))])

    def change_threads(self, random):
        number, options = self.books.open()
        results = []
        thread = threading.Thread(
            target=lambda: results.append(self._spin.execute([number, 20], options))
        )
        thread.start()
        thread.join()
        self._check_spun(number, results[0].wait())

    def _launch_spin(self, random, **custom):
        number, options = self.books.open(**custom)
        rounds = random.randrange(2, 9)
        self._spin.execute([number, rounds], options)
        return key_of(number), rounds

    def _launch_echo(self, random, fail):
        # An input that is still being computed keeps XLA from running the kernel inside the call.
        late = self._spin.execute([0, random.randrange(50)], self.books.open()[1]).outputs
        number, options = self.books.open(fails=fail, fail=fail)
        return number, self._echo.execute(late, options)

    @staticmethod
    def _check_spun(number, outputs):
        assert (np.asarray(outputs[0]) == number % 1000).all()
