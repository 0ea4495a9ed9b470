// The work between attention's two GEMMs, for one query and one tile of keys.
#include "kernels/kernels.hpp"
#include "simd/convert.hpp"
#include "simd/math.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

constexpr float kInfinity = __builtin_inff();

SONNX_INLINE F32 masked(F32 x, MaskKind kind, F32 mask, float fill) {
  switch (kind) {
    case MaskKind::add: return x + mask;
    case MaskKind::keep_where: return mask != 0 ? x : splat(fill);
    case MaskKind::fill_where: return mask != 0 ? splat(fill) : x;
    default: return maximum(x, mask);
  }
}

// `Plain` stands for no softcap and no mask but one that is added.
template <Type Rounded, bool Plain> float logits_as(const LogitRule& given, const ScoreRow& given_row) {
  const LogitRule rule = given;  // copies, which stores to the scores cannot alias
  const ScoreRow row = given_row;
  const auto round_if = [](bool rounds, F32 x) { return rounds ? round_to(Rounded, x) : x; };
  const auto logit = [&](int64_t i, int64_t count) __attribute__((always_inline)) {
    F32 x = round_if(rule.round_scale, round_if(rule.round_product, load(row.scores + i)) * rule.scale);
    if constexpr (Plain) {
      return rule.mask_count ? round_if(rule.round_masks, x + load_some(row.masks[0] + i, count)) : x;
    }
    if (rule.softcap != 0) x = tanh(x / rule.softcap) * rule.softcap;
    for (int m = 0; m < rule.mask_count; ++m)
      x = round_if(rule.round_masks, masked(x, rule.kinds[m], load_some(row.masks[m] + i, count), rule.fills[m]));
    return x;
  };
  F32 largest = splat(-kInfinity);
  for (int64_t i = 0; i < (row.count + kScoreLanes - 1) / kScoreLanes * kScoreLanes; i += kLanes) {
    F32 x = splat(-kInfinity);
    if (i >= row.first && i + kLanes <= row.end) {
      x = logit(i, kLanes);
    } else if (i < row.count) {
      const I32 key = lane_numbers() + static_cast<int32_t>(i);
      const I32 included = (key >= static_cast<int32_t>(row.first)) & (key < static_cast<int32_t>(row.end));
      x = logit(i, row.count - i);
      x = included ? x : x - kInfinity;  // added, as a mask would be, so that NaN stays NaN
      x = key < static_cast<int32_t>(row.count) ? x : splat(-kInfinity);
    }
    store(row.scores + i, x);
    largest = at_least(largest, x);
  }
  return across(largest, [](F32 a, F32 b) { return at_least(a, b); })[0];
}

float attention_logits(const LogitRule& rule, const ScoreRow& row) {
  const bool plain =
      rule.softcap == 0 && (rule.mask_count == 0 || (rule.mask_count == 1 && rule.kinds[0] == MaskKind::add));
  float largest = 0;
  with_type<Type::f32, Type::f16, Type::bf16>(rule.rounded, [&](auto rounded) {
    constexpr Type kRounded = decltype(rounded)::value;
    largest = plain ? logits_as<kRounded, true>(rule, row) : logits_as<kRounded, false>(rule, row);
  });
  return largest;
}

void scale_row(float* row, int64_t count, float factor, Type rounded) {
  for (int64_t i = 0; i < count; i += kLanes) store(row + i, round_to(rounded, load(row + i) * factor));
}

void softmax_update(float* logits, int64_t count, float largest, RunningSoftmax& running, float* acc, int64_t width) {
  if (largest > running.max) {
    if (running.max != -kInfinity) {  // or there is nothing but zeros and NaN to scale
      const float factor = exp_nonpositive(splat(running.max - largest))[0];
      scale_row(running.sums, kScoreLanes, factor, Type::f32);
      scale_row(acc, width, factor, Type::f32);
    }
    running.max = largest;
  }
  const F32 shift = splat(running.max == -kInfinity ? 0 : running.max);
  F32 sums[kScoreLanes / kLanes];
  unroll<kScoreLanes / kLanes>(SONNX_EACH(v) { sums[v] = load(running.sums + v * kLanes); });
  for (int64_t i = 0; i < count; i += kScoreLanes) {
    unroll<kScoreLanes / kLanes>(SONNX_EACH(v) {
      const F32 weight = exp_nonpositive(load(logits + i + v * kLanes) - shift);
      store(logits + i + v * kLanes, weight);
      sums[v] += weight;
    });
  }
  unroll<kScoreLanes / kLanes>(SONNX_EACH(v) { store(running.sums + v * kLanes, sums[v]); });
}

float absmax_of_rows(const char* from, Type type, int64_t rows, int64_t row_stride, int64_t count) {
  const auto larger = [](I32 a, I32 b) { return a > b ? a : b; };
  I32 largest{};  // as integers, among which NaN is the largest
  with_type<Type::f32, Type::f16, Type::bf16>(type, [&](auto known) {
    constexpr Type kType = decltype(known)::value;
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t i = 0; i < count; i += kLanes) {
        const F32 x = load_some_as<kType>(from + (r * row_stride + i) * size_of(kType), count - i);
        largest = larger(largest, as<I32>(abs(x)));
      }
    }
  });
  return as<F32>(across(largest, larger))[0];
}

}  // namespace

void add_attention(Kernels& kernels) {
  kernels.attention_logits = attention_logits;
  kernels.softmax_update = softmax_update;
  kernels.scale_row = scale_row;
  kernels.absmax_of_rows = absmax_of_rows;
}

}  // namespace sonnx::SONNX_TARGET
