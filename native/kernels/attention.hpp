// What the attention step hands to its kernels.
#pragma once

#include <cstdint>

#include "kernels/types.hpp"

namespace sonnx {

// A row of scores is padded to a multiple of this, and summed in as many lanes on every instruction set.
constexpr int kScoreLanes = 16;
constexpr int kMostMasks = 4;

enum class MaskKind : uint8_t {
  add,         // s + m
  keep_where,  // m ? s : fill
  fill_where,  // m ? fill : s
  at_least,    // max(s, m)
};

// logit = masks(softcap * tanh(q.k * scale / softcap))
struct LogitRule {
  float scale, softcap;  // a softcap of 0 is none
  Type rounded;          // what a half-precision graph rounds to, after the stages below
  bool round_product, round_scale, round_masks;
  int mask_count;
  MaskKind kinds[kMostMasks];
  float fills[kMostMasks];
};

// One query's q.k for a tile of keys. Those outside [first, end) are excluded.
struct ScoreRow {
  float* scores;
  int64_t count, first, end;
  const float* masks[kMostMasks];
};

// Some keys or values of one head, which are read where they lie. `size` is a multiple of kScoreLanes.
struct KvRows {
  const char* data;
  Type type;
  int64_t count, size;
  int64_t stride;        // bytes
  const char* upcoming;  // as many rows to prefetch meanwhile, with the same stride
};

// Over the keys so far: max = max(logit), and the sum of `sums` = sum(exp(logit - max)).
struct RunningSoftmax {
  float sums[kScoreLanes];
  float max;
};

}  // namespace sonnx
