#pragma once

#include <mutex>
#include <span>

#include "engines/onert/api.h"

namespace asyncnnfw::onert {

// An nnfw session whose calls throw, with onert's own message. One thread uses it at a time.
class Session {
 public:
  explicit Session(const Api& api);
  Session(const Session&) = delete;
  // Waits for a run that `start` began: 1.30 and 1.31 abort otherwise, even if it is over.
  ~Session();

  template <ErrorKind failure, class... Parameters>
  void call(const Function<failure, Parameters...>& function, auto... arguments) {
    if (!function.address) missing(function.name);
    Messages messages;
    int status = function.address(handle_, arguments...);
    if (status != 0) fail(function.name, status, failure, explanation(messages));
  }

  // For the calls that load or compile a model. They use globals that have no lock, and among
  // them the settings, which an nnpackage's config file would leave to every later session.
  void set_up(const auto& function, auto... arguments) {
    Globals globals(api, config);
    call(function, arguments...);
  }

  // Borrows the weights. It takes TFLite too: circle is a superset in all that onert reads.
  void load_from_buffer(std::span<std::byte> model) {
    set_up(api.load_circle_from_buffer, reinterpret_cast<uint8_t*>(model.data()), model.size());
  }

  // With no buffer bound to an output that onert allocates, 1.30 and 1.31 fail the run if it has
  // a dynamic dimension. They never write to the one that this binds.
  void leave_output_inside(uint32_t index, const Info& info) {
    static std::byte unused;
    if (!info.shape().is_static()) call(api.set_output, index, info.type, &unused, sizeof unused);
  }

  void start() {
    call(api.run_async);
    running_ = true;
  }

  void finish() {
    running_ = false;
    call(api.await);
  }

  const Api& api;
  Config config;  // Process-wide settings, such as NUM_THREADS, that hold during `set_up`.

 private:
  class Globals {
   public:
    Globals(const Api& api, const Config& config);
    ~Globals();

   private:
    const Api& api_;
    std::lock_guard<std::mutex> lock_;
  };

  std::string explanation(const Messages& printed) const;
  [[noreturn]] static void missing(const char* name);
  [[noreturn]] static void fail(const char* name, int status, ErrorKind kind, std::string message);

  Handle* handle_ = nullptr;
  bool running_ = false;
};

}  // namespace asyncnnfw::onert
