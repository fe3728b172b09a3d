#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "engines/engine.h"

namespace asyncnnfw::openvino {

// Each run that fails costs a compilation. So once one has, this keeps inputs of impossible shapes
// from the engine. It asks OpenVINO's shape inference, once for each set of shapes.
class Screen {
 public:
  // Returns why the model cannot take inputs of these shapes, if it cannot.
  using Objection = std::function<std::optional<Error>(std::span<const TensorView>)>;

  // Shape inference also objects on behalf of a branch that a run would not take. So for a model
  // that `branches`, an objection counts only once a run has failed with the same shapes and the
  // same values in its small integer inputs, which is what such a model chooses by.
  Screen(Objection objection, bool branches)
      : objection_(std::move(objection)), branches_(branches) {}

  // Throws the objection to these inputs, if there is one.
  void check(std::span<const TensorView> inputs) {
    if (!has_failed_) return;
    if (auto objection = find(inputs, !branches_)) throw *objection;
  }

  void note_failure(std::span<const TensorView> inputs) {
    has_failed_ = true;
    find(inputs, true);
  }

 private:
  static constexpr size_t kMostKnown = 1 << 14;
  static constexpr size_t kSmall = 8;  // Elements.

  std::optional<Error> find(std::span<const TensorView> inputs, bool may_ask) {
    std::string key;
    for (const TensorView& input : inputs) {
      key += input.shape.text();
      bool is_whole = facts(input.dtype).is_integer || input.dtype == DType::boolean;
      if (branches_ && is_whole && input.shape.elements() <= kSmall) {
        key.append(reinterpret_cast<const char*>(input.data), input.bytes());
      }
    }
    std::unique_lock lock(mutex_);
    if (auto found = known_.find(key); found != known_.end()) return found->second;
    if (!may_ask) return std::nullopt;
    lock.unlock();
    std::optional<Error> objection = objection_(inputs);
    lock.lock();
    if (known_.size() >= kMostKnown) known_.clear();
    return known_[key] = objection;
  }

  const Objection objection_;
  const bool branches_;
  std::atomic<bool> has_failed_{false};
  std::mutex mutex_;  // Guards `known_`.
  std::map<std::string, std::optional<Error>> known_;
};

}  // namespace asyncnnfw::openvino
