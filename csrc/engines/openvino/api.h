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
struct Api {
  // Loads the library and makes its one Core on first use. Neither is ever released.
  static const Api& get(const std::string& path);

  // Throws OpenVINO's own account of the failure.
  void check(int status, ErrorKind kind) const;
  // Takes over a string that OpenVINO allocated.
  std::string take(const char* text) const;

  Core* core = nullptr;

  const char* (*last_error)();
  const char* (*status_text)(int);
  void (*free_text)(const char*);

  int (*make_core)(Core**);
  void (*free_core)(Core*);
  int (*set_property)(Core*, const char* device, ...);  // One key and its value.
  int (*devices)(Core*, Names*);
  void (*free_devices)(Names*);
  int (*device_property)(Core*, const char* device, const char* key, char** value);
  int (*read_file)(Core*, const char* path, const char* weights_path, Network**);
  int (*read_memory)(Core*, const void* bytes, size_t size, const Array* weights, Network**);
  // The variadic arguments are `count` strings, keys and values in turn.
  int (*compile)(Core*, const Network*, const char* device, size_t count, Compiled**, ...);
  int (*import_compiled)(Core*, const void* bytes, size_t size, const char* device, Compiled**);
  int (*export_compiled)(const Compiled*, const char* path);

  int (*input_count)(const Network*, size_t*);
  int (*output_count)(const Network*, size_t*);
  int (*input)(const Network*, size_t index, NodeOutput**);
  int (*output)(const Network*, size_t index, NodeOutput**);
  int (*input_named)(const Network*, const char* name, NodeOutput**);
  int (*reshape)(const Network*, const size_t* inputs, const PartialShape*, size_t count);
  void (*free_network)(Network*);

  int (*port_name)(const NodeOutput*, char**);
  int (*port_element)(const NodeOutput*, int*);
  int (*port_shape)(const NodeOutput*, PartialShape*);
  void (*free_partial_shape)(PartialShape*);
  void (*free_port)(NodeOutput*);

  int (*make_request)(const Compiled*, Request**);
  void (*free_compiled)(Compiled*);
  int (*set_input)(Request*, size_t index, const Array*);
  int (*get_output)(const Request*, size_t index, Array**);
  int (*infer)(Request*);
  int (*compiled_property)(Compiled*, const char* key, char** value);
  int (*start)(Request*);
  int (*wait)(Request*);
  int (*set_callback)(Request*, const Callback*);  // It keeps the pointer.
  void (*free_request)(Request*);

  int (*wrap_array)(int element, Dims, void* data, Array**);
  int (*array_shape)(const Array*, Dims*);
  int (*array_data)(const Array*, void**);
  int (*free_dims)(Dims*);
  void (*free_array)(Array*);

 private:
  explicit Api(const Library& library);
};

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// Calls a function whose last parameter receives a new object.
template <class T, class Function>
Owned<T> create(const Api& api, ErrorKind kind, void (*release)(T*), Function function,
                auto... arguments) {
  T* object = nullptr;
  api.check(function(arguments..., &object), kind);
  return {object, release};
}

}  // namespace asyncnnfw::openvino
