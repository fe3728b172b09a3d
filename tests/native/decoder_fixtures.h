// A fake language model, whose next token is a hash of all that its cache and mask show of a row.
#pragma once

#include <random>

#include "check.h"
#include "generation/scheduler.h"

namespace asyncnnfw::generation {

inline constexpr int32_t kVocabulary = 50;
inline constexpr int32_t kFails = 99;  // The engine throws for a step that is given this.
inline constexpr int64_t kContext = 700;

inline int32_t next_token(std::span<const int32_t> tokens) {
  uint32_t hash = 0;
  for (int32_t token : tokens) hash = hash * 2654435761u + token + 1;
  return (hash >> 9) % kVocabulary;
}

inline std::vector<int32_t> continuation(std::vector<int32_t> tokens, int64_t count) {
  while (std::ssize(tokens) < kContext && count-- > 0) tokens.push_back(next_token(tokens));
  return tokens;
}

// Its cache has one tensor, of two heads with two numbers each: a token, and its position.
class FakeDecoder : public Runner {
 public:
  explicit FakeDecoder(Method method) : method_(method) {}

  void run(std::span<const TensorView>, std::span<Tensor>, std::stop_token) override {
    CHECK(false);
  }

  void run_into(std::span<const TensorView> inputs, std::span<const TensorView> places,
                std::span<Tensor> outputs, std::stop_token stop) override {
    auto [rows, added, total] =
        std::array{inputs[0].shape[0], inputs[0].shape[1], inputs[1].shape[1]};
    const TensorView &past = inputs[3], &present = places[1];
    CHECK((past.data == present.data) == method_.in_place);
    CHECK(rows == 1 || (added == 1 && method_.sharing != Sharing::none));
    CHECK(added == 1 || added == total || method_.pieces);
    auto logits = reinterpret_cast<float*>(outputs[0].allocate(DType::f32, {rows, 1, kVocabulary}));
    std::fill_n(logits, rows * kVocabulary, 0);
    for (int64_t row = 0; row < rows; ++row) {
      auto at = [&](int input, int64_t k) {
        return reinterpret_cast<int64_t*>(inputs[input].data)[row * inputs[input].shape[1] + k];
      };
      auto cell = [&](const TensorView& cache, int head, int64_t k) {
        return reinterpret_cast<int32_t*>(cache.data) + ((row * 2 + head) * cache.shape[2] + k) * 2;
      };
      int64_t end = total;
      while (!at(1, end - 1)) --end;
      CHECK(end == total || method_.sharing == Sharing::padded_right);
      std::vector<int32_t> seen;
      for (int head = 0; head < 2; ++head) {
        for (int64_t k = 0; !method_.in_place && k < past.shape[2]; ++k) {
          std::copy_n(cell(past, head, k), 2, cell(present, head, k));
        }
        for (int64_t k = 0; k < added; ++k) {
          cell(present, head, end - added + k)[0] = at(0, k) + head;
          cell(present, head, end - added + k)[1] = at(2, k);
        }
        seen.clear();
        for (int64_t k = 0; k < end; ++k) {
          if (!at(1, k)) continue;
          CHECK(cell(present, head, k)[1] == std::ssize(seen));
          seen.push_back(cell(present, head, k)[0] - head);
        }
      }
      // These come after a write, as a real engine's failure may.
      if (std::ranges::count(seen, kFails)) throw std::runtime_error("the engine failed");
      if (stop.stop_requested()) throw std::runtime_error("stopped");
      logits[row * kVocabulary + next_token(seen)] = 1;
    }
  }

 private:
  Method method_;
};

inline std::unique_ptr<Decoder> fake_decoder(Method method, int slots) {
  Layout layout{{{Role::ids}, {Role::mask}, {Role::positions}, {Role::past, DType::i32, 4}},
                {{DType::i32, 2, 2}}};
  auto decoder =
      std::make_unique<Decoder>(std::make_unique<FakeDecoder>(method), layout, slots, kContext);
  decoder->method = method;
  return decoder;
}

inline std::shared_ptr<Scheduler> start_scheduler(Method method, size_t max_streams,
                                                  size_t reuse_bytes = 0) {
  Config config{.decoder = fake_decoder(method, max_streams),
                .max_streams = max_streams,
                .reuse_bytes = reuse_bytes,
                .limits = {.requests = 4}};
  return Scheduler::start(config);
}

// A stream, and what its caller has read of it.
struct Reader {
  StreamPtr stream = std::make_shared<Stream>();
  std::vector<int32_t> text, expected;
  bool done = false;

  // Prompts begin in a few ways, so that they share blocks.
  Reader(std::mt19937& random, std::shared_ptr<CompletionPort> port) {
    text = continuation({int32_t(random() % 3)}, random() % 4 ? random() % 40 : random() % 500);
    if (random() % 2) text.push_back(random() % 12 ? random() % kVocabulary : kFails);
    stream->tokens = text;
    stream->max_tokens = random() % 3 ? random() % 20 : random() % 190;
    stream->priority = random() % 3;
    stream->cache_key = random() % 3 ? "key" : "";
    stream->port = std::move(port);
    stream->owner = this;
    expected = continuation(text, stream->max_tokens);
  }

  void read(Scheduler& scheduler) {
    for (bool more = true; more && !done;) {
      Scheduler::Reading reading = scheduler.read(*stream);
      if ((more = reading.token.has_value())) text.push_back(reading.token->id);
      done = reading.is_last;
    }
    CHECK(text.size() <= expected.size() && std::equal(text.begin(), text.end(), expected.begin()));
  }
};

inline constexpr Method kMethods[] = {
    {Sharing::padded_right, true, true},  {Sharing::padded_left, false, true},
    {Sharing::padded_right, false, true}, {Sharing::equal_lengths, true, true},
    {Sharing::padded_left, false, false}, {Sharing::none, false, true},
};

}  // namespace asyncnnfw::generation
