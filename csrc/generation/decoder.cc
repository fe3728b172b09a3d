#include "generation/decoder.h"

#include <cstring>
#include <numeric>

#include "support/process.h"

namespace asyncnnfw::generation {
namespace {

// For integers and flags, on a little-endian machine.
void put(Tensor& tensor, int64_t index, int64_t value) {
  size_t size = item_size(tensor.dtype);
  std::memcpy(tensor.buffer.data() + index * size, &value, size);
}

}  // namespace

Decoder::Decoder(std::unique_ptr<Runner> runner, Layout layout, int slots, int64_t most_tokens)
    : runner_(std::move(runner)),
      heap_(runner_->share_memory() ? *runner_->share_memory() : own_heap_.emplace()),
      cache(heap_, layout.cache, slots, most_tokens),
      layout_(std::move(layout)),
      most_tokens_(most_tokens),
      inputs_(layout_.inputs.size()),
      outputs_(1 + layout_.cache.size()),
      past_(std::make_unique<Grid>(heap_, layout_.cache, slots, most_tokens)),
      present_(std::make_unique<Grid>(heap_, layout_.cache, slots, most_tokens)) {}

void Decoder::step(const std::vector<Row>& rows, std::stop_token stop) {
  Extent extent{std::ssize(rows), 0, std::ssize(rows.at(0).tokens)};
  for (const Row& row : rows) extent.past = std::max(extent.past, cache.held(row.slot));
  if (extent.past + extent.added > most_tokens_) {
    throw Error(ErrorKind::inference, "the step does not fit in the cache");
  }
  if (method.filler && extent.rows == 1 && extent.added == 1 && extent.past > 0) {
    // What its past holds does not matter. Where it is as long as the stream's, it stays so from
    // step to step, and a copied batch need not be built again.
    bool may_be_short = method.in_place && method.sharing != Sharing::equal_lengths;
    int64_t held = may_be_short ? 1 : extent.past;
    if (cache.held(last_slot()) != held) cache.set_held(last_slot(), held);
    return step({rows[0], {last_slot(), rows[0].tokens}}, stop);
  }
  order_.resize(rows.size());
  method.in_place ? step_in_place(rows, extent, stop) : step_by_copying(rows, extent, stop);
}

void Decoder::step_in_place(const std::vector<Row>& rows, Extent extent, std::stop_token stop) {
  std::vector<int> slots;
  for (const Row& row : rows) slots.push_back(row.slot);
  int64_t first_row = cache.line_up(slots);
  for (size_t i = 0; i < slots.size(); ++i) order_[i] = cache.row(slots[i]) - first_row;
  run(rows, extent, cache.grid, cache.grid, first_row, stop);
  for (int slot : slots) cache.set_held(slot, cache.held(slot) + extent.added);
}

void Decoder::step_by_copying(const std::vector<Row>& rows, Extent extent, std::stop_token stop) {
  std::iota(order_.begin(), order_.end(), 0);
  if (std::exchange(past_stamps_, {}) != stamps(rows)) {
    past_->reshape(extent.past);
    for (int64_t i = 0; const Row& row : rows) {
      int64_t held = cache.held(row.slot), before = margin(row.slot, extent);
      past_->copy({i, before}, cache.grid, {cache.row(row.slot)}, held);
      // A mask does not hide a NaN.
      past_->zero({i++, before > 0 ? 0 : held}, extent.past - held);
    }
  }
  present_->reshape(extent.past + extent.added);
  run(rows, extent, *past_, *present_, 0, stop);
  for (int64_t i = 0; const Row& row : rows) {
    int64_t held = cache.held(row.slot), before = margin(row.slot, extent);
    cache.grid.copy({cache.row(row.slot), held}, *present_, {i++, before + held}, extent.added);
    cache.set_held(row.slot, held + extent.added);
  }
  std::swap(past_, present_);
  try {
    past_stamps_ = stamps(rows);
  } catch (const std::bad_alloc&) {  // The step is done, so it must not throw.
  }
}

void Decoder::run(const std::vector<Row>& rows, Extent extent, const Grid& past,
                  const Grid& present, int64_t first_row, std::stop_token stop) {
  std::vector<TensorView> inputs, places(1);
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (layout_.inputs[i].role == Role::past) {
      size_t tensor = places.size() - 1;
      inputs.push_back(past.view(tensor, first_row, extent.rows));
      places.push_back(present.view(tensor, first_row, extent.rows));
    } else {
      fill(layout_.inputs[i], rows, extent, inputs_[i]);
      inputs.push_back(inputs_[i].view());
    }
  }
  EngineUse use;
  heap_.trim();
  runner_->run_into(inputs, places, outputs_, stop);
  const Shape& shape = outputs_[0].shape;
  if (outputs_[0].dtype != DType::f32 || !Shape{extent.rows, 1, kDynamic}.admits(shape) ||
      shape[2] == 0) {
    throw Error(ErrorKind::model, "the model gave logits of shape " + shape.text() + " for " +
                                      std::to_string(extent.rows) + " rows");
  }
}

void Decoder::fill(const Input& input, const std::vector<Row>& rows, Extent extent,
                   Tensor& tensor) const {
  if (input.role == Role::has_past || input.role == Role::one) {
    tensor.allocate(input.dtype, input.rank == 0 ? Shape{} : Shape{1});
    return put(tensor, 0, input.role == Role::one || extent.past > 0);
  }
  int64_t width = extent.added + (input.role == Role::mask ? extent.past : 0);
  tensor.allocate(input.dtype, {extent.rows, width});
  for (size_t i = 0; i < rows.size(); ++i) {
    int64_t held = cache.held(rows[i].slot), before = margin(rows[i].slot, extent);
    for (int64_t k = 0; k < width; ++k) {
      put(tensor, order_[i] * width + k,
          input.role == Role::ids         ? rows[i].tokens[k]
          : input.role == Role::positions ? held + k
                                          : k >= before && k < before + held + extent.added);
    }
  }
}

int64_t Decoder::margin(int slot, Extent extent) const {
  return method.sharing == Sharing::padded_left ? extent.past - cache.held(slot) : 0;
}

std::vector<uint64_t> Decoder::stamps(const std::vector<Row>& rows) const {
  std::vector<uint64_t> stamps;
  for (const Row& row : rows) stamps.push_back(cache.stamp(row.slot));
  return stamps;
}

std::span<const float> Decoder::logits(size_t i) const {
  size_t count = outputs_[0].shape[2];
  return {reinterpret_cast<const float*>(outputs_[0].buffer.data()) + order_[i] * count, count};
}

void Decoder::release(int slot) noexcept {
  cache.release(slot);
  if (method.filler) cache.release(last_slot());
  if (method.in_place && cache.total_held() > 0) return;
  past_stamps_.clear();
  for (Grid* copy : {past_.get(), present_.get()}) copy->discard_beyond(2 * cache.total_held());
}

}  // namespace asyncnnfw::generation
