// Reading the blocks of a narrow panel. See `BlockFormat`.
#pragma once

#include "kernels/kernels.hpp"
#include "simd/convert.hpp"

namespace sonnx::SONNX_TARGET {

constexpr float kE2m1[16] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
constexpr float kInt4[16] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
constexpr float kUint4[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

SONNX_INLINE const float* values_of(Type codes) {
  if (codes == Type::e2m1) return kE2m1;
  return codes == Type::i4 ? kInt4 : kUint4;
}

// The scales and zero points at the head of a block.
struct Block {
  F32 scale[kVectors], zero[kVectors];
  const char* codes;

  SONNX_INLINE Block(const BlockFormat& format, const float* factors, const char* at) {
    if (format.scales == Type::e4m3) {
      fetch_ahead<kPanel>(at);
      unroll<kVectors>(SONNX_EACH(v) { scale[v] = load_e4m3(at + v * kLanes) * load(factors + v * kLanes); });
      at += kPanel;
    } else if (format.scales == Type::f32) {
      fetch_ahead<4 * kPanel>(at);
      unroll<kVectors>(SONNX_EACH(v) { scale[v] = load(at + v * sizeof(F32)); });
      at += kVectors * sizeof(F32);
    } else {
      unroll<kVectors>(SONNX_EACH(v) { scale[v] = splat(1.0F); });
    }
    unroll<kVectors>(SONNX_EACH(v) { zero[v] = format.zero_points ? to_float(load_i8(at + v * kLanes)) : F32{}; });
    codes = at + (format.zero_points ? kPanel : 0);
  }
};

}  // namespace sonnx::SONNX_TARGET
