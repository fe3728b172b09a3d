// Reads what engines do not tell from an ONNX file. Every access is bounds-checked.
#pragma once

#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "formats/tflite.h"

namespace asyncnnfw::onnx {

inline constexpr TypeCode kTypeCodes[] = {
    {DType::f32, 1},  {DType::u8, 2},   {DType::i8, 3},      {DType::u16, 4},  {DType::i16, 5},
    {DType::i32, 6},  {DType::i64, 7},  {DType::boolean, 9}, {DType::f16, 10}, {DType::f64, 11},
    {DType::u32, 12}, {DType::u64, 13}, {DType::bf16, 16}};

struct Value {
  std::string name;
  DType dtype = DType::f32;
  std::optional<Shape> shape;  // Empty if the file does not give the rank.
};

struct Graph {
  std::vector<Value> inputs, outputs;  // Inputs that have a default value are left out.
  bool quantized = false;  // It quantizes, or has weights of a narrow type other than float16.
  bool branches = false;
  bool halved = false;  // It has weights of float16 or bfloat16.
};

// Throws ErrorKind::model for a damaged file, and ErrorKind::unsupported for an input or output
// that is not a numeric tensor.
Graph describe(std::span<const std::byte> file);

// Returns a copy whose inputs are just these, so that any other's default becomes a constant.
std::string with_inputs(std::span<const std::byte> file, std::span<const TensorSpec> inputs);

bool is_compiled(std::span<const std::byte> file);

// Lists the other files that the model names, relative to its own folder. It looks wherever a
// tensor can be: in subgraphs, functions, attributes and sparse tensors.
std::set<std::string> weight_files(std::span<const std::byte> file);

}  // namespace asyncnnfw::onnx
