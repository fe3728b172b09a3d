// onert explains a failure only by writing to std::cerr.
#pragma once

#include <string>

namespace asyncnnfw::onert {

// While it lives, takes what its own thread writes to std::cerr. Other threads' output passes.
class Messages {
 public:
  static void install();

  Messages();
  Messages(const Messages&) = delete;
  ~Messages();

  // On one line, without onert's "Error during ..." openings.
  std::string text() const;

 private:
  std::string written_;
  std::string* outer_;
};

}  // namespace asyncnnfw::onert
