"""The protocol's messages and Triton's, with only the fields that we read or write.

They are in a pool of their own. Clients' generated code puts the same names in protobuf's default
pool, which refuses a second definition.
"""

from types import SimpleNamespace

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto

_NAMED = {"name": (1, "string"), "version": (2, "string")}
_PARAMETERS = "map InferParameter"

# For each field, its number and its type, which may follow "repeated", "oneof" or "map".
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "ServerLiveRequest": {},
    "ServerLiveResponse": {"live": (1, "bool")},
    "ServerReadyRequest": {},
    "ServerReadyResponse": {"ready": (1, "bool")},
    "ModelReadyRequest": _NAMED,
    "ModelReadyResponse": {"ready": (1, "bool")},
    "ServerMetadataRequest": {},
    "ServerMetadataResponse": _NAMED | {"extensions": (3, "repeated string")},
    "ModelMetadataRequest": _NAMED,
    "ModelMetadataResponse": {
        "name": (1, "string"),
        "versions": (2, "repeated string"),
        "platform": (3, "string"),
        "inputs": (4, "repeated Tensor"),
        "outputs": (5, "repeated Tensor"),
        "properties": (6, "map string"),
    },
    "ModelInferRequest": {
        "model_name": (1, "string"),
        "model_version": (2, "string"),
        "id": (3, "string"),
        "parameters": (4, _PARAMETERS),
        "inputs": (5, "repeated Tensor"),
        "outputs": (6, "repeated RequestedOutput"),
        "raw_input_contents": (7, "repeated bytes"),
    },
    "ModelInferResponse": {
        "model_name": (1, "string"),
        "model_version": (2, "string"),
        "id": (3, "string"),
        "parameters": (4, _PARAMETERS),
        "outputs": (5, "repeated Tensor"),
    },
    # The protocol's three kinds of tensor number their fields alike.
    "Tensor": {
        "name": (1, "string"),
        "datatype": (2, "string"),
        "shape": (3, "repeated int64"),
        "parameters": (4, _PARAMETERS),
        "contents": (5, "Contents"),
    },
    "RequestedOutput": {"name": (1, "string"), "parameters": (2, _PARAMETERS)},
    "InferParameter": {
        "bool_param": (1, "oneof bool"),
        "int64_param": (2, "oneof int64"),
        "string_param": (3, "oneof string"),
        "double_param": (4, "oneof double"),
        "uint64_param": (5, "oneof uint64"),
    },
    "Contents": {
        "bool_contents": (1, "repeated bool"),
        "int_contents": (2, "repeated int32"),
        "int64_contents": (3, "repeated int64"),
        "uint_contents": (4, "repeated uint32"),
        "uint64_contents": (5, "repeated uint64"),
        "fp32_contents": (6, "repeated float"),
        "fp64_contents": (7, "repeated double"),
        "bytes_contents": (8, "repeated bytes"),
    },
    "ModelStreamInferResponse": {
        "error_message": (1, "string"),
        "infer_response": (2, "ModelInferResponse"),
    },
    "ModelConfigRequest": _NAMED,
    "ModelConfigResponse": {"config": (1, "Config")},
    "Config": {
        "name": (1, "string"),
        "platform": (2, "string"),
        "max_batch_size": (4, "int32"),
        "input": (5, "repeated ConfigInput"),
        "output": (6, "repeated ConfigOutput"),
        "instance_group": (7, "repeated InstanceGroup"),
        "dynamic_batching": (11, "DynamicBatching"),
        "sequence_batching": (13, "SequenceBatching"),
        "parameters": (14, "map ConfigParameter"),
        "backend": (17, "string"),
    },
    "ConfigInput": {
        "name": (1, "string"),
        "data_type": (2, "DataType"),
        "dims": (4, "repeated int64"),
        "reshape": (5, "Reshape"),
        "optional": (8, "bool"),
    },
    "ConfigOutput": {
        "name": (1, "string"),
        "data_type": (2, "DataType"),
        "dims": (3, "repeated int64"),
        "reshape": (5, "Reshape"),
    },
    "Reshape": {"shape": (1, "repeated int64")},
    "InstanceGroup": {"name": (1, "string"), "count": (2, "int32"), "kind": (4, "InstanceKind")},
    "DynamicBatching": {"max_queue_delay_microseconds": (2, "uint64")},
    "SequenceBatching": {
        "max_sequence_idle_microseconds": (1, "uint64"),
        "oldest": (4, "OldestFirst"),
    },
    "OldestFirst": {"max_candidate_sequences": (1, "int32")},
    "ConfigParameter": {"string_value": (1, "string")},
    "ModelStatisticsRequest": _NAMED,
    "ModelStatisticsResponse": {"model_stats": (1, "repeated Statistics")},
    "Statistics": _NAMED
    | {
        "last_inference": (3, "uint64"),
        "inference_count": (4, "uint64"),
        "execution_count": (5, "uint64"),
        "inference_stats": (6, "Durations"),
        "batch_stats": (7, "repeated BatchDurations"),
    },
    "Durations": {
        "success": (1, "Duration"),
        "fail": (2, "Duration"),
        "queue": (3, "Duration"),
        "compute_input": (4, "Duration"),
        "compute_infer": (5, "Duration"),
        "compute_output": (6, "Duration"),
        "cache_hit": (7, "Duration"),
        "cache_miss": (8, "Duration"),
    },
    "BatchDurations": {
        "batch_size": (1, "uint64"),
        "compute_input": (2, "Duration"),
        "compute_infer": (3, "Duration"),
        "compute_output": (4, "Duration"),
    },
    "Duration": {"count": (1, "uint64"), "ns": (2, "uint64")},
    "RepositoryIndexRequest": {"ready": (2, "bool")},
    "RepositoryIndexResponse": {"models": (1, "repeated IndexEntry")},
    "IndexEntry": _NAMED | {"state": (3, "string"), "reason": (4, "string")},
}
# Each enumeration's prefix, and its values from 0 up.
_ENUMS = {
    "DataType": (
        "TYPE",
        "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16",
    ),
    "InstanceKind": ("KIND", "AUTO GPU CPU MODEL"),
}


def _add_field(message: descriptor_pb2.DescriptorProto, name: str, number: int, kind: str) -> None:
    modifier, _, kind = kind.rpartition(" ")
    label = _Field.LABEL_REPEATED if modifier in ("repeated", "map") else _Field.LABEL_OPTIONAL
    field = message.field.add(name=name, number=number, label=label)
    if modifier == "map":
        entry = message.nested_type.add(name=f"{name.title()}Entry", options={"map_entry": True})
        _add_field(entry, "key", 1, "string")
        _add_field(entry, "value", 2, kind)
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".{message.name}.{entry.name}"
    elif kind.islower():
        field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    else:
        field.type = _Field.TYPE_ENUM if kind in _ENUMS else _Field.TYPE_MESSAGE
        field.type_name = f".{kind}"
    if modifier == "oneof":
        field.oneof_index = 0
        if not message.oneof_decl:
            message.oneof_decl.add(name="choice")


def _classes() -> SimpleNamespace:
    file = descriptor_pb2.FileDescriptorProto(name="inference.proto", syntax="proto3")
    for name, (prefix, values) in _ENUMS.items():
        enum = file.enum_type.add(name=name)
        for number, value in enumerate(values.split()):
            enum.value.add(name=f"{prefix}_{value}", number=number)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, (number, kind) in fields.items():
            _add_field(message, field, number, kind)
    return SimpleNamespace(**message_factory.GetMessages([file], descriptor_pool.DescriptorPool()))


MESSAGES = _classes()
