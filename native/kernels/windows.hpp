// What the kernels of pools and of Winograd's transforms are given. Channels are last.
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

// F(m, r) makes m outputs of r taps from `points` = m + r - 1 products: the polynomials are multiplied at 0, at
// the pairs +-p below, and at infinity, in that order. Pairs near 1 and its inverse round least.
template <int Points> struct WinogradPairs;
template <> struct WinogradPairs<4> {
  static constexpr float kAt[] = {1};
};
template <> struct WinogradPairs<6> {
  static constexpr float kAt[] = {0.625F, 1.5F};
};
template <> struct WinogradPairs<8> {
  static constexpr float kAt[] = {0.5F, 1, 2};
};

// A tile is a line of 6 or 8 points or, if it `is_square`, 4 or 6 lines of as many.
struct WinogradTile {
  int points, outputs;  // along one axis
  bool is_square;
};

// to[point * stride + c] = (B' d B)[point], of the pixels d in row-major order. It writes whole vectors.
struct WinogradInput {
  WinogradTile tile;
  const float* const* pixels;
  int64_t channels;
  float* to;
  int64_t stride;
};

// to[pixel][c] = (A' m A)[pixel], of m = from[point * stride + c]. A pixel takes a panel.
struct WinogradOutput {
  WinogradTile tile;
  const float* from;
  int64_t stride;
  int columns;
  float* to;
};

}  // namespace sonnx
