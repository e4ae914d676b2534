"""Each reader of outside data: valid inputs to damage, and what must work if it accepts one."""

import contextlib
import gzip
import io
import json
import os
import pickle
import socket
import weakref
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import ifrt_profiling
import ifrt_py as ifrt
import onnx_models
import remote_workers
from ifrt_cli import array_files
from ifrt_profiling import report
from ifrt_py.backend.registry import option_sources
from ifrt_py.runtime import archive
from ifrt_remote import frames, messages, tensors
from ifrt_server import errors
from ifrt_server.inference import grpc_messages, http_messages, parameters
from ifrt_server.inference.tensors import Port

TESTS = Path(__file__).parent.parent
X = np.ones((2, 3), np.float32)
LAST = 987_654_321


def model(x):
    return jax.lax.fori_loop(0, 3, lambda _, y: jnp.tanh(y) + x.sum(), x)


def fixture(name):
    return next(TESTS.glob(f"**/fixtures/{name}")).read_bytes()


def saved(path):
    """The header, sealed with a right checksum, or no damage would get past that."""

    def read(header):
        prefix = (archive.VERSION, archive._checksum(archive.VERSION, len(header), header, program))
        sealed = archive._PREFIX.pack(archive.MAGIC, *prefix, len(header))
        path.write_bytes(sealed + header + program)
        loaded = ifrt.Program.load(path)
        loaded.save(path)
        assert ifrt.Program.load(path) == loaded

    size = archive._PREFIX.size
    data = fixture("program-v1.ifrt")
    end = size + archive._PREFIX.unpack(data[:size])[-1]
    program = data[end:]
    return [data[size:end]], read


def _profile(path, *names):
    def read(data):
        path.write_bytes(data)
        loaded = ifrt_profiling.load(path)
        report.overview_text(loaded).encode()
        report.write_html(loaded, path)
        ifrt_profiling.write_csv(loaded.records(), path)
        loaded.save(path)
        assert len(ifrt_profiling.load(path).records()) == len(loaded.records())

    *older, new = map(fixture, names)
    return [*older, new] * 4 + [gzip.compress(new, mtime=0), new.decode().encode("utf-16")], read


def ledger(path):
    versions = "v1", "v2", "v3", "v3-writers", "v3-causes", "v3-wire"
    return _profile(path, *(f"ledger-{version}.jsonl" for version in versions))


def trace(path):
    return _profile(
        path, "trace-v1.json", "trace-v2.json", "trace-v3.json", "trace-v3-writers.json"
    )


def option_file(path):
    def read(data):
        path.write_bytes(data)
        ifrt.load_options(path)

    return [b"[cpu]\nfast_math = true\ndevice_count = 2\n\n[reference]\n# none\n"], read


def option_variable(path):
    def read(data):
        ifrt.set_options(option_sources.from_variable(os.fsdecode(data.replace(b"\0", b""))))

    return [b"cpu.fast_math=true, cpu.device_count=2 cpu.log_launches=0"], read


def custom_options(path):
    def read(data):
        try:
            given = json.loads(data)
        except (ValueError, RecursionError):
            return
        options = ifrt.ExecuteOptions(custom_options=given)
        assert repr(pickle.loads(pickle.dumps(options))) == repr(options)
        assert len(options.custom_options or ()) == len(given or ())

    ifrt.get_client("reference").close()  # a first client turns the native constructor on
    plain = b'{"profiling_key": "007", "n": 7, "on": true, "rate": 0.5}'
    return [plain, b'{"ids": [1, 2], "name": "\\u8acb"}'], read


def _use(program):
    assert ifrt.Program.from_stablehlo(program.bytecode).inputs == program.inputs
    assert program.device_count >= 1 and repr(program) and program.text


def program_text(path):
    plain = ifrt.Program.from_jax(model, X, donate_argnums=0).text
    generic = ifrt.Program.from_jax(jnp.linalg.cholesky, X[:, :2]).module().operation
    seeds = [plain.encode(), generic.get_asm(print_generic_op_form=True).encode()]
    return seeds, lambda data: _use(ifrt.Program.from_stablehlo(data))


def program_bytecode(path):
    """MLIR's own reader crashes on some of these, so this one runs only when it is named."""
    exported = jax.export.export(jax.jit(model))(X)
    seeds = [ifrt.Program.from_jax(model, X).bytecode, exported.mlir_module_serialized]
    return seeds, lambda data: _use(ifrt.Program.from_stablehlo(data))


def onnx_model(path):
    def read(data):
        path.write_bytes(data)
        program = ifrt.Program.from_onnx(path)
        program.save(path)
        assert ifrt.Program.load(path) == program and repr(program) and program.text
        client.compile(program)

    client = ifrt.get_client("onnxruntime")
    models = map(onnx_models.model, (onnx_models.SHARES, onnx_models.COUNT))
    return [each.SerializeToString() for each in models], read


def arrays(path):
    def read(data):
        path.write_bytes(data)
        array_files.as_inputs(program, array_files.read([path]))

    program, files = ifrt.Program.from_jax(model, X), [io.BytesIO() for _ in range(3)]
    for write, file in zip([np.save, np.savez, np.savez_compressed], files, strict=True):
        write(file, X)
    return [file.getvalue() for file in files], read


