// Checks of integer inputs, for engines that would give a wrong answer and no error.
#pragma once

#include "engines/engine.h"
#include "formats/tflite.h"

namespace asyncnnfw {

// Wraps the model in the checks that _models/rewrites/guarding asks for through these settings:
//
// "index_inputs"  The fields of each IndexInput, as numbers with spaces between them.
// "index_guard"   The operators that have a guard. The model's last output, which is then hidden,
//                 counts their indices that were out of range.
// "not_empty"     The positions of the inputs that may be empty only if every output is.
std::shared_ptr<Model> with_index_checks(std::shared_ptr<Model> model, const Settings& settings);

// Throws ErrorKind::input if an input holds an index that is out of range for a Gather.
void check_indices(const tflite::Graph& graph, std::span<const TensorView> inputs);

// Throws ErrorKind::input for a value that `engine`, which computes in int32, would truncate.
void check_fits_int32(const TensorSpec& spec, const TensorView& input, const char* engine);

}  // namespace asyncnnfw
