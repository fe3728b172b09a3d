#include "scheduler/device_guard.h"

#include <bit>
#include <cstring>

#include "engines/direct.h"
#include "scheduler/close_calls.h"

namespace asyncnnfw {
namespace {

// Lengths and image sizes can vary without end. A GPU picks its kernels by rough size and by
// alignment, so after this many shapes one that is alike in those stands for the others.
constexpr size_t kExactShapes = 128, kMostShapes = 4096;
constexpr int kRunsToShowSteady = 12;  // A random flag may well come out the same a few times.
// Rounding may move a score by this share of an output's typical error.
constexpr double kRounding = 1. / 8;
constexpr int kMostJitters = 32, kFruitlessJitters = 6;

// A tensor as `blocks` runs of `rows` pieces, each of `bytes`.
struct Pieces {
  Pieces(const TensorView& tensor, int axis)
      : data(tensor.data), rows(tensor.shape[axis]), bytes(item_size(tensor.dtype)) {
    for (int i = 0; i < tensor.shape.rank; ++i) {
      if (i != axis) (i < axis ? blocks : bytes) *= tensor.shape[i];
    }
    if (bytes == 0) blocks = 0;
  }
  std::byte* at(size_t block, size_t row) const { return data + (block * rows + row) * bytes; }

  std::byte* data;
  size_t rows, bytes, blocks = 1;
};

// Counts the rows as far as the last one that differs from the first. Copies of the first, such as
// filler, cannot show that rows are mixed up.
int64_t telling_rows(const GuardedRun& run) {
  for (int64_t row = run.rows - 1; row > 0; --row) {
    for (size_t i = 0; i < run.inputs.size(); ++i) {
      if (run.layout.inputs[i].axis == kNoAxis) continue;
      Pieces input(run.inputs[i], run.layout.inputs[i].axis);
      for (size_t block = 0; block < input.blocks; ++block) {
        if (std::memcmp(input.at(block, 0), input.at(block, row), input.bytes)) return row + 1;
      }
    }
  }
  return 1;
}

const Slice& owner_of(const GuardedRun& run, int64_t row) {
  for (const Slice& slice : run.slices) {
    if ((row -= slice.rows) < 0) return slice;
  }
  return run.slices[0];  // Filler repeats the first row.
}

// The inputs of one row of a run.
struct Row {
  Row(const GuardedRun& run, int64_t row)
      : copies(run.inputs.size()), views(run.inputs.begin(), run.inputs.end()) {
    for (size_t i = 0; i < views.size(); ++i) {
      int axis = run.layout.inputs[i].axis;
      if (axis == kNoAxis) continue;
      views[i].shape[axis] = 1;
      views[i] = cut(run.inputs[i], axis, row, views[i].shape, copies[i]);
    }
  }

  std::vector<Tensor> copies;
  std::vector<TensorView> views;
};

bool carries(const Shape& shape, int axis, int64_t rows) {
  return axis != kNoAxis && axis < shape.rank && shape[axis] == rows;
}

Error cannot_be_joined(const OutputLayout& output) {
  return {ErrorKind::inference, "output '" + output.name +
                                    "' does not have one row for each row of the inputs; send one "
                                    "row in each request, or open with batching=False"};
}

constexpr const char* kAccept =
    "; use device='cpu', or engine_options={'accept_mismatch': True} takes the device's answers "
    "unchecked";

std::optional<std::string> beyond_float16(const GuardConfig& config, const GuardedRun& run) {
  for (size_t i = 0; config.in_half && i < config.input_names.size(); ++i) {
    const TensorView& input = run.inputs[i];
    if (facts(input.dtype).is_integer || extent_of(input, kNoAxis, 0).peak() <= 65504) continue;
    return "input '" + config.input_names[i] +
           "' holds a value beyond 65504, which float16 cannot; scale or clip it";
  }
  return std::nullopt;
}

}  // namespace

// Looks at the outputs of one run.
class DeviceGuard::Check {
 public:
  Check(DeviceGuard& guard, const GuardedRun& run)
      : guard_(guard), config_(guard.config_), run_(run) {
    real_rows_ = run.slices.empty();
    for (const Slice& slice : run.slices) real_rows_ += slice.rows;
    if (!config_.cpu) return;
    extents_.reserve(real_rows_ * run.inputs.size());
    covered_.reserve(real_rows_);
    // Reading the inputs is most of what steady traffic costs, and the device need not wait for it.
    run.device.meanwhile = [this] { measure_inputs(); };
  }
  Check(const Check&) = delete;
  ~Check() {
    if (config_.cpu) run_.device.meanwhile = nullptr;
  }

