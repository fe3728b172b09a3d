#pragma once

#include "engines/engine.h"
#include "generation/cache.h"
#include "generation/method.h"

namespace asyncnnfw::generation {

// What an input of a decoder is given.
enum class Role {
  ids,        // [rows, new]
  mask,       // [rows, past + new]
  positions,  // [rows, new]
  has_past,   // One flag.
  one,        // The number of positions to give logits for.
  past,       // A tensor of the cache.
};

struct Input {
  Role role = Role::ids;
  DType dtype = DType::i64;
  int rank = 2;
};

// The model's first output is float32 logits for each row's last position. Then come the tensors of
// `cache`, whose pasts are among `inputs` in the same order.
struct Layout {
  std::vector<Input> inputs;
  std::vector<CacheTensor> cache;
};

// A model and its cache. One thread at a time may use it.
class Decoder {
  // These come first, because the cache is in one of the heaps.
  std::unique_ptr<Runner> runner_;
  std::optional<SharedHeap> own_heap_;  // For a runner in this process, which has none.
  SharedHeap& heap_;

 public:
  // The tokens that come next in a slot.
  struct Row {
    int slot = 0;
    std::vector<int32_t> tokens;
  };

  Decoder(std::unique_ptr<Runner> runner, Layout layout, int slots, int64_t most_tokens);

  // Adds the tokens to the cache. Rows have as many tokens as each other, and are such as `method`
  // lets share a step. If this throws, each slot holds what it did before.
  void step(const std::vector<Row>& rows, std::stop_token stop = {});
  // For the token after `rows[i]` of the last step.
  std::span<const float> logits(size_t i) const;
  void release(int slot) noexcept;
  int64_t held_tokens() const {
    return cache.total_held() - method.filler * cache.held(last_slot());
  }
  auto crashes() const { return runner_->crashes(); }
  void use_threads(int threads) noexcept { runner_->use_threads(threads); }

  Method method;
  Cache cache;

 private:
  // The batch's shape. Row `i` of the step is row `order_[i]` of the batch.
  struct Extent {
    int64_t rows, past, added;
  };
  void step_in_place(const std::vector<Row>& rows, Extent extent, std::stop_token stop);
  void step_by_copying(const std::vector<Row>& rows, Extent extent, std::stop_token stop);
  void run(const std::vector<Row>& rows, Extent extent, const Grid& past, const Grid& present,
           int64_t first_row, std::stop_token stop);
  void fill(const Input& input, const std::vector<Row>& rows, Extent extent, Tensor& tensor) const;
  int last_slot() const { return cache.slots() - 1; }
  // The padding before a slot's tokens.
  int64_t margin(int slot, Extent extent) const;
  std::vector<uint64_t> stamps(const std::vector<Row>& rows) const;

  const Layout layout_;
  const int64_t most_tokens_;
  std::vector<Tensor> inputs_, outputs_;
  std::vector<int64_t> order_;

  // An engine that does not work in place reads one of these and writes the other. What it wrote is
  // the next step's past as it stands, if that step has the same rows.
  std::unique_ptr<Grid> past_, present_;
  std::vector<uint64_t> past_stamps_;  // They identify the slots that `past_` copies.
};

}  // namespace asyncnnfw::generation
