#include "engines/indices.h"

#include <iomanip>
#include <sstream>
#include <utility>

#include "support/error.h"

namespace asyncnnfw {
namespace {

class CheckedModel final : public Model {
 public:
  CheckedModel(std::shared_ptr<Model> model, const Settings& settings)
      : Model(*model), inner(std::move(model)) {
    graph.inputs = inputs;
    std::istringstream fields(settings.at("index_inputs"));
    for (tflite::IndexInput use;
         fields >> use.input >> use.limit >> use.table_input >> use.axis >> use.from_end;) {
      int rank = use.table_input < 0 ? kMaxRank : inputs.at(use.table_input).shape.rank;
      if (use.axis < 0) use.axis += rank;
      if (use.input < std::ssize(inputs) && use.axis >= 0 && use.axis < rank) {
        graph.index_inputs.push_back(use);
      }
    }
    std::istringstream positions(settings.contains("not_empty") ? settings.at("not_empty") : "");
    for (size_t i; positions >> i && i < inputs.size();) not_empty.push_back(i);
    if (!settings.contains("index_guard")) return;
    guarded = settings.at("index_guard");
    outputs.pop_back();
  }

  std::unique_ptr<Runner> make_runner() override;

  const std::shared_ptr<Model> inner;
  tflite::Graph graph;
  std::vector<size_t> not_empty;
  std::string guarded;
};

class CheckedRunner final : public Runner {
 public:
  explicit CheckedRunner(std::shared_ptr<const CheckedModel> model)
      : model_(std::move(model)),
        runner_(model_->inner->make_runner()),
        results_(model_->inner->outputs.size()) {}

  void run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
           std::stop_token stop) override {
    check_indices(model_->graph, inputs);
    // The engine writes to the caller's own buffers, whose addresses tend to repeat.
    std::ranges::swap_ranges(outputs, results_);
    runner_->run(inputs, results_, stop);
    std::ranges::swap_ranges(outputs, results_);
    for (size_t i : model_->not_empty) {
      if (inputs[i].bytes() > 0 || std::ranges::none_of(outputs, &Tensor::bytes)) continue;
      throw Error(ErrorKind::input, "input '" + model_->inputs[i].name +
                                        "' is empty, and this engine would then fill the result "
                                        "with an earlier request's values; use another engine");
    }
    if (results_.size() == outputs.size()) return;
    if (results_.back().bytes() == 0 || number_at(results_.back().view(), 0) != 0) {
      throw Error(ErrorKind::inference,
                  "the model computed an index that is out of range for " + model_->guarded);
    }
  }

  void use_threads(int threads) noexcept override { runner_->use_threads(threads); }

 private:
  std::shared_ptr<const CheckedModel> model_;
  std::unique_ptr<Runner> runner_;
  std::vector<Tensor> results_;
};

std::unique_ptr<Runner> CheckedModel::make_runner() {
  return std::make_unique<CheckedRunner>(
      std::static_pointer_cast<const CheckedModel>(shared_from_this()));
}

template <class Int>
void check_fits(const TensorSpec& spec, const TensorView& input, const char* engine) {
  for (Int value : std::span(reinterpret_cast<const Int*>(input.data), input.shape.elements())) {
    if (std::in_range<int32_t>(value)) continue;
    throw Error(ErrorKind::input, "input '" + spec.name + "' holds " + std::to_string(value) +
                                      ", but " + engine +
                                      " computes integers in 32 signed bits; use another engine");
  }
}

}  // namespace

void check_fits_int32(const TensorSpec& spec, const TensorView& input, const char* engine) {
  if (input.dtype == DType::i64) check_fits<int64_t>(spec, input, engine);
  if (input.dtype == DType::u64) check_fits<uint64_t>(spec, input, engine);
  if (input.dtype == DType::u32) check_fits<uint32_t>(spec, input, engine);
}

std::shared_ptr<Model> with_index_checks(std::shared_ptr<Model> model, const Settings& settings) {
  if (!settings.contains("index_inputs")) return model;
  return std::make_shared<CheckedModel>(std::move(model), settings);
}

void check_indices(const tflite::Graph& graph, std::span<const TensorView> inputs) {
  for (const tflite::IndexInput& use : graph.index_inputs) {
    const TensorView& indices = inputs[use.input];
    int64_t limit = use.table_input < 0 ? use.limit : inputs[use.table_input].shape[use.axis];
    int64_t first = use.from_end ? -limit : 0;
    for (size_t i = 0, count = indices.shape.elements(); i < count; ++i) {
      double index = number_at(indices, i);
      if (index > first - 1.0 && index < limit) continue;  // A Cast truncates floats.
      std::ostringstream message;
      message << "input '" << graph.inputs[use.input].name << "' needs indices from " << first
              << " to " << limit - 1 << ", got " << std::setprecision(19) << index;
      throw Error(ErrorKind::input, message.str());
    }
  }
}

}  // namespace asyncnnfw
