#include "support/library.h"

#include <dlfcn.h>

#include "support/error.h"

namespace asyncnnfw {

Library::Library(const std::string& path)
    : path_(path), handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (!handle_) throw Error(ErrorKind::unsupported, std::string("cannot load ") + dlerror());
}

void* Library::find(const char* symbol) const { return dlsym(handle_, symbol); }

void* Library::require(const char* symbol) const {
  if (void* address = find(symbol)) return address;
  throw Error(ErrorKind::unsupported, path_ + " has no function " + symbol);
}

}  // namespace asyncnnfw