  // Returns false if the shape is at fault, and throws if a row's values are.
  bool passes(bool is_new_shape, int64_t telling) {
    if (is_new_shape) {
      for (int64_t row : rows_for_a_shape(telling)) {
        if (!compare(row, row < telling ? row : 0)) return false;
      }
    }
    for (int64_t row = 0; config_.cpu && row < real_rows_; ++row) {
      if (std::ranges::count(compared_, row) || is_trusted(row)) continue;
      if (!compare(row, row)) return false;
    }
    return true;
  }

  double seconds = 0;

 private:
  // The CPU's results, of so many rows.
  struct Expected {
    std::vector<Tensor> outputs;
    int64_t rows = 0, source = -1;
  };

  // Copies of the first row come straight after it, since they share its result on the CPU.
  std::vector<int64_t> rows_for_a_shape(int64_t telling) const {
    std::vector<int64_t> rows{0};
    for (int64_t row = run_.rows - 1; row > 0; --row) {
      bool is_sample = row == run_.rows - 1 || row == telling - 1 || row == telling / 2;
      if (is_sample || config_.compiles_shapes) rows.push_back(row);
    }
    return rows;
  }

  void measure_inputs() noexcept {
    if (!extents_.empty()) return;
    for (int64_t row = 0; row < real_rows_; ++row) {
      for (size_t i = 0; i < run_.inputs.size(); ++i) {
        int axis = axis_of(i);
        bool is_known = axis == kNoAxis && row > 0;
        extents_.push_back(is_known ? extents_[i] : extent_of(run_.inputs[i], axis, row));
      }
      covered_.push_back(is_covered(row));
    }
  }

  int axis_of(size_t input) const {
    return run_.slices.empty() ? kNoAxis : run_.layout.inputs[input].axis;
  }

  // Limits only rise, so a row that is covered stays so.
  bool is_covered(int64_t row) const noexcept {
    if (!config_.in_half) return true;
    std::lock_guard lock(guard_.mutex_);
    for (size_t i = 0; i < std::min(run_.inputs.size(), guard_.peaks_.size()); ++i) {
      if (!guard_.peaks_[i].covers(run_.inputs[i], axis_of(i), row)) return false;
    }
    return true;
  }

  // Whether an integer can wrap. No other row vouches for that, however near its values are.
  bool may_wrap(int64_t row) const {
    for (size_t i = 0; i < std::min(run_.inputs.size(), config_.input_limits.size()); ++i) {
      if (extents_[row * run_.inputs.size() + i].peak() >= config_.input_limits[i]) return true;
    }
    return false;
  }

  // Whether a row that has been measured is to be compared whatever its ranges are.
  bool stands_out(int64_t row) const {
    return may_wrap(row) || !(covered_[row] || is_covered(row));
  }

  // Fills in `measures_`. Returns false if the device gave NaN, which is never trusted in float16.
  bool measure(int64_t row) {
    measures_.clear();
    auto add = [&](const Extent& extent) {
      float oddities = extent.has_nan ? 2 + 2 * extent.has_infinity : extent.has_infinity;
      measures_.insert(measures_.end(), {extent.highest, -extent.lowest, extent.norm, oddities});
    };
    // An overflow tends to show in the outputs, even where the inputs are only token ids.
    bool gave_nan = false;
    for (size_t i = 0; config_.in_half && i < run_.outputs.size(); ++i) {
      TensorView output = run_.outputs[i].view();
      if (facts(output.dtype).is_integer) continue;
      int axis = run_.layout.outputs[i].axis;
      bool has_rows = !run_.slices.empty() && carries(output.shape, axis, run_.rows);
      Extent extent = extent_of(output, has_rows ? axis : kNoAxis, row);
      gave_nan |= extent.has_nan;
      add(extent);
    }
    // Two inputs may each be harmless where the other is small.
    size_t joint = measures_.size();
    measures_.push_back(1);
    measure_inputs();
    size_t count = run_.inputs.size(), first = row < real_rows_ ? row * count : 0;
    for (const Extent& extent : std::span(extents_).subspan(first, count)) {
      add(extent);
      if (config_.in_half) measures_[joint] *= std::max(extent.peak(), 1.f);
    }
    if (measures_[joint] == 1) measures_[joint] = 0;  // Nothing is large.
    return !gave_nan;
  }

