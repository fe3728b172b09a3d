#include "check.h"
#include "worker/serve.h"

// In worker_test.cc, whose tests start this program as their worker process.
std::shared_ptr<asyncnnfw::Model> load_fake(const std::string&, const asyncnnfw::ModelSpec&);

int main(int argc, char** argv) {
  if (argc > 1) asyncnnfw::worker::serve(argc, argv, load_fake);
  for (auto [name, test] : all_tests()) {
    std::fprintf(stderr, "%s\n", name);
    test();
  }
  std::printf("%zu passed, 0 failed\n", all_tests().size());
}
