// The sizes of values on which a device has agreed with the CPU.
#pragma once

#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "support/tensor.h"

namespace asyncnnfw {

// What a row of a tensor is known by. The norm tells one large value from many, whose sum may
// overflow where that one does not.
struct Extent {
  float highest = 0, lowest = 0;  // Of the finite values, and 0.
  float norm = 0;
  bool has_infinity = false, has_nan = false;

  float peak() const { return std::max(highest, -lowest); }
};

// With kNoAxis, it measures the whole tensor. Text has no extent.
Extent extent_of(const TensorView& tensor, int axis, int64_t row);

// Keeps each of a row's measures apart, and for each the octaves that compared rows have had. It
// needs no more memory as it learns. One thread uses it at a time.
class Ranges {
 public:
  // An octave is trusted after `rows_to_trust` rows have agreed in it, or `rows_after_fault` since
  // one did not. With `in_eighths`, only those eighths of it are trusted that such a row has had.
  Ranges(int rows_to_trust, int rows_after_fault, bool in_eighths)
      : rows_to_trust_(rows_to_trust), rows_after_fault_(rows_after_fault), fine_(in_eighths) {}

  // Each takes the measures of one row, none of which is negative.
  bool trusts(std::span<const float> measures) const;
  void record_agreement(std::span<const float> measures);
  // Charges only the measures that are least known, since other callers' rows share the rest. With
  // `is_explained`, something else is odd about the row, so nothing that is trusted is charged.
  void record_fault(std::span<const float> measures, bool is_explained);

 private:
  struct Octave {
    int rows_owed;
    uint8_t eighths = 0;
  };
  struct Place {
    size_t octave;
    uint8_t eighth;
  };
  Place place_of(size_t measure, float value) const;

  const int rows_to_trust_, rows_after_fault_;
  const bool fine_;
  std::vector<Octave> octaves_;
  bool has_agreed_ = false;
};

// How far above and below zero each position of one input is trusted. A row's extent does not say
// which feature is large, and the model may weigh one far more than the others. The positions are
// those of the last axis, those of the channel axis, and the elements of a small row.
class Peaks {
 public:
  explicit Peaks(int rows_after_fault) : rows_after_fault_(rows_after_fault) {}

  bool covers(const TensorView& input, int axis, int64_t row) const noexcept;
  void record(const TensorView& input, int axis, int64_t row, bool agreed);

 private:
  struct Evidence {
    int agreed = 0;          // The rows beyond the limit since it last rose, or one failed.
    float fault = INFINITY;  // The least size beyond the limit in a row that failed.
  };
  struct Side {
    std::vector<float> limits;  // None is negative.
    std::vector<Evidence> evidence;
  };
  struct Table {
    Side above, below;
  };
  void record(Side& side, std::span<const float> sizes, bool agreed) const;

  int rows_after_fault_;
  std::array<Table, 3> tables_;
};

}  // namespace asyncnnfw
