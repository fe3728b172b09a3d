// Field numbers and operator codes. TFLite and circle agree on all that we read.
#pragma once

#include <algorithm>

#include "formats/flatbuffer.h"

namespace asyncnnfw::tflite {

// clang-format off
namespace model { enum { version, codes, subgraphs, buffers = 4, metadata = 6, signatures,
                         last_field = 9 }; }
namespace subgraph { enum { tensors, inputs, outputs, operators, name }; }
namespace tensor { enum { shape, type, buffer, name, quantization, is_variable, sparsity,
                          shape_signature, has_rank, stored_otherwise = 10 }; }
namespace quantization { enum { scale = 2, zero_point }; }
namespace op { enum { code, inputs, outputs, options = 4, custom_options,
                      large_options_offset = 9 }; }
namespace code { enum { small_builtin, custom, builtin = 3 }; }
namespace buffer { enum { data, offset, size }; }
namespace metadata { enum { name, buffer }; }
namespace signature { enum { inputs, outputs, key, subgraph = 4 }; }
namespace tensor_map { enum { name, tensor }; }
enum Builtin { kConv = 3, kDepthwiseConv = 4, kDequantize = 6, kFullyConnected = 9, kReshape = 22,
               kCustom = 32, kGather = 36, kTranspose = 39, kSqueeze = 43, kCast = 53,
               kPrelu = 54, kTransposeConv = 67, kExpandDims = 70, kRange = 96, kQuantize = 114,
               kIf = 118, kWhile = 119, kBatchMatmul = 126, kAssignVariable = 144,
               kBitcast = 159 };
// clang-format on

// Codes from 127 on are in a field of their own, which older files lack.
inline int builtin_of(const flatbuffer::Vector<flatbuffer::Table>& codes,
                      flatbuffer::Table operation) {
  flatbuffer::Table entry = codes[operation.number<uint32_t>(op::code)];
  return std::max<int>(entry.number<int8_t>(code::small_builtin),
                       entry.number<int32_t>(code::builtin));
}

}  // namespace asyncnnfw::tflite
