// The vector layer. Arithmetic, comparisons and `?:` come from the compiler's vector types; a target adds
// only what those cannot say. Everything lives in a namespace of the target's name, so that code built for
// one instruction set is never linked into another.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "platform/prefetch.hpp"

#define SONNX_INLINE inline __attribute__((always_inline))

namespace sonnx::SONNX_TARGET {

constexpr int kLanes = SONNX_LANES;
using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class To, class From> SONNX_INLINE To as(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To y;
  std::memcpy(&y, &x, sizeof y);
  return y;
}

template <class Vector = F32> SONNX_INLINE Vector load(const void* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class Vector> SONNX_INLINE void store(void* to, Vector v) { std::memcpy(to, &v, sizeof v); }

SONNX_INLINE F32 splat(float x) { return x - F32{}; }  // adding would lose the sign of -0
SONNX_INLINE I32 splat(int32_t x) { return x + I32{}; }
SONNX_INLINE F32 to_float(I32 v) { return __builtin_convertvector(v, F32); }
SONNX_INLINE I32 to_int(F32 v) { return __builtin_convertvector(v, I32); }
SONNX_INLINE F32 abs(F32 v) { return as<F32>(as<U32>(v) & 0x7FFFFFFFU); }
SONNX_INLINE U32 sign_bit(F32 v) { return as<U32>(v) & 0x80000000U; }

// Calls `body` with 0 to N-1 as constants, so that arrays indexed by them stay in registers.
template <int... I, class Body> SONNX_INLINE void unroll(std::integer_sequence<int, I...>, Body&& body) {
  (body(std::integral_constant<int, I>{}), ...);
}
template <int N, class Body> SONNX_INLINE void unroll(Body&& body) {
  unroll(std::make_integer_sequence<int, N>{}, body);
}
#define SONNX_EACH(index) [&](auto index) __attribute__((always_inline))

// Calls `body` with `n`, from 1 to Most, as a constant.
template <int Most, class Body> SONNX_INLINE void with_constant(int n, Body&& body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_constant<Most - 1>(n, body);
  }
  body(std::integral_constant<int, Most>{});
}

template <int Bytes> SONNX_INLINE void fetch_ahead(const void* at, int64_t distance = fetch_distance) {
  unroll<(Bytes + 63) / 64>(SONNX_EACH(i) { __builtin_prefetch(static_cast<const char*>(at) + distance + 64 * i); });
}

template <class T> SONNX_INLINE T least(T a, T b) { return a < b ? a : b; }

}  // namespace sonnx::SONNX_TARGET

// Each target defines:
//   kVectors                             the width of the register tiles of GEMM
//   kFloatRows, kIntegerRows, kA8Rows    their heights
//   fma, sqrt, round_even, floor         as their names say; fma rounds once
//   at_least(x, low), at_most(x, high)   NaN in x stays NaN
//   load_u8, load_i8, load_u16, load_f16, load_e4m3 (which gives the value over 256)
//   store_8, store_16 (the low bits), store_f16
//   store_codes(p, row, zero, flip)      a panel of saturate_u8(round(x) + zero) ^ flip, for x below 2^31
//   sign_mask                            a bit per lane that is all ones
//   dot4(sum, a, b)                      per lane, four (unsigned a - kDotOffset) times signed b
//   dot4_small(sum, a, b)                the same for a below 128, with no offset
//   or SONNX_PAIRS, and in place of those two, each with or without a sum to add to:
//     dot2(a, b)                         per lane, two int16 times int16
//     dot2_bytes(a, b)                   per int16, two unsigned a times signed b
//   lookup(table, bytes)                 a table of 16 bytes, repeated to fill a vector
//   Nibbles                              turns the eight nibbles of each lane into floats
#include SONNX_SIMD

