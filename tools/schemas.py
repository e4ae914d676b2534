"""Writes the descriptors of the protocol buffers that ifrt-py reads: `python tools/schemas.py`.

Each descriptor has only the fields that are named here, with the numbers and types that the
installed onnx, jaxlib and tritonclient give them. protobuf carries all other fields through.
"""

import mmap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto

from ifrt_py.system import protobuf

ROOT = Path(__file__).parent.parent

ONNX_FIELDS = {
    "ModelProto": "ir_version graph opset_import metadata_props functions",
    "OperatorSetIdProto": "domain version",
    "StringStringEntryProto": "key value",
    "GraphProto": "name node initializer sparse_initializer input output value_info",
    "FunctionProto": "name domain node input output attribute_proto value_info",
    "NodeProto": "name domain op_type input output attribute doc_string metadata_props",
    "AttributeProto": "name ref_attr_name type f i s t g floats ints strings tensors graphs "
    "sparse_tensor sparse_tensors",
    "TensorProto": "name dims data_type raw_data float_data double_data int32_data int64_data "
    "uint64_data string_data data_location external_data",
    "SparseTensorProto": "values indices",
    "ValueInfoProto": "name type",
    "TypeProto": "tensor_type sequence_type map_type optional_type sparse_tensor_type opaque_type",
    "TypeProto.Tensor": "elem_type shape",
    "TypeProto.Sequence": "elem_type",
    "TypeProto.Map": "key_type value_type",
    "TypeProto.Optional": "elem_type",
    "TypeProto.SparseTensor": "",
    "TypeProto.Opaque": "",
    "TensorShapeProto": "dim",
    "TensorShapeProto.Dimension": "dim_value dim_param",
}
XLA_FIELDS = {
    "HloModuleProto": "name computations entry_computation_id schedule stack_frame_index",
    "HloComputationProto": "id root_id instructions",
    "HloInstructionProto": "name opcode shape id operand_ids custom_call_target backend_config "
    "custom_call_has_side_effect output_operand_aliasing custom_call_api_version",
    "HloScheduleProto": "sequences",
    "HloScheduleProto.SequencesEntry": "key value",
    "HloScheduleProto.InstructionSequence": "instruction_ids",
    "StackFrameIndexProto": "stack_frames",
    "StackFrameIndexProto.StackFrame": "parent_frame_id",
    "OutputOperandAliasing": "output_shape_index operand_index",
    "ShapeProto": "element_type tuple_shapes layout",
    "LayoutProto": "",
    "DebugOptions": "xla_gpu_cuda_data_dir xla_dump_to xla_gpu_per_fusion_autotune_cache_dir",
    "CompileOptionsProto": "env_option_overrides",
    "CompileOptionsProto.EnvOptionOverridesEntry": "key value",
    "OptionOverrideProto": "string_field",
}
INFERENCE_FIELDS = {
    "ServerLiveResponse": "live",
    "ServerReadyResponse": "ready",
    "ModelReadyResponse": "ready",
    "ServerMetadataResponse": "name version extensions",
    "ModelMetadataRequest": "name version",
    "ModelMetadataResponse": "name versions platform inputs outputs",
    "ModelMetadataResponse.TensorMetadata": "name datatype shape",
    "InferParameter": "bool_param int64_param string_param double_param uint64_param",
    "InferTensorContents": "bool_contents int_contents int64_contents uint_contents "
    "uint64_contents fp32_contents fp64_contents bytes_contents",
    "ModelInferRequest": "model_name model_version id parameters inputs outputs raw_input_contents",
    "ModelInferRequest.ParametersEntry": "key value",
    "ModelInferRequest.InferInputTensor": "name datatype shape parameters contents",
    "ModelInferRequest.InferInputTensor.ParametersEntry": "key value",
    "ModelInferRequest.InferRequestedOutputTensor": "name parameters",
    "ModelInferRequest.InferRequestedOutputTensor.ParametersEntry": "key value",
    "ModelInferResponse": "model_name model_version id parameters outputs raw_output_contents",
    "ModelInferResponse.ParametersEntry": "key value",
    "ModelInferResponse.InferOutputTensor": "name datatype shape",
    "ModelStatisticsResponse": "model_stats",
    "ModelStatistics": "name version last_inference inference_count execution_count "
    "inference_stats",
    "InferStatistics": "success fail queue compute_input compute_infer compute_output",
    "StatisticDuration": "count ns",
}
XLA_FILES = (
    "xla/service/hlo.proto",
    "xla/xla_data.proto",
    "xla/xla.proto",
    "xla/pjrt/proto/compile_options.proto",
)


def descriptors() -> dict[Path, FileDescriptorProto]:
    """What each descriptor file should hold."""
    import onnx
    from tritonclient.grpc import service_pb2

    inference = FileDescriptorProto.FromString(service_pb2.DESCRIPTOR.serialized_pb)
    own = FileDescriptorProto.FromString(onnx.ModelProto.DESCRIPTOR.file.serialized_pb)
    return {
        ROOT / "apps/ifrt_server/inference/schema.binpb": _trimmed([inference], INFERENCE_FIELDS),
        ROOT / "ifrt_py/frontends/onnx/schema.binpb": _trimmed([own], ONNX_FIELDS),
        ROOT / "backends/ifrt_xla/schema.binpb": _trimmed(list(_of_jaxlib()), XLA_FIELDS),
    }


def _of_jaxlib() -> Iterator[FileDescriptorProto]:
    """jaxlib has no .proto files, but its library holds each descriptor, followed by a zero."""
    import jaxlib

    library = max(Path(jaxlib.__file__).parent.glob("*.so"), key=lambda path: path.stat().st_size)
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as code:
        for name in XLA_FILES:
            start = code.find(FileDescriptorProto(name=name, package="xla").SerializeToString())
            data, size = code[start : start + 2**20], 0
            for field in protobuf.fields(data):
                if not data[size := size + len(field.whole)]:
                    break
            yield FileDescriptorProto.FromString(data[:size])


def _trimmed(files: list[FileDescriptorProto], wanted: Mapping[str, str]) -> FileDescriptorProto:
    """One file in proto2, whose parser keeps which fields were set and takes any bytes as text."""
    package = files[0].package
    messages = list(_messages([m for file in files for m in file.message_type], wanted, ""))
    used = {field.type_name for message in messages for field in message.field}
    enums = [e for file in files for e in file.enum_type if f".{package}.{e.name}" in used]
    return FileDescriptorProto(
        name=package, package=package, message_type=messages, enum_type=enums
    )


def _messages(
    messages: Iterable[DescriptorProto], wanted: Mapping[str, str], outer: str
) -> Iterator[DescriptorProto]:
    for message in messages:
        if (path := outer + message.name) not in wanted:
            continue
        kept = DescriptorProto(name=message.name)
        by_name = {field.name: field for field in message.field}
        for field in (by_name[name] for name in wanted[path].split()):
            facts = {"number": field.number, "label": field.label, "type": field.type}
            kept.field.add(name=field.name, type_name=field.type_name or None, **facts)
        kept.nested_type.extend(_messages(message.nested_type, wanted, f"{path}."))
        if path != "DebugOptions":  # it has dozens, and none is used here
            kept.enum_type.extend(message.enum_type)
        if message.options.map_entry:
            kept.options.map_entry = True
        yield kept


if __name__ == "__main__":
    for path, descriptor in descriptors().items():
        path.write_bytes(descriptor.SerializeToString())
