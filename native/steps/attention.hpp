// softmax(logits(q k')) v, in tiles with a running softmax. docs/kernels.md has the picture.
#pragma once

#include <vector>

#include "runtime/context.hpp"

namespace sonnx {

// What a query gives whose softmax is 0 / 0 or NaN.
enum class EmptyRows : uint8_t {
  nan,
  zero_if_masked,  // zeros if all its keys are excluded
  zero_if_nan,     // zeros in any case
};

struct AttentionRule {
  LogitRule logits;
  bool round_softmax;
  EmptyRows empty_rows;
};

// All are broadcast to the shapes given. Those after v may be absent.
struct AttentionOperands {
  Tensor q;                  // [batch, heads, queries, size], float32 with contiguous rows
  Tensor k, v;               // [batch, KV heads, keys, size or width]; v has contiguous rows, and k rows or columns
  Tensor first, end;         // [batch, heads, queries, 1], integers: a query attends to the keys in [first, end)
  Tensor sink;               // [batch, heads, queries, 1], float32: one more logit, which has no value
  Tensor masks[kMostMasks];  // [batch, heads, queries, keys]
};

// Into y [batch, heads, queries, width], which is not empty and has contiguous rows.
void attend(Context& context, const AttentionRule& rule, const AttentionOperands& operands, const Tensor& y);

}  // namespace sonnx
