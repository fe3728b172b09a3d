#include "engines/openvino/api.h"

#include <sstream>

namespace asyncnnfw::openvino {
namespace {

using enum DType;
constexpr TypeCode kTypeCodes[] = {{boolean, 1}, {f16, 3},  {f32, 4},  {f64, 5}, {i8, 7},
                                   {i16, 8},     {i32, 9},  {i64, 10}, {u8, 16}, {u16, 17},
                                   {u32, 18},    {u64, 19}, {bf16, 2}};

// Messages come with a trail of source lines, which helps no user.
std::string without_trail(const std::string& message) {
  std::istringstream lines(message);
  std::string result;
  for (std::string line; std::getline(lines, line);) {
    if (line.ends_with(':')) {
      line = line.substr(0, std::min(line.find("Exception from "), line.find("Check '")));
    }
    if (!line.empty()) result += (result.empty() || result.ends_with(' ') ? "" : " ") + line;
  }
  return result;
}

}  // namespace

int element_code(DType dtype) { return code_of(kTypeCodes, dtype).value(); }

std::optional<DType> dtype_of(int element_code) {
  return asyncnnfw::dtype_of(kTypeCodes, element_code);
}

Api::Api(const Library& library) {
  library.bind(last_error, "ov_get_last_err_msg");
  library.bind(status_text, "ov_get_error_info");
  library.bind(free_text, "ov_free");
  library.bind(devices, "ov_core_get_available_devices");
  library.bind(free_devices, "ov_available_devices_free");
  library.bind(device_property, "ov_core_get_property");
  library.bind(read_file, "ov_core_read_model");
  library.bind(read_memory, "ov_core_read_model_from_memory_buffer");
  library.bind(compile, "ov_core_compile_model");
  library.bind(input_count, "ov_model_inputs_size");
  library.bind(output_count, "ov_model_outputs_size");
  library.bind(input, "ov_model_const_input_by_index");
  library.bind(output, "ov_model_const_output_by_index");
  library.bind(input_named, "ov_model_const_input_by_name");
  library.bind(reshape, "ov_model_reshape_by_port_indexes");
  library.bind(free_network, "ov_model_free");
  library.bind(port_name, "ov_port_get_any_name");
  library.bind(port_element, "ov_port_get_element_type");
  library.bind(port_shape, "ov_port_get_partial_shape");
  library.bind(free_partial_shape, "ov_partial_shape_free");
  library.bind(free_port, "ov_output_const_port_free");
  library.bind(make_request, "ov_compiled_model_create_infer_request");
  library.bind(free_compiled, "ov_compiled_model_free");
  library.bind(set_input, "ov_infer_request_set_input_tensor_by_index");
  library.bind(get_output, "ov_infer_request_get_output_tensor_by_index");
  library.bind(infer, "ov_infer_request_infer");
  library.bind(compiled_property, "ov_compiled_model_get_property");
  library.bind(start, "ov_infer_request_start_async");
  library.bind(wait, "ov_infer_request_wait");
  library.bind(set_callback, "ov_infer_request_set_callback");
  library.bind(free_request, "ov_infer_request_free");
  library.bind(wrap_array, "ov_tensor_create_from_host_ptr");
  library.bind(array_shape, "ov_tensor_get_shape");
  library.bind(array_data, "ov_tensor_data");
  library.bind(free_dims, "ov_shape_free");
  library.bind(free_array, "ov_tensor_free");
  library.bind(import_compiled, "ov_core_import_model");
  library.bind(export_compiled, "ov_compiled_model_export_model");
  library.bind(set_property, "ov_core_set_property");
  library.bind(free_core, "ov_core_free");
  library.bind(make_core, "ov_core_create");
  check(make_core(&core), ErrorKind::unsupported);
}

const Api& Api::get(const std::string& path) {
  static const Api* api = new Api(Library(path));
  return *api;
}

void Api::check(int status, ErrorKind kind) const {
  if (status == 0) return;
  // A refused parameter leaves the text of some earlier failure in place.
  auto message = status == kInvalidParameter ? "" : without_trail(take(last_error()));
  throw Error(kind, message.empty() ? status_text(status) : message);
}

std::string Api::take(const char* text) const {
  std::unique_ptr<const char, void (*)(const char*)> owner(text, free_text);
  return text ? text : "";
}

}  // namespace asyncnnfw::openvino