  bool is_trusted(int64_t row) {
    if (!measure(row) || stands_out(row)) return false;
    std::lock_guard lock(guard_.mutex_);
    return guard_.ranges_.trusts(measures_);
  }

  // `source` is a row with the same inputs as `row`.
  bool compare(int64_t row, int64_t source) try {
    Time start = Clock::now();
    if (!is_split()) source = 0;
    if (expected_.source != source) expected_ = expect(source);
    std::optional<std::string> fault = first_fault(row, run_.outputs, run_.rows);
    compared_.push_back(row);
    if (config_.cpu) measure(row);  // A further run on the device would overwrite its outputs.
    if (fault && is_split()) {
      std::vector<Tensor> alone(run_.outputs.size());
      (run_.device.*run_.method)(Row(run_, row).views, alone, run_.stop);
      if (!first_fault(row, alone, 1)) return false;
    }
    // Filler would vouch for its row many times over.
    if (config_.cpu && row < real_rows_) record(row, !fault);
    if (fault) throw wrong_answer(*fault);
    seconds += seconds_between(start, Clock::now());
    return true;
  } catch (const LacksKernel&) {
    return true;
  }

  void record(int64_t row, bool agreed) {
    bool is_explained = !agreed && stands_out(row);
    std::lock_guard lock(guard_.mutex_);
    agreed ? guard_.ranges_.record_agreement(measures_)
           : guard_.ranges_.record_fault(measures_, is_explained);
    for (size_t i = 0; i < std::min(run_.inputs.size(), guard_.peaks_.size()); ++i) {
      guard_.peaks_[i].record(run_.inputs[i], axis_of(i), row, agreed);
    }
    for (size_t i = 0; i < run_.outputs.size(); ++i) {
      guard_.signs_[i] |= signs_of(config_.rules[i], expected_.outputs[i].view());
    }
  }

  bool is_split() const { return run_.rows > 1 && run_.takes_one_row; }

  // Some engines load a model for the CPU, and only then find that they cannot run it there.
  struct LacksKernel {};

  // With a `share`, the inputs are jittered first. There are no outputs if none can be.
  Expected expect(int64_t source, double share = 0, unsigned seed = 0) const {
    size_t count = run_.outputs.size() + config_.scored_outputs.size();
    Expected result{std::vector<Tensor>(count), is_split() ? 1 : run_.rows, source};
    std::optional<Row> row;
    if (is_split()) row.emplace(run_, source);
    std::vector inputs = row ? row->views : std::vector(run_.inputs.begin(), run_.inputs.end());
    std::vector<Tensor> jittered(share ? inputs.size() : 0);
    bool has_moved = false;
    for (size_t i = 0; i < jittered.size(); ++i) {
      if (!jitter(inputs[i], share, seed * inputs.size() + i, jittered[i])) continue;
      inputs[i] = jittered[i].view(), has_moved = true;
    }
    if (share && !has_moved) return {};
    if (!config_.cpu) {
      (run_.device.*run_.method)(inputs, result.outputs, run_.stop);
      return result;
    }
    std::lock_guard lock(guard_.cpu_mutex_);
    try {
      (*config_.cpu.*run_.method)(inputs, result.outputs, run_.stop);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::model) throw LacksKernel();
      throw;
    }
    return result;
  }

  // What the row's caller would get of an output with so many rows: no other row, and no padding.
  TensorView own_part(size_t i, const Tensor& output, int64_t rows, int64_t row,
                      Tensor& copy) const {
    const OutputLayout& layout = run_.layout.outputs[i];
    if (run_.slices.empty()) return output.view();
    if (!carries(output.shape, layout.axis, rows)) {
      if (run_.rows == 1) return output.view();
      throw cannot_be_joined(layout);
    }
    Shape own = output.shape;
    own[layout.axis] = 1;
    for (auto [axis, source] : layout.trims) {
      int64_t length = owner_of(run_, row).request->inputs[source.input].shape[source.axis];
      bool is_padded = length < run_.inputs[source.input].shape[source.axis];
      if (is_padded && axis < own.rank) own[axis] = std::min(own[axis], length);
    }
    return cut(output.view(), layout.axis, rows == 1 ? 0 : row, own, copy);
  }

