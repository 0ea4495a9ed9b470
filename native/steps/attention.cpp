// The attention step, which checks and broadcasts its operands, and the steps that prepare its keys and values.
#include "steps/attention.hpp"

#include <cmath>
#include <sstream>

#include "runtime/kv_cache.hpp"
#include "runtime/step.hpp"

namespace sonnx {
namespace {

AttentionRule rule_of(const Settings& settings) {
  AttentionRule rule{};
  LogitRule& logits = rule.logits;
  logits.scale = settings.number("scale", NAN);
  logits.softcap = settings.number("softcap");
  logits.rounded = settings.type("rounded");
  logits.round_product = settings.flag("round_product");
  logits.round_scale = settings.flag("round_scale");
  logits.round_masks = settings.flag("round_masks");
  rule.round_softmax = settings.flag("round_softmax");
  rule.empty_rows = named<EmptyRows>(settings.text("empty_rows", "nan"), {"nan", "zero_if_masked", "zero_if_nan"});
  require(is_float(logits.rounded), "a float type to round to");
  const Tensor fills = settings.has("fills") ? settings.context.dense_floats(settings.tensor("fills")) : Tensor{};
  std::istringstream kinds(settings.text("masks"));
  for (std::string kind; kinds >> kind; ++logits.mask_count) {
    const int m = logits.mask_count;
    require(m < kMostMasks, "at most four masks");
    logits.kinds[m] = named<MaskKind>(kind, {"add", "keep_where", "fill_where", "at_least"});
    logits.fills[m] = fills.data && m < fills.count() ? fills.as<float>()[m] : 0;
  }
  return rule;
}

bool is_contiguous_along(const Tensor& x, int axis) { return x.strides[axis] == 1 || x.shape[axis] == 1; }

// Inputs: those of `AttentionOperands` in order, with q, k and v of one rank from 2 to 4. Without "grouped", k and v
// have one head or as many as q. Without a "scale", it is one over the root of the head size.
Step attention(const Settings& settings) {
  return [given = rule_of(settings), has_scale = settings.has("scale"), grouped = settings.flag("grouped")](
             Context& context, Values& v) {
    constexpr int kFirst = 3, kEnd = 4, kSink = 5, kMasks = 6;
    const int rank = v[0].rank();
    Dims shapes[3];
    for (int i = 0; i < 3; ++i) {
      require(is_float(v[i].type) && v[i].rank() == rank && rank >= 2 && rank <= 4,
              "three float tensors of rank 2 to 4");
      shapes[i] = Dims::filled(4 - rank, 1) + v[i].shape;
    }
    const int64_t batch = broadcast_shapes({shapes[0][0]}, broadcast_shapes({shapes[1][0]}, {shapes[2][0]}))[0];
    const int64_t kv_heads = shapes[1][1], heads = shapes[0][1] == 1 && !grouped ? kv_heads : shapes[0][1];
    const int64_t queries = shapes[0][2], keys = shapes[1][2], size = shapes[0][3], width = shapes[2][3];
    require(keys > 0 && keys < INT32_MAX && size > 0 && shapes[1][3] == size && shapes[2][2] == keys,
            "keys and values of sizes that agree");
    require(kv_heads > 0 && heads < INT32_MAX && (grouped ? heads % kv_heads == 0 : kv_heads == 1 || kv_heads == heads),
            "heads that agree");

    AttentionOperands x;
    x.q = context.float_rows(v[0]).broadcast({batch, heads, queries, size});
    x.k = is_contiguous_along(v[1], -1) || v[1].strides[-2] == 1 ? v[1] : context.copied(v[1]);
    x.k = x.k.broadcast({batch, kv_heads, keys, size});
    x.v = (is_contiguous_along(v[2], -1) ? v[2] : context.copied(v[2])).broadcast({batch, kv_heads, keys, width});
    const auto by_query = [&](const Tensor& operand, int64_t columns) {
      require(operand.rank() <= rank, "masks and bounds within the rank");
      return operand.broadcast({batch, heads, queries, columns});
    };
    for (const int i : {kFirst, kEnd}) {
      require(!v.has(i) || v[i].type == Type::i64, "int64 bounds");
      if (v.has(i)) (i == kFirst ? x.first : x.end) = by_query(v[i], 1);
    }
    if (v.has(kSink)) x.sink = by_query(context.floats(v[kSink]), 1);
    for (int m = 0; m < given.logits.mask_count; ++m) {
      require(widens(v[kMasks + m].type), "masks of floats or booleans");
      x.masks[m] = by_query(v[kMasks + m], keys);
    }
    AttentionRule rule = given;
    if (!has_scale) rule.logits.scale = 1 / std::sqrt(static_cast<float>(size));

    // Heads lie side by side in the result, so that merging them afterwards copies nothing.
    Tensor y = context.allocate(v[2].declared_type(), {batch, heads, queries, width}, {0, 2, 1, 3});
    if (y.count() > 0) attend(context, rule, x, y);
    y.reshape_in_place(y.shape.part(4 - rank, 4));
    v.set(y);
  };
}

// Inputs: past and new [batch, heads, tokens, size], where each sequence's new tokens start, and the total length.
// The result has each sequence's past, then its new tokens, then zeros, and is as long as the past or the total.
// With "overwrites", nothing else reads the past, so a KV cache may change before its end too.
Step kv_append(const Settings& settings) {
  return [overwrites = settings.flag("overwrites")](Context& context, Values& v) {
    const Tensor &past = v[0], &tail = v[1], starts = context.dense(v[2]);
    require(past.rank() == 4 && tail.rank() == 4 && v[3].count() == 1, "caches of rank 4, and one total");
    const int64_t batch = past.shape[0], held = past.shape[2], tokens = tail.shape[2];
    const int64_t length = std::max(held, v[3].integer(0));
    Dims shape = past.shape;
    shape[2] = tokens;
    require(tail.shape == shape && tail.declared_type() == past.declared_type() && starts.shape == Dims{batch},
            "new tokens and starts that fit the cache");
    bool appends = length == held + tokens;
    for (int64_t b = 0; b < batch; ++b) {
      require(starts.integer(b) >= 0 && starts.integer(b) <= length - tokens, "new tokens within the total length");
      appends &= starts.integer(b) == held;
    }
    if (const auto cache = appends || overwrites ? KvCache::ending_with(past, 2) : nullptr)
      return v.set(appends ? cache->append(context, tail) : cache->append_at(context, tail, starts, length));
    v.widen_inputs(context);
    shape[2] = length;
    const Tensor y = context.allocate(v[0].type, shape);
    if (!appends) std::fill_n(y.data, y.count() * size_of(y.type), 0);
    for (int64_t b = 0; b < batch; ++b) {
      const int64_t start = starts.integer(b), kept = std::min(start, held);
      context.copy(v[0].sliced(0, b, 1).sliced(2, 0, kept), y.sliced(0, b, 1).sliced(2, 0, kept));
      context.copy(v[1].sliced(0, b, 1), y.sliced(0, b, 1).sliced(2, start, tokens));
    }
    v.set(y);
  };
}

const StepKind kinds[] = {{"attention", attention, Reads::as_stored}, {"kv_append", kv_append, Reads::as_stored}};

}  // namespace
}  // namespace sonnx
