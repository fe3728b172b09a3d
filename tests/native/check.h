// The little that the scheduler's tests need of a test framework.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <utility>
#include <vector>

inline std::vector<std::pair<const char*, void (*)()>>& all_tests() {
  static std::vector<std::pair<const char*, void (*)()>> tests;
  return tests;
}

#define TEST(name)                                                                           \
  static void name();                                                                        \
  [[maybe_unused]] static bool name##_added = (all_tests().emplace_back(#name, name), true); \
  static void name()

#define CHECK(...)                                                                   \
  do {                                                                               \
    if (!(__VA_ARGS__)) {                                                            \
      std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #__VA_ARGS__); \
      std::abort();                                                                  \
    }                                                                                \
  } while (false)
