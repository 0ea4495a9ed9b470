// What the kernels of Resize and GridSample are given.
#pragma once

#include <cstdint>

#include "kernels/types.hpp"

namespace sonnx {

// How elements stand for real numbers: (element - zero) * scale. Floats have a scale of 1 and a zero of 0.
struct Coding {
  Type type;
  float scale, zero;
};

// to[i] = the sum over t of weights[t] * rows[t][i].
struct Blend {
  const char* const* rows;
  const float* weights;
  int64_t taps, count;
  Coding coding;
  float* to;
};

// to[p][c] = the sum over t of weights[p][t] * from[offsets[p][t] + c].
struct Resampling {
  const float* from;
  const int64_t* offsets;
  const float* weights;
  int64_t taps, pixels, channels;
  Coding coding;
  char* to;
};

}  // namespace sonnx
