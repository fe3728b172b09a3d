#pragma once

#include <string>

namespace asyncnnfw {

// An engine's shared library. It is never closed: engines leave threads and exit handlers behind.
class Library {
 public:
  // Throws ErrorKind::unsupported with the loader's message.
  explicit Library(const std::string& path);

  // Null if the library lacks the symbol.
  void* find(const char* symbol) const;

  // Throws ErrorKind::unsupported if the library lacks the symbol.
  template <class Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(require(symbol));
  }

  const std::string& path() const { return path_; }

 private:
  void* require(const char* symbol) const;

  std::string path_;
  void* handle_;
};

}  // namespace asyncnnfw
