// The part of OpenVINO's C API that we call, as of 2025.4.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "support/error.h"
#include "support/library.h"
#include "support/tensor.h"

namespace asyncnnfw::openvino {

struct Core;
struct Network;  // ov_model_t
struct NodeOutput;
struct Compiled;
struct Request;
struct Array;  // ov_tensor_t

struct Dims {
  int64_t rank;
  const int64_t* values;
};
struct Interval {
  int64_t min, max;
};
struct PartialShape {
  Interval rank;
  Interval* dims;
};
struct Names {
  char** values;
  size_t size;
};
struct Callback {
  void (*function)(void*);
  void* argument;
};

inline constexpr int kInvalidParameter = -14;

int element_code(DType dtype);
std::optional<DType> dtype_of(int element_code);

// Functions that return int return 0 for success.
class Api {
  // Converts to a function pointer of any type, so that each member names its own symbol.
  struct Symbol {
    const Library& library;
    const char* name;
    template <class Function>
    operator Function*() const {
      Function* function;
      library.bind(function, name);
      return function;
    }
  };
  Symbol bind(const char* name) const { return {library_, name}; }
  explicit Api(const std::string& path);

  const Library library_;

 public:
  // Loads the library and makes its one Core on first use. Neither is ever released.
  static const Api& get(const std::string& path);

  void check(int status, ErrorKind kind = ErrorKind::inference) const;
  // Takes over a string that OpenVINO allocated.
  std::string take(const char* text) const;

  Core* core = nullptr;

  const char* (*last_error)() = bind("ov_get_last_err_msg");
  const char* (*status_text)(int) = bind("ov_get_error_info");
  void (*free_text)(const char*) = bind("ov_free");

  int (*make_core)(Core**) = bind("ov_core_create");
  void (*free_core)(Core*) = bind("ov_core_free");
  int (*set_property)(Core*, const char* device, ...) = bind("ov_core_set_property");
  int (*devices)(Core*, Names*) = bind("ov_core_get_available_devices");
  void (*free_devices)(Names*) = bind("ov_available_devices_free");
  int (*device_property)(Core*, const char*, const char*, char**) = bind("ov_core_get_property");
  int (*read_file)(Core*, const char*, const char* weights, Network**) = bind("ov_core_read_model");
  int (*read_memory)(Core*, const void* bytes, size_t size, const Array* weights,
                     Network**) = bind("ov_core_read_model_from_memory_buffer");
  // The variadic arguments are `count` strings, keys and values in turn.
  int (*compile)(Core*, const Network*, const char* device, size_t count, Compiled**,
                 ...) = bind("ov_core_compile_model");
  int (*import_compiled)(Core*, const void* bytes, size_t size, const char* device,
                         Compiled**) = bind("ov_core_import_model");
  int (*export_compiled)(const Compiled*, const char*) = bind("ov_compiled_model_export_model");

  int (*input_count)(const Network*, size_t*) = bind("ov_model_inputs_size");
  int (*output_count)(const Network*, size_t*) = bind("ov_model_outputs_size");
  int (*input)(const Network*, size_t, NodeOutput**) = bind("ov_model_const_input_by_index");
  int (*output)(const Network*, size_t, NodeOutput**) = bind("ov_model_const_output_by_index");
  int (*input_named)(const Network*, const char*,
                     NodeOutput**) = bind("ov_model_const_input_by_name");
  int (*reshape)(const Network*, const size_t* inputs, const PartialShape*,
                 size_t count) = bind("ov_model_reshape_by_port_indexes");
  void (*free_network)(Network*) = bind("ov_model_free");

  int (*port_name)(const NodeOutput*, char**) = bind("ov_port_get_any_name");
  int (*port_element)(const NodeOutput*, int*) = bind("ov_port_get_element_type");
  int (*port_shape)(const NodeOutput*, PartialShape*) = bind("ov_port_get_partial_shape");
  void (*free_partial_shape)(PartialShape*) = bind("ov_partial_shape_free");
  void (*free_port)(NodeOutput*) = bind("ov_output_const_port_free");

  int (*make_request)(const Compiled*, Request**) = bind("ov_compiled_model_create_infer_request");
  int (*compiled_property)(Compiled*, const char*, char**) = bind("ov_compiled_model_get_property");
  void (*free_compiled)(Compiled*) = bind("ov_compiled_model_free");
  int (*set_input)(Request*, size_t,
                   const Array*) = bind("ov_infer_request_set_input_tensor_by_index");
  int (*get_output)(const Request*, size_t,
                    Array**) = bind("ov_infer_request_get_output_tensor_by_index");
  int (*infer)(Request*) = bind("ov_infer_request_infer");
  int (*start)(Request*) = bind("ov_infer_request_start_async");
  int (*wait)(Request*) = bind("ov_infer_request_wait");
  // OpenVINO keeps the pointer to the callback.
  int (*set_callback)(Request*, const Callback*) = bind("ov_infer_request_set_callback");
  void (*free_request)(Request*) = bind("ov_infer_request_free");

  int (*wrap_array)(int element, Dims, void*, Array**) = bind("ov_tensor_create_from_host_ptr");
  int (*array_shape)(const Array*, Dims*) = bind("ov_tensor_get_shape");
  int (*array_data)(const Array*, void**) = bind("ov_tensor_data");
  int (*free_dims)(Dims*) = bind("ov_shape_free");
  void (*free_array)(Array*) = bind("ov_tensor_free");
};

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// Calls a function whose last parameter receives a new object.
template <class T>
Owned<T> create(const Api& api, ErrorKind kind, void (*release)(T*), auto function,
                auto... arguments) {
  T* object = nullptr;
  api.check(function(arguments..., &object), kind);
  return {object, release};
}

}  // namespace asyncnnfw::openvino
