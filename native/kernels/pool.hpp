// What the kernels of pools are given. Channels are last.
#pragma once

#include <cstdint>

#include "kernels/types.hpp"

namespace sonnx {

// A run of windows. Those after the first have their taps `from_step` bytes further, and their results `to_step`.
struct Pooling {
  const char* const* taps;
  int64_t tap_count;
  Type type;
  int64_t channels;
  char* to;
  int64_t windows = 1, from_step = 0, to_step = 0;
};

}  // namespace sonnx
