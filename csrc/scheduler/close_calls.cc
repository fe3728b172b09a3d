#include "scheduler/close_calls.h"

#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

namespace asyncnnfw {
namespace {

bool same_label(const TensorView& a, size_t i, const TensorView& b, size_t k) {
  size_t size = item_size(a.dtype);
  return a.dtype == DType::text ? a.texts()[i] == b.texts()[k]
                                : std::memcmp(a.data + i * size, b.data + k * size, size) == 0;
}

std::vector<double> line_of(const TensorView& scores, size_t first, size_t count, size_t stride) {
  std::vector<double> line(count);
  for (size_t i = 0; i < count; ++i) line[i] = number_at(scores, first + i * stride);
  return line;
}

// A score near zero inherits the rounding of a middling one. The largest may be a mask.
bool is_tie(std::vector<double> line, size_t i, size_t k, double slack) {
  double a = line[i], b = line[k];
  for (double& score : line) score = std::abs(score) < 1e4 ? std::abs(score) : 0;
  auto middle = line.begin() + (line.size() - 1) / 2;
  std::ranges::nth_element(line, middle);
  return std::abs(a - b) <= slack * std::max(std::min(std::abs(a), std::abs(b)), *middle);
}

}  // namespace

CloseCalls::CloseCalls(const TensorView& expected, const TensorView& got)
    : expected_(expected), got_(got) {
  for (size_t i = 0, count = got.shape.elements(); i < count; ++i) {
    if (!same_label(expected, i, got, i)) places_.push_back(i);
  }
}

bool CloseCalls::ties_among_classes(size_t place, const TensorView& scores, int axis,
                                    double slack) const {
  const Shape& shape = scores.shape;
  size_t classes = shape[axis];
  if (!facts(got_.dtype).is_integer || shape.elements() != classes * got_.shape.elements()) {
    return false;
  }
  double wanted = number_at(expected_, place), given = number_at(got_, place);
  if (std::min(wanted, given) < 0 || std::max(wanted, given) >= classes) return false;
  size_t stride = std::reduce(shape.begin() + axis + 1, shape.end(), 1ul, std::multiplies());
  auto line = line_of(scores, place / stride * classes * stride + place % stride, classes, stride);
  return line[wanted] == std::ranges::max(line) && is_tie(line, wanted, given, slack);
}

bool CloseCalls::ties_in_ranking(size_t place, const TensorView& scores, double slack) const {
  size_t count = got_.shape.rank ? got_.shape[got_.shape.rank - 1] : 1;
  if (scores.shape != got_.shape || count < 2) return false;
  size_t own = place % count, first = place - own;
  auto line = line_of(scores, first, count, 1);
  bool is_ranked = std::ranges::is_sorted(line) || std::ranges::is_sorted(line, std::greater());
  if (!is_ranked || line.front() == line.back()) return false;
  size_t rival = count - 1;  // A label that the CPU has not listed is no better than its last.
  for (size_t k = 0; k < count; ++k) {
    bool repeats = same_label(got_, first + k, got_, place) ||
                   same_label(expected_, first + k, expected_, place);
    if (k != own && repeats) return false;
    if (same_label(expected_, first + k, got_, place)) rival = k;
  }
  return is_tie(line, own, rival, slack);
}

void CloseCalls::excuse_by_scores(const TensorView& scores, double slack) {
  std::erase_if(places_, [&](size_t place) {
    for (int axis = 0; axis < scores.shape.rank; ++axis) {
      if (ties_among_classes(place, scores, axis, slack)) return true;
    }
    return ties_in_ranking(place, scores, slack);
  });
}

void CloseCalls::excuse_by_labels(const TensorView& labels) {
  if (labels.shape != got_.shape) return;
  std::erase_if(places_, [&](size_t place) { return same_label(labels, place, got_, place); });
}

bool jitter(const TensorView& input, double share, unsigned seed, Tensor& into) {
  bool is_image = input.dtype == DType::u8 && input.shape.rank >= 4;
  if (input.dtype != DType::f32 && !is_image) return false;
  std::byte* data = into.allocate(input.dtype, input.shape);
  std::mt19937 random(seed);
  for (size_t i = 0, count = input.shape.elements(); i < count; ++i) {
    double value = number_at(input, i), change = random() % 2 ? share : -share;
    if (is_image) {
      data[i] = std::byte(std::clamp(int(value) + (change > 0 ? 1 : -1), 0, 255));
    } else {  // A 1 may be a flag.
      reinterpret_cast<float*>(data)[i] = std::abs(value) == 1 ? value : value * (1 + change);
    }
  }
  return true;
}

}  // namespace asyncnnfw
