// AVX2 with FMA and F16C, with or without VNNI.
#pragma once

#include <immintrin.h>

namespace sonnx::SONNX_TARGET {

// 12 accumulators, 2 weights and a broadcast fill the 16 registers.
constexpr int kVectors = 2, kFloatRows = 6, kA8Rows = 4;

SONNX_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
SONNX_INLINE F32 sqrt(F32 x) { return _mm256_sqrt_ps(x); }
SONNX_INLINE F32 round_even(F32 x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
SONNX_INLINE F32 floor(F32 x) { return _mm256_floor_ps(x); }
SONNX_INLINE F32 at_least(F32 x, F32 low) { return _mm256_max_ps(low, x); }
SONNX_INLINE F32 at_most(F32 x, F32 high) { return _mm256_min_ps(high, x); }

SONNX_INLINE __m128i load_64(const void* p) { return _mm_cvtsi64_si128(load<int64_t>(p)); }
SONNX_INLINE I32 load_u8(const void* p) { return as<I32>(_mm256_cvtepu8_epi32(load_64(p))); }
SONNX_INLINE I32 load_i8(const void* p) { return as<I32>(_mm256_cvtepi8_epi32(load_64(p))); }
SONNX_INLINE I32 load_u16(const void* p) { return as<I32>(_mm256_cvtepu16_epi32(load<__m128i>(p))); }
SONNX_INLINE F32 load_f16(const void* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }
SONNX_INLINE F32 load_e4m3(const void* p) {
  return _mm256_cvtph_ps(_mm_and_si128(_mm_slli_epi16(_mm_cvtepi8_epi16(load_64(p)), 7), _mm_set1_epi16(~0x4000)));
}
SONNX_INLINE __m128i narrowed(I32 v) {
  const auto wide = as<__m256i>(v);
  return _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
}
SONNX_INLINE void store_8(void* p, I32 v) {
  const __m128i words = narrowed(v & 0xFF);
  store(p, _mm_cvtsi128_si64(_mm_packus_epi16(words, words)));
}
SONNX_INLINE void store_16(void* p, I32 v) { store(p, narrowed(v & 0xFFFF)); }
SONNX_INLINE void store_f16(void* p, F32 v) { store(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
SONNX_INLINE void store_codes(void* p, const F32 (&row)[kVectors], int16_t zero, uint8_t flip) {
  const __m256i mixed = _mm256_packs_epi32(_mm256_cvtps_epi32(row[0]), _mm256_cvtps_epi32(row[1]));
  const __m256i words = _mm256_adds_epi16(_mm256_permute4x64_epi64(mixed, 0xD8), _mm256_set1_epi16(zero));
  const __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  store(p, _mm_xor_si128(bytes, _mm_set1_epi8(static_cast<char>(flip))));
}
SONNX_INLINE uint32_t sign_mask(I32 v) { return _mm256_movemask_ps(as<F32>(v)); }

#if defined(__AVXVNNI__) || defined(__AVX512VNNI__)
constexpr int kIntegerRows = 6, kDotOffset = 0;
// See simd/avx512.hpp for why it is spelled out. AVX-512's encoding of the same instruction lets other CPUs test this.
SONNX_INLINE I32 dot4(I32 sum, I32 a, I32 b) {
#ifdef __AVXVNNI__
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  asm("vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#endif
  return sum;
}
SONNX_INLINE I32 dot4_small(I32 sum, I32 a, I32 b) { return dot4(sum, a, b); }
#else
constexpr int kIntegerRows = 4;  // 8 accumulators, 4 weights, 2 broadcasts and 2 factors
SONNX_INLINE I32 dot2(I32 a, I32 b) { return as<I32>(_mm256_madd_epi16(as<__m256i>(a), as<__m256i>(b))); }
SONNX_INLINE I32 dot2_bytes(I32 a, I32 b) { return as<I32>(_mm256_maddubs_epi16(as<__m256i>(a), as<__m256i>(b))); }
#endif

SONNX_INLINE I32 lookup(I32 table, U32 bytes) {
  return as<I32>(_mm256_shuffle_epi8(as<__m256i>(table), as<__m256i>(bytes)));
}
SONNX_INLINE U32 low_halves_first(U32 v) {
  const U32 order{0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A, 0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A};
  return as<U32>(lookup(as<I32>(v), order));
}
SONNX_INLINE U32 zip_first_bytes(I32 a, I32 b) { return as<U32>(_mm256_unpacklo_epi8(as<__m256i>(a), as<__m256i>(b))); }
SONNX_INLINE U32 zip_last_bytes(I32 a, I32 b) { return as<U32>(_mm256_unpackhi_epi8(as<__m256i>(a), as<__m256i>(b))); }

}  // namespace sonnx::SONNX_TARGET

#include "simd/byte_nibbles.hpp"
#if !defined(__AVXVNNI__) && !defined(__AVX512VNNI__)
#include "simd/x86_pairs.hpp"
#endif
