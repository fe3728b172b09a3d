// Checks of integer inputs, for engines that would give a wrong answer and no error.
#pragma once

#include <span>

#include "engines/engine.h"
#include "formats/tflite.h"

namespace asyncnnfw {

// The model behind the checks that asyncnnfw/_models/rewrites/guarding asks for in these settings:
//
// "index_inputs"  The fields of each IndexInput, as numbers with spaces between them.
// "index_guard"   The operators that have a guard. The model's last output, which is then hidden,
//                 counts their indices that were out of range.
// "not_empty"     The positions of the inputs that may be empty only if every output is.
std::shared_ptr<Model> with_index_checks(std::shared_ptr<Model> model, const Settings& settings);

// For a Gather that takes any index. Throws ErrorKind::input.
void check_indices(const tflite::Graph& graph, std::span<const TensorView> inputs);

// For an `engine` that computes wide integers as int32. Throws ErrorKind::input.
void check_fits_int32(const TensorSpec& spec, const TensorView& input, const char* engine);

}  // namespace asyncnnfw
