"""Backends that compute rightly, and break the runtime's contract in one way each."""

import collections
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np

import ifrt_py as ifrt
from ifrt_py import backend
from ifrt_reference import ReferenceBackend

MEBIBYTE = 1 << 20


class Tampered(ReferenceBackend):
    """The reference backend, with `execute` standing between the runtime and its executables."""

    name = "tampered"

    def compile(self, program, options):
        return TamperedExecutable(self, super().compile(program, options))

    def execute(self, inner, args, launch):
        return inner.run(args, launch)


class TamperedExecutable(backend.Executable):
    def __init__(self, owner, inner):
        super().__init__(inner.program)
        self.owner, self.inner = owner, inner

    def run(self, args, launch):
        return self.owner.execute(self.inner, args, launch)


class Later:
    """The array of a backend with its own asynchrony."""

    def __init__(self, spec, future, index):
        self.shape, self.dtype, self.future, self.index = spec.shape, spec.dtype, future, index

    def __array__(self, dtype=None, copy=None):
        return np.array(self.future.result()[self.index])

    def is_ready(self):
        return self.future.done()

    def block_until_ready(self):
        self.future.result()
        return self

    def is_deleted(self):
        return False


class OwnStreams(Tampered):
    """Keeps each stream in order with a queue of its own."""

    def __init__(self):
        self.queues = {}

    def compile(self, program, options):
        executable = super().compile(program, options)
        executable.asynchronous = True
        return executable

    def queue_for(self, launch):
        return launch.options.execution_stream_id

    def execute(self, inner, args, launch):
        queue = self.queues.setdefault(self.queue_for(launch), ThreadPoolExecutor(1))
        future = queue.submit(lambda: inner.run([np.asarray(arg) for arg in args], launch))
        return [Later(spec, future, index) for index, spec in enumerate(inner.program.outputs)]


class IgnoresStreamOrder(OwnStreams):
    def queue_for(self, launch):
        return launch.id


class LetsAnOptionJumpTheQueue(OwnStreams):
    def queue_for(self, launch):
        return launch.custom_options.get("priority")


class DropsOptions(Tampered):
    def execute(self, inner, args, launch):
        return inner.run(args, attrs.evolve(launch, custom_options=ifrt.CustomOptions()))


class LeaksTheLastCallsOptions(Tampered):
    last = ifrt.CustomOptions()

    def execute(self, inner, args, launch):
        self.last = self.last | launch.custom_options
        return inner.run(args, attrs.evolve(launch, custom_options=self.last))


class TurnsOptionsIntoText(Tampered):
    def execute(self, inner, args, launch):
        as_text = {key: str(value) for key, value in launch.custom_options.items()}
        launch.custom_options = ifrt.CustomOptions(as_text)
        return inner.run(args, launch)


class BillsOpsToTheFirstCall(Tampered):
    first = None

    def execute(self, inner, args, launch):
        self.first = self.first or launch
        return inner.run(args, self.first)


class LetsAnOptionChangeAResult(Tampered):
    def execute(self, inner, args, launch):
        if "precision" in launch.custom_options:
            args = [arg.astype(np.float16).astype(arg.dtype) for arg in args]
        return inner.run(args, launch)


class RefusesUnknownOptions(Tampered):
    def execute(self, inner, args, launch):
        if launch.custom_options.keys() - {ifrt.PROFILING_KEY}:
            raise KeyError("unknown option")
        return inner.run(args, launch)


class CompilesForEachSetOfOptions(Tampered):
    def execute(self, inner, args, launch):
        if launch.custom_options:
            inner = self.compile(inner.program, ifrt.CompileOptions()).inner
        return inner.run(args, launch)


class HasAPerCallOptionThatChangesResults(Tampered):
    options = (backend.Option("fast", bool, default=False, per_call=True, help="Rounds."),)

    def execute(self, inner, args, launch):
        return [np.round(x) if launch.option("fast") else x for x in inner.run(args, launch)]


class WritesToAnInput(Tampered):
    def to_device(self, host, device):
        return np.array(host)

    def execute(self, inner, args, launch):
        outputs = inner.run(args, launch)
        args[0][...] = outputs[0]
        return outputs


class KeepsTheHostBuffer(Tampered):
    def to_device(self, host, device):
        return host


class IgnoresStrides(Tampered):
    def to_device(self, host, device):
        return host.ravel(order="K").reshape(host.shape).copy()


class ReusesItsOutputBuffer(Tampered):
    buffer = None

    def execute(self, inner, args, launch):
        (result,) = inner.run(args, launch)
        self.buffer = result if self.buffer is None else self.buffer
        self.buffer[...] = result
        return [self.buffer]


