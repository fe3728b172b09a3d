// Where a model's tensors keep their rows, and so which requests fit it and each other.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "scheduler/request.h"

namespace asyncnnfw {

struct InputAxis {
  int input = 0, axis = 0;
};

struct InputLayout {
  DType dtype = DType::f32;
  Shape shape;         // As declared.
  int axis = kNoAxis;  // With none, the input is shared: only equal values can meet in a batch.
  int same_rows = 0;   // The first input that is declared to have as many rows as this one.
  // For a shared input that leads with 1: whether a request may give one for each of its rows.
  bool per_row = false;
  bool any_rank = false;  // Then it has no axis, and the model does not batch.
  bool padded = false;
  std::array<std::byte, 8> pad_value{};
};

// An output axis that is as long as an input axis.
struct Trim {
  int axis = 0;
  InputAxis source;
};

struct OutputLayout {
  std::string name;
  int axis = kNoAxis;
  std::vector<Trim> trims;  // These lose the padding of their input axes.
  Shape shape;  // As padding was verified with. Only the axes that hold no rows and no Trim count.
  std::vector<Trim> rows = {}, lengths = {};  // What every result must have. See `check_result`.
};

// Two input axes that must be equally long.
struct Tie {
  InputAxis first, second;
};

// The sizes that a dynamic axis may have.
struct Bound {
  InputAxis at;
  int64_t least = 0, most = 0;
};

struct BatchLayout {
  std::vector<InputLayout> inputs;
  std::vector<OutputLayout> outputs;
  std::vector<Bound> bounds;
  // Whether one request's rows may run apart. If so it may have any number, whatever is declared.
  bool splittable = false;
  // A request is padded only if it keeps to these. See Padding in asyncnnfw/_runtime/layout.py.
  std::vector<Tie> ties;
  std::vector<Bound> paddable_lengths;
  std::optional<int> mask;
  bool moderate_floats = false;
  bool nan_runs_alone = false;  // Whether a batch could change the result of a row that holds NaN.

  // The dynamic axes of the inputs, each with the first that is declared to be as long.
  std::vector<Tie> same_rows = {}, same_lengths = {};
  bool needs_same_lengths = false;  // Whether a request that does not keep to them runs alone.

  // Checks the shapes of a request whose ranks are right, and records its size.
  bool measure(Request& request) const;

  // The part of `measure` that needs the inputs' values, which a deferred request gets later.
  void read_values(Request& request) const;

  // Throws if an output of a run lacks the rows or a length that its inputs call for.
  void check_result(std::span<const TensorView> given, std::span<const Tensor> results) const;

  // Whether two requests can share a batch, as they are or else padded.
  bool compatible(const Request& a, const Request& b, bool pad) const;
};

bool holds_nan(const TensorView& input);

// The shape with each axis that may be padded raised to the next of `lengths`, if there is one.
Shape lengthened(const InputLayout& input, Shape shape, std::span<const int64_t> lengths);

// The elements in one row of a batch whose inputs have these shapes.
int64_t row_elements(const BatchLayout& layout, const std::vector<TensorView>& inputs,
                     std::span<const int64_t> lengths = {});

// The seconds of work in such a row, given those of an element of each input.
double row_seconds(const BatchLayout& layout, const std::vector<TensorView>& inputs,
                   std::span<const double> element_seconds);

// Grows each of `shapes` to hold the same input of `request`.
void widen(std::vector<TensorView>& shapes, const Request& request);

}  // namespace asyncnnfw
