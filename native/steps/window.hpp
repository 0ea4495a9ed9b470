// The sliding window of a convolution or a pool, over tensors of shape [batch, channels, spatial...].
#pragma once

#include "runtime/step.hpp"

namespace sonnx {

struct Window {
  // Where the windows fall on one input.
  struct Fit {
    Dims output, before, after;
  };

  // Settings: kernel, strides, dilations, before, after, same (upper or lower) and ceil.
  explicit Window(const Settings& settings);
  Fit fit(const Tensor& x) const;
  int64_t extent(int axis) const { return times(kernel[axis] - 1, dilations[axis]) + 1; }
  // The order of axes that puts channels last.
  Dims channels_last() const { return Dims{0} + Dims::counting(rank + 2).part(2, rank + 2) + Dims{1}; }

  Dims kernel, strides, dilations, before, after;
  int rank;
  std::string same;
  bool ceil;
};

// Grows a list of taps by one axis: each of its `count` entries is repeated at every `offset_of_tap(tap)`,
// in bytes, that is not negative. Returns the new count.
template <class Offset> int64_t branch(const char** list, int64_t count, int64_t taps, const Offset& offset_of_tap) {
  int64_t grown = 0, first = 0;
  for (int64_t tap = 0; tap < taps; ++tap) {
    const int64_t offset = offset_of_tap(tap);
    if (offset < 0) continue;
    for (int64_t i = 0; i < count; ++i) list[grown + i] = list[i] + (offset - first);
    if (grown == 0) first = offset;
    grown += count;
  }
  return grown;
}

}  // namespace sonnx
