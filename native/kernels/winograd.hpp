// What the kernels of Winograd's transforms are given. Channels are last.
#pragma once

#include <cstdint>

namespace sonnx {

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

// A tile is a line of 8 points or, if it `is_square`, 4 or 6 lines of as many.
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
