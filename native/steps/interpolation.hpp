// What Resize, GridSample and RoiAlign have in common.
#pragma once

#include <cmath>

#include "steps/choice.hpp"

namespace sonnx {

// How many pixels the "mode" reads on each side of a position.
inline int reach_of(const Settings& settings) { return one_of<int>(settings, "mode", {"nearest", "linear", "cubic"}); }

// Of linear interpolation, or with a reach of 2 of Keys's cubic convolution.
template <class Real> Real weight_at(Real distance, int reach, Real a) {
  const Real d = std::abs(distance);
  if (reach == 1) return std::max<Real>(1 - d, 0);
  if (d <= 1) return ((a + 2) * d - (a + 3)) * d * d + 1;
  return d < 2 ? a * (((d - 5) * d + 8) * d - 4) : 0;
}

// `count` weighted places become one for each pair of such a place and a tap along one more axis.
inline void combine_taps(const int64_t* offsets, const float* factors, int64_t taps, int64_t element_bytes,
                         const char** places, float* weights, int64_t count) {
  for (int64_t t = taps - 1; t >= 0; --t) {
    for (int64_t i = 0; i < count; ++i) {
      places[t * count + i] = places[i] + offsets[t] * element_bytes;
      weights[t * count + i] = weights[i] * factors[t];
    }
  }
}

}  // namespace sonnx
