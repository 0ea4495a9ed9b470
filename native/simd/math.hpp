// Transcendental functions on vectors, each within a few units in the last place of float32.
// The polynomials are least-squares fits on the ranges given, or Taylor series.
#pragma once

#include "simd/vector.hpp"

namespace sonnx::SONNX_TARGET {

template <class... Rest> SONNX_INLINE F32 polynomial(F32 x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(constant);
  } else {
    return fma(polynomial(x, rest...), x, splat(constant));
  }
}

// 2^x for |x| <= 1/2.
SONNX_INLINE F32 exp2_small(F32 x) {
  return polynomial(x, 1.0F, 0.693147206F, 0.240226485F, 0.0555032901F, 0.00961837328F, 0.00133998578F,
                    0.000153707155F);
}

// 2^n for whole n from -126 to 127. Adding 2^23 moves n into the low bits.
SONNX_INLINE F32 power_of_two(F32 n) { return as<F32>(as<U32>(n + (0x1p23F + 127)) << 23); }

// e^x as fraction * 2^n. ln 2 is split so that its first part times n is exact.
SONNX_INLINE F32 exp_fraction(F32 x, F32& n) {
  n = round_even(x * 1.44269504F);
  return exp2_small(fma(n, splat(2.12194440e-4F), fma(n, splat(-0.693359375F), x)) * 1.44269504F);
}

SONNX_INLINE F32 exp(F32 x) {
  F32 n;
  const F32 fraction = exp_fraction(clamp(x, splat(-110.0F), splat(90.0F)), n), half = floor(n * 0.5F);
  return fraction * power_of_two(half) * power_of_two(n - half);
}

// e^x for x <= 0, with results below 1e-37 flushed to zero: subnormal operands are slow.
SONNX_INLINE F32 exp_nonpositive(F32 x) {
  F32 n;
  const F32 fraction = exp_fraction(at_least(x, splat(-86.0F)), n);
  return x < -86.0F ? F32{} : fraction * power_of_two(n);
}

SONNX_INLINE F32 expm1(F32 x) {
  const F32 series = polynomial(x, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720, 1.0F / 5040, 1.0F / 40320);
  return abs(x) < 0.5F ? x * fma(x, series, splat(1.0F)) : exp(x) - 1;
}

// With x = (1 + f) 2^n and s = f / (2 + f), log(1 + f) = 2 atanh(s) = f - s (f - 2 s^2 / 3 - 2 s^4 / 5 ...).
SONNX_INLINE F32 log(F32 x) {
  constexpr uint32_t kRootOfHalf = 0x3F3504F3;
  const I32 subnormal = x < 0x1p-126F;
  const U32 bits = as<U32>(subnormal ? x * 0x1p23F : x) - kRootOfHalf;
  const F32 n = to_float((as<I32>(bits) >> 23) - (subnormal & 23)), f = as<F32>((bits & 0x7FFFFFU) + kRootOfHalf) - 1;
  const F32 s = f / (2 + f), square = s * s, rest = square * polynomial(square, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9);
  const F32 y = fma(n, splat(0.693359375F), fma(n, splat(-2.12194440e-4F), fma(s, rest - f, f)));
  const F32 infinity = splat(__builtin_inff());
  return x > 0 ? (x < infinity ? y : x) : x == 0 ? -infinity : splat(__builtin_nanf(""));
}

SONNX_INLINE F32 sigmoid(F32 x) {
  const F32 small = exp_nonpositive(-abs(x));
  return (x < 0 ? small : splat(1.0F)) / (small + 1);
}

SONNX_INLINE F32 with_sign_of(F32 size, F32 x) { return as<F32>(as<U32>(size) | sign_bit(x)); }

SONNX_INLINE F32 tanh(F32 x) {
  const F32 near = x * polynomial(x * x, 1.0F, -0.333330718F, 0.133248266F, -0.0529890652F, 0.0171409169F);
  const F32 small = exp_nonpositive(-2 * abs(x));
  return abs(x) < 0.5F ? near : with_sign_of((1 - small) / (1 + small), x);
}

// erfc for x >= 0, from a fit of its logarithm up to 4.1, where it is 7e-9.
SONNX_INLINE F32 erfc_nonnegative(F32 x) {
  const F32 t = at_most(x, splat(4.1F));
  const F32 power = t * polynomial(t, -1.62790869F, -0.918416293F, -0.148470506F, 0.0281833545F, -0.0006005349F,
                                   -0.00170330526F, 0.000582927041F, -8.92704791e-05F, 5.47006849e-06F);
  const F32 n = round_even(power);
  return x > 4.1F ? F32{} : exp2_small(power - n) * power_of_two(n);
}

