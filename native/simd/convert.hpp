// Vectors of floats from and to each element type.
#pragma once

#include "kernels/types.hpp"
#include "simd/vector.hpp"

namespace sonnx::SONNX_TARGET {

SONNX_INLINE F32 round_to_bf16(F32 x) {
  const U32 bits = as<U32>(x);
  return as<F32>((x != x ? bits | 0x400000U : bits + 0x7FFFU + (bits >> 16 & 1)) & 0xFFFF0000U);
}

SONNX_INLINE F32 round_to_f16(F32 x) {
  uint16_t halves[kLanes];
  store_f16(halves, x);
  return load_f16(halves);
}

SONNX_INLINE F32 round_to(Type type, F32 x) {
  if (type == Type::f32) return x;
  return type == Type::f16 ? round_to_f16(x) : round_to_bf16(x);
}

// The nearest code of a small float, saturating. Adding a power of two whose last place is the format's
// step does the rounding, and leaves the significand in the low bits.
template <int Width, int Fraction, int Bias> SONNX_INLINE I32 small_float_code(F32 x, float top, uint32_t nan) {
  constexpr uint32_t kLowest = (128U - Bias) << 23;
  const F32 size = at_most(abs(x), splat(top));
  const U32 exponent = as<U32>(at_least(size, as<F32>(U32{} + kLowest))) & 0x7F800000U;
  const U32 lifted = exponent + ((23U - Fraction) << 23);
  const U32 code = ((exponent - kLowest) >> (23 - Fraction)) + (as<U32>(size + as<F32>(lifted)) - lifted);
  const U32 sign = sign_bit(x) >> (32 - Width);
  return as<I32>((x != x ? U32{} + nan : code) ^ sign);
}

// The nearest whole number in range. NaN gives `low`.
SONNX_INLINE I32 saturated(F32 x, float low, float high) {
  return to_int(round_even(at_most(x > low ? x : splat(low), splat(high))));
}

template <Type T> SONNX_INLINE F32 load_as(const void* p) {
  if constexpr (T == Type::f32) return load(p);
  if constexpr (T == Type::f16) return load_f16(p);
  if constexpr (T == Type::bf16) return as<F32>(as<U32>(load_u16(p)) << 16);
  if constexpr (T == Type::e4m3) return (load_u8(p) & 0x7F) == 0x7F ? splat(__builtin_nanf("")) : load_e4m3(p) * 256;
  if constexpr (T == Type::e5m2) {
    uint16_t halves[kLanes];
    store_16(halves, load_u8(p) << 8);
    return load_f16(halves);
  }
  if constexpr (T == Type::e2m1) {
    const I32 code = load_u8(p), size = code & 7;
    const F32 value = size < 2 ? to_float(size) * 0.5F : as<F32>((size + 252) << 22);
    return as<F32>(as<U32>(value) | as<U32>(code & 8) << 28);
  }
  if constexpr (T == Type::e8m0) {
    const I32 code = load_u8(p);
    return as<F32>(code << 23 | (((code == 0) | (code == 255)) & 0x400000));  // 2^-127 and NaN
  }
  if constexpr (T == Type::boolean) return load_u8(p) != 0 ? splat(1.0F) : F32{};
  if constexpr (T == Type::i4) return to_float(((load_u8(p) & 15) ^ 8) - 8);
  if constexpr (T == Type::u4) return to_float(load_u8(p) & 15);
  if constexpr (T == Type::i8) return to_float(load_i8(p));
  if constexpr (T == Type::u8) return to_float(load_u8(p));
  if constexpr (T == Type::i16) return to_float((load_u16(p) ^ 0x8000) - 0x8000);
  if constexpr (T == Type::u16) return to_float(load_u16(p));
  if constexpr (T == Type::i32) return to_float(load<I32>(p));
}

// Integers and small floats round to nearest and saturate. There is no store for e8m0 and i32.
template <Type T> SONNX_INLINE void store_as([[maybe_unused]] void* p, [[maybe_unused]] F32 x) {
  if constexpr (T == Type::f32) store(p, x);
  if constexpr (T == Type::f16) store_f16(p, x);
  if constexpr (T == Type::bf16) store_16(p, as<I32>(as<U32>(round_to_bf16(x)) >> 16));
  if constexpr (T == Type::e4m3) store_8(p, small_float_code<8, 3, 7>(x, 448, 0x7F));
  if constexpr (T == Type::e5m2) store_8(p, small_float_code<8, 2, 15>(x, 57344, 0x7E));
  if constexpr (T == Type::e2m1) store_8(p, small_float_code<4, 1, 1>(x, 6, 8));
  if constexpr (T == Type::boolean) store_8(p, (x != 0) & 1);
  if constexpr (T == Type::i4) store_8(p, saturated(x, -8, 7) & 15);
  if constexpr (T == Type::u4) store_8(p, saturated(x, 0, 15));
  if constexpr (T == Type::i8) store_8(p, saturated(x, -128, 127));
  if constexpr (T == Type::u8) store_8(p, saturated(x, 0, 255));
  if constexpr (T == Type::i16) store_16(p, saturated(x, -32768, 32767));
  if constexpr (T == Type::u16) store_16(p, saturated(x, 0, 65535));
}

template <Type T> SONNX_INLINE F32 load_some_as(const void* p, int64_t count) {
  if (count >= kLanes) return load_as<T>(p);
  const F32 bytes = load_short(p, static_cast<int>(count) * size_of(T));
  return load_as<T>(&bytes);
}

template <Type T> SONNX_INLINE void store_some_as(void* p, F32 x, int64_t count) {
  if (count >= kLanes) return store_as<T>(p, x);
  F32 bytes{};
  store_as<T>(&bytes, x);
  copy_short(p, &bytes, static_cast<int>(count) * size_of(T));
}

// Calls `body` with the one of `Types` that `type` is, as a constant.
template <Type... Types, class Body> SONNX_INLINE void with_type(Type type, Body&& body) {
  static_cast<void>(((type == Types && (body(std::integral_constant<Type, Types>{}), true)) || ...));
}

template <class Body> SONNX_INLINE void with_any_type(Type type, Body&& body) {
  with_type<Type::f32, Type::f16, Type::bf16, Type::u8, Type::i8, Type::e4m3, Type::e5m2, Type::e2m1, Type::e8m0,
            Type::boolean, Type::i4, Type::u4, Type::i16, Type::u16, Type::i32>(type, body);
}

// The types that layers hand to each other.
template <class Body> SONNX_INLINE void with_activation_type(Type type, Body&& body) {
  with_type<Type::f32, Type::u8, Type::i8, Type::f16, Type::bf16>(type, body);
}

}  // namespace sonnx::SONNX_TARGET