namespace sonnx::SONNX_TARGET {

constexpr int kPanel = kVectors * kLanes;

SONNX_INLINE F32 clamp(F32 x, F32 low, F32 high) { return at_most(at_least(x, low), high); }
SONNX_INLINE F32 maximum(F32 a, F32 b) { return b != b ? b : at_least(a, b); }
SONNX_INLINE F32 minimum(F32 a, F32 b) { return b != b ? b : at_most(a, b); }

// x / divisor for finite x, to the last bit. One correction of the product with the
// rounded inverse gives that, and is quicker than dividing.
SONNX_INLINE F32 divided(F32 x, F32 divisor, F32 inverse) {
  const F32 guess = x * inverse;
  return fma(fma(-guess, divisor, x), inverse, guess);
}

SONNX_INLINE I32 lane_numbers() {
  I32 numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

template <int Step, class Vector, int... I> SONNX_INLINE Vector swapped(Vector v, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(v, v, (I ^ Step)...);
}

// Combines all lanes, and leaves the result in each.
template <int Step = kLanes / 2, class Vector, class Combine> SONNX_INLINE Vector across(Vector v, Combine combine) {
  v = combine(v, swapped<Step>(v, std::make_integer_sequence<int, kLanes>{}));
  if constexpr (Step > 1) return across<Step / 2>(v, combine);
  return v;
}
template <class Vector> SONNX_INLINE Vector sum_across(Vector v) {
  return across(v, [](Vector a, Vector b) { return a + b; });
}

// Lanes whose number has the bit `Step` come from b, and the others from a: from the same lane, or from the one `Step`
// away if `Crossed`.
template <int Step, bool Crossed, class Vector, int... I>
SONNX_INLINE Vector blended(Vector a, Vector b, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(a, b, ((Crossed ? I ^ Step : I) + (I & Step ? kLanes : 0))...);
}

// Lane i of the result combines all lanes of x[i], in the order of `across`. It overwrites x.
template <int Step = kLanes / 2, class Vector, class Combine>
SONNX_INLINE Vector across_each(Vector (&x)[kLanes], Combine combine) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>{};
  unroll<Step>(SONNX_EACH(i) {
    x[i] = combine(blended<Step, false>(x[i], x[i + Step], kAll), blended<Step, true>(x[i], x[i + Step], kAll));
  });
  if constexpr (Step > 1) return across_each<Step / 2>(x, combine);
  return x[0];
}

template <int From, int... I> SONNX_INLINE F32 zip(F32 a, F32 b, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(a, b, (From + I / 2 + I % 2 * kLanes)...);
}

template <int Left = kLanes> SONNX_INLINE void transpose(F32 (&rows)[kLanes]) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>{};
  F32 zipped[kLanes];
  unroll<kLanes / 2>(SONNX_EACH(i) {
    zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], kAll);
    zipped[2 * i + 1] = zip<kLanes / 2>(rows[i], rows[i + kLanes / 2], kAll);
  });
  unroll<kLanes>(SONNX_EACH(i) { rows[i] = zipped[i]; });
  if constexpr (Left > 2) transpose<Left / 2>(rows);
}

#if SONNX_LANES != 16
// A table of 256 bytes, for one vector of bytes at a time.
class ByteTable {
 public:
  explicit ByteTable(const uint8_t* entries) : entries_(entries) {}

  SONNX_INLINE void look_up(const uint8_t* from, int count, uint8_t* to) const {
    for (int i = 0; i < count; ++i) to[i] = entries_[from[i]];
  }

 private:
  const uint8_t* entries_;
};

SONNX_INLINE void copy_short(void* to, const void* from, int bytes) { std::memcpy(to, from, bytes); }
SONNX_INLINE F32 load_short(const void* from, int bytes) {
  F32 v{};
  std::memcpy(&v, from, bytes);
  return v;
}
#endif

// The first `count` floats (at most a vector of them), and `fill` in the other lanes.
SONNX_INLINE F32 load_some(const float* from, int64_t count, float fill = 0) {
  if (count >= kLanes) return load(from);
  const int lanes = static_cast<int>(count);
  return lane_numbers() < lanes ? load_short(from, 4 * lanes) : splat(fill);
}

SONNX_INLINE void store_some(float* to, F32 v, int64_t count) {
  if (count >= kLanes) return store(to, v);
  copy_short(to, &v, 4 * static_cast<int>(count));
}

}  // namespace sonnx::SONNX_TARGET
