"""Which calls the C++ code makes, and that nobody can tell the difference."""

import collections
import contextlib
import gc
import random
import weakref

import attrs
import jax
import numpy as np
import pytest

import ifrt_profiling
import ifrt_py as ifrt
from gates import MATRIX, Gate, keyed
from ifrt_py import serving
from ifrt_py.core import native
from ifrt_py.runtime.execution.dispatcher import Dispatcher
from ifrt_xla import jaxlib_api
from ifrt_xla.executable import XlaExecutable
from own_backends import compiled, toy

pytestmark = [
    pytest.mark.skipif(native.extension() is None, reason="the extension is off"),
    pytest.mark.usefixtures("own_registry"),
]

X = np.arange(4, dtype=np.float32)
KEY = keyed("k")


@pytest.fixture
def in_python(monkeypatch):
    """Counts the calls that the runtime's or XLA's Python code makes."""
    counts = collections.Counter()
    for owner, name in ((Dispatcher, "launch"), (XlaExecutable, "run")):
        original = owner.launch

        def counted(*args, original=original, name=name):
            counts[name] += 1
            return original(*args)

        monkeypatch.setattr(owner, "launch", counted)
    return counts


def scaled(client, **donation):
    return client.compile(ifrt.Program.from_jax(lambda x, k: x * k, X, 2.0, **donation))


def under_ambient_options(exe, x):
    with ifrt.custom_options({"tenant": "acme"}):
        return exe.execute([x, 2.0], KEY).wait()[0]


def through_a_queue(exe, x):
    with serving.Queue(exe) as queue:
        return queue.submit([x, 2.0], KEY).result()[0]


def span_exporter(client):
    from ifrt_profiling.opentelemetry import SpanExporter

    return SpanExporter(client)


COMMON_CALLS = {
    "device arrays": lambda exe, x: exe.execute([x, jax.numpy.float32(2)]).wait()[0],
    "a tuple, options by name": lambda exe, x: exe.execute((x, 2.0), options=KEY).wait()[0],
    "NumPy": lambda exe, x: exe.execute([X, np.float32(2)], KEY).wait()[0],
    "strided NumPy": lambda exe, x: exe.execute([X.repeat(2)[::2], np.array(2, "f4")]).wait()[0],
    "an int for a float": lambda exe, x: exe.execute([x, 2]).wait()[0],
    "a launch id": lambda exe, x: exe.execute([x, 2.0], ifrt.ExecuteOptions(7)).wait()[0],
    "exe(x)": lambda exe, x: exe(x, 2.0, options=KEY),
    "execute_for": lambda exe, x: exe.execute_for([ifrt.Request(KEY)] * 2, [x, 2.0]).wait()[0],
    "ambient options": under_ambient_options,
    "a queue": through_a_queue,
}
OBSERVERS = {
    "nobody": contextlib.nullcontext,
    "a ledger": ifrt_profiling.Ledger,
    "a sampler": ifrt_profiling.Sampler,
    "a span exporter": span_exporter,
}


@pytest.mark.parametrize("observer", OBSERVERS)
@pytest.mark.parametrize("donates", [False, True])
def test_common_calls_take_it(in_python, observer, donates):
    if observer == "a span exporter":
        pytest.importorskip("opentelemetry")
    with ifrt.get_client("cpu") as client, OBSERVERS[observer](client):
        exe = scaled(client, donate_argnums=[0] * donates)
        for name, call in COMMON_CALLS.items():
            x = client.put(X)
            np.testing.assert_array_equal(call(exe, x), X * 2)
            assert not in_python, name
            assert x.is_deleted() == (donates and "NumPy" not in name)


def test_bound_arguments_and_pytrees_take_it(client, in_python):
    program = ifrt.Program.from_jax(lambda w, x: {"y": w["a"] + x[0]}, {"a": X}, [X])
    np.testing.assert_array_equal(client.compile(program).bind({"a": X})([X])["y"], X * 2)
    assert not in_python


def test_a_tiny_program_of_a_synchronous_backend_takes_it(in_python):
    client, exe = compiled(toy(inline=True))
    assert np.asarray(exe(client.put(X[:2]))).tolist() == np.asarray(exe(X[:2])).tolist() == [0, 1]
    assert not in_python


