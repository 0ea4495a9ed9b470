#pragma once

#include <cmath>
#include <utility>
#include <vector>

#include "runtime/context.hpp"

namespace sonnx {

// The least and the greatest of dense floats; NaN if there is one.
inline std::pair<float, float> ends_of(Context& context, const Tensor& x) {
  constexpr int64_t kStretch = 4096;  // read twice, so it should stay in the first-level cache
  const int64_t count = x.count(), stretches = divide_up(count, kStretch);
  std::vector<float> lows(stretches), highs(stretches);
  context.each(stretches, kStretch, [&](int64_t i, int) {
    const int64_t length = std::min(kStretch, count - i * kStretch);
    context.kernels.reduce_rows(Reduction::min, x.as<float>() + i * kStretch, 1, length, &lows[i]);
    context.kernels.reduce_rows(Reduction::max, x.as<float>() + i * kStretch, 1, length, &highs[i]);
  });
  std::pair<float, float> ends;
  context.kernels.reduce_rows(Reduction::min, lows.data(), 1, stretches, &ends.first);
  context.kernels.reduce_rows(Reduction::max, highs.data(), 1, stretches, &ends.second);
  return ends;
}

}  // namespace sonnx
