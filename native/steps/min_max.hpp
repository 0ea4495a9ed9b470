#pragma once

#include <vector>

#include "runtime/context.hpp"

namespace sonnx {

struct MinMax {
  float least = 0, greatest = 0;
};

// The least and the greatest of dense floats; NaN if one is not finite.
inline MinMax min_max_of(Context& context, const Tensor& x) {
  constexpr int64_t kStretch = 8192;
  const int64_t count = x.count(), stretches = divide_up(count, kStretch);
  std::vector<float> lows(stretches), highs(stretches);
  context.each(stretches, kStretch, [&](int64_t i, int) {
    const int64_t length = std::min(kStretch, count - i * kStretch);
    context.kernels.min_max(x.as<float>() + i * kStretch, length, &lows[i], &highs[i]);
  });
  MinMax min_max;
  context.kernels.reduce_rows(Reduction::min, lows.data(), 1, stretches, &min_max.least);
  context.kernels.reduce_rows(Reduction::max, highs.data(), 1, stretches, &min_max.greatest);
  return min_max;
}

}  // namespace sonnx
