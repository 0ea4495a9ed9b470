// The scale and zero point that DynamicQuantizeLinear gives a tensor.
#pragma once

#include <cmath>

#include "steps/min_max.hpp"

namespace sonnx {

struct ByteRange {
  float scale = 1;
  uint8_t zero = 0;

  bool is_usable() const { return std::isnormal(scale); }
};

inline ByteRange byte_range_of(MinMax extremes) {
  const float low = std::min(extremes.least, 0.0F), high = std::max(extremes.greatest, 0.0F);
  ByteRange range{low == high ? 1 : (high - low) / 255};
  if (range.is_usable()) range.zero = static_cast<uint8_t>(std::nearbyint(std::min(-low / range.scale, 255.0F)));
  return range;
}

}  // namespace sonnx
