#pragma once

#include "engines/engine.h"
#include "scheduler/device_guard.h"
#include "scheduler/known_failures.h"
#include "scheduler/policy.h"
#include "scheduler/stats.h"

namespace asyncnnfw {

// Takes one worker's batches through its runner.
class Executor {
 public:
  Executor(const BatchLayout& layout, const DevicePolicy& policy, KnownFailures& failures,
           std::unique_ptr<Runner> runner, std::shared_ptr<DeviceGuard> guard);
  ~Executor();

  // Leaves each slice with its rows in its request's outputs, or with an error, unless its request
  // has ended. May reorder the slices.
  void execute(std::span<Slice> slices, const std::stop_token& stop) noexcept;

  void use_threads(int threads) { runner_->use_threads(threads); }

  std::vector<RunRecord> runs;  // One for each call of the engine, until the owner clears it.

 private:
  using Method = decltype(&Runner::run);

  void run(std::span<Slice>& slices, Method method, const std::stop_token& stop);
  bool attempt(std::span<Slice> slices, Method method, const std::stop_token& stop);
  void run_or_halve(std::span<Slice> slices, const std::stop_token& stop) noexcept;
  void run_at_own_length(std::span<Slice> alone, const std::stop_token& stop) noexcept;
  void run_suspects(std::span<Slice> slices, const std::stop_token& stop) noexcept;
  void fail(Slice& slice) noexcept;

  const BatchLayout& layout_;
  const DevicePolicy& policy_;
  KnownFailures& failures_;
  std::span<const int64_t> lengths_;  // The policy's, except in `run_at_own_length`.
  std::unique_ptr<Runner> runner_;
  SharedHeap* const heap_;              // Null unless batches are made in the runner's memory.
  std::shared_ptr<DeviceGuard> guard_;  // Null on the CPU.
  std::vector<Tensor> inputs_, outputs_;
  std::vector<TensorView> input_views_, output_views_;
};

}  // namespace asyncnnfw
