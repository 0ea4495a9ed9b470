// The gradients of attention. A task has one head, and computes the weights P again for a block of queries at a time:
//   dP = dY V'      dS = P (dP - rowsum(P dP))      dQ = dS K      dK' += Q' dS      dV' += dY' P
#include <cmath>

#include "gemm/dynamic.hpp"
#include "runtime/step.hpp"

namespace sonnx {
namespace {

// Fewer rows would skip more of a causal mask, but make the sums into dK and dV too short.
constexpr int64_t kBlockRows = 48;

// All have the axes [batch, heads, ...], and all but the bounds are float32 with contiguous rows.
struct Operands {
  Tensor dy, q, k, v, first, end, sink, masks[kMostMasks];
  Tensor dq, dk, dv, dsink;
};

class HeadGradient {
 public:
  HeadGradient(const Kernels& kernels, const LogitRule& rule, const Operands& x)
      : kernels_(kernels),
        rule_(rule),
        x_(x),
        keys_(x.k.shape[2]),
        size_(x.k.shape[3]),
        width_(x.v.shape[3]),
        stride_(round_up(keys_, kScoreLanes) + kScoreLanes),
        longest_(round_up(std::max(size_, width_), kernels.panel)),
        matrix_floats_(times(round_up(stride_, kernels.panel), longest_)) {}

  int64_t floats() const { return 5 * matrix_floats_ + (2 * kBlockRows + 2) * stride_ + kBlockRows * longest_; }

  void run(int64_t batch, int64_t head, float* space) {
    batch_ = batch;
    head_ = head;
    const auto take = [&](int64_t count) { return (space += count) - count; };
    const int64_t kv_head = head / (x_.q.shape[1] / x_.k.shape[1]);
    const char* k = x_.k.at(batch * x_.k.strides[0] + kv_head * x_.k.strides[1]);
    const char* v = x_.v.at(batch * x_.v.strides[0] + kv_head * x_.v.strides[1]);
    k_ = {kernels_, {k, Type::f32, keys_, size_, x_.k.strides[2], 1}, take(matrix_floats_)};
    k_transposed_ = {kernels_, {k, Type::f32, size_, keys_, 1, x_.k.strides[2]}, take(matrix_floats_)};
    v_transposed_ = {kernels_, {v, Type::f32, width_, keys_, 1, x_.v.strides[2]}, take(matrix_floats_)};
    dk_ = take(matrix_floats_);
    dv_ = take(matrix_floats_);
    weights_ = take(kBlockRows * stride_);
    slopes_ = take(kBlockRows * stride_);
    spare_ = take(2 * stride_);
    staging_ = space;
    std::fill_n(dk_, size_ * stride_, 0);
    std::fill_n(dv_, width_ * stride_, 0);
    for (int64_t row = 0; row < x_.q.shape[2]; row += kBlockRows)
      add_block(Range{row, row + kBlockRows}.within({0, x_.q.shape[2]}));
    write_transposed(dk_, x_.dk);
    write_transposed(dv_, x_.dv);
  }

 private:
  int64_t offset_in(const Tensor& x, int64_t row) const {
    return batch_ * x.strides[0] + head_ * x.strides[1] + row * x.strides[2];
  }
  float* row_of(const Tensor& x, int64_t row) const { return x.as<float>() + offset_in(x, row); }

  Range keys_of(int64_t row) const {
    const auto bound = [&](const Tensor& x, int64_t otherwise) {
      return x.data ? std::clamp<int64_t>(x.integer(offset_in(x, row)), 0, keys_) : otherwise;
    };
    return {bound(x_.first, 0), bound(x_.end, keys_)};
  }