def _take(query):
    parameters.read(query.parameters, "cpu")
    for tensor in query.inputs:
        dtype = np.dtype({"BYTES": "T", "INT8": "i1"}.get(tensor.datatype, "f2"))
        assert list(Port("x", dtype, None).read(tensor).shape) == tensor.shape


def http_request(path):
    def read(data):
        """The length of the JSON is on a line before it."""
        length, _, body = data.partition(b"\n")
        _take(http_messages.decode(body, length.decode("latin-1") or None).query)

    plain = b"""{"id": "k", "parameters": {"priority": 1, "tenant": "acme"}, "inputs": [
        {"name": "x", "datatype": "FP16", "shape": [2, 1], "data": [[0.5], [2]]},
        {"name": "y", "datatype": "BYTES", "shape": [1], "data": ["text"]},
        {"name": "z", "datatype": "INT8", "shape": [], "data": [7]}], "outputs": [{"name": "w"}]}"""
    head = b"""{"inputs": [{"name": "x", "datatype": "BYTES", "shape": [1],
        "parameters": {"binary_data_size": 6}}]}"""
    return [b"\n" + plain, b"%d\n%s\2\0\0\0hi" % (len(head), head)], read


def grpc_request(path):
    make, given = grpc_messages.messages().ModelInferRequest, {"timeout": {"int64_param": 5}}
    text = {"name": "x", "datatype": "BYTES", "shape": [1]}
    typed = {"name": "y", "datatype": "INT8", "shape": [2], "contents": {"int_contents": [1, 2]}}
    seeds = [
        make(id="k", parameters=given, inputs=[text], raw_input_contents=[b"\2\0\0\0hi"]),
        make(inputs=[typed], outputs=[{"name": "w", "parameters": given}]),
    ]

    def read(data):
        _take(grpc_messages.query_of(grpc_messages.parse("ModelInferRequest", data)))

    return [each.SerializeToString() for each in seeds], read


def worker_messages(path):
    """A whole conversation, in which a session must meet only errors that it expects."""
    row, script = tensors.to_wire(X), remote_workers.Peer(socket.socket(socket.AF_UNIX), False)
    objects = np.fromiter([[X, None], {"a": 1.0}, np.array(["text"])], object)
    said = [
        messages.Open(1, "add"),
        messages.Put(2, row),
        messages.Put(3, tensors.to_wire(objects)),
        messages.Execute(4, *script.call(1, [2, row], [5])),
        messages.Execute(6, *script.call(1, [5, 5], [7])),
        messages.Cancel(6),
        messages.Bind(8, 1, [2], 1),
        messages.Fetch(9, 3),
        messages.Fork(10),
        messages.Collect(11, 1),
        messages.Measure(12, "memory_stats"),
        messages.Ended(1, {"k": (1, 2)}, 0, 5, "failed", "no", "add", True, False, None, (0, 3)),
        messages.Release([2, 5]),
    ]
    script.close()
    running, bugs = contextlib.ExitStack(), []
    server = remote_workers.inner_server(add=onnx_models.program(onnx_models.ADD))
    connect = running.enter_context(server)

    def read(data):
        """Messages are on lines of their own, so that damage does not only break their lengths."""
        peer, session = connect()
        with contextlib.closing(peer), mock.patch.object(errors, "message_for_caller", bugs.append):
            with contextlib.suppress(ConnectionError):
                for line in data.split(b"\n--\n"):
                    peer.socket.sendall(len(line).to_bytes(4, "little") + line)
                peer.socket.sendall(frames.encode(messages.Collect(LAST, 0)))
            answers = []
            with contextlib.suppress(EOFError, ConnectionError):
                while not answers or answers[-1].id not in (0, LAST):
                    answers.append(peer.read())
        session.join()
        assert not bugs, bugs
        if not answers or answers[-1].id == 0:
            raise ifrt.DataLossError("the server hung up")

    weakref.finalize(read, running.close)
    return [b"\n--\n".join(bytes(frames.encode(each)[4:]) for each in said)], read


def server_messages(path):
    def read(data):
        answer = frames.decode(memoryview(data), messages.Answer)
        for output in getattr(answer, "outputs", ()):
            assert isinstance(output, dict) or tensors.from_wire(output).shape == output.shape

    outputs = [tensors.to_wire(X), tensors.to_wire(np.array(["a"], "T")), {"shape": (9, 9)}]
    said = [
        messages.Done(1, outputs, messages.Timed(1, 2, {"n": 1}, False), 0, 3),
        messages.Collected(2, {1: [("a", "b", "cpu:0", 1, 2, 2, "", "")]}, {2: "why"}, 0),
    ]
    return [bytes(frames.encode(each)[4:]) for each in said], read


READERS = {
    reader.__name__: reader
    for reader in (
        *(saved, ledger, trace, option_file, option_variable, custom_options),
        *(program_text, program_bytecode, onnx_model, arrays, http_request, grpc_request),
        *(worker_messages, server_messages),
    )
}
OURS = [name for name in READERS if name != "program_bytecode"]
