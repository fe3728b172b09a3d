"""Defines the protocol's messages and Triton's, with only the fields that we read or write.

The schema is a FileDescriptorProto in protobuf's text format, so no protoc is needed. It has a pool
of its own, because a client's generated code may put the same names in the default pool.
"""

from string import Template
from types import SimpleNamespace

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

SERVICE = "inference.GRPCInferenceService"

_NAME_AND_VERSION = """
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "version" number: 2 type: TYPE_STRING }
"""
# A map is a repeated entry, whose type each message must declare for itself.
_PARAMETERS_ENTRY = """
  nested_type { name: "ParametersEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "InferParameter" }
  }
"""
_SCHEMA = Template("""
name: "inference.proto" syntax: "proto3"

message_type { name: "ServerLiveRequest" }
message_type { name: "ServerLiveResponse" field { name: "live" number: 1 type: TYPE_BOOL } }
message_type { name: "ServerReadyRequest" }
message_type { name: "ServerReadyResponse" field { name: "ready" number: 1 type: TYPE_BOOL } }
message_type { name: "ModelReadyRequest" $name_and_version }
message_type { name: "ModelReadyResponse" field { name: "ready" number: 1 type: TYPE_BOOL } }
message_type { name: "ServerMetadataRequest" }
message_type { name: "ServerMetadataResponse" $name_and_version
  field { name: "extensions" number: 3 type: TYPE_STRING label: LABEL_REPEATED }
}
message_type { name: "ModelMetadataRequest" $name_and_version }
message_type { name: "ModelMetadataResponse"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "versions" number: 2 type: TYPE_STRING label: LABEL_REPEATED }
  field { name: "platform" number: 3 type: TYPE_STRING }
  field { name: "inputs" number: 4 type_name: "Tensor" label: LABEL_REPEATED }
  field { name: "outputs" number: 5 type_name: "Tensor" label: LABEL_REPEATED }
  field { name: "properties" number: 6 type_name: "PropertiesEntry" label: LABEL_REPEATED }
  nested_type { name: "PropertiesEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_STRING }
  }
}

message_type { name: "ModelInferRequest" $parameters_entry
  field { name: "model_name" number: 1 type: TYPE_STRING }
  field { name: "model_version" number: 2 type: TYPE_STRING }
  field { name: "id" number: 3 type: TYPE_STRING }
  field { name: "parameters" number: 4 type_name: "ParametersEntry" label: LABEL_REPEATED }
  field { name: "inputs" number: 5 type_name: "Tensor" label: LABEL_REPEATED }
  field { name: "outputs" number: 6 type_name: "RequestedOutput" label: LABEL_REPEATED }
  field { name: "raw_input_contents" number: 7 type: TYPE_BYTES label: LABEL_REPEATED }
}
message_type { name: "ModelInferResponse" $parameters_entry
  field { name: "model_name" number: 1 type: TYPE_STRING }
  field { name: "model_version" number: 2 type: TYPE_STRING }
  field { name: "id" number: 3 type: TYPE_STRING }
  field { name: "parameters" number: 4 type_name: "ParametersEntry" label: LABEL_REPEATED }
  field { name: "outputs" number: 5 type_name: "Tensor" label: LABEL_REPEATED }
}
message_type { name: "ModelStreamInferResponse"
  field { name: "error_message" number: 1 type: TYPE_STRING }
  field { name: "infer_response" number: 2 type_name: "ModelInferResponse" }
}
# The protocol's three kinds of tensor number their fields alike, so one message serves for all.
message_type { name: "Tensor" $parameters_entry
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "datatype" number: 2 type: TYPE_STRING }
  field { name: "shape" number: 3 type: TYPE_INT64 label: LABEL_REPEATED }
  field { name: "parameters" number: 4 type_name: "ParametersEntry" label: LABEL_REPEATED }
  field { name: "contents" number: 5 type_name: "Contents" }
}
message_type { name: "RequestedOutput" $parameters_entry
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "parameters" number: 2 type_name: "ParametersEntry" label: LABEL_REPEATED }
}
message_type { name: "InferParameter" oneof_decl { name: "choice" }
  field { name: "bool_param" number: 1 type: TYPE_BOOL oneof_index: 0 }
  field { name: "int64_param" number: 2 type: TYPE_INT64 oneof_index: 0 }
  field { name: "string_param" number: 3 type: TYPE_STRING oneof_index: 0 }
  field { name: "double_param" number: 4 type: TYPE_DOUBLE oneof_index: 0 }
  field { name: "uint64_param" number: 5 type: TYPE_UINT64 oneof_index: 0 }
}
message_type { name: "Contents"
  field { name: "bool_contents" number: 1 type: TYPE_BOOL label: LABEL_REPEATED }
  field { name: "int_contents" number: 2 type: TYPE_INT32 label: LABEL_REPEATED }
  field { name: "int64_contents" number: 3 type: TYPE_INT64 label: LABEL_REPEATED }
  field { name: "uint_contents" number: 4 type: TYPE_UINT32 label: LABEL_REPEATED }
  field { name: "uint64_contents" number: 5 type: TYPE_UINT64 label: LABEL_REPEATED }
  field { name: "fp32_contents" number: 6 type: TYPE_FLOAT label: LABEL_REPEATED }
  field { name: "fp64_contents" number: 7 type: TYPE_DOUBLE label: LABEL_REPEATED }
  field { name: "bytes_contents" number: 8 type: TYPE_BYTES label: LABEL_REPEATED }
}

message_type { name: "ModelConfigRequest" $name_and_version }
message_type { name: "ModelConfigResponse" field { name: "config" number: 1 type_name: "Config" } }
message_type { name: "Config"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "platform" number: 2 type: TYPE_STRING }
  field { name: "max_batch_size" number: 4 type: TYPE_INT32 }
  field { name: "input" number: 5 type_name: "ConfigInput" label: LABEL_REPEATED }
  field { name: "output" number: 6 type_name: "ConfigOutput" label: LABEL_REPEATED }
  field { name: "dynamic_batching" number: 11 type_name: "Empty" }
  field { name: "sequence_batching" number: 13 type_name: "SequenceBatching" }
  field { name: "parameters" number: 14 type_name: "ParametersEntry" label: LABEL_REPEATED }
  field { name: "backend" number: 17 type: TYPE_STRING }
  nested_type { name: "ParametersEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "ConfigParameter" }
  }
}
message_type { name: "ConfigInput"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "data_type" number: 2 type_name: "DataType" }
  field { name: "dims" number: 4 type: TYPE_INT64 label: LABEL_REPEATED }
  field { name: "optional" number: 8 type: TYPE_BOOL }
}
message_type { name: "ConfigOutput"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "data_type" number: 2 type_name: "DataType" }
  field { name: "dims" number: 3 type: TYPE_INT64 label: LABEL_REPEATED }
}
message_type { name: "SequenceBatching"
  field { name: "max_sequence_idle_microseconds" number: 1 type: TYPE_UINT64 }
}
message_type { name: "ConfigParameter" field { name: "string_value" number: 1 type: TYPE_STRING } }
message_type { name: "Empty" }
enum_type { name: "DataType"
  value { name: "TYPE_INVALID" number: 0 } value { name: "TYPE_BOOL" number: 1 }
  value { name: "TYPE_UINT8" number: 2 } value { name: "TYPE_UINT16" number: 3 }
  value { name: "TYPE_UINT32" number: 4 } value { name: "TYPE_UINT64" number: 5 }
  value { name: "TYPE_INT8" number: 6 } value { name: "TYPE_INT16" number: 7 }
  value { name: "TYPE_INT32" number: 8 } value { name: "TYPE_INT64" number: 9 }
  value { name: "TYPE_FP16" number: 10 } value { name: "TYPE_FP32" number: 11 }
  value { name: "TYPE_FP64" number: 12 } value { name: "TYPE_STRING" number: 13 }
  value { name: "TYPE_BF16" number: 14 }
}

message_type { name: "ModelStatisticsRequest" $name_and_version }
message_type { name: "ModelStatisticsResponse"
  field { name: "model_stats" number: 1 type_name: "Statistics" label: LABEL_REPEATED }
}
message_type { name: "Statistics" $name_and_version
  field { name: "last_inference" number: 3 type: TYPE_UINT64 }
  field { name: "inference_count" number: 4 type: TYPE_UINT64 }
  field { name: "execution_count" number: 5 type: TYPE_UINT64 }
  field { name: "inference_stats" number: 6 type_name: "Durations" }
  field { name: "batch_stats" number: 7 type_name: "Empty" label: LABEL_REPEATED }
}
message_type { name: "Durations"
  field { name: "success" number: 1 type_name: "Duration" }
  field { name: "fail" number: 2 type_name: "Duration" }
  field { name: "queue" number: 3 type_name: "Duration" }
  field { name: "compute_input" number: 4 type_name: "Duration" }
  field { name: "compute_infer" number: 5 type_name: "Duration" }
  field { name: "compute_output" number: 6 type_name: "Duration" }
  field { name: "cache_hit" number: 7 type_name: "Duration" }
  field { name: "cache_miss" number: 8 type_name: "Duration" }
}
message_type { name: "Duration"
  field { name: "count" number: 1 type: TYPE_UINT64 }
  field { name: "ns" number: 2 type: TYPE_UINT64 }
}

message_type { name: "RepositoryIndexRequest" field { name: "ready" number: 2 type: TYPE_BOOL } }
message_type { name: "RepositoryIndexResponse"
  field { name: "models" number: 1 type_name: "IndexEntry" label: LABEL_REPEATED }
}
message_type { name: "IndexEntry" $name_and_version
  field { name: "state" number: 3 type: TYPE_STRING }
  field { name: "reason" number: 4 type: TYPE_STRING }
}
""").substitute(name_and_version=_NAME_AND_VERSION, parameters_entry=_PARAMETERS_ENTRY)
# In grpc.health.v1 the status is an enum, which is sent as this is.
_HEALTH_SCHEMA = """
name: "health.proto" syntax: "proto3"
message_type { name: "HealthCheckRequest" field { name: "service" number: 1 type: TYPE_STRING } }
message_type { name: "HealthCheckResponse" field { name: "status" number: 1 type: TYPE_INT32 } }
"""


def _messages(schema: str) -> SimpleNamespace:
    file = text_format.Parse(schema, descriptor_pb2.FileDescriptorProto())
    return SimpleNamespace(**message_factory.GetMessages([file], descriptor_pool.DescriptorPool()))


MESSAGES, HEALTH = _messages(_SCHEMA), _messages(_HEALTH_SCHEMA)
