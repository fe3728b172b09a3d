#pragma once

#include <mutex>

namespace asyncnnfw {

// Held around every call that can reach WebGPU, in any engine. A WebGPU device takes one thread at
// a time, and with NVIDIA's driver 580, opening two sessions at once crashed the process.
inline std::unique_lock<std::recursive_mutex> take_turn(bool needed) {
  static auto& turn = *new std::recursive_mutex;
  return needed ? std::unique_lock(turn) : std::unique_lock<std::recursive_mutex>();
}

}  // namespace asyncnnfw
