// Winograd's transforms of inputs and outputs, vectorised across channels. kernels/winograd.hpp has the points.
#include "kernels/kernels.hpp"
#include "simd/vector.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

// The coefficient of z^k in the product of (z - p^2) over all pairs but `skipped`.
template <int Points> constexpr float coefficient(int skipped, int k) {
  float product[Points / 2 + 1] = {1};
  for (int j = 0; j < Points / 2 - 1; ++j) {
    if (j == skipped) continue;
    const float p = WinogradPairs<Points>::kAt[j];
    for (int i = Points / 2; i >= 0; --i) product[i] = (i ? product[i - 1] : 0) - p * p * product[i];
  }
  return product[k];
}

template <int Points> constexpr float power(int pair, int exponent) {
  return exponent ? WinogradPairs<Points>::kAt[pair] * power<Points>(pair, exponent - 1) : 1;
}

// The sum over k of coefficient(k) * d[First + 2 k]. The last coefficient is 1.
template <int Points, int Skipped, int First> SONNX_INLINE F32 combined(const F32 (&d)[Points]) {
  constexpr int kDegree = Points / 2 - (Skipped < 0 ? 1 : 2);
  F32 sum = d[First + 2 * kDegree];
  unroll<kDegree>(SONNX_EACH(k) {
    constexpr float kFactor = coefficient<Points>(Skipped, decltype(k)::value);
    sum = fma(splat(kFactor), d[First + 2 * k], sum);
  });
  return sum;
}

// B' d. With M(x) the product of (x - a) over the finite points, the row of a has the coefficients of M(x) / (x - a),
// and that of infinity those of M(x).
template <int Points, class Read, class Write> SONNX_INLINE void transform_input(Read read, Write write) {
  F32 d[Points];
  unroll<Points>(SONNX_EACH(i) { d[i] = read(i); });
  write(0, combined<Points, -1, 0>(d));
  unroll<Points / 2 - 1>(SONNX_EACH(j) {
    constexpr int kPair = decltype(j)::value;
    constexpr float kPoint = WinogradPairs<Points>::kAt[kPair];
    const F32 even = combined<Points, kPair, 2>(d), odd = combined<Points, kPair, 1>(d);
    write(2 * j + 1, fma(splat(kPoint), odd, even));
    write(2 * j + 2, fma(splat(-kPoint), odd, even));
  });
  write(Points - 1, combined<Points, -1, 1>(d));
}

// A' m: output i is the sum over the finite points of a^i m[a], and the last one gets m[infinity] too.
template <int Points, int Outputs, class Read, class Write> SONNX_INLINE void transform_output(Read read, Write write) {
  constexpr int kPairs = Points / 2 - 1;
  F32 by_parity[2][kPairs];
  unroll<kPairs>(SONNX_EACH(j) {
    const F32 plus = read(2 * j + 1), minus = read(2 * j + 2);
    by_parity[0][j] = plus + minus;
    by_parity[1][j] = plus - minus;
  });
  unroll<Outputs>(SONNX_EACH(i) {
    constexpr int kOutput = decltype(i)::value;
    F32 sum = kOutput == 0 ? read(0) : kOutput == Outputs - 1 ? read(Points - 1) : F32{};
    unroll<kPairs>(SONNX_EACH(j) {
      constexpr float kFactor = power<Points>(decltype(j)::value, kOutput);
      const F32 term = by_parity[kOutput % 2][j];
      sum = kFactor == 1 ? sum + term : fma(splat(kFactor), term, sum);
    });
    write(kOutput, sum);
  });
}

#define SONNX_LAMBDA(...) [&](__VA_ARGS__) __attribute__((always_inline))

template <int Points, bool Square, bool Whole> SONNX_INLINE void input_vector(const WinogradInput& in, int64_t c) {
  const auto pixel = SONNX_LAMBDA(int i) {
    return Whole ? load(in.pixels[i] + c) : load_some(in.pixels[i] + c, in.channels - c);
  };
  const auto put = SONNX_LAMBDA(int i, F32 x) { store(in.to + i * in.stride + c, x); };
  if constexpr (!Square) return transform_input<Points>(pixel, put);
  F32 half[Points][Points];
  for (int y = 0; y < Points; ++y) {
    transform_input<Points>(
        SONNX_LAMBDA(int x) { return pixel(y * Points + x); }, SONNX_LAMBDA(int x, F32 value) { half[y][x] = value; });
  }
  for (int x = 0; x < Points; ++x) {
    transform_input<Points>(
        SONNX_LAMBDA(int y) { return half[y][x]; }, SONNX_LAMBDA(int y, F32 value) { put(y * Points + x, value); });
  }
}

template <int Points, bool Square> void input_tile(const WinogradInput& given) {
  const WinogradInput in = given;  // a copy, which stores cannot alias
  int64_t c = 0;
  for (; c + kLanes <= in.channels; c += kLanes) input_vector<Points, Square, true>(in, c);
  if (c < in.channels) input_vector<Points, Square, false>(in, c);
}

template <int Points, int Outputs, bool Square> bool output_tile(const WinogradOutput& given) {
  const WinogradOutput out = given;
  U32 not_finite{};
  for (int c = 0; c < out.columns; c += kLanes) {
    const auto product = SONNX_LAMBDA(int i) { return load(out.from + i * out.stride + c); };
    const auto put = SONNX_LAMBDA(int i, F32 x) {
      store(out.to + i * kPanel + c, x);
      not_finite |= as<U32>(x - x);
    };
    if constexpr (Square) {
      F32 half[Points][Outputs];
      for (int y = 0; y < Points; ++y) {
        transform_output<Points, Outputs>(
            SONNX_LAMBDA(int x) { return product(y * Points + x); },
            SONNX_LAMBDA(int x, F32 value) { half[y][x] = value; });
      }
      for (int x = 0; x < Outputs; ++x) {
        transform_output<Points, Outputs>(
            SONNX_LAMBDA(int y) { return half[y][x]; },
            SONNX_LAMBDA(int y, F32 value) { put(y * Outputs + x, value); });
      }
    } else {
      transform_output<Points, Outputs>(product, put);
    }
  }
  return sign_mask(not_finite != 0) == 0;
}

void winograd_input(const WinogradInput& in) {
  if (in.tile.is_square) return in.tile.points == 4 ? input_tile<4, true>(in) : input_tile<6, true>(in);
  input_tile<8, false>(in);
}

bool winograd_output(const WinogradOutput& out) {
  const int points = out.tile.points, outputs = out.tile.outputs;
  if (out.tile.is_square) return points == 4 ? output_tile<4, 2, true>(out) : output_tile<6, 4, true>(out);
  if (outputs == 4) return output_tile<8, 4, false>(out);
  return outputs == 5 ? output_tile<8, 5, false>(out) : output_tile<8, 6, false>(out);
}

}  // namespace

void add_winograd(Kernels& kernels) {
  kernels.winograd_input = winograd_input;
  kernels.winograd_output = winograd_output;
}

}  // namespace sonnx::SONNX_TARGET
