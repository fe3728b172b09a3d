#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "engines/engine.h"

namespace asyncnnfw::openvino {

// Keeps inputs of impossible shapes from the engine. Each run that fails costs a compilation. And
// OpenVINO 2026.5 multiplies by weights without comparing the sizes, so that it reads other rows.
//
// It asks OpenVINO's shape inference, which takes milliseconds, once for each set of shapes. Until
// a run has failed, it does not ask about sizes that lie between two sets that were accepted.
class Screen {
 public:
  // Returns why the model cannot take inputs of these shapes, if it cannot.
  using Objection = std::function<std::optional<Error>(std::span<const TensorView>)>;

  // Shape inference also objects on behalf of a branch that a run would not take. So for a model
  // that `branches`, an objection counts only once a run has failed with the same shapes, and the
  // same values in the `branch_inputs`, which its branches depend on.
  Screen(Objection objection, bool branches, std::vector<size_t> branch_inputs)
      : objection_(std::move(objection)),
        branches_(branches),
        branch_inputs_(std::move(branch_inputs)) {}

  void check(std::span<const TensorView> inputs) {
    if (!has_failed_ && (branches_ || lies_between_accepted(inputs))) return;
    if (auto objection = find(inputs, !branches_)) throw *objection;
  }

  void note_failure(std::span<const TensorView> inputs) {
    has_failed_ = true;
    find(inputs, true);
  }

 private:
  static constexpr size_t kMostKnown = 1 << 14, kMostAccepted = 256;

  // The first axis of a matrix is left out, as the one that changes from batch to batch.
  static void each_size(std::span<const TensorView> inputs, auto visit) {
    for (const TensorView& input : inputs) {
      for (int axis = input.shape.rank > 1; axis < input.shape.rank; ++axis) {
        visit(input.shape[axis]);
      }
    }
  }

  bool lies_between_accepted(std::span<const TensorView> inputs) {
    std::lock_guard lock(mutex_);
    auto has_bound = [&](auto compare) {
      return std::ranges::any_of(accepted_, [&](const std::vector<int64_t>& bound) {
        size_t i = 0, held = 0;
        each_size(inputs, [&](int64_t size) { held += compare(bound.at(i++), size); });
        return held == i;
      });
    };
    return has_bound(std::less_equal()) && has_bound(std::greater_equal());
  }

  std::optional<Error> find(std::span<const TensorView> inputs, bool may_ask) {
    std::string key;
    for (const TensorView& input : inputs) key += input.shape.text();
    for (size_t i : branch_inputs_) {
      Text bytes(reinterpret_cast<const char*>(inputs[i].data), inputs[i].bytes());
      key += ' ' + std::to_string(std::hash<Text>()(bytes));
    }
    std::unique_lock lock(mutex_);
    if (auto found = known_.find(key); found != known_.end()) return found->second;
    if (!may_ask) return std::nullopt;
    lock.unlock();
    std::optional<Error> objection = objection_(inputs);
    lock.lock();
    if (known_.size() >= kMostKnown) known_.clear();
    if (!objection && !has_failed_ && accepted_.size() < kMostAccepted) {
      each_size(inputs, [&bound = accepted_.emplace_front()](int64_t n) { bound.push_back(n); });
    }
    return known_[key] = objection;
  }

  const Objection objection_;
  const bool branches_;
  const std::vector<size_t> branch_inputs_;
  std::atomic<bool> has_failed_{false};
  std::mutex mutex_;  // Guards the rest.
  std::deque<std::vector<int64_t>> accepted_;
  std::map<std::string, std::optional<Error>> known_;
};

}  // namespace asyncnnfw::openvino
