#include "check.h"

int main() {
  for (auto [name, test] : all_tests()) {
    std::fprintf(stderr, "%s\n", name);
    test();
  }
  std::printf("%zu passed, 0 failed\n", all_tests().size());
}
