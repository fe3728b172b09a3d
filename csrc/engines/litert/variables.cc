#include "engines/litert/variables.h"

#include <fcntl.h>

#include "formats/tflite_schema.h"

namespace asyncnnfw::litert {

VariablesHidden::VariablesHidden(std::shared_ptr<const Blob>& blob) {
  using namespace tflite;
  using flatbuffer::Table;
  flatbuffer::File file(blob->bytes());
  for (Table graph : Table(file, file.follow(0)).vector<Table>(model::subgraphs)) {
    for (Table each : graph.vector<Table>(subgraph::tensors)) {
      if (each.number<uint8_t>(tensor::is_variable))
        flags_.push_back(each.find(tensor::is_variable));
    }
  }
  if (flags_.empty()) return;
  blob = std::make_shared<Blob>(fcntl(blob->file().fd(), F_DUPFD_CLOEXEC, 0));
  bytes_ = blob->bytes();
  mark(false);
}

void VariablesHidden::mark(bool is_variable) const {
  for (uint64_t position : flags_) bytes_[position] = std::byte{is_variable};
}

}  // namespace asyncnnfw::litert
