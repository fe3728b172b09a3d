// Loads and runs a model in a process of its own, where an engine that crashes harms nobody.
// asyncnnfw/_engines/preflight.py starts it and speaks to it.
//
// Arguments: engine, the model's descriptor, format, path, signature, threads, float_io (0 or 1),
// then pairs of a setting's key and value.
// Standard input, for each run: one byte, then each input as int64 dimensions followed by data.
// Replies, after the load and after each run: one byte, whatever the outcome. The parent repeats
// each step that this process survives, and so meets any error for itself.
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>

#include "engines/direct.h"
#include "engines/float_io.h"
#include "engines/registry.h"

namespace asyncnnfw {
namespace {

void read_exactly(void* data, size_t bytes) {
  if (std::fread(data, 1, bytes, stdin) != bytes) _exit(0);
}

std::shared_ptr<const Blob> read_model(int fd) {
  struct stat status;
  if (fstat(fd, &status) != 0) _exit(2);
  void* data = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
  if (data == MAP_FAILED) _exit(2);
  return make_blob(data, status.st_size);
}

void serve(std::vector<std::string> args, int replies) {
  auto reply = [&] {
    if (write(replies, ".", 1) != 1) _exit(0);
  };
  ModelSpec spec{read_model(std::stoi(args.at(1))), args.at(2), args.at(3), args.at(4),
                 std::stoi(args.at(5))};
  for (size_t i = 7; i < args.size(); i += 2) spec.settings[args[i]] = args.at(i + 1);

  std::shared_ptr<Model> model;
  std::unique_ptr<Runner> runner;
  try {
    model = load_model(args[0], spec);
    if (args.at(6) == "1") model = with_float_io(model);
    runner = make_runner(*model);
  } catch (const Error&) {
    reply();
    _exit(0);
  }
  std::vector<Tensor> inputs(model->inputs.size()), outputs(model->outputs.size());
  while (true) {
    reply();
    char start;
    read_exactly(&start, 1);
    for (size_t i = 0; i < inputs.size(); ++i) {
      Shape shape;
      shape.rank = model->inputs[i].shape.rank;
      read_exactly(shape.dims.data(), shape.rank * sizeof(int64_t));
      std::byte* data = inputs[i].allocate(model->inputs[i].dtype, shape);
      read_exactly(data, inputs[i].bytes());
    }
    try {
      timed_run(*runner, inputs, outputs);
    } catch (...) {
    }
  }
}

}  // namespace
}  // namespace asyncnnfw

int main(int argc, char** argv) {
  asyncnnfw::die_with_parent();
  rlimit no_core{0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  // Engines print on standard output too, so the replies get a descriptor to themselves.
  int replies = dup(STDOUT_FILENO);
  dup2(STDERR_FILENO, STDOUT_FILENO);
  asyncnnfw::serve({argv + 1, argv + argc}, replies);
}
