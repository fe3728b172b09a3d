#pragma once

#include <optional>
#include <set>

#include "engines/engine.h"
#include "engines/litert/api.h"

namespace asyncnnfw::litert {

struct Recipe {
  const Api* api;
  std::shared_ptr<void> environment;
  std::shared_ptr<const Blob> blob;
  size_t signature = 0;
  std::set<size_t> variable_inputs;
  int32_t accelerators = kCpu;  // With another bit set, the CPU takes only what that one cannot.
  std::map<std::string, std::string> options;  // TOML, by the name of the part that reads it.
  // XNNPACK packs the weights into this file once, and later plans map them from there.
  std::shared_ptr<MemoryFile> weight_cache;
  bool only_asking = false;  // Whether the plan is made for its messages, and will never run.

  void set_threads(int threads);
};

// The model has an output that its operator allocates, which LiteRT cannot hand over.
struct DynamicOutput : Error {
  using Error::Error;
};

// One compiled copy of a model. One thread uses it at a time.
class Plan {
 public:
  Plan(Recipe recipe, const Model& model);
  Plan(const Plan&) = delete;

  // Has the operators check their types, and their shapes at the size that the file gives.
  void prepare() { read_output_shapes(true); }
  bool suits(std::span<const TensorView> inputs) const { return !sized_ || fits(inputs); }
  bool broken() const { return broken_; }
  std::string take_messages();
  void run(std::span<const TensorView> inputs, std::span<Tensor> outputs, std::stop_token stop);

 private:
  // LiteRT's view of our memory for one tensor, kept for as long as it stays right.
  struct Binding {
    DType dtype;
    Shape shape;
    std::byte* data = nullptr;
    size_t size = 0;
    Owned buffer{nullptr, nullptr};
    size_t room = 0;               // For an output that has outgrown what LiteRT predicted.
    std::optional<size_t> origin;  // An earlier binding that is the same tensor.
    Tensor variable;               // What an operator may write to, in place of our input.
  };

  void compile();
  bool fits(std::span<const TensorView> inputs) const;
  void check_acceleration() const;
  void resize(std::span<const TensorView> inputs);
  void read_output_shapes(bool allocate);
  void bind(size_t binding, const Shape& shape, std::byte* data, size_t size);
  void bind_outputs(std::span<Tensor> outputs);
  size_t output_bytes(size_t i) const;
  bool would_overrun() noexcept;
  bool make_room();
  [[noreturn]] void fail(const std::string& what);

  Recipe recipe_;
  const Api& api_;
  size_t input_count_;
  bool sized_ = false, broken_ = false;
  std::stop_token stop_;
  std::vector<Binding> bindings_;  // Inputs, then outputs.
  std::vector<Handle> buffers_;
  std::vector<Dimensions> output_dims_;  // As LiteRT last gave them.
  Owned model_{nullptr, nullptr}, options_{nullptr, nullptr}, compiled_{nullptr, nullptr};
};

}  // namespace asyncnnfw::litert