class SharesScratchBetweenThreads(Tampered):
    def __init__(self):
        self.two_inside = threading.Barrier(2)

    def execute(self, inner, args, launch):
        self.scratch = args
        with contextlib.suppress(threading.BrokenBarrierError):
            self.two_inside.wait(timeout=2)
        return inner.run(self.scratch, launch)


class LoadsAnotherProgram(Tampered):
    def compile(self, program, options):
        executable = super().compile(program, options)
        executable.serialize = lambda: program.text.replace("multiply", "add").encode()
        return executable

    def deserialize(self, native, program, options):
        return self.compile(ifrt.Program.from_stablehlo(native), options)


class AcceptsAnyOp(Tampered):
    kernels = {"@no_such_kernel": lambda op, x: x}  # noqa: RUF012


class SaysItIsDoneWhenItHasStarted(OwnStreams):
    """Its arrays are the device's memory, and nothing waits for the device to fill them."""

    def execute(self, inner, args, launch):
        return [Unfenced(later) for later in super().execute(inner, args, launch)]


class Unfenced:
    def __init__(self, later):
        self.shape, self.dtype, self.later = later.shape, later.dtype, later

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.later) if self.later.is_ready() else np.zeros(self.shape, self.dtype)

    def is_ready(self):
        return True

    def block_until_ready(self):
        return self

    def is_deleted(self):
        return False


class StartsBeforeAnotherStreamHasWritten(OwnStreams):
    def owns(self, value):
        return isinstance(value, Later) or super().owns(value)

    def place(self, array, where):
        return array

    def compile(self, program, options):
        executable = super().compile(program, options)
        # Without the base class's wait for pending inputs.
        executable.launch = lambda args, launch: self.start(executable.inner, args, launch)
        return executable

    def start(self, inner, args, launch):
        def read(arg):
            return np.asarray(arg) if arg.is_ready() else np.zeros(arg.shape, arg.dtype)

        outputs = self.execute(
            inner, [read(arg) if isinstance(arg, Later) else arg for arg in args], launch
        )
        launch.completion = outputs[0]
        return outputs


