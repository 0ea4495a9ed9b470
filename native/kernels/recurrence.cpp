// Linear attention and causal convolution. Lanes are columns, which never meet, so each sum is one chain of fused
// multiply-adds whatever the target's width, and wherever a sequence is cut into calls.
#include "kernels/recurrence.hpp"

#include "simd/math.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

// `Width` vectors of the state's columns, through all tokens. A strip of one vector may be short.
template <int Width, bool DecayByKey> class Strip {
 public:
  Strip(const Recurrence& head, int64_t column) : h_(head), column_(column) {}

  void run() const {
    Strided state{h_.past + column_, h_.v_size};
    Row retrieved{};
    if (h_.beta.data) retrieved = product<true>(state, h_.key.data, h_.decay.data);
    for (int64_t t = 0; t < h_.tokens; ++t) {
      // Between tokens the strip is dense, or its rows would crowd a few sets of the first-level cache.
      const bool is_last = t + 1 == h_.tokens;
      float* to = is_last ? h_.present + column_ : h_.scratch;
      const int64_t stride = is_last ? h_.v_size : Width * kLanes;
      const Row u = written(t, retrieved);
      retrieved =
          h_.beta.data && !is_last ? update<true>(t, u, state, to, stride) : update<false>(t, u, state, to, stride);
      state = {to, stride};
      for (int64_t q = 1; q < h_.queries; ++q)
        put_output(t, q, product<false>(state, row(h_.query, t) + q * h_.query_stride, nullptr));
      for (int64_t i = 0; h_.states && i < h_.k_size; ++i)
        put(h_.states + t * h_.states_stride + i * h_.v_size + column_, get(row(state, i)));
    }
  }

 private:
  struct Row {
    F32 v[Width];
  };

  static SONNX_INLINE const float* row(Strided x, int64_t i) { return x.data + i * x.stride; }

  SONNX_INLINE Row get(const float* from) const {
    Row x;
    unroll<Width>(SONNX_EACH(j) { x.v[j] = load_some(from + j * kLanes, lanes()); });
    return x;
  }
  SONNX_INLINE void put(float* to, const Row& x) const {
    unroll<Width>(SONNX_EACH(j) { store_some(to + j * kLanes, x.v[j], lanes()); });
  }
  SONNX_INLINE int64_t lanes() const { return Width == 1 ? h_.end_column - column_ : kLanes; }

  SONNX_INLINE void put_output(int64_t t, int64_t q, Row y) const {
    unroll<Width>(SONNX_EACH(j) { y.v[j] *= h_.scale; });
    put(h_.y + t * h_.y_stride + q * h_.v_size + column_, y);
  }

  static SONNX_INLINE void add(Row& sum, F32 factor, const Row& s) {
    unroll<Width>(SONNX_EACH(j) { sum.v[j] = fma(factor, s.v[j], sum.v[j]); });
  }

  // A decay for the whole head is left to `written`.
  static SONNX_INLINE F32 decayed(const float* key, const float* decay, int64_t i) {
    return DecayByKey ? splat(key[i]) * splat(decay[i]) : splat(key[i]);
  }

  // x' S
  template <bool Decays> SONNX_INLINE Row product(Strided state, const float* x, const float* decay) const {
    Row sum{};
    for (int64_t i = 0; i < h_.k_size; ++i) add(sum, Decays ? decayed(x, decay, i) : splat(x[i]), get(row(state, i)));
    return sum;
  }

  // u
  SONNX_INLINE Row written(int64_t t, const Row& retrieved) const {
    Row u = get(row(h_.value, t) + column_);
    if (!h_.beta.data) return u;
    const float decay = DecayByKey ? 1 : *row(h_.decay, t), beta = *row(h_.beta, t);
    unroll<Width>(SONNX_EACH(j) { u.v[j] = (u.v[j] - retrieved.v[j] * decay) * beta; });
    return u;
  }

  // One pass over S writes token t, reads its output, and retrieves for the next token.
  template <bool Retrieves>
  SONNX_INLINE Row update(int64_t t, const Row& u, Strided state, float* to, int64_t stride) const {
    const float *query = row(h_.query, t), *key = row(h_.key, t), *decay = row(h_.decay, t);
    const float *next_key = row(h_.key, t + Retrieves), *next_decay = row(h_.decay, t + Retrieves);
    const F32 shared = splat(*decay);
    Row y{}, retrieved{};
    for (int64_t i = 0, rows = h_.k_size; i < rows; ++i) {
      Row s = get(row(state, i));
      const F32 factor = DecayByKey ? splat(decay[i]) : shared, k = splat(key[i]);
      unroll<Width>(SONNX_EACH(j) { s.v[j] = fma(k, u.v[j], s.v[j] * factor); });
      add(y, splat(query[i]), s);
      if constexpr (Retrieves) add(retrieved, decayed(next_key, next_decay, i), s);
      put(to + i * stride, s);
    }
    put_output(t, 0, y);
    return retrieved;
  }

  const Recurrence& h_;
  int64_t column_;
};

template <bool DecayByKey> void in_strips(const Recurrence& head) {
  // Narrow strips stay in the first-level cache from token to token. One token is a stream from memory instead.
  constexpr int kWide = 4, kNarrow = 2;
  static_assert(kWide * kLanes <= Recurrence::kMostColumns);
  int64_t column = head.first_column;
  const auto fits = [&](int64_t width) { return column + width * kLanes <= head.end_column; };
  for (; head.tokens == 1 && fits(kWide); column += int64_t{kWide} * kLanes)
    Strip<kWide, DecayByKey>(head, column).run();
  for (; fits(kNarrow); column += int64_t{kNarrow} * kLanes) Strip<kNarrow, DecayByKey>(head, column).run();
  for (; column < head.end_column; column += kLanes) Strip<1, DecayByKey>(head, column).run();
}

void linear_attention(const Recurrence& head) { (head.decay_by_key ? in_strips<true> : in_strips<false>)(head); }

void convolve_taps(const float* const* taps, int64_t tap_count, Strided weights, const float* bias, bool activates,
                   int64_t channels, float* to) {
  for (int64_t c = 0; c < channels; c += kLanes) {
    const int64_t n = channels - c;
    F32 sum = bias ? load_some(bias + c, n) : F32{};
    for (int64_t t = 0; t < tap_count; ++t)
      sum = fma(load_some(taps[t] + c, n), load_some(weights.data + t * weights.stride + c, n), sum);
    store_some(to + c, activates ? silu(sum) : sum, n);
  }
}

}  // namespace

void add_recurrence(Kernels& kernels) {
  kernels.linear_attention = linear_attention;
  kernels.convolve_taps = convolve_taps;
}

}  // namespace sonnx::SONNX_TARGET
