#include "scheduler/shape_guard.h"

#include <cmath>
#include <cstring>

namespace asyncnnfw {
namespace {

constexpr size_t kMostChecks = 256;
// What rounding to float16 explains: a share of a row's root mean square, and an error of any row.
constexpr double kShare = 5e-2, kFloor = 1e-3;

// A tensor as `blocks` runs of `rows` pieces, each of `elements`.
struct Pieces {
  Pieces(const Shape& shape, int axis) : rows(shape[axis]) {
    for (int i = 0; i < shape.rank; ++i) {
      if (i != axis) (i < axis ? blocks : elements) *= shape[i];
    }
  }
  size_t start(size_t block, size_t row) const { return (block * rows + row) * elements; }

  size_t rows, blocks = 1, elements = 1;
};

void copy_row(const TensorView& from, int64_t from_row, const TensorView& to, int64_t to_row,
              int axis) {
  Pieces source(from.shape, axis), target(to.shape, axis);
  size_t size = item_size(from.dtype);
  for (size_t block = 0; source.elements && block < source.blocks; ++block) {
    std::memcpy(to.data + target.start(block, to_row) * size,
                from.data + source.start(block, from_row) * size, source.elements * size);
  }
}

bool repeats_first_row(const TensorView& tensor, int64_t row, int axis) {
  Pieces pieces(tensor.shape, axis);
  size_t size = item_size(tensor.dtype);
  for (size_t block = 0; pieces.elements && block < pieces.blocks; ++block) {
    if (std::memcmp(tensor.data + pieces.start(block, 0) * size,
                    tensor.data + pieces.start(block, row) * size, pieces.elements * size)) {
      return false;
    }
  }
  return true;
}

// The rows as far as the last one that differs from the first.
int64_t telling_rows(const BatchLayout& layout, int64_t rows, std::span<const TensorView> inputs) {
  for (; rows > 1; --rows) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      int axis = layout.inputs[i].axis;
      if (axis != kNoAxis && !repeats_first_row(inputs[i], rows - 1, axis)) return rows;
    }
  }
  return rows;
}

bool rows_agree(const TensorView& alone, const TensorView& together, int axis) {
  if (alone.dtype != together.dtype || alone.shape != together.shape) return false;
  Pieces pieces(alone.shape, axis);
  for (size_t row = 0; row < pieces.rows; ++row) {
    double squares = 0, errors = 0;
    for (size_t block = 0; block < pieces.blocks; ++block) {
      for (size_t i = pieces.start(block, row), end = i + pieces.elements; i < end; ++i) {
        double expected = number_at(alone, i), error = number_at(together, i) - expected;
        if (!std::isfinite(expected)) continue;
        squares += expected * expected;
        errors += error * error;
      }
    }
    double floor = kFloor * std::sqrt(pieces.blocks * pieces.elements);
    if (!(std::sqrt(errors) <= kShare * std::sqrt(squares) + floor)) return false;
  }
  return true;
}

}  // namespace

void ShapeGuard::run(const Run& run, int64_t rows, std::span<const TensorView> inputs,
                     std::span<Tensor> outputs) {
  auto known = std::ranges::find_if(checks_, [&](const Check& check) {
    return std::ranges::equal(check.shapes, inputs, {}, {}, &TensorView::shape);
  });
  if (known != checks_.end()) {
    if (!known->is_sound) return run_rows(run, rows, inputs, outputs);
    if (known->telling_rows == rows || known->telling_rows >= telling_rows(layout_, rows, inputs)) {
      return run(inputs, outputs);
    }
    checks_.erase(known);
  }
  std::vector<Tensor> together(outputs.size());
  run(inputs, together);
  run_rows(run, rows, inputs, outputs);
  Check check{{}, true, telling_rows(layout_, rows, inputs)};
  for (const TensorView& input : inputs) check.shapes.push_back(input.shape);
  for (size_t i = 0; i < outputs.size(); ++i) {
    check.is_sound &= rows_agree(outputs[i].view(), together[i].view(), layout_.outputs[i].axis);
  }
  if (checks_.size() == kMostChecks) checks_.erase(checks_.begin());
  checks_.push_back(std::move(check));
}

void ShapeGuard::run_rows(const Run& run, int64_t rows, std::span<const TensorView> inputs,
                          std::span<Tensor> outputs) const {
  std::vector<Tensor> copies(inputs.size()), results(outputs.size());
  std::vector<TensorView> views(inputs.begin(), inputs.end());
  for (int64_t row = 0; row < rows; ++row) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      int axis = layout_.inputs[i].axis;
      if (axis == kNoAxis) continue;
      views[i].shape[axis] = 1;
      views[i].data = copies[i].allocate(inputs[i].dtype, views[i].shape);
      copy_row(inputs[i], row, views[i], 0, axis);
    }
    run(views, results);
    for (size_t i = 0; i < outputs.size(); ++i) {
      int axis = layout_.outputs[i].axis;
      Shape whole = results[i].shape;
      bool is_one_row = axis < whole.rank && whole[axis] == 1 && results[i].dtype != DType::text;
      if (is_one_row) whole[axis] = rows;
      if (!is_one_row || (row > 0 && whole != outputs[i].shape)) {
        throw Error(ErrorKind::inference, "the rows of output '" + layout_.outputs[i].name +
                                              "' cannot be joined; send one row in each request");
      }
      if (row == 0) outputs[i].allocate(results[i].dtype, whole);
      copy_row(results[i].view(), 0, outputs[i].view(), row, axis);
    }
  }
}

}  // namespace asyncnnfw
