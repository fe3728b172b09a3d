#pragma once

namespace asyncnnfw {

// Sets an environment variable to 1 while this lives, unless the user has set it.
//
// `setenv` may free the list that another thread's `getenv` is reading, and `unsetenv` edits it. So
// this puts a new list in place, and changes or frees none. That leaks two lists each time: use it
// only for what happens once in a process.
class Switch {
 public:
  explicit Switch(const char* name);
  Switch(const Switch&) = delete;
  ~Switch();

 private:
  char* entry_ = nullptr;  // Null if the user had set it.
};

}  // namespace asyncnnfw
