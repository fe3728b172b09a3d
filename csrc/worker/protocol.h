// What a process and its worker process say to each other. Both come from one build.
//
// The child is started with its parent's id and a channel that holds a Job. It loads the model, and
// gives each of the job's other channels a thread and a runner.
//
//   Question                                  Answer
//   prepare                                   done, Description
//   run, threads, epoch, inputs, places       done, outputs
//   either                                    failed, Error
#pragma once

#include <cstring>
#include <type_traits>

#include "engines/engine.h"
#include "worker/channel.h"

namespace asyncnnfw::worker {

enum class Question { prepare, run };
enum class Answer { done, failed };

struct Job {
  std::string engine;
  ModelSpec spec;  // Without its blobs, for which the descriptors stand.
  int model_fd = -1, weights_fd = -1;
  bool float_io = false;
  std::vector<int> channels;  // The two descriptors of each.
};

// A loaded model, as far as the other process needs to know it.
struct Description {
  std::vector<TensorSpec> inputs, outputs;
  std::vector<TensorSpec> stored_inputs, stored_outputs;  // As they are behind float_io.
  std::vector<std::string> signatures, notes;
  Reshaping reshaping = Reshaping::cheap;
  std::vector<TensorSpec> optional_inputs;
};

// The message makes no sense, so the process that wrote it has corrupted its memory.
struct Garbled {};

// Each lists the fields once, for reading and for writing.
template <class Io, class T>
void each_field(Io& io, T& value) {
  using Plain = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Plain, Job>) {
    auto& spec = value.spec;
    io(value.engine, spec.format, spec.folder, spec.signature, spec.threads, spec.runners,
       spec.settings, value.model_fd, value.weights_fd, value.float_io, value.channels);
  } else if constexpr (std::is_same_v<Plain, Description>) {
    io(value.inputs, value.outputs, value.stored_inputs, value.stored_outputs, value.signatures,
       value.notes, value.reshaping, value.optional_inputs);
  } else {
    io(value.name, value.alias, value.dtype, value.shape, value.scale, value.zero_point,
       value.has_rank);
  }
}

template <class T>
concept Number = std::is_arithmetic_v<T> || std::is_enum_v<T>;
template <class T>
concept Record =
    std::is_same_v<T, Job> || std::is_same_v<T, Description> || std::is_same_v<T, TensorSpec>;

// Replaces a channel's message.
class Writer {
 public:
  explicit Writer(Channel& channel) : channel_(channel) {}

  template <class... Values>
  void operator()(const Values&... values) {
    (put(values), ...);
    channel_.signals().message_size.store(size_, std::memory_order_relaxed);
  }

 private:
  void put(const Number auto& number) { append(&number, sizeof number); }
  void put(const Record auto& record) { each_field(*this, record); }
  void put(Text text);
  void put(const Settings& settings);
  void put(const Shape& shape);
  void put(const TensorView& tensor);
  void put(const Tensor& tensor) { put(tensor.view()); }
  void put(const Error& error);
  template <class T>
  void put(const std::vector<T>& items) {
    put(std::span(items));
  }
  template <class T>
  void put(std::span<const T> items) {
    put(items.size());
    for (const T& item : items) put(item);
  }
  void append(const void* data, size_t bytes);

  Channel& channel_;
  size_t size_ = 0;
};

// Checks all that it reads, and throws Garbled.
class Reader {
 public:
  explicit Reader(Channel& channel) : heap_(channel.heap), message_(channel.message()) {}

  template <class... Values>
  void operator()(Values&... values) {
    (get(values), ...);
  }
  template <class T>
  T next() {
    T value{};
    get(value);
    return value;
  }
  Error error();

 private:
  void get(Number auto& number) { std::memcpy(&number, take(sizeof number), sizeof number); }
  void get(Record auto& record) { each_field(*this, record); }
  void get(DType& dtype);
  void get(std::string& text);
  void get(Settings& settings);
  void get(Shape& shape);
  void get(
      TensorView& tensor);  // It points into the channel or its heap, or for text into this reader.
  void get_texts(TensorView& tensor);
  template <class T>
  void get(std::vector<T>& items) {
    items.clear();
    for (auto count = next<size_t>(); count > 0; --count) get(items.emplace_back());
  }
  std::byte* take(size_t bytes);

  SharedHeap& heap_;
  std::span<std::byte> message_;
  size_t taken_ = 0;
  std::vector<Tensor> texts_;
};

}  // namespace asyncnnfw::worker
