#pragma once

#include <vector>

#include "runtime/context.hpp"

namespace sonnx {

struct Ends {
  float least = 0, greatest = 0;
};

// The least and the greatest of dense floats; NaN if there is one.
inline Ends ends_of(Context& context, const Tensor& x) {
  constexpr int64_t kStretch = 4096;  // read twice, so it should stay in the first-level cache
  const int64_t count = x.count(), stretches = divide_up(count, kStretch);
  std::vector<float> lows(stretches), highs(stretches);
  context.each(stretches, kStretch, [&](int64_t i, int) {
    const int64_t length = std::min(kStretch, count - i * kStretch);
    context.kernels.reduce_rows(Reduction::min, x.as<float>() + i * kStretch, 1, length, &lows[i]);
    context.kernels.reduce_rows(Reduction::max, x.as<float>() + i * kStretch, 1, length, &highs[i]);
  });
  Ends ends;
  context.kernels.reduce_rows(Reduction::min, lows.data(), 1, stretches, &ends.least);
  context.kernels.reduce_rows(Reduction::max, highs.data(), 1, stretches, &ends.greatest);
  return ends;
}

}  // namespace sonnx
