// The pool and a generator when their workers can get no memory.
#include <new>
#include <random>

#include "check.h"
#include "decoder_fixtures.h"
#include "fixtures.h"

using namespace asyncnnfw;

namespace {

std::atomic<unsigned> one_failure_in{0};  // So many allocations, on any thread but the test's.
thread_local bool is_spared = false;

void* allocate(size_t bytes) noexcept {
  static std::atomic<unsigned> count{0};
  unsigned period = one_failure_in;
  if (period && !is_spared && (++count * 2654435761u >> 8) % period == 0) return nullptr;
  return std::malloc(bytes ? bytes : 1);
}

}  // namespace

void* operator new(size_t bytes) {
  if (void* memory = allocate(bytes)) return memory;
  throw std::bad_alloc();
}
void* operator new(size_t bytes, const std::nothrow_t&) noexcept { return allocate(bytes); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }

TEST(every_request_ends_whichever_allocations_fail) {
  is_spared = true;
  for (unsigned period : {1, 2, 3, 7, 20, 100}) {
    std::mt19937 random(period);
    Bench bench;
    auto pool = start_pool(bench, 3, {.merge = true, .max_rows = 8, .pad = true}, {.requests = 8});
    auto port = std::make_shared<CompletionPort>();
    std::deque<Caller> callers;
    one_failure_in = period;
    for (int i = 0; i < 500; ++i) {
      Caller& caller =
          callers.emplace_back(random() % 4 ? 1 : 20, 1 + random() % 3, i % 9 ? i : -1);
      caller.request->port = port;
      caller.request->priority = random() % 50;
      caller.request->deferred = random() % 4 == 0;
      auto result = pool->submit(caller.request, random() % 8 ? kNoLimit : 0, false);
      if (result == Pool::SubmitResult::invited) pool->supply(*caller.request);
    }
    for (size_t ended = 0; ended < callers.size();) {
      for (RequestPtr& request : wait_on(*port)) {
        if (request->ended) {
          ++ended;
        } else {
          pool->supply(*request);
        }
      }
    }
    one_failure_in = 0;
    for (Caller& caller : callers) CHECK(caller.request->error || caller.has_own_result());

    Caller last(1, 4);
    last.request->port = port;
    pool->submit(last.request, kNoLimit, false);
    pool->close(true);
    pool->join();
    port->close();
    CHECK(last.has_own_result());
  }
}

TEST(every_stream_ends_whichever_allocations_fail) {
  is_spared = true;
  for (unsigned period : {1, 3, 20, 100, 1000}) {
    for (generation::Method method : std::span(generation::kMethods, 2)) {
      std::mt19937 random(period);
      auto scheduler = generation::start_scheduler(method, 4, 5000);
      auto port = std::make_shared<CompletionPort>();
      std::deque<generation::Reader> readers;
      one_failure_in = period;
      for (int i = 0; i < 30; ++i) {
        scheduler->submit(readers.emplace_back(random, port).stream, kNoLimit);
      }
      scheduler->close(true);
      scheduler->join();
      one_failure_in = 0;
      for (generation::Reader& reader : readers) {
        reader.read(*scheduler);
        CHECK(reader.done && (reader.stream->error || reader.text == reader.expected));
      }
      port->close();
    }
  }
}