  void add_block(Range rows) const {
    Range used{0, 0};
    for (int64_t r = rows.first; r < rows.end; ++r) used = used.spanning(keys_of(r));
    if (used.size() <= 0) used = {0, 1};
    used.first -= used.first % kScoreLanes;
    const auto multiply = [&](const float* a, int64_t a_stride, const DynamicB& b, Range depth, Range columns,
                              float* to, int64_t to_stride) {
      const char* starts[kBlockRows];
      for (int64_t i = 0; i < rows.size(); ++i) starts[i] = reinterpret_cast<const char*>(a + i * a_stride);
      b.multiply(starts, rows.size(), depth, columns, to, to_stride);
    };
    multiply(row_of(x_.q, rows.first), x_.q.strides[2], k_transposed_, {0, size_}, used, weights_, stride_);
    multiply(row_of(x_.dy, rows.first), x_.dy.strides[2], v_transposed_, {0, width_}, used, slopes_, stride_);
    for (int64_t i = 0; i < rows.size(); ++i)
      through_softmax(rows.first + i, used, weights_ + i * stride_, slopes_ + i * stride_);
    multiply(slopes_, stride_, k_, used, {0, size_}, staging_, longest_);
    for (int64_t i = 0; i < rows.size(); ++i)
      std::copy_n(staging_ + i * longest_, size_, row_of(x_.dq, rows.first + i));
    add_transposed_product(x_.q, rows, slopes_, used, dk_);
    add_transposed_product(x_.dy, rows, weights_, used, dv_);
  }

  // A row of q.k becomes one of P, and a row of dP the gradient of q.k.
  void through_softmax(int64_t row, Range used, float* weights, float* d_scores) const {
    const int64_t count = used.size();
    float *products = spare_, *capped = spare_ + stride_;
    if (rule_.softcap != 0) {
      LogitRule unmasked = rule_;
      unmasked.mask_count = 0;
      std::copy_n(weights, round_up(count, kScoreLanes), capped);
      kernels_.attention_logits(unmasked, {capped, count, 0, count, {}});
    }
    const Range own = keys_of(row);
    ScoreRow scores{weights, count, own.first - used.first, own.end - used.first, {}};
    for (int m = 0; m < rule_.mask_count; ++m) scores.masks[m] = row_of(x_.masks[m], row) + used.first;
    const float sink = x_.sink.data ? *row_of(x_.sink, row) : -INFINITY;
    RunningSoftmax running{{}, -INFINITY};
    kernels_.softmax_update(weights, count, std::max(kernels_.attention_logits(rule_, scores), sink), running, nullptr,
                            0);
    const float of_sink = sink == -INFINITY ? 0 : std::exp(sink - running.max);
    float sum = of_sink, mean = 0;
    for (const float part : running.sums) sum += part;
    const float share = sum == 0 ? 0 : 1 / sum;  // a query that sees no key passes nothing back
    kernels_.scale_row(weights, count, share, Type::f32);
    kernels_.map(Op::mul, weights, d_scores, nullptr, count, products);
    kernels_.reduce_rows(Reduction::sum, products, 1, count, &mean);
    *row_of(x_.dsink, row) = -of_sink * share * mean;
    const float scale = rule_.scale, softcap = rule_.softcap;
    for (int64_t i = 0; i < count; ++i) d_scores[i] = (d_scores[i] - mean) * weights[i] * scale;
    std::fill(d_scores + count, d_scores + round_up(count, kScoreLanes), 0);  // the GEMM adds whole vectors
    if (softcap == 0) return;
    for (int64_t i = 0; i < count; ++i) d_scores[i] *= 1 - capped[i] / softcap * (capped[i] / softcap);
  }

  // sums[:, used] += a[rows]' b
  void add_transposed_product(const Tensor& a, Range rows, const float* b, Range used, float* sums) const {
    const int64_t channels = a.shape[3], panel = kernels_.panel;
    kernels_.pack_columns(row_of(a, rows.first), channels, static_cast<int>(rows.size()), 1, a.strides[2], staging_,
                          kBlockRows);
    const KSegment depth{0, rows.size()};
    for (int64_t first = 0; first < channels; first += 2 * kBlockRows) {
      const int count = static_cast<int>(std::min(2 * kBlockRows, channels - first));
      const char* starts[2 * kBlockRows];
      for (int i = 0; i < count; ++i) starts[i] = reinterpret_cast<const char*>(staging_ + (first + i) * kBlockRows);
      for (int64_t c = 0; c < used.size(); c += panel) {
        kernels_.gemm_f32({starts, count, &depth, 1, reinterpret_cast<const char*>(b + c), 4 * stride_,
                           static_cast<int>(std::min(panel, used.size() - c)), sums + first * stride_ + used.first + c,
                           stride_, true, nullptr});
      }
    }
  }

