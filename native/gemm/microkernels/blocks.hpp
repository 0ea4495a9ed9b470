// Reading weights in a `BlockFormat`.
#pragma once

#include "kernels/kernels.hpp"
#include "simd/convert.hpp"

namespace sonnx::SONNX_TARGET {

constexpr float kE2m1[16] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

// One block of a panel, with its scales in registers.
struct Block {
  F32 scale[kVectors];
  const char *zero_points, *codes;

  SONNX_INLINE Block(const BlockFormat& format, const float* global_scales, const char* at) {
    if (format.scales == Type::e4m3) {
      fetch_ahead<kPanel>(at);
      unroll<kVectors>(SONNX_EACH(v) { scale[v] = load_e4m3(at + v * kLanes) * load(global_scales + v * kLanes); });
      at += kPanel;
    } else if (format.scales == Type::f32) {
      at = read_scales<Type::f32>(at);
    } else if (format.scales == Type::bf16) {
      at = read_scales<Type::bf16>(at);
    } else if (format.scales == Type::f16) {
      at = read_scales<Type::f16>(at);
    } else {
      unroll<kVectors>(SONNX_EACH(v) { scale[v] = splat(1.0F); });
    }
    zero_points = at;
    codes = at + (format.zero_points ? kPanel : 0);
  }

  SONNX_INLINE I32 zero_point(int v) const { return load_i8(zero_points + v * kLanes); }

 private:
  template <Type T> SONNX_INLINE const char* read_scales(const char* at) {
    fetch_ahead<kPanel * size_of(T)>(at);
    unroll<kVectors>(SONNX_EACH(v) { scale[v] = load_as<T>(at + v * kLanes * size_of(T)); });
    return at + kPanel * size_of(T);
  }
};

SONNX_INLINE int64_t block_count(const Tile& tile) { return tile.segments[0].words / tile.format->block; }

SONNX_INLINE const float* row_of(const Tile& tile, int row) {
  return reinterpret_cast<const float*>(tile.rows[row] + tile.segments[0].offset);
}

// Calls `body(height, first)` for tiles of `Tallest` rows, and then of two and one.
template <int Tallest, class Body> SONNX_INLINE void in_row_tiles(int rows, Body body) {
  int first = 0;
  for (; first + Tallest <= rows; first += Tallest) body(std::integral_constant<int, Tallest>{}, first);
  for (; first + 2 <= rows; first += 2) body(std::integral_constant<int, 2>{}, first);
  if (first < rows) body(std::integral_constant<int, 1>{}, first);
}

}  // namespace sonnx::SONNX_TARGET