@pytest.mark.parametrize(
    "options",
    [
        ifrt.ExecuteOptions(non_donatable_input_indices=[0]),
        ifrt.ExecuteOptions(fill_status=True),
        ifrt.ExecuteOptions(execution_stream_id=1),
        ifrt.ExecuteOptions(custom_options={"cpu.log_launches": False}),
    ],
)
def test_a_call_that_asks_for_more_does_not(in_python, options):
    with ifrt.get_client("cpu") as client:
        scaled(client).execute([X, 2.0], options).wait()
    assert in_python == {"launch": 1, "run": 1}


def test_a_sampled_call_tells_the_profiler_that_its_own_hook_started(in_python):
    with ifrt.get_client("cpu") as client, ifrt_profiling.Sampler(client) as sampler:
        scaled(client).execute([X, 2.0], keyed("k", profile=True))
        assert sampler.ops("k")
    assert in_python == {"run": 1}


def test_a_recorded_call_that_ends_inside_itself_has_ready_outputs_and_its_record():
    with ifrt.get_client("cpu") as client, ifrt_profiling.Ledger(client) as ledger:
        exe = scaled(client)
        for _ in range(200):
            result = exe.execute([X, 2.0], KEY)
            assert result._execution.is_finished and result.outputs[0].is_ready()
    assert [(r.key, r.estimated) for r in ledger.records()] == [("k", False)] * 200


def test_one_that_has_to_wait_is_not_taken_for_ended():
    with ifrt.get_client("cpu") as client, client.observe(len):
        exe, gate = scaled(client), Gate(client)
        gate.hold("ahead")
        result = exe.execute([X, 2.0])
        was_finished = result._execution.is_finished
        gate.open("ahead")
        assert not was_finished
        np.testing.assert_array_equal(result.wait()[0], X * 2)


@pytest.mark.parametrize("declared", [ifrt.ExecuteOptions, ifrt.ExecutionRecord])
def test_a_field_that_the_extension_lacks_is_an_error(declared):
    names = [field.name for field in attrs.fields(declared)]
    grown = type(declared.__name__, (), {"__annotations__": dict.fromkeys([*names, "new"], int)})
    with pytest.raises(ImportError, match="has other fields"):
        native.struct(grown)


def test_a_host_array_is_copied_once_whatever_stands_beside_it(client, monkeypatch):
    big, copies = np.ones(5000, np.float32), []
    exe = client.compile(ifrt.Program.from_jax(lambda x, k: x * k, big, 2.0))
    put = jaxlib_api.batched_device_put
    monkeypatch.setattr(
        jaxlib_api, "batched_device_put", lambda *a: copies.append(a[0].shape) or put(*a)
    )
    for other in (2.0, float("nan"), jax.numpy.float32(2)):  # a NaN is left to Python
        exe.execute([big, other]).wait()
    with pytest.raises(ifrt.InvalidArgumentError):
        exe.execute([big, "2"])
    assert copies.count(big.shape) == 3


# The same random calls, some of which are refused or fail, with and without the fast path.