  std::optional<std::string> differs(size_t i, int64_t row, const Tensor& got, int64_t rows) const {
    Tensor a, b;
    std::unique_lock lock(guard_.mutex_);
    int signs = guard_.signs_[i];
    lock.unlock();
    return difference(config_.rules[i], own_part(i, expected_.outputs[i], expected_.rows, row, a),
                      own_part(i, got, rows, row, b), signs);
  }

  // Whether each label that differs is a near tie: by the scores that it was picked from, or
  // because the CPU gives it too once the inputs are moved by about as much as rounding moves them.
  bool is_close_call(size_t i, int64_t row, const Tensor& got, int64_t rows) const {
    Tensor a, b, other;
    TensorView wanted = own_part(i, expected_.outputs[i], expected_.rows, row, a);
    TensorView given = own_part(i, got, rows, row, b);
    bool is_alike = wanted.dtype == given.dtype && wanted.shape == given.shape;
    if (!config_.cpu || !is_alike || !holds_labels(config_.rules[i], given)) return false;
    CloseCalls calls(wanted, given);
    double share = config_.rules[i].typical * kRounding;
    for (size_t k = 0; k < expected_.outputs.size(); ++k) {
      const Tensor& scores = expected_.outputs[k];
      // Those that only the CPU gives have the rows and the padding of their labels.
      bool is_added = k >= run_.outputs.size();
      size_t like = is_added ? config_.scored_outputs[k - run_.outputs.size()] : k;
      if (is_added ? like != i : holds_labels(config_.rules[k], scores.view())) continue;
      int axis = run_.layout.outputs[like].axis;
      if (run_.rows > 1 && !carries(scores.shape, axis, expected_.rows)) continue;
      calls.excuse_by_scores(own_part(like, scores, expected_.rows, row, other), 2 * share);
    }
    for (int turn = 0, fruitless = 0; calls.left() && turn < kMostJitters; ++turn) {
      Expected near;
      try {
        near = expect(expected_.source, turn % 2 ? share : -share, turn / 2);
      } catch (const Error& error) {  // The model may refuse the new values.
        if (error.kind() != ErrorKind::input && error.kind() != ErrorKind::inference) throw;
      }
      if (near.outputs.empty()) break;
      size_t before = calls.left();
      calls.excuse_by_labels(own_part(i, near.outputs[i], near.rows, row, other));
      fruitless = calls.left() == before ? fruitless + 1 : 0;
      if (fruitless == kFruitlessJitters) break;
    }
    return !calls.left();
  }

  std::optional<std::string> first_fault(int64_t row, std::span<const Tensor> got, int64_t rows) {
    for (size_t i = 0; i < got.size(); ++i) {
      std::optional<std::string> fault = differs(i, row, got[i], rows);
      if (fault && !is_random(i, row) && !is_close_call(i, row, got[i], rows)) {
        return "output '" + run_.layout.outputs[i].name + "': " + *fault;
      }
    }
    return std::nullopt;
  }

  // Whether the CPU does not give this output twice, so that nothing can be compared with it.
  bool is_random(size_t i, int64_t row) {
    std::unique_lock lock(guard_.mutex_);
    if (guard_.outputs_[i] != Steadiness::unknown) return guard_.outputs_[i] == Steadiness::random;
    lock.unlock();
    bool varies = false;
    for (int turn = 0; turn < kRunsToShowSteady && !varies; ++turn) {
      varies = differs(i, row, expect(expected_.source).outputs[i], expected_.rows).has_value();
    }
    lock.lock();
    guard_.outputs_[i] = varies ? Steadiness::random : Steadiness::steady;
    return varies;
  }

  // It says nothing of the ranges that are known, which other callers' values have set.
  Error wrong_answer(const std::string& fault) const {
    std::optional<std::string> too_large = beyond_float16(config_, run_);
    const char* cause =
        config_.in_half
            ? "a value may overflow or vanish in float16 inside the "
              "model, or a label be a close call"
            : "the device gets this shape or these values wrong, or an integer passes 32 bits";
    return {too_large ? ErrorKind::input : ErrorKind::inference,
            "on this request, " + config_.device + " differs from the CPU by more than " +
                config_.precision + " explains: " + fault + "; " + too_large.value_or(cause) +
                kAccept};
  }