  void write_transposed(const float* sums, const Tensor& y) const {
    const int64_t channels = y.shape[3];
    for (int64_t first = 0; first < keys_; first += kBlockRows) {
      const int64_t count = std::min(kBlockRows, keys_ - first);
      kernels_.pack_columns(sums + first, count, static_cast<int>(channels), 1, stride_, staging_, longest_);
      for (int64_t i = 0; i < count; ++i) std::copy_n(staging_ + i * longest_, channels, row_of(y, first + i));
    }
  }

  const Kernels& kernels_;
  const LogitRule& rule_;
  const Operands& x_;
  int64_t keys_, size_, width_, stride_, longest_, matrix_floats_;
  int64_t batch_ = 0, head_ = 0;
  DynamicB k_, k_transposed_, v_transposed_;
  float *dk_ = nullptr, *dv_ = nullptr;  // transposed
  float *weights_ = nullptr, *slopes_ = nullptr, *spare_ = nullptr, *staging_ = nullptr;
};

// Inputs: dy, and those of the step "attention", of rank 4 and with masks that are added. Settings: "scale" and
// "softcap". Gives the gradients of q, k, v and the sink, each with all of q's heads.
Step attention_gradient(const Settings& settings) {
  LogitRule given{};
  given.scale = settings.number("scale", 1);
  given.softcap = settings.number("softcap");
  given.rounded = Type::f32;
  return [given](Context& context, Values& v) {
    constexpr int kFirst = 4, kEnd = 5, kSink = 6, kMasks = 7;
    for (int i = 0; i < kFirst; ++i)
      require(v[i].type == Type::f32 && v[i].rank() == 4 && v[i].count() > 0, "four float32 tensors of rank 4");
    const int64_t batch = v[0].shape[0], heads = v[0].shape[1], queries = v[0].shape[2], width = v[0].shape[3];
    const int64_t kv_heads = v[2].shape[1], keys = v[2].shape[2], size = v[2].shape[3];
    require(heads % kv_heads == 0 && v[1].shape[3] == size && v[3].shape[2] == keys && v[3].shape[3] == width &&
                std::max({keys, size, width}) < INT32_MAX,
            "sizes that agree");
    Operands x;
    x.dy = context.float_rows(v[0]);
    x.q = context.float_rows(v[1]).broadcast({batch, heads, queries, size});
    x.k = context.float_rows(v[2]).broadcast({batch, kv_heads, keys, size});
    x.v = context.float_rows(v[3]).broadcast({batch, kv_heads, keys, width});
    const Dims by_query{batch, heads, queries, 1};
    for (const int i : {kFirst, kEnd}) {
      require(!v.has(i) || v[i].type == Type::i64, "int64 bounds");
      if (v.has(i)) (i == kFirst ? x.first : x.end) = v[i].broadcast(by_query);
    }
    if (v.has(kSink)) x.sink = context.floats(v[kSink]).broadcast(by_query);
    LogitRule rule = given;
    for (int& m = rule.mask_count; kMasks + m < v.size(); ++m) {
      const Tensor& mask = v[kMasks + m];
      require(m < kMostMasks && mask.rank() > 0 && mask.shape[-1] == keys, "up to four masks that cover the keys");
      x.masks[m] = context.float_rows(mask).broadcast({batch, heads, queries, keys});
    }

    // Heads lie side by side, so that merging them afterwards copies nothing.
    const auto result = [&](int64_t rows, int64_t columns) {
      return context.allocate(Type::f32, {batch, heads, rows, columns}, {0, 2, 1, 3});
    };
    x.dq = result(queries, size);
    x.dk = result(keys, size);
    x.dv = result(keys, width);
    x.dsink = context.allocate(Type::f32, by_query);
    const HeadGradient shared(context.kernels, rule, x);
    const Scratch scratch = context.scratch(shared.floats());
    context.each(batch * heads, times(queries, keys * (size + width) / 8), [&](int64_t task, int thread) {
      HeadGradient(shared).run(task / heads, task % heads, scratch.of(thread));
    });
    int position = 0;
    for (const Tensor& y : {x.dq, x.dk, x.dv, x.dsink}) v.set(y, position++);
  };
}

const StepKind kind{"attention_gradient", attention_gradient};

}  // namespace
}  // namespace sonnx
