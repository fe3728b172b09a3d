// A generator's scheduler, with real threads and a fake model.
#include "decoder_fixtures.h"
#include "fixtures.h"

using namespace asyncnnfw;
using namespace asyncnnfw::generation;

namespace {

// One loop's streams. Some are cancelled or time out, and some are read only after all the others.
void serve_a_crowd(Scheduler& scheduler, unsigned seed, int count) {
  std::mt19937 random(seed);
  auto port = std::make_shared<CompletionPort>();
  std::deque<Reader> readers;
  std::vector<Reader*> slow;
  int left = count;
  for (int i = 0; i < count; ++i) {
    Reader& reader = readers.emplace_back(random, port);
    double timeout = random() % 10 ? kNoLimit : random() % 100 * 1e-4;
    CHECK(scheduler.submit(reader.stream, timeout) == Scheduler::SubmitResult::accepted);
    if (random() % 4 == 0) slow.push_back(&reader), --left;
  }
  while (left > 0 || !slow.empty()) {
    if (left == 0) {
      Reader& reader = *slow.back();
      slow.pop_back();
      reader.read(scheduler);
      left = !reader.done;
      continue;
    }
    for (RequestPtr& request : wait_on(*port)) {
      Reader& reader = *static_cast<Reader*>(request->owner);
      scheduler.acknowledge(*reader.stream);
      if (reader.done || std::ranges::count(slow, &reader)) continue;
      if (random() % 60 == 0) scheduler.withdraw(*reader.stream, Scheduler::Ending::cancelled);
      reader.read(scheduler);
      left -= reader.done;
    }
  }
  for (Reader& reader : readers) {
    const Stream& stream = *reader.stream;
    if (stream.finish == Finish::length) CHECK(reader.text == reader.expected);
    if (stream.error && stream.error->kind() != ErrorKind::deadline) {
      CHECK(reader.text.back() == kFails);
    }
  }
  port->close();
}

}  // namespace

TEST(every_stream_ends_once_and_with_its_own_tokens) {
  for (unsigned seed = 0; Method method : kMethods) {
    auto scheduler = start_scheduler(method, 5, method.pieces ? 30 * 16 * 16 : 0);
    std::thread other(serve_a_crowd, std::ref(*scheduler), ++seed + 100, 40);
    serve_a_crowd(*scheduler, seed, 40);
    other.join();
    scheduler->close(true);
    scheduler->join();
    Counts counts = scheduler->counts();
    CHECK(counts.work.completed + counts.failed + counts.cancelled == 80);
    CHECK(counts.work.completed > 30 && counts.queued + counts.running == 0);
    CHECK((counts.reused_tokens > 0) == method.pieces);
  }
}

TEST(closing_ends_streams_that_nobody_reads) {
  for (bool drain : {true, false}) {
    std::mt19937 random(drain);
    auto scheduler = start_scheduler(kMethods[0], 3);
    auto port = std::make_shared<CompletionPort>();
    std::deque<Reader> readers;
    for (int i = 0; i < 40; ++i)
      scheduler->submit(readers.emplace_back(random, port).stream, kNoLimit);
    while (scheduler->counts().generated_tokens < 300) std::this_thread::yield();
    scheduler->close(drain);
    CHECK(scheduler->submit(Reader(random, port).stream, 1) == Scheduler::SubmitResult::closed);
    scheduler->join();
    for (Reader& reader : readers) {
      reader.read(*scheduler);
      CHECK(reader.done && (reader.stream->error || reader.text == reader.expected));
      CHECK(!drain || !reader.stream->error || reader.text.back() == kFails);
    }
    CHECK(wait_on(*port).size() == readers.size());
  }
}

TEST(a_stream_whose_choices_are_slow_sits_out_steps) {
  struct Slow : Constraint {
    void restrict(std::span<float>) override {
      std::this_thread::sleep_for(std::chrono::duration<double>(2 * kMostDebt));
    }
    bool accept(int32_t) override { return false; }
  };
  Stepper stepper(fake_decoder(kMethods[0], 2), {}, 0);
  std::vector<Stepper::Running> running(2);
  for (auto& [stream, paused] : running) {
    stream = std::make_shared<Stream>();
    stream->tokens = {1};
    stream->prompt_length = 1;
  }
  Stream& slow = *running[0].stream;
  slow.constraint = std::make_unique<Slow>();
  auto step = [&] {
    std::vector<Stepper::Outcome> outcomes = stepper.plan(running);
    stepper.run(outcomes, 1, {});
    return outcomes.size();
  };
  CHECK(step() == 1 && slow.debt > kMostDebt);
  slow.debt = 1000;  // No step of the other stream takes long enough to pay this.
  CHECK(step() == 1 && step() == 1 && slow.tokens.size() == 2);
  running[1].paused = true;  // With nobody to hold up, it goes on, and is forgiven.
  CHECK(step() == 1 && slow.tokens.size() == 3 && slow.debt < 1000);
}

TEST(lining_up_moves_few_rows_and_loses_nothing) {
  SharedHeap heap;
  Cache cache(heap, {{DType::i32, 1, 1}}, 6, 5000);
  auto row = [&](int slot) {
    return std::span(reinterpret_cast<int*>(cache.grid.view(0, cache.row(slot), 1).data),
                     cache.held(slot));
  };
  for (int slot = 0; int held : {10, 3000, 0, 4000, 2000, 7}) {
    cache.set_held(slot, held);
    std::ranges::fill(row(slot), slot + 1);
    ++slot;
  }
  CHECK(cache.line_up(std::array{3, 4}) == 3);
  CHECK(cache.line_up(std::array{0, 3, 4}) == 2);
  CHECK(cache.row(0) == 2 && cache.row(1) == 1 && cache.row(3) == 3);
  CHECK(cache.line_up(std::array{1, 3, 4, 5}) == 1);
  for (int slot = 0; slot < 6; ++slot) {
    CHECK(std::ranges::count(row(slot), slot + 1) == cache.held(slot));
  }
  std::span<int> released = row(3);
  cache.release(3);
  // The system has its pages back. QEMU ignores such advice about shared memory.
  CHECK(std::getenv("EMULATOR") || std::ranges::count(released, 0) == 4000);
  CHECK(std::ranges::count(row(4), 5) == 2000);
}

TEST(sampling_refuses_logits_that_are_not_numbers) {
  for (Sampling sampling : {Sampling{}, Sampling{.temperature = 1, .top_k = 2, .top_p = 0.5}}) {
    CHECK(sample(std::vector{-INFINITY, -5.0f, -INFINITY}, sampling, 0) == 1);
    CHECK(!sample(std::vector{1.0f, NAN, 0.0f}, sampling, 0));
    CHECK(!sample(std::vector{1.0f, INFINITY}, sampling, 0));
    CHECK(!sample(std::vector{-INFINITY, -INFINITY}, sampling, 0));
  }
}