  DeviceGuard& guard_;
  const GuardConfig& config_;
  const GuardedRun& run_;
  Expected expected_;
  std::vector<int64_t> compared_;
  std::vector<Extent> extents_;  // Of each input of each row but the filler.
  std::vector<bool> covered_;    // Whether each of those rows was within the peaks before the run.
  std::vector<float> measures_;
  int64_t real_rows_;
};

DeviceGuard::DeviceGuard(GuardConfig& config)
    : config_(std::move(config)),
      ranges_(config_.rows_to_trust, config_.rows_after_fault, config_.in_half),
      peaks_(config_.in_half ? config_.input_names.size() : 0, Peaks(config_.rows_after_fault)),
      signs_(config_.rules.size()),
      outputs_(config_.rules.size(), Steadiness::unknown) {
  if (config_.cpu) config_.cpu->use_threads(config_.cpu_threads);
}

DeviceGuard::~DeviceGuard() { dispose(config_.cpu, fork_generation()); }

DeviceGuard::ShapeKey DeviceGuard::key_of(std::span<const TensorView> inputs) const {
  ShapeKey key;
  for (const TensorView& input : inputs) {
    key.insert(key.end(), input.shape.begin(), input.shape.end());
    key.push_back(-1);
  }
  if (config_.compiles_shapes || shapes_.size() < kExactShapes || shapes_.contains(key)) return key;
  for (int64_t& size : key) {
    auto bits = static_cast<uint64_t>(size);
    if (size > 4) size = -4 * int64_t(std::bit_width(bits)) - std::min(std::countr_zero(bits), 3);
  }
  return key;
}

double DeviceGuard::run(const GuardedRun& run) {
  // With nothing to compare with, this is the one overflow that can be known.
  if (auto cause = config_.cpu ? std::nullopt : beyond_float16(config_, run)) {
    throw Error(ErrorKind::input, *cause + kAccept);
  }
  std::unique_lock lock(mutex_);
  ShapeKey key = key_of(run.inputs);
  auto found = shapes_.find(key);
  ShapeRecord known = found == shapes_.end() ? ShapeRecord() : found->second;
  lock.unlock();
  bool is_split = run.rows > 1 && run.takes_one_row;
  if (!known.is_sound && is_split) return run_rows(run);

  Check check(*this, run);
  double seconds = 0;
  if (config_.inner) {
    seconds = config_.inner->run(run);
  } else {
    (run.device.*run.method)(run.inputs, run.outputs, run.stop);
  }
  if (!config_.cpu && !is_split) return 0;
  run.layout.check_result(run.inputs, run.outputs);
  int64_t telling = known.telling_rows == run.rows ? run.rows : telling_rows(run);
  bool is_new = telling > known.telling_rows || !known.is_sound;
  bool is_sound = check.passes(is_new, telling);
  if (is_new || !is_sound) {
    lock.lock();
    if (shapes_.size() == kMostShapes) shapes_.clear();
    ShapeRecord& record = shapes_[key];
    record = {record.is_sound && is_sound, std::max(record.telling_rows, telling)};
    lock.unlock();
  }
  return seconds + check.seconds + (is_sound ? 0 : run_rows(run));
}

double DeviceGuard::run_rows(const GuardedRun& run) {
  double seconds = 0;
  std::vector<Tensor> results(run.outputs.size());
  for (int64_t row = 0; row < run.rows; ++row) {
    Row inputs(run, row);
    Slice owner{owner_of(run, row).request, 0, 1};
    seconds += this->run(
        {run.layout, run.device, run.method, run.stop, inputs.views, results, {&owner, 1}});
    for (size_t i = 0; i < results.size(); ++i) {
      int axis = run.layout.outputs[i].axis;
      Shape whole = results[i].shape;
      bool is_one_row = carries(whole, axis, 1) && results[i].dtype != DType::text;
      if (is_one_row) whole[axis] = run.rows;
      if (!is_one_row || (row > 0 && whole != run.outputs[i].shape)) {
        throw cannot_be_joined(run.layout.outputs[i]);
      }
      if (row == 0) run.outputs[i].allocate(results[i].dtype, whole);
      Pieces from(results[i].view(), axis), to(run.outputs[i].view(), axis);
      for (size_t block = 0; block < from.blocks; ++block) {
        std::memcpy(to.at(block, row), from.at(block, 0), from.bytes);
      }
    }
  }
  return seconds;
}

}  // namespace asyncnnfw
