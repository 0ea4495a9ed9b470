// AArch64 NEON, with or without the dot-product extension.
#pragma once

#include <arm_neon.h>

namespace sonnx::SONNX_TARGET {

// The dot product wants two signed operands, so unsigned ones are lowered by 128.
constexpr int kVectors = 4, kFloatRows = 6, kIntegerRows = 4, kA8Rows = 4, kDotOffset = 128;

SONNX_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
SONNX_INLINE F32 sqrt(F32 x) { return vsqrtq_f32(x); }
SONNX_INLINE F32 round_even(F32 x) { return vrndnq_f32(x); }
SONNX_INLINE F32 floor(F32 x) { return vrndmq_f32(x); }
SONNX_INLINE F32 at_least(F32 x, F32 low) { return x < low ? low : x; }
SONNX_INLINE F32 at_most(F32 x, F32 high) { return x > high ? high : x; }

SONNX_INLINE int8x8_t load_32(const void* p) { return as<int8x8_t>(vdup_n_u32(load<uint32_t>(p))); }
SONNX_INLINE int16x4_t load_i8_as_16(const void* p) { return vget_low_s16(vmovl_s8(load_32(p))); }
SONNX_INLINE I32 load_i8(const void* p) { return vmovl_s16(load_i8_as_16(p)); }
SONNX_INLINE I32 load_u8(const void* p) { return load_i8(p) & 0xFF; }
SONNX_INLINE I32 load_u16(const void* p) { return as<I32>(vmovl_u16(load<uint16x4_t>(p))); }
SONNX_INLINE F32 load_f16(const void* p) { return vcvt_f32_f16(load<float16x4_t>(p)); }
SONNX_INLINE F32 load_e4m3(const void* p) {
  return vcvt_f32_f16(as<float16x4_t>(vand_s16(vshl_n_s16(load_i8_as_16(p), 7), vdup_n_s16(~0x4000))));
}
SONNX_INLINE void store_8(void* p, I32 v) {
  const int16x4_t words = vmovn_s32(v);
  store(p, vget_lane_u32(as<uint32x2_t>(vmovn_s16(vcombine_s16(words, words))), 0));
}
SONNX_INLINE void store_16(void* p, I32 v) { store(p, vmovn_s32(v)); }
SONNX_INLINE void store_f16(void* p, F32 v) { store(p, vcvt_f16_f32(v)); }
SONNX_INLINE void store_codes(void* p, const F32 (&row)[kVectors], int16_t zero, uint8_t flip) {
  const auto pair = [&](int i) {
    return vqaddq_s16(vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(row[i])), vcvtnq_s32_f32(row[i + 1])),
                      vdupq_n_s16(zero));
  };
  store(p, veorq_u8(vqmovun_high_s16(vqmovun_s16(pair(0)), pair(2)), vdupq_n_u8(flip)));
}
SONNX_INLINE uint32_t sign_mask(I32 v) { return vaddvq_s32(v & I32{1, 2, 4, 8}); }

SONNX_INLINE I32 dot4_small(I32 sum, I32 a, I32 b) {
  const auto x = as<int8x16_t>(a), w = as<int8x16_t>(b);
#ifdef __ARM_FEATURE_DOTPROD
  return vdotq_s32(sum, x, w);
#else
  return sum + vpaddq_s32(vpaddlq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(w))), vpaddlq_s16(vmull_high_s8(x, w)));
#endif
}
SONNX_INLINE I32 dot4(I32 sum, I32 a, I32 b) { return dot4_small(sum, as<I32>(as<U32>(a) ^ 0x80808080U), b); }

SONNX_INLINE I32 lookup(I32 table, U32 bytes) {
  return as<I32>(vqtbl1q_u8(as<uint8x16_t>(table), as<uint8x16_t>(bytes)));
}
SONNX_INLINE U32 low_halves_first(U32 v) {
  return as<U32>(lookup(as<I32>(v), U32{0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A}));
}
SONNX_INLINE U32 zip_first_bytes(I32 a, I32 b) { return as<U32>(vzip1q_u8(as<uint8x16_t>(a), as<uint8x16_t>(b))); }
SONNX_INLINE U32 zip_last_bytes(I32 a, I32 b) { return as<U32>(vzip2q_u8(as<uint8x16_t>(a), as<uint8x16_t>(b))); }

}  // namespace sonnx::SONNX_TARGET

#include "simd/byte_nibbles.hpp"
