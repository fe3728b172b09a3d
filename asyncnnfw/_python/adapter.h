// A Python callable as a Model. To the scheduler its runners are like any others.
#pragma once

#include <optional>

#include "engines/engine.h"
#include "interpreter.h"

namespace asyncnnfw::python {

// One call, which runner.pyx makes with the GIL held.
struct Invocation {
  std::vector<Tensor> inputs;  // Copies, which the function is free to keep or change.
  Tensor* outputs;
  std::optional<Error> error;

  // The cause may be null.
  void fail(const char* message, PyObject* cause) noexcept {
    error = make_error(ErrorKind::inference, message);
    try {
      if (cause) error->cause = Cause::hold(cause);
    } catch (const std::bad_alloc&) {
    }
  }
};

using Invoke = void (*)(PyObject* function, Invocation& invocation);

class FunctionModel : public Model {
 public:
  // Needs the GIL.
  FunctionModel(PyObject* function, Invoke invoke)
      : function_(Py_NewRef(function)), invoke_(invoke) {}
  ~FunctionModel() override {
    with_gil([&] {
      Py_DECREF(function_);
      Cause::release_dropped();
    });
  }

  std::unique_ptr<Runner> make_runner() override {
    return std::make_unique<FunctionRunner>(
        std::static_pointer_cast<FunctionModel>(shared_from_this()));
  }

 private:
  class FunctionRunner : public Runner {
   public:
    explicit FunctionRunner(std::shared_ptr<FunctionModel> model) : model_(std::move(model)) {}

    void run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
             std::stop_token) override {
      Invocation invocation{std::vector<Tensor>(inputs.size()), outputs.data(), {}};
      for (size_t i = 0; i < inputs.size(); ++i) invocation.inputs[i].assign(inputs[i]);
      bool called = with_gil([&] {
        Cause::release_dropped();
        model_->invoke_(model_->function_, invocation);
      });
      if (!called) throw Error(ErrorKind::closed, "the process is exiting");
      if (invocation.error) throw *invocation.error;
    }

   private:
    std::shared_ptr<FunctionModel> model_;
  };

  PyObject* function_;
  Invoke invoke_;
};

}  // namespace asyncnnfw::python
