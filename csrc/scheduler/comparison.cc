#include "scheduler/comparison.h"

#include <cmath>
#include <cstring>
#include <numeric>
#include <sstream>

namespace asyncnnfw {
namespace {

// A value near zero may be a sum of larger terms, whose rounding it inherits. So small values are
// judged apart only if they lie beneath a gap that chance does not explain: each of them is that
// much smaller with odds of one in the gap.
constexpr double kOdds = 1e5, kLeastGap = 2, kLeastApart = 8;
// One place's values tend to be alike, so they count as so many at most. As few as this may also
// all be small by chance.
constexpr size_t kFew = 3;
constexpr double kUsuallySmall = 16;
// Where an output takes both signs, so few values are judged as this share of its usual size at
// least.
constexpr double kCancelled = 1. / 8;
constexpr double kSaturated =
    65504 / 2;  // Some devices stop at float16's largest, and go on adding.

double real_value(const OutputRule& rule, const TensorView& tensor, size_t i) {
  double number = number_at(tensor, i);
  return facts(tensor.dtype).is_integer ? (number - rule.zero_point) * rule.scale : number;
}

bool holds_numbers(const OutputRule& rule, DType dtype) {
  return facts(dtype).is_integer ? rule.scale != 0
                                 : dtype != DType::boolean && dtype != DType::text;
}

// An image's pixels are rounded floats, and no labels.
bool holds_pixels(const TensorView& tensor) {
  return tensor.dtype == DType::u8 && tensor.shape.rank >= 4;
}

// Some of an output's values, and their errors.
struct Part {
  void add(const Part& other) {
    if (other.worst > worst) worst = other.worst, worst_at = other.worst_at;
    peak = std::max(peak, other.peak);
    squares += other.squares, errors += other.errors, count += other.count;
    has_negative |= other.has_negative;
  }
  // Probabilities matter no more for being near 0.
  bool holds_scores() const { return !has_negative && peak <= 1; }

  double peak = 0, squares = 0, errors = 0, worst = 0;
  size_t count = 0, worst_at = 0;
  bool has_negative = false;
};

class Numbers {
 public:
  Numbers(const OutputRule& rule, const TensorView& expected, const TensorView& got)
      : rule_(rule),
        expected_(expected),
        got_(got),
        usual_(rule.usual.empty() ? 1 : std::ranges::max(rule.usual)) {
    for (size_t i = 0, count = got.shape.elements(); i < count; ++i) whole_.add(at(i));
  }

  std::optional<std::string> difference(int signs) const {
    std::optional<Part> wrong;
    bool may_cancel =
        whole_.count <= kFew && (signs | rule_.signs | signs_of(rule_, expected_)) == 3;
    if (is_wrong(whole_, may_cancel ? usual_ * kCancelled : 0)) wrong = whole_;
    for (int axis = 0; !wrong && whole_.worst > 0 && axis < got_.shape.rank; ++axis) {
      if (got_.shape[axis] > 1) wrong = wrong_part(axis);
    }
    if (!wrong) return std::nullopt;
    std::ostringstream text;
    text.precision(4);
    text << "a value of " << value(expected_, wrong->worst_at) << " becomes "
         << value(got_, wrong->worst_at);
    return text.str();
  }

 private:
  double value(const TensorView& tensor, size_t i) const { return real_value(rule_, tensor, i); }

  // What is not finite on the CPU has no size, so it is either matched or wholly wrong.
  Part at(size_t i) const {
    double wanted = value(expected_, i), given = value(got_, i), error = std::abs(given - wanted);
    if (!std::isfinite(wanted)) {
      bool matches =
          std::isnan(wanted) ? std::isnan(given) : (wanted > 0 ? given : -given) >= kSaturated;
      return matches || !rule_.is_strict ? Part() : Part{0, 0, INFINITY, INFINITY, 1, i};
    }
    if (std::isnan(error)) error = INFINITY;
    return {std::abs(wanted), wanted * wanted, error * error, error, 1, i, wanted < 0};
  }

  bool is_wrong(const Part& part, double least_size) const {
    if (part.count == 0) return false;
    double size = part.holds_scores() ? 1 : std::min(1.0, std::max(part.peak, usual_));
    double floor =
        std::max({rule_.floor * size, rule_.noise * whole_.peak, rule_.steps * rule_.scale * 1.01});
    auto mean = [&](double squares) { return std::sqrt(squares / part.count); };
    return part.worst > rule_.worst * std::max(part.peak, least_size) + floor ||
           mean(part.errors) > rule_.typical * std::max(mean(part.squares), least_size) + floor;
  }

