#include "scheduler/executor.h"

#include "engines/direct.h"
#include "scheduler/rows.h"

namespace asyncnnfw {
namespace {

// A lone request takes the very memory that the engine wrote, unless it is small enough that
// keeping the address steady for the engine is worth a copy.
constexpr size_t kHandOverBytes = 16 << 10;

void hand_over(std::span<Tensor> outputs, Request& request) {
  request.outputs.resize(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    Tensor& output = outputs[i];
    size_t bytes = output.bytes();
    if (bytes >= kHandOverBytes && !output.buffer.is_shared() &&
        output.buffer.capacity() <= 2 * bytes) {
      request.outputs[i] = std::move(output);
    } else {
      request.outputs[i].assign(output.view());
    }
  }
}

}  // namespace

Executor::Executor(const BatchLayout& layout, const DevicePolicy& policy, KnownFailures& failures,
                   std::unique_ptr<Runner> runner, std::shared_ptr<DeviceGuard> guard)
    : layout_(layout),
      policy_(policy),
      failures_(failures),
      lengths_(policy.lengths),
      runner_(std::move(runner)),
      heap_(guard && guard->keeps_outputs() ? nullptr : runner_->share_memory()),
      guard_(std::move(guard)),
      inputs_(layout.inputs.size()),
      outputs_(layout.outputs.size()),
      input_views_(layout.inputs.size()),
      output_views_(layout.outputs.size()) {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    // Text is pointers, which another process must not be able to change.
    if (layout.inputs[i].dtype != DType::text) inputs_[i].buffer.draw_from(heap_);
  }
}

Executor::~Executor() { dispose(runner_, fork_generation()); }

void Executor::execute(std::span<Slice> slices, const std::stop_token& stop) noexcept {
  run_or_halve(slices, stop);
  for (auto* tensors : {&inputs_, &outputs_}) {
    for (Tensor& tensor : *tensors) tensor.buffer.trim();
  }
  if (heap_) heap_->trim();
}

// A batch that fails is halved until the requests at fault run alone: about 2 log n more runs for
// one bad request, and fewer than 2n however many there are.
void Executor::run_or_halve(std::span<Slice> slices, const std::stop_token& stop) noexcept {
  try {
    return run(slices, &Runner::run, stop);
  } catch (const Crash& crash) {
    // Each crash costs a load of the model, and each overrun the whole limit, so halving is no use.
    if (crash.kind() != ErrorKind::overrun) return run_suspects(slices, stop);
    if (slices.size() == 1) return fail(slices[0]);
    for (Slice& slice : slices) run_or_halve({&slice, 1}, stop);
    return;
  } catch (...) {
    if (slices.size() == 1) {
      fail(slices[0]);
      return run_at_own_length(slices, stop);
    }
  }
  run_or_halve(slices.first(slices.size() / 2), stop);
  run_or_halve(slices.subspan(slices.size() / 2), stop);
}

// A request that has failed alone may have been padded beyond the most that the model takes.
void Executor::run_at_own_length(std::span<Slice> alone, const std::stop_token& stop) noexcept {
  const Request& request = *alone[0].request;
  if (lengths_.empty() || !request.paddable || request.as_is || request.ended ||
      alone[0].error->kind() == ErrorKind::input || alone[0].error->kind() == ErrorKind::costly ||
      row_elements(layout_, request.inputs, lengths_) == request.row_elements) {
    return;
  }
  alone[0].error.reset();
  lengths_ = {};
  run_or_halve(alone, stop);
  lengths_ = policy_.lengths;
}

void Executor::run_suspects(std::span<Slice> slices, const std::stop_token& stop) noexcept {
  for (Slice& slice : slices) {
    try {
      std::span<Slice> alone(&slice, 1);
      run(alone, &Runner::run_suspect, stop);
    } catch (...) {
      fail(slice);
    }
  }
}

// Gives the slice, which ran alone, the exception that is being handled.
void Executor::fail(Slice& slice) noexcept {
  Error error = current_error(ErrorKind::inference).for_a_caller();
  if (error.kind() == ErrorKind::costly) failures_.add(*slice.request, error);
  slice.error = std::move(error);
}

// Narrows `slices` to those whose requests have not ended, and are not known to fail.
void Executor::run(std::span<Slice>& slices, Method method, const std::stop_token& stop) {
  for (Slice& slice : slices) slice.error = failures_.find(*slice.request);
  do {
    auto gone =
        std::ranges::partition(slices, [](auto& s) { return !s.request->ended && !s.error; });
    slices = slices.first(slices.size() - gone.size());
  } while (!slices.empty() && !attempt(slices, method, stop));
}

bool Executor::attempt(std::span<Slice> slices, Method method, const std::stop_token& stop) {
  RunRecord record;
  for (const Slice& slice : slices) {
    record.rows += slice.rows;
    record.elements += slice.rows * slice.request->row_elements;
  }
  int64_t rows = slices[0].request->as_is ? record.rows : policy_.filled(record.rows);
  // Only a request that runs alone can have optional inputs.
  inputs_.resize(slices[0].request->inputs.size());
  input_views_.resize(inputs_.size());
  if (!merge(layout_, slices, rows, inputs_, lengths_)) return false;
  for (size_t i = 0; i < inputs_.size(); ++i) input_views_[i] = inputs_[i].view();
  record.padding = rows * row_elements(layout_, input_views_) - record.elements;

  if (layout_.nan_runs_alone && slices.size() > 1 && std::ranges::any_of(input_views_, holds_nan)) {
    throw Error(ErrorKind::inference, "a request that holds NaN must run alone");
  }
  runs.push_back(record);
  for (Slice& slice : slices) slice.batch_size = record.rows;
  Time start = Clock::now();
  double comparing = 0;  // It is left out, because the pool learns the device's speed from this.
  if (EngineUse use; !guard_) {
    (*runner_.*method)(input_views_, outputs_, stop);
  } else if (!policy_.merge || slices[0].request->as_is) {
    comparing = guard_->run({layout_, *runner_, method, stop, input_views_, outputs_});
  } else {
    comparing = guard_->run({layout_, *runner_, method, stop, input_views_, outputs_, slices, rows,
                             policy_.filled(1) == 1});
  }
  runs.back().seconds = seconds_between(start, Clock::now()) - comparing;

  layout_.check_result(input_views_, outputs_);
  if (slices[0].whole() && slices[0].rows == rows && record.padding == 0) {
    hand_over(outputs_, *slices[0].request);
    return true;
  }
  for (size_t i = 0; i < outputs_.size(); ++i) output_views_[i] = outputs_[i].view();
  try {
    split(layout_, slices, rows, inputs_, output_views_);
  } catch (const Error& error) {
    throw Error(error.kind(), error.what() + std::string("; open with batching=False"));
  }
  return true;
}

}  // namespace asyncnnfw
