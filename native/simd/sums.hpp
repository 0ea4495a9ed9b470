// A sum along a row is grouped as if vectors had 16 lanes, so that every target gives the same bits.
#pragma once

#include "simd/vector.hpp"

namespace sonnx::SONNX_TARGET {

constexpr int kSumLanes = 16, kSumParts = kSumLanes / kLanes;
constexpr auto kPlus = [](F32 a, F32 b) { return a + b; };

// The first steps of `across` for 16 lanes, which lie in `part(0)`, `part(1)` and so on.
template <class Part, class Combine> SONNX_INLINE F32 parts_combined(Part part, Combine combine) {
  if constexpr (kSumParts == 4) return combine(combine(part(0), part(2)), combine(part(1), part(3)));
  if constexpr (kSumParts == 2) return combine(part(0), part(1));
  return part(0);
}

// Combines `term(index, lanes in use)` of each vector of a row, and leaves the result in each lane. Four chains hide
// the latency of `combine`, and keep a long sum accurate.
template <class Term, class Combine> SONNX_INLINE F32 fold(int64_t count, float none, Term term, Combine combine) {
  constexpr int64_t kRound = int64_t{4} * kSumLanes;
  F32 chains[4 * kSumParts];
  unroll<4 * kSumParts>(SONNX_EACH(j) { chains[j] = splat(none); });
  int64_t first = 0;
  for (; first + kRound <= count; first += kRound) {
    unroll<4 * kSumParts>(SONNX_EACH(j) { chains[j] = combine(chains[j], term(first + j * kLanes, kLanes)); });
  }
  for (; first < count; first += kSumLanes) {
    unroll<kSumParts>(SONNX_EACH(j) {
      const int n = static_cast<int>(least<int64_t>(count - first - j * kLanes, kLanes));
      if (n > 0) chains[j] = combine(chains[j], lane_numbers() < n ? term(first + j * kLanes, n) : splat(none));
    });
  }
  const auto part = [&](int j) __attribute__((always_inline)) {
    const F32* chain = chains + j;
    return combine(combine(chain[0], chain[kSumParts]), combine(chain[2 * kSumParts], chain[3 * kSumParts]));
  };
  return across(parts_combined(part, combine), combine);
}

}  // namespace sonnx::SONNX_TARGET
