"""The subset of profile.proto that is written. It is built at run time, so no code is generated."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Field number and type, with [] for a repeated field. A string is an int64 index into string_table.
# Messages and packed integers have the wire format of bytes, which a field has if it is set from serialized parts.
_MESSAGES = {
    "ValueType": {"type": (1, "int64"), "unit": (2, "int64")},
    "Label": {"key": (1, "int64"), "str": (2, "int64")},
    "Sample": {"location_id": (1, "bytes"), "value": (2, "int64[]"), "label": (3, "Label[]")},
    "Mapping": {
        "id": (1, "uint64"),
        "memory_limit": (3, "uint64"),
        "filename": (5, "int64"),
        "build_id": (6, "int64"),
        "has_functions": (7, "bool"),
        "has_filenames": (8, "bool"),
        "has_line_numbers": (9, "bool"),
    },
    "Line": {"function_id": (1, "uint64"), "line": (2, "int64")},
    "Location": {
        "id": (1, "uint64"),
        "mapping_id": (2, "uint64"),
        "address": (3, "uint64"),
        "line": (4, "Line[]"),
    },
    "Function": {
        "id": (1, "uint64"),
        "name": (2, "int64"),
        "system_name": (3, "int64"),
        "filename": (4, "int64"),
    },
    "Profile": {
        "sample_type": (1, "ValueType[]"),
        "sample": (2, "bytes[]"),
        "mapping": (3, "Mapping[]"),
        "location": (4, "bytes[]"),
        "function": (5, "Function[]"),
        "string_table": (6, "string[]"),
        "time_nanos": (9, "int64"),
        "duration_nanos": (10, "int64"),
        "comment": (13, "int64[]"),
        "default_sample_type": (14, "int64"),
    },
}


@cache
def _build_pool() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="pprof", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declared_type) in fields.items():
            field, element_type = (
                message.field.add(name=name, number=number),
                declared_type.removesuffix("[]"),
            )
            field.label = field.LABEL_OPTIONAL if element_type == declared_type else field.LABEL_REPEATED
            if element_type in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{element_type}"
            else:
                field.type = field.Type.Value(f"TYPE_{element_type.upper()}")
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


@cache
def get_message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_build_pool().FindMessageTypeByName(name))


def serialize_message(name: str, /, **fields: object) -> bytes:
    serialized: bytes = get_message_class(name)(**fields).SerializeToString()
    return serialized
