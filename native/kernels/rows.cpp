// Operations along one contiguous row.
#include "kernels/kernels.hpp"
#include "simd/convert.hpp"
#include "simd/math.hpp"
#include "simd/sums.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

constexpr float kInfinity = __builtin_inff();

// Calls `body(index, count)` for each vector; only the last count is not a constant.
template <class Body> SONNX_INLINE void by_vector(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, static_cast<int>(count - i));
}
#define SONNX_VECTOR(i, n) [&](int64_t i, int n) __attribute__((always_inline))

template <class Term> SONNX_INLINE F32 sum_of(int64_t count, Term term) {
  constexpr int64_t kStretch = 8192;
  F32 total{};
  for (int64_t first = 0; first < count; first += kStretch) {
    total += fold(least(kStretch, count - first), 0, SONNX_VECTOR(i, n) { return term(first + i, n); }, kPlus);
  }
  return total;
}

F32 reduce(Reduction kind, const float* x, int64_t count) {
  const auto same = SONNX_VECTOR(i, n) { return load_some(x + i, n); };
  const auto larger = [](F32 a, F32 b) { return maximum(a, b); };
  switch (kind) {
    case Reduction::max: return fold(count, -kInfinity, same, larger);
    case Reduction::min: return fold(count, kInfinity, same, [](F32 a, F32 b) { return minimum(a, b); });
    case Reduction::absmax: return fold(count, 0, SONNX_VECTOR(i, n) { return abs(same(i, n)); }, larger);
    default: return sum_of(count, same);
  }
}

void reduce_rows(Reduction kind, const float* from, int64_t rows, int64_t count, float* to) {
  for (int64_t r = 0; r < rows; ++r) to[r] = reduce(kind, from + r * count, count)[0];
}

void min_max(const float* from, int64_t count, float* lowest, float* highest) {
  F32 low[4], high[4];
  I32 absmax{};
  unroll<4>(SONNX_EACH(j) { low[j] = high[j] = splat(from[0]); });
  const auto take = [&](int chain, F32 x) __attribute__((always_inline)) {
    low[chain] = at_most(low[chain], x);
    high[chain] = at_least(high[chain], x);
    return as<I32>(abs(x));
  };
  const auto larger = [](I32 a, I32 b) { return a > b ? a : b; };
  int64_t first = 0;
  for (; first + 4 * kLanes <= count; first += 4 * kLanes) {
    fetch_ahead<4 * sizeof(F32)>(from + first);
    I32 sizes[4];
    unroll<4>(SONNX_EACH(j) { sizes[j] = take(j, load(from + first + j * kLanes)); });
    absmax = larger(absmax, larger(larger(sizes[0], sizes[1]), larger(sizes[2], sizes[3])));
  }
  for (; first < count; first += kLanes)
    absmax = larger(absmax, take(0, load_some(from + first, count - first, from[0])));
  const bool finite = across(absmax, larger)[0] < as<int32_t>(kInfinity);
  const auto of_all = [&](const F32(&chains)[4], auto pick) {
    return finite ? across(pick(pick(chains[0], chains[1]), pick(chains[2], chains[3])), pick)[0] : __builtin_nanf("");
  };
  *lowest = of_all(low, [](F32 a, F32 b) { return at_most(a, b); });
  *highest = of_all(high, [](F32 a, F32 b) { return at_least(a, b); });
}

void softmax(const float* from, int64_t count, float* to) {
  const auto logit = SONNX_VECTOR(i, n) { return load_some(from + i, n); };
  const F32 largest = fold(count, -kInfinity, logit, [](F32 a, F32 b) { return at_least(a, b); });
  by_vector(count, SONNX_VECTOR(i, n) { store_some(to + i, exp_nonpositive(logit(i, n) - largest), n); });
  const F32 share = 1 / reduce(Reduction::sum, to, count);
  by_vector(count, SONNX_VECTOR(i, n) { store_some(to + i, load_some(to + i, n) * share, n); });
}

// The largest weight is 1, and adding it would round a near-certain class's logarithm to 0. So those are counted apart.
void log_softmax(const float* from, int64_t count, float* to) {
  const auto logit = SONNX_VECTOR(i, n) { return load_some(from + i, n); };
  const F32 largest = reduce(Reduction::max, from, count);
  const F32 ties = sum_of(count, SONNX_VECTOR(i, n) { return logit(i, n) == largest ? splat(1.0F) : F32{}; });
  const auto lesser_weight = SONNX_VECTOR(i, n) {
    return logit(i, n) == largest ? F32{} : exp_nonpositive(logit(i, n) - largest);
  };
  const float shift = __builtin_log1pf(sum_of(count, lesser_weight)[0] + (ties[0] - 1));
  by_vector(count, SONNX_VECTOR(i, n) { store_some(to + i, logit(i, n) - largest - shift, n); });
}

void normalize(const float* from, int64_t count, bool center, float epsilon, const float* gain, const float* bias,
               float* to) {
  const auto size = static_cast<float>(count);
  const F32 mean = center ? reduce(Reduction::sum, from, count) / size : F32{};
  const auto square = SONNX_VECTOR(i, n) {
    const F32 x = load_some(from + i, n) - mean;
    return x * x;
  };
  const F32 inverse = 1 / sqrt(sum_of(count, square) / size + epsilon);
  by_vector(
      count, SONNX_VECTOR(i, n) {
        F32 x = (load_some(from + i, n) - mean) * inverse;
        if (gain) x *= load_some(gain + i, n);
        if (bias) x += load_some(bias + i, n);
        store_some(to + i, x, n);
      });
}

void rotate_halves(const Rotation& rotation, const float* from, const float* cos, const float* sin, float* to) {
  const int64_t half = rotation.pairs, second = rotation.by_channel ? half : 0;
  const Type rounded = rotation.rounded;
  by_vector(
      half, SONNX_VECTOR(i, n) {
        const F32 a = load_some(from + i, n), b = load_some(from + half + i, n);
        const auto times = [&](F32 x, const float* factor) { return round_to(rounded, x * load_some(factor + i, n)); };
        store_some(to + i, times(a, cos) - times(b, sin), n);
        store_some(to + half + i, times(b, cos + second) + times(a, sin + second), n);
      });
}

void rotate_neighbours(const Rotation& rotation, const float* from, const float* cos, const float* sin, float* to) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>{};
  by_vector(
      2 * rotation.pairs, SONNX_VECTOR(i, n) {
        const auto times = [&](F32 x, const float* table) {
          if (rotation.by_channel) return round_to(rotation.rounded, x * load_some(table + i, n));
          const F32 factors = load_some(table + i / 2, n / 2);
          return round_to(rotation.rounded, x * zip<0>(factors, factors, kAll));
        };
        const F32 x = load_some(from + i, n), partner = swapped<1>(x, kAll);
        store_some(to + i, times(x, cos) + times((lane_numbers() & 1) != 0 ? partner : -partner, sin), n);
      });
}

void rotate(const Rotation& rotation, const float* from, const float* cos, const float* sin, float* to) {
  (rotation.interleaved ? rotate_neighbours : rotate_halves)(rotation, from, cos, sin, to);
}

}  // namespace

void add_rows(Kernels& kernels) {
  kernels.reduce_rows = reduce_rows;
  kernels.min_max = min_max;
  kernels.softmax = softmax;
  kernels.log_softmax = log_softmax;
  kernels.normalize = normalize;
  kernels.rotate = rotate;
}

}  // namespace sonnx::SONNX_TARGET