SONNX_INLINE F32 erf(F32 x) {
  const F32 near = x * polynomial(x * x, 1.12837917F, -0.376126092F, 0.112828345F, -0.0267579236F, 0.00471945787F);
  return abs(x) < 0.5F ? near : with_sign_of(1 - erfc_nonnegative(abs(x)), x);
}

SONNX_INLINE F32 gelu(F32 x) {
  const F32 tail = 0.5F * erfc_nonnegative(abs(x) * 0.707106781F);
  return x * (x < 0 ? tail : 1 - tail);
}

// At -t it is Phi(-t) - t phi(t), where Phi(-t) is fitted as e^(-t^2 / 2) times a polynomial in u, to within 4e-8.
SONNX_INLINE F32 gelu_slope(F32 x) {
  const F32 t = abs(x), u = 1 / fma(t, splat(0.28F), splat(1.0F));
  const F32 fit = polynomial(u, 0.116908086F, 0.0650771349F, 0.274916075F, -0.244399258F, 0.394411663F, -0.106913734F);
  const F32 below = fma(u, fit, t * -0.39894228F) * exp_nonpositive(t * t * -0.5F);
  return x < 0 ? below : 1 - below;
}

SONNX_INLINE F32 gelu_tanh(F32 x) { return x * sigmoid(x * fma(x * x, splat(0.0713548163F), splat(1.59576912F))); }
// Pi / 2 is taken off in three parts, which is accurate for moderate angles only.
template <bool Cosine> SONNX_INLINE F32 sine(F32 x) {
  const F32 turns = round_even(clamp(x * 0.636619772F, splat(-65536.0F), splat(65536.0F)));
  const F32 rest =
      fma(turns, splat(1.71512451e-15F), fma(turns, splat(4.37113883e-8F), fma(turns, splat(-1.57079637F), x)));
  const F32 square = rest * rest;
  const F32 odd = fma(rest * square, polynomial(square, -1.0F / 6, 1.0F / 120, -1.0F / 5040, 1.0F / 362880), rest);
  const F32 even = polynomial(square, 1.0F, -0.5F, 1.0F / 24, -1.0F / 720, 1.0F / 40320, -1.0F / 3628800);
  const U32 quadrant = as<U32>(turns + (Cosine ? 0x1.8p23F + 1 : 0x1.8p23F));
  F32 y = as<F32>(as<U32>((quadrant & 1) != 0 ? even : odd) ^ (quadrant & 2) << 30);
  if (!Cosine) y = x == 0 ? x : y;
  for (uint32_t lanes = sign_mask(abs(x) >= 32768.0F); lanes; lanes &= lanes - 1) {
    const int i = __builtin_ctz(lanes);
    y[i] = Cosine ? __builtin_cosf(x[i]) : __builtin_sinf(x[i]);
  }
  return y;
}

// atan(x) = pi/4 + atan((x - 1) / (x + 1)) = pi/2 + atan(-1 / x), which brings any x below tan(pi/8).
SONNX_INLINE F32 atan(F32 x) {
  const F32 size = abs(x), one = splat(1.0F);
  const I32 middle = size > 0.414213562F, far = size > 2.41421356F;
  const F32 t = (far ? -one : middle ? size - 1 : size) / (far ? size : middle ? size + 1 : one), square = t * t;
  const F32 series =
      polynomial(square, -1.0F / 3, 1.0F / 5, -1.0F / 7, 1.0F / 9, -1.0F / 11, 1.0F / 13, -1.0F / 15, 1.0F / 17);
  return with_sign_of((far      ? splat(1.57079633F)
                       : middle ? splat(0.785398163F)
                                : F32{}) +
                          fma(t * square, series, t),
                      x);
}

SONNX_INLINE F32 prelu(F32 x, F32 slope) { return x < 0 ? x * slope : x; }
SONNX_INLINE F32 silu(F32 x) { return x * sigmoid(x); }
SONNX_INLINE F32 hard_swish(F32 x) { return x * clamp(x * (1.0F / 6) + 0.5F, F32{}, splat(1.0F)); }

}  // namespace sonnx::SONNX_TARGET
