// What the CPU and the GPU ask of values that are to become sixteen levels.
#pragma once

#include <cmath>

#include "runtime/tensor.hpp"

namespace sonnx {

// The divisor in (x - lowest) * 15 / range.
inline float range_of_levels(float lowest, float highest) {
  require(std::isfinite((highest - lowest) * 15), "finite values whose range, times 15, fits in float32");
  return highest > lowest ? highest - lowest : 1;
}

}  // namespace sonnx
