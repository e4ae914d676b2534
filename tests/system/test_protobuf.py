"""The stored descriptors agree with the installed onnx and jaxlib."""

from google.protobuf.descriptor_pb2 import FileDescriptorProto

from tools import schemas


def fields_of(messages, outer=""):
    found = {}
    for message in messages:
        found |= {(outer, message.name, field.name): field for field in message.field}
        found |= fields_of(message.nested_type, message.name)
    return found


def test_each_stored_field_has_the_number_and_the_type_that_its_library_gives_it():
    for path, fresh in schemas.descriptors().items():
        stored = fields_of(FileDescriptorProto.FromString(path.read_bytes()).message_type)
        assert stored and stored == fields_of(fresh.message_type)
