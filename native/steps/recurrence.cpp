// Layers that carry a state from call to call: linear attention, and causal convolution.
#include "kernels/recurrence.hpp"

#include <cmath>
#include <cstring>

#include "runtime/step.hpp"

namespace sonnx {
namespace {

// Float32 with a contiguous last axis.
Tensor rows_of(Context& context, const Tensor& x, int rank) {
  require(is_float(x.type) && x.rank() == rank, "floats of the right rank");
  return context.float_rows(x);
}

Tensor zeros(Context& context, const Dims& shape) {
  Tensor x = context.allocate(Type::f32, shape);
  std::fill_n(x.as<float>(), x.count(), 0.0F);
  return x;
}

Tensor exponentials(Context& context, const Tensor& x) {
  const Tensor from = context.dense(x);
  Tensor to = context.allocate(Type::f32, x.shape);
  context.ranges(x.count(), 4, [&](int64_t first, int64_t last, int) {
    context.kernels.map(Op::exp, from.as<float>() + first, nullptr, nullptr, last - first, to.as<float>() + first);
  });
  return to;
}

// The tokens of one head of [batch, tokens, heads, size].
Strided head_of(const Tensor& x, int64_t item, int64_t head) {
  return {x.as<float>() + item * x.strides[0] + head * x.strides[2], x.strides[1]};
}

// Inputs are query, key, value, the past state, the logarithm of the decay, and beta; the last three are optional.
Step linear_attention(const Settings& settings) {
  return [scale = settings.number("scale")](Context& context, Values& v) {
    constexpr int kPast = 3, kDecay = 4, kBeta = 5;
    constexpr float kNoDecay = 1;
    const Tensor query = rows_of(context, v[0], 4), key = rows_of(context, v[1], 4), value = rows_of(context, v[2], 4);
    const int64_t batch = query.shape[0], tokens = query.shape[1], k_size = query.shape[3], v_size = value.shape[3];
    const int64_t q_heads = query.shape[2], k_heads = key.shape[2], heads = value.shape[2];
    const Dims by_head{batch, tokens, heads}, state_shape{batch, heads, k_size, v_size};
    require(key.shape == Dims{batch, tokens, k_heads, k_size} && value.shape == by_head + Dims{v_size},
            "keys and values for each query");
    require(k_size > 0 && v_size > 0 && q_heads > 0 && k_heads > 0 && heads > 0, "heads that are not empty");
    require(heads % k_heads == 0 && (heads % q_heads == 0 || q_heads % heads == 0), "heads in whole groups");

    const Tensor past = v.has(kPast) ? context.dense(rows_of(context, v[kPast], 4)) : zeros(context, state_shape);
    require(past.shape == state_shape, "a state for each head");
    Tensor decay, beta;
    if (v.has(kDecay)) {
      decay = exponentials(context, rows_of(context, v[kDecay], 4));
      require(decay.shape == by_head + Dims{1} || decay.shape == by_head + Dims{k_size}, "a decay by head or by key");
    }
    if (v.has(kBeta)) {
      beta = rows_of(context, v[kBeta], 3);
      require(beta.shape.part(0, 2) == by_head.part(0, 2), "a beta for each token");
      beta = beta.broadcast(by_head);
    }

    const int64_t queries = divide_up(q_heads, heads), state_size = times(k_size, v_size);
    const Tensor y = context.allocate(Type::f32, {batch, tokens, queries * heads, v_size});
    const Tensor present = tokens > 0 ? context.allocate(Type::f32, state_shape) : past;
    const bool keeps_states = v.output_count() > 2;
    const Tensor states = keeps_states ? context.allocate(Type::f32, by_head + Dims{k_size, v_size}) : Tensor{};
    const Scratch scratch = context.scratch(times(k_size, Recurrence::kMostColumns));
    const int64_t parts = divide_up(v_size, Recurrence::kMostColumns);
    const int64_t cost = times(tokens, state_size / parts);
    context.each(tokens > 0 ? batch * heads * parts : 0, cost, [&](int64_t task, int thread) {
      const int64_t state = task / parts, item = state / heads, head = state % heads;
      const int64_t first_of_all = item * tokens * heads + head;
      Recurrence r{};
      r.tokens = tokens;
      r.k_size = k_size;
      r.v_size = v_size;
      r.first_column = task % parts * Recurrence::kMostColumns;
      r.end_column = std::min(r.first_column + Recurrence::kMostColumns, v_size);
      r.query = head_of(query, item, head * q_heads / heads);
      r.key = head_of(key, item, head * k_heads / heads);
      r.value = head_of(value, item, head);
      r.decay = v.has(kDecay) ? head_of(decay, item, head) : Strided{&kNoDecay, 0};
      r.decay_by_key = v.has(kDecay) && decay.shape[3] > 1;
      if (v.has(kBeta)) r.beta = head_of(beta, item, head);
      r.queries = queries;
      r.query_stride = query.strides[2];
      r.scale = scale != 0 ? scale : 1 / std::sqrt(static_cast<float>(k_size));
      r.past = past.as<float>() + state * state_size;
      r.present = present.as<float>() + state * state_size;
      if (keeps_states) r.states = states.as<float>() + first_of_all * state_size;
      r.states_stride = heads * state_size;
      r.y = y.as<float>() + first_of_all * queries * v_size;
      r.y_stride = heads * queries * v_size;
      r.scratch = scratch.of(thread);
      context.kernels.linear_attention(r);
    });
    v.set(y);
    v.set(present, 1);
    v.set(states, 2);
  };
}

// Inputs are x [batch, tokens, channels], weights [taps, channels], and optionally a bias and the tokens before x.
Step causal_convolution(const Settings& settings) {
  const int64_t dilation = settings.integer("dilation", 1);
  require(dilation > 0, "a positive dilation");
  return [dilation, activates = settings.flag("silu")](Context& context, Values& v) {
    constexpr int kBias = 2, kPast = 3;
    const Tensor x = rows_of(context, v[0], 3), weights = rows_of(context, v[1], 2);
    const int64_t batch = x.shape[0], tokens = x.shape[1], channels = x.shape[2], taps = weights.shape[0];
    require(taps > 0 && weights.shape[1] == channels, "taps for each channel");
    const Tensor bias = v.has(kBias) ? rows_of(context, v[kBias], 1) : Tensor{};
    require(!v.has(kBias) || bias.shape[0] == channels, "a bias for each channel");
    const int64_t history = times(taps - 1, dilation);
    const Dims state_shape{batch, history, channels};
    const Tensor past = v.has(kPast) ? rows_of(context, v[kPast], 3) : zeros(context, state_shape);
    require(past.shape == state_shape, "a state as long as the window reaches back");

    // Positions count from the start of the past.
    const auto row = [&](int64_t item, int64_t position) {
      const Tensor& from = position < history ? past : x;
      return from.as<float>() + item * from.strides[0] +
             (position - (position < history ? 0 : history)) * from.strides[1];
    };
    const Tensor y = context.allocate(Type::f32, x.shape), present = context.allocate(Type::f32, state_shape);
    const Scratch scratch = context.scratch(2 * taps);
    context.each(channels > 0 ? batch * tokens : 0, times(channels, taps), [&](int64_t i, int thread) {
      auto* window = reinterpret_cast<const float**>(scratch.of(thread));
      for (int64_t tap = 0; tap < taps; ++tap) window[tap] = row(i / tokens, i % tokens + tap * dilation);
      context.kernels.convolve_taps(window, taps, {weights.as<float>(), weights.strides[0]}, bias.as<float>(),
                                    activates, channels, y.as<float>() + i * channels);
    });
    context.each(channels > 0 ? batch * history : 0, channels / 8, [&](int64_t i, int) {
      std::memcpy(present.at(i * channels), row(i / history, tokens + i % history), channels * sizeof(float));
    });
    v.set(y);
    v.set(present, 1);
  };
}

const StepKind kinds[] = {{"linear_attention", linear_attention}, {"causal_convolution", causal_convolution}};

}  // namespace
}  // namespace sonnx
