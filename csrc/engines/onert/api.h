// The C interface of libonert.so, in runtimes 1.30 and 1.31.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>

#include "support/error.h"
#include "support/library.h"
#include "support/tensor.h"

namespace asyncnnfw::onert {

struct Handle;

inline constexpr int kRankLimit = 6;
inline constexpr int kInternalOutputs = 1;  // The prepare config that `get_output` needs.

struct Info {
  int32_t type = 0, rank = 0, dims[kRankLimit] = {};

  Info() = default;
  Info(DType dtype, const Shape& shape);
  DType dtype() const;
  Shape shape() const;
};

// 1.30 and 1.31 write every dimension, even past the end of an Info.
struct InfoOut : Info {
  int32_t overflow[58];
};

struct TrainInfo {
  float learning_rate;
  uint32_t batch_size;
  int32_t loss, reduction, optimizer, trainable_ops;
};

struct Operand {
  Info info;
  void* data;
};

struct KernelOperands {
  size_t input_count;
  Operand* inputs;
  size_t output_count;
  Operand* outputs;
};

struct Kernel {
  void (*evaluate)(KernelOperands* operands, char* options, size_t length);
};

// A call that takes a session and returns a status. `address` is null if this version lacks it.
template <ErrorKind failure, class... Arguments>
struct Function {
  Function(const Library& library, const char* name, const char* symbol = nullptr)
      : name(name),
        address(reinterpret_cast<decltype(address)>(library.find(symbol ? symbol : name))) {}
  const char* name;
  int (*address)(Handle*, Arguments...);
};

// onert's wheels explain a failure only on std::cerr. This captures what its thread writes there.
class Messages {
 public:
  Messages();
  Messages(const Messages&) = delete;
  ~Messages();

  std::string text() const;

 private:
  std::string written_;
  std::string* outer_;
};

using Config = std::unordered_map<std::string, std::string>;

class Api {
  Library library_;

  // Each alias is named for the kind of error that its functions raise when they fail.
  template <class... Arguments>
  using Loads = Function<ErrorKind::model, Arguments...>;
  template <class... Arguments>
  using Takes = Function<ErrorKind::input, Arguments...>;
  template <class... Arguments>
  using Runs = Function<ErrorKind::inference, Arguments...>;
  using Index = uint32_t;
  using Text = const char*;

  explicit Api(const std::string& path);

 public:
  // The process's one onert. Throws ErrorKind::unsupported for a second library, or a version whose
  // ABI is untested.
  static const Api& open(const std::string& path);

  uint32_t version = 0;  // 0xMMmmmmPP
  int (*create_session)(Handle**);
  int (*close_session)(Handle*);
  // Replaces the process-wide settings that the environment does not give.
  void (*set_process_config)(const Config&);

#define NNFW(name, ...) \
  name { library_, "nnfw_" #name __VA_OPT__(, ) __VA_ARGS__ }
  Takes<char*, size_t> NNFW(get_last_error_message);
  Takes<Text> NNFW(set_workspace);
  Loads<Text> NNFW(load_model_from_file);
  Loads<uint8_t*, size_t> NNFW(load_circle_from_buffer,
                               "_Z28nnfw_load_circle_from_bufferP12nnfw_sessionPhm");
  Takes<Text, Kernel*> NNFW(register_custom_op_info);
  Takes<Text> NNFW(set_available_backends), NNFW(set_backends_per_operation);
  Takes<Text, Text> NNFW(set_config, "_Z15nnfw_set_configP12nnfw_sessionPKcS2_");
  Takes<Text, char*, size_t> NNFW(get_config, "_Z15nnfw_get_configP12nnfw_sessionPKcPcm");
  Takes<int, Text> NNFW(set_prepare_config), NNFW(set_execute_config);
  Takes<> NNFW(reset_execute_config);
  Takes<Text> NNFW(set_signature_run);
  Runs<> NNFW(prepare);  // It also fails for input shapes that do not suit the model.
  Loads<> NNFW(train_prepare);

  Loads<uint32_t*> NNFW(input_size), NNFW(output_size);
  Loads<Index, InfoOut*> NNFW(input_tensorinfo), NNFW(output_tensorinfo);
  Takes<Index, const Info*> NNFW(set_input_tensorinfo);
  Takes<Index, int> NNFW(set_input_layout), NNFW(set_output_layout);
  Takes<Index, int> NNFW(set_input_type), NNFW(set_output_type);
  Takes<Index, int, const void*, size_t> NNFW(set_input);
  Takes<Index, int, void*, size_t> NNFW(set_output), NNFW(train_set_output);
  Runs<> NNFW(run), NNFW(run_async), NNFW(await);
  Runs<Index, InfoOut*, const void**> NNFW(
      get_output, "_Z15nnfw_get_outputP12nnfw_sessionjP15nnfw_tensorinfoPPKv");

  Loads<TrainInfo*> NNFW(train_get_traininfo);
  Takes<const TrainInfo*> NNFW(train_set_traininfo);
  Takes<Index, const void*, const Info*> NNFW(train_set_input), NNFW(train_set_expected);
  Runs<bool> NNFW(train);
  Runs<Index, float*> NNFW(train_get_loss);
  Loads<Text> NNFW(train_import_checkpoint);
  Runs<Text> NNFW(train_export_checkpoint), NNFW(train_export_circle);
  Runs<Text> NNFW(train_export_circleplus, "_Z28nnfw_train_export_circleplusP12nnfw_sessionPKc");

  Takes<int> NNFW(set_quantization_type), NNFW(set_odc_param_minmax_records_count);
  Takes<Text> NNFW(set_quantized_model_path), NNFW(set_codegen_model_path);
  Runs<> NNFW(quantize), NNFW(odc_delete_minmax_file);
  Runs<Text, int> NNFW(codegen), NNFW(run_with_auto_compilation);
#undef NNFW
};

}  // namespace asyncnnfw::onert