class SendsOnlyWholePieces(Tampered):
    def to_device(self, host, device):
        buffer = np.array(host, order="C")
        if buffer.nbytes > MEBIBYTE:
            buffer.reshape(-1).view(np.uint8)[buffer.nbytes // MEBIBYTE * MEBIBYTE :] = 0
        return buffer


class CountsBytesIn24Bits(Tampered):
    def to_host(self, buffer):
        host = np.array(buffer, order="C")
        host.reshape(-1).view(np.uint8)[host.nbytes % 2**24 :] = 0
        return host


class BorrowsLargeHostBuffers(Tampered):
    def to_device(self, host, device):
        return host if host.nbytes >= MEBIBYTE else np.array(host)


class CachesUploadsByAddress(Tampered):
    def __init__(self):
        self.uploads = {}

    def to_device(self, host, device):
        if host.nbytes < MEBIBYTE:
            return np.array(host)
        return self.uploads.setdefault((host.ctypes.data, host.shape), np.array(host))


class ReadsBackThroughOneStagingBuffer(Tampered):
    def __init__(self):
        self.staging = {}

    def to_host(self, buffer):
        host = self.staging.setdefault((buffer.shape, buffer.dtype), np.empty_like(buffer))
        host[...] = buffer
        return host.view()


class HasARingOf256Outputs(Tampered):
    def __init__(self):
        self.ring = collections.deque()

    def execute(self, inner, args, launch):
        (result,) = inner.run(args, launch)
        if len(self.ring) == 256 and (oldest := self.ring.popleft()).shape == result.shape:
            oldest[...] = result
        self.ring.append(result)
        return [result]


class WorksInPlaceOnLargeInputs(WritesToAnInput):
    def execute(self, inner, args, launch):
        is_large = args[0].nbytes >= MEBIBYTE
        return super().execute(inner, args, launch) if is_large else inner.run(args, launch)


class FreesAnOutputWithItsDonatedInput(Tampered):
    """The output lives in the donated buffer, which also goes back to the pool."""

    def __init__(self):
        self.pool = []

    def to_device(self, host, device):
        buffer = self.pool.pop() if self.pool else np.empty_like(host)
        buffer[...] = host
        return buffer

    def execute(self, inner, args, launch):
        outputs = inner.run(args, launch)
        if inner.program.donated_inputs:
            self.pool.append(outputs[0].view())
        return outputs


class KeepsTheFirstWeights(Tampered):
    def compile(self, program, options):
        executable = super().compile(program, options)
        executable.inner.weights = []

        def bind(arrays, pack):
            executable.inner.weights = executable.inner.weights or list(map(np.array, arrays))

        executable.bind = bind
        return executable

    def execute(self, inner, args, launch):
        return inner.run([*inner.weights, *args[len(inner.weights) :]], launch)


class LosesWritesToADonatedCache(Tampered):
    """It keeps a copy of each donated input from the first call, and goes on reading that."""

    def execute(self, inner, args, launch):
        kept = vars(inner).setdefault("kept", {i: args[i] for i in inner.program.donated_inputs})
        return inner.run([kept.get(i, arg) for i, arg in enumerate(args)], launch)


class CachesCodeByNameAndTypes(Tampered):
    def __init__(self):
        self.code = {}

    def compile(self, program, options):
        executable = super().compile(program, options)
        executable.inner = self.code.setdefault((program.name, program.inputs), executable.inner)
        return executable


class HasRoomFor64Options(Tampered):
    def execute(self, inner, args, launch):
        kept = ifrt.CustomOptions(dict(list(launch.custom_options.items())[:64]))
        return inner.run(args, attrs.evolve(launch, custom_options=kept))


class CutsKeysAt128Bytes(Tampered):
    def execute(self, inner, args, launch):
        cut = {key[:128]: value for key, value in launch.custom_options.items()}
        return inner.run(args, attrs.evolve(launch, custom_options=ifrt.CustomOptions(cut)))


class PassesOptionsAsFloats(Tampered):
    def execute(self, inner, args, launch):
        rounded = {
            key: int(np.float32(value)) if type(value) is int and abs(value) < 2**62 else value
            for key, value in launch.custom_options.items()
        }
        return inner.run(args, attrs.evolve(launch, custom_options=ifrt.CustomOptions(rounded)))


class LosesOptionsOffTheDefaultStream(DropsOptions):
    def execute(self, inner, args, launch):
        if launch.options.execution_stream_id:
            return super().execute(inner, args, launch)
        return inner.run(args, launch)


CAUGHT_BY = {
    DropsOptions: "delivery.kernels_read_their_own_calls_options",
    LeaksTheLastCallsOptions: "delivery.kernels_read_their_own_calls_options",
    TurnsOptionsIntoText: "delivery.each_record_has_its_own_calls_options",
    BillsOpsToTheFirstCall: "delivery.traced_ops_belong_to_the_execution_that_ran_them",
    LetsAnOptionChangeAResult: "invariance.options_change_no_output",
    RefusesUnknownOptions: "invariance.options_change_no_output",
    CompilesForEachSetOfOptions: "invariance.options_cause_no_compile",
    LetsAnOptionJumpTheQueue: "invariance.options_change_no_order",
    HasAPerCallOptionThatChangesResults: "options.a_per_call_option_changes_no_output",
    IgnoresStreamOrder: "streams.the_default_stream_runs_in_order",
    WritesToAnInput: "donation.other_inputs_keep_their_values",
    KeepsTheHostBuffer: "lifetime.put_copies_the_host_buffer",
    IgnoresStrides: "lifetime.put_keeps_values_whatever_their_layout",
    ReusesItsOutputBuffer: "lifetime.an_output_outlives_later_calls",
    SharesScratchBetweenThreads: "threads.overlapping_calls_get_their_own_outputs",
    LoadsAnotherProgram: "saving.a_loaded_executable_behaves_like_the_original",
    AcceptsAnyOp: "errors.an_unknown_op_is_refused_when_compiling",
    SaysItIsDoneWhenItHasStarted: "lifetime.execute_is_done_with_host_buffers_when_it_returns",
    StartsBeforeAnotherStreamHasWritten: "streams.a_call_waits_for_an_input_from_another_stream",
    SendsOnlyWholePieces: "lifetime.an_array_of_any_size_comes_back_whole",
    CountsBytesIn24Bits: "lifetime.an_array_of_any_size_comes_back_whole",
    BorrowsLargeHostBuffers: "lifetime.put_copies_the_host_buffer",
    CachesUploadsByAddress: "lifetime.a_refilled_host_buffer_is_read_again",
    ReadsBackThroughOneStagingBuffer: "lifetime.values_on_the_host_outlive_later_reads",
    HasARingOf256Outputs: "lifetime.an_output_outlives_later_calls",
    WorksInPlaceOnLargeInputs: "donation.other_inputs_keep_their_values",
    FreesAnOutputWithItsDonatedInput: "lifetime.new_arrays_leave_an_output_alone",
    KeepsTheFirstWeights: "donation.each_binding_keeps_its_own_weights",
    LosesWritesToADonatedCache: "models.decoder_step/float32",
    CachesCodeByNameAndTypes: "lifetime.programs_that_look_alike_keep_their_own_code",
    HasRoomFor64Options: "delivery.kernels_find_their_option_among_many",
    CutsKeysAt128Bytes: "delivery.kernels_find_their_option_among_many",
    PassesOptionsAsFloats: "delivery.kernels_read_their_own_calls_options",
    LosesOptionsOffTheDefaultStream: "delivery.kernels_read_their_own_calls_options",
}
"""Each broken backend, and the test that has to fail on it."""