  // A part is the places along the axis whose values are of about the same size.
  std::optional<Part> wrong_part(int axis) const {
    struct Place {
      Part own, rest;     // `rest` also has every smaller place.
      size_t weight = 0;  // How much it says that `rest` is small.
    };
    const Shape& shape = got_.shape;
    std::vector<Place> places(shape[axis]);
    size_t stride = std::reduce(shape.begin() + axis + 1, shape.end(), 1ul, std::multiplies());
    for (size_t i = 0, count = shape.elements(); i < count; ++i) {
      places[i / stride % places.size()].own.add(at(i));
    }
    bool has_usual = axis == shape.rank - 1 && rule_.usual.size() == places.size();
    for (size_t k = 0; k < places.size(); ++k) {
      bool is_usually_small = has_usual && rule_.usual[k] * kUsuallySmall <= usual_;
      places[k].weight = is_usually_small ? kFew : std::min(places[k].own.count, kFew);
    }
    // A rectifier's zero has no size of its own, and rounding may lift it.
    std::erase_if(places, [](const Place& place) { return place.own.peak == 0; });
    std::ranges::sort(places, std::greater(), [](const Place& place) { return place.own.peak; });
    for (size_t k = places.size(); k-- > 0;) {
      places[k].rest = places[k].own;
      if (k + 1 == places.size()) continue;
      places[k].rest.add(places[k + 1].rest);
      places[k].weight += places[k + 1].weight;
    }

    Part part;
    size_t first = 0;
    for (size_t k = 0; k < places.size(); ++k) {
      double peak = places[k].own.peak, gap = k ? places[k - 1].own.peak / peak : 1;
      if (gap >= kLeastGap && part.peak >= kLeastApart * peak &&
          std::pow(gap, places[k].weight) >= kOdds && !places[first].rest.holds_scores()) {
        if (first > 0 && is_wrong(part, 0)) return part;
        part = {}, first = k;
      }
      part.add(places[k].own);
    }
    return first > 0 && is_wrong(part, 0) ? std::optional(part) : std::nullopt;
  }

  const OutputRule& rule_;
  const TensorView &expected_, &got_;
  const double usual_;
  Part whole_;
};

std::optional<std::string> labels_differ(const OutputRule& rule, const TensorView& expected,
                                         const TensorView& got) {
  bool is_image = holds_pixels(got);
  size_t count = got.shape.elements(), size = item_size(got.dtype), wrong = 0;
  for (size_t i = 0; i < count; ++i) {
    wrong += got.dtype == DType::text ? expected.texts()[i] != got.texts()[i]
             : is_image ? std::abs(number_at(expected, i) - number_at(got, i)) > rule.steps
                        : std::memcmp(expected.data + i * size, got.data + i * size, size) != 0;
  }
  if (wrong <= (rule.is_strict && !is_image ? 0 : rule.labels * count)) return std::nullopt;
  return "it differs in " + std::to_string(wrong) + " of " + std::to_string(count) + " places";
}

// Rounding may change how many things were found by a few, which is a size on one axis.
std::optional<Shape> common_corner(const Shape& expected, Shape got) {
  if (expected.rank != got.rank) return std::nullopt;
  int differing = 0;
  for (int axis = 0; axis < got.rank; ++axis) {
    int64_t change = std::abs(expected[axis] - got[axis]);
    if (change && (++differing > 1 || change > expected[axis] / 4)) return std::nullopt;
    got[axis] = std::min(expected[axis], got[axis]);
  }
  return got;
}

}  // namespace

bool holds_labels(const OutputRule& rule, const TensorView& tensor) {
  return !holds_numbers(rule, tensor.dtype) && !holds_pixels(tensor);
}

int signs_of(const OutputRule& rule, const TensorView& tensor) {
  int signs = 0;
  size_t count = holds_numbers(rule, tensor.dtype) ? tensor.shape.elements() : 0;
  for (size_t i = 0; i < count && signs != 3; ++i) {
    double value = real_value(rule, tensor, i);
    if (std::isfinite(value)) signs |= value > 0 ? 1 : 2;
  }
  return signs;
}

TensorView cut(const TensorView& tensor, int axis, int64_t first, const Shape& extent,
               Tensor& into) {
  std::byte* to = into.allocate(tensor.dtype, extent);
  size_t size = item_size(tensor.dtype);
  // `place` counts the blocks of the axes from `at` on that come before this one.
  auto copy = [&](auto& self, int at, size_t place) -> void {
    place = place * tensor.shape[at] + (at == axis ? first : 0);
    if (at + 1 == extent.rank) {
      to = std::copy_n(tensor.data + place * size, extent[at] * size, to);
    } else {
      for (int64_t i = 0; i < extent[at]; ++i) self(self, at + 1, place + i);
    }
  };
  if (extent.rank == 0) std::copy_n(tensor.data, size, to);
  if (extent.rank > 0 && extent.elements() > 0) copy(copy, 0, 0);
  return into.view();
}

std::optional<std::string> difference(const OutputRule& rule, const TensorView& expected,
                                      const TensorView& got, int signs) {
  if (expected.dtype != got.dtype) return std::string("its type is ") + facts(got.dtype).name;
  if (expected.shape != got.shape) {
    std::string shapes = "its shape is " + got.shape.text() + ", not " + expected.shape.text();
    std::optional<Shape> corner = common_corner(expected.shape, got.shape);
    Tensor a, b;
    bool is_near = corner && !difference(rule, cut(expected, kNoAxis, 0, *corner, a),
                                         cut(got, kNoAxis, 0, *corner, b), signs);
    return is_near ? std::nullopt : std::optional(shapes);
  }
  return holds_numbers(rule, got.dtype) ? Numbers(rule, expected, got).difference(signs)
                                        : labels_differ(rule, expected, got);
}

}  // namespace asyncnnfw
