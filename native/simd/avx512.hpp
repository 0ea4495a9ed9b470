// AVX-512 F, BW, DQ and VL, with or without VNNI.
#pragma once

// GCC 12 warns about the deliberately undefined vectors inside its own intrinsics.
#if !defined(__clang__) && __GNUC__ < 13
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

namespace sonnx::SONNX_TARGET {

// 24 accumulators, 4 weights and a broadcast fill 29 of the 32 registers.
constexpr int kVectors = 4, kFloatRows = 6, kA8Rows = 6;

SONNX_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
SONNX_INLINE F32 sqrt(F32 x) { return _mm512_sqrt_ps(x); }
SONNX_INLINE F32 round_even(F32 x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
SONNX_INLINE F32 floor(F32 x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }
SONNX_INLINE F32 at_least(F32 x, F32 low) { return _mm512_max_ps(low, x); }
SONNX_INLINE F32 at_most(F32 x, F32 high) { return _mm512_min_ps(high, x); }

SONNX_INLINE I32 load_u8(const void* p) { return as<I32>(_mm512_cvtepu8_epi32(load<__m128i>(p))); }
SONNX_INLINE I32 load_i8(const void* p) { return as<I32>(_mm512_cvtepi8_epi32(load<__m128i>(p))); }
SONNX_INLINE I32 load_u16(const void* p) { return as<I32>(_mm512_cvtepu16_epi32(load<__m256i>(p))); }
SONNX_INLINE F32 load_f16(const void* p) { return _mm512_cvtph_ps(load<__m256i>(p)); }
SONNX_INLINE F32 load_e4m3(const void* p) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(p)), 7);
  return _mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(~0x4000)));
}
SONNX_INLINE void store_8(void* p, I32 v) { store(p, _mm512_cvtepi32_epi8(as<__m512i>(v))); }
SONNX_INLINE void store_16(void* p, I32 v) { store(p, _mm512_cvtepi32_epi16(as<__m512i>(v))); }
SONNX_INLINE void store_f16(void* p, F32 v) { store(p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
SONNX_INLINE void store_codes(void* p, const F32 (&row)[kVectors], int16_t zero, uint8_t flip) {
  const auto pair = [&](int i) {
    const __m512i words = _mm512_packs_epi32(_mm512_cvtps_epi32(row[i]), _mm512_cvtps_epi32(row[i + 1]));
    return _mm512_adds_epi16(words, _mm512_set1_epi16(zero));
  };
  const I32 order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  const __m512i bytes = _mm512_permutexvar_epi32(as<__m512i>(order), _mm512_packus_epi16(pair(0), pair(2)));
  store(p, as<U32>(bytes) ^ flip * 0x01010101U);
}
SONNX_INLINE uint32_t sign_mask(I32 v) { return _mm512_movepi32_mask(as<__m512i>(v)); }

SONNX_INLINE F32 load_short(const void* from, int bytes) {
  return as<F32>(_mm512_maskz_loadu_epi8(_bzhi_u64(~0ULL, bytes), from));
}
// `from` is a whole vector, which then need not leave its register.
SONNX_INLINE void copy_short(void* to, const void* from, int bytes) {
  _mm512_mask_storeu_epi8(to, _bzhi_u64(~0ULL, bytes), load<__m512i>(from));
}

#ifdef __AVX512VNNI__
constexpr int kIntegerRows = 6, kDotOffset = 0;
// With the intrinsic, GCC copies each sum to another register and back on every step.
SONNX_INLINE I32 dot4(I32 sum, I32 a, I32 b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
SONNX_INLINE I32 dot4_small(I32 sum, I32 a, I32 b) { return dot4(sum, a, b); }
#else
constexpr int kIntegerRows = 4;  // pairs take two registers for each vector of weights
SONNX_INLINE I32 dot2(I32 a, I32 b) { return as<I32>(_mm512_madd_epi16(as<__m512i>(a), as<__m512i>(b))); }
SONNX_INLINE I32 dot2_bytes(I32 a, I32 b) { return as<I32>(_mm512_maddubs_epi16(as<__m512i>(a), as<__m512i>(b))); }
#endif

SONNX_INLINE I32 lookup(I32 table, U32 bytes) {
  return as<I32>(_mm512_shuffle_epi8(as<__m512i>(table), as<__m512i>(bytes)));
}

// A table of 256 bytes, for one vector of bytes at a time. The permutations pick pairs of entries.
class ByteTable {
 public:
  explicit ByteTable(const uint8_t* entries) {
    unroll<4>(SONNX_EACH(i) { quarters_[i] = load<__m512i>(entries + 64 * i); });
  }

  SONNX_INLINE void look_up(const uint8_t* from, int count, uint8_t* to) const {
    const __mmask64 used = _bzhi_u64(~0ULL, count);
    const __m512i bytes = _mm512_maskz_loadu_epi8(used, from);
    const __m512i even = pairs(_mm512_slli_epi16(bytes, 8)), odd = pairs(bytes);
    // Of each pair, the half that the index's lowest bit names.
    const __m512i starts = _mm512_set4_epi32(0x0E0E0C0C, 0x0A0A0808, 0x06060404, 0x02020000);
    const __m512i halves = _mm512_or_si512(_mm512_and_si512(bytes, _mm512_set1_epi8(1)), starts);
    const __m512i found = _mm512_mask_shuffle_epi8(_mm512_shuffle_epi8(even, halves), ~0ULL / 3 * 2, odd, halves);
    _mm512_mask_storeu_epi8(to, used, found);
  }

 private:
  // For the high byte of each 16 bits.
  SONNX_INLINE __m512i pairs(__m512i words) const {
    const __m512i places = _mm512_srli_epi16(words, 9);
    return _mm512_mask_blend_epi16(_mm512_movepi16_mask(words),
                                   _mm512_permutex2var_epi16(quarters_[0], places, quarters_[1]),
                                   _mm512_permutex2var_epi16(quarters_[2], places, quarters_[3]));
  }

  __m512i quarters_[4];
};

class Nibbles {
 public:
  explicit Nibbles(const float* values) : values_(load(values)) {}

  // The permutation reads only the low four bits of each lane.
  SONNX_INLINE void decode(U32 word, F32 (&out)[8]) const {
    unroll<8>(SONNX_EACH(k) { out[k] = _mm512_permutexvar_ps(as<__m512i>(word >> (k % 4 * 8 + k / 4 * 4)), values_); });
  }

 private:
  F32 values_;
};

}  // namespace sonnx::SONNX_TARGET

#ifndef __AVX512VNNI__
#include "simd/x86_pairs.hpp"
#endif