class Scenario:
    """One client, and everything that its user can see."""

    def __init__(self, backend, is_fast, monkeypatch):
        self.log, self.failing = [], None
        self.client = client = ifrt.get_client(self._backend(backend, monkeypatch))

        def step(w, x, k, n):
            return x * k + w, n + 1

        self.exes = []
        for donated in ((), (1,), (1, 3), (0, 1)):
            program = ifrt.Program.from_jax(step, X, X, 2.0, np.int8(1), donate_argnums=donated)
            self.exes += [exe := client.compile(program), exe.bind(client.put(X))]
        for exe in () if is_fast else self.exes:
            exe._fast = None
        self.subscription, self.records = None, []

    def _backend(self, backend, monkeypatch):
        def fail_if_asked():
            if (error := self.failing) is not None:
                self.failing = None
                raise error

        if backend == "inline":

            def run(args, launch):
                self.log.append("ran")
                fail_if_asked()
                return [args[1] * args[2] + args[0], args[3] + np.int8(1)]

            return toy(run, inline=True)

        def failing(original):
            return lambda *args: (self.log.append("ran"), fail_if_asked(), original(*args))[2]

        functions = jaxlib_api.for_native_code()
        functions["execute"] = failing(functions["execute"])
        monkeypatch.setattr(jaxlib_api, "for_native_code", lambda: functions)
        monkeypatch.setattr(jaxlib_api, "execute", failing(jaxlib_api.execute))
        return "cpu"

    def step(self, rng):
        if rng.random() < 0.05:
            self.toggle_observer()
        exe = rng.choice(self.exes)
        args = [self.argument(rng, spec) for spec in exe.inputs]
        if rng.random() < 0.1:
            args[rng.randrange(2)] = rng.choice([args[0], args[1], *exe.bound_arrays])
        args = args[: rng.choice([4] * 20 + [1])]
        options = rng.choice(
            [None, KEY, keyed(True, rows=[1]), ifrt.ExecuteOptions(3), *[KEY] * 5, {}]
        )
        errors = [
            RuntimeError("ECC"),
            MemoryError(),
            ifrt.UnavailableError("x"),
            KeyboardInterrupt(),
        ]
        self.failing = rng.choice(errors) if rng.random() < 0.15 else None
        way = rng.choice(["execute", "call", "for"])
        try:
            ambient = rng.choice([{}, {}, {"tenant": "a"}, {"profiling_key": "é"}])
            with ifrt.request("r") if rng.random() < 0.2 else ifrt.custom_options(ambient):
                if way == "call":
                    outputs = exe(*args, options=options)
                elif way == "for":
                    requests = [ifrt.Request(options, n + 1) for n in range(rng.randint(1, 2))]
                    outputs = exe.execute_for(requests, args).wait()
                else:
                    result = exe.execute(args, options)
                    self.log.append("returned")
                    outputs = result.wait()
            self.log.append([(o.dtype, np.asarray(o).tobytes()) for o in outputs])
        except (ifrt.Error, KeyboardInterrupt) as error:
            self.log.append((type(error), str(error)))
        self.log.append([arg.is_deleted() for arg in args if hasattr(arg, "is_deleted")])

    def argument(self, rng, spec):
        host = np.full(spec.shape, rng.randint(-9, 9), spec.dtype)
        good = [host, self.client.put(host), *([] if spec.shape else [host[()], host.item(), 3])]
        if rng.random() < 0.9:
            return rng.choice(good)
        (deleted := self.client.put(host)).delete()
        wide, flat = host.astype(np.int64), np.zeros(3, spec.dtype)
        odd = [deleted, wide, flat, self.client.put(flat), None, True, 1.5, 128, -129, 1e39, np.inf]
        return rng.choice(odd)

    def toggle_observer(self):
        def hook(number, options):
            self.log.append(("hook", options))
            if "rows" in options:
                raise ValueError("a hook's own fault")

        if self.subscription is None:
            self.subscription = self.client.observe(self.records.extend, on_request=hook)
        else:
            self.subscription.flush()
            self.subscription.close()
            self.log.append(("errors", self.subscription.errors))
            self.subscription = None

    def outcome(self):
        self.client.close()
        varying = (
            "id",
            "execution_id",
            "start_ns",
            "dispatch_ns",
            "queue_ns",
            "held_ns",
            "run_ns",
            "shared_ns",
        )
        records = sorted(self.records, key=lambda record: record.id)
        assert all(min(getattr(r, name) for name in varying) >= 0 for r in records)
        requests = {None: None}  # numbered in order of appearance
        return self.log, [
            attrs.evolve(
                r,
                request_id=requests.setdefault(r.request_id, len(requests)),
                devices=[device.partition(":")[2] for device in r.devices],  # less the toy's name
                **dict.fromkeys(varying, 0),
            )
            for r in records
        ]


@pytest.mark.filterwarnings("ignore:Some donated buffers", "ignore:invalid value")
@pytest.mark.parametrize("backend", ["xla", "inline"])
def test_it_does_what_the_python_code_does(backend, in_python, monkeypatch):
    outcomes, python_calls = [], []
    for is_fast in (True, False):
        with monkeypatch.context() as patch:
            scenario, rng = Scenario(backend, is_fast, patch), random.Random(11)
            for _ in range(2000):
                scenario.step(rng)
            outcomes.append(scenario.outcome())
        python_calls.append(in_python.pop("launch"))
    (log, records), (python_log, python_records) = outcomes
    assert log == python_log
    assert records == python_records
    assert python_calls[0] < python_calls[1] * 0.6
    seen = {entry[0] for entry in log if type(entry) is tuple}
    assert seen >= {ifrt.InvalidArgumentError, ifrt.ExecutionError, KeyboardInterrupt, "hook"}
    assert {record.error is None for record in records} == {True, False}


def test_a_result_in_a_cycle_is_collected(client):
    exe = client.compile(ifrt.Program.from_jax(abs, MATRIX))
    result = exe.execute([MATRIX])
    alive = weakref.ref(result.outputs[0])
    result.outputs.append(result)
    del result
    gc.collect()
    assert alive() is None
