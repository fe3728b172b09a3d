#include "engines/onert/messages.h"

#include <iostream>
#include <sstream>
#include <utility>

namespace asyncnnfw::onert {
namespace {

thread_local std::string* sink = nullptr;

// It has no buffer of its own, so threads share no state through it.
class Divert : public std::streambuf {
  std::streamsize xsputn(const char* text, std::streamsize size) override {
    if (sink) {
      sink->append(text, size);
      return size;
    }
    return original_ ? original_->sputn(text, size) : size;
  }

  int_type overflow(int_type value) override {
    if (value == traits_type::eof()) return 0;
    char letter = traits_type::to_char_type(value);
    return xsputn(&letter, 1) == 1 ? value : traits_type::eof();
  }

  int sync() override { return sink || !original_ ? 0 : original_->pubsync(); }

  std::streambuf* original_ = std::cerr.rdbuf();
};

}  // namespace

void Messages::install() { std::cerr.rdbuf(new Divert); }

Messages::Messages() : outer_(std::exchange(sink, &written_)) {}

Messages::~Messages() { sink = outer_; }

std::string Messages::text() const {
  std::string joined;
  std::istringstream lines(written_);
  for (std::string line; std::getline(lines, line);) {
    size_t colon = line.find(" : ");
    if (line.starts_with("Error during") && colon != line.npos) line.erase(0, colon + 3);
    if (!line.empty()) joined += (joined.empty() ? "" : "; ") + line;
  }
  return joined;
}

}  // namespace asyncnnfw::onert
