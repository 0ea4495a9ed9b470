// A task takes a block of queries through the tiles of keys. The queries of all heads that share a KV head are rows
// of one matrix, token by token, so K and V are read once for the whole group. Tiles and bands are fixed,
// so that the order of the sums depends on neither the instruction set nor the number of threads.
#include <atomic>
#include <cmath>
#include <utility>

#include "gemm/dynamic.hpp"
#include "runtime/kv_cache.hpp"
#include "steps/attention.hpp"

namespace sonnx {
namespace {

constexpr int64_t kTileKeys = 128, kBandRows = 24;
// Each block packs K and V anew, so blocks are as tall as the second-level cache and the threads allow.
constexpr int64_t kFewestBlockRows = 8 * kBandRows, kMostBlockRows = 32 * kBandRows, kBlockBytes = 256 << 10;
// With few queries, as in decoding, the keys are split among tasks too. Splits start at fixed keys, and those that a
// query does not attend to change nothing, so its bits do not depend on which other queries there are.
constexpr int64_t kSplitKeys = 2 * kTileKeys;
constexpr float kUnderflow = -87;  // the kernels' exp gives 0 from here down

class Attention {
 public:
  Attention(Context& context, const AttentionRule& rule, const AttentionOperands& operands, const Tensor& y)
      : context_(context),
        kernels_(context.kernels),
        rule_(rule),
        x_(operands),
        y_(y),
        kv_heads_(x_.k.shape[1]),
        group_(y.shape[1] / kv_heads_),
        rows_(group_ * y.shape[2]),
        keys_(x_.k.shape[2]),
        size_(x_.k.shape[3]),
        width_(y.shape[3]),
        acc_stride_(round_up(width_, kScoreLanes)),
        // Weights can be rounded only once their sum is known, so all keys are then one tile.
        tile_(round_up(rule.round_softmax ? keys_ : std::min(keys_, kTileKeys), kScoreLanes)),
        score_stride_(tile_ + kScoreLanes),
        block_rows_(rows_in_a_block()),
        is_few_(y.shape[2] <= kFewRows),
        reads_in_place_(is_few_ && x_.k.strides[3] == 1 && size_ % kScoreLanes == 0 && width_ % kScoreLanes == 0) {}

  void run() {
    const int64_t matrices = y_.shape[0] * kv_heads_, blocks = divide_up(rows_, block_rows_);
    const int64_t span = is_few_ ? round_up(kSplitKeys, tile_) : keys_;
    const int64_t splits = divide_up(keys_, span), height = std::min(rows_, block_rows_);
    if (may_skip()) bound_scores();

    const int64_t longest = std::max(size_, width_);
    matrix_floats_ = reads_in_place_ ? 0 : times(round_up(tile_, kernels_.panel), round_up(longest, kernels_.panel));
    const int64_t partial_floats = round_up(height * (acc_stride_ + kRunningFloats), kScoreLanes);
    const Scratch scratch =
        context_.scratch(4 * matrix_floats_ + (kBandRows + kMostMasks) * score_stride_ + partial_floats);
    const Tensor partials = context_.allocate(Type::f32, {splits > 1 ? matrices * blocks * splits : 0, partial_floats});
    const auto partial_of = [&](int64_t task) { return partials.as<float>() + task * partial_floats; };

    const int64_t tasks = matrices * blocks * splits, cost = (height + 8) * span * (size_ + width_) / 16;
    context_.each(tasks, cost, [&](int64_t task, int thread) {
      const int64_t matrix = task / (blocks * splits), block = task / splits % blocks, split = task % splits;
      float* own = scratch.of(thread);
      Block b = block_of(matrix, block, own + partial_floats, splits > 1 ? partial_of(task) : own);
      start(b, split == 0);
      accumulate(b, Range{split * span, (split + 1) * span}.within({0, keys_}));
      if (splits == 1) finish(b);
    });
    context_.each(splits > 1 ? matrices * blocks : 0, splits * height * width_, [&](int64_t i, int thread) {
      const Block b = block_of(i / blocks, i % blocks, scratch.of(thread), partial_of(i * splits));
      for (int64_t split = 1; split < splits; ++split) merge(b, partial_of(i * splits + split));
      finish(b);
    });
    // Zero weights would still let NaN and infinity in V through.
    require(!zeroed_nan_ || std::isfinite(absmax(x_.v)), "finite values where the weights are NaN");
  }

 private:
  static constexpr int64_t kRunningFloats = sizeof(RunningSoftmax) / sizeof(float);

  struct Block {
    int64_t batch, kv_head, count;
    int32_t head[kMostBlockRows];
    int64_t query[kMostBlockRows];
    Range keys[kMostBlockRows];
    float* acc;  // a row of sum(exp(logit - max) * v) for each query
    RunningSoftmax* running;
    float *matrices, *scores, *mask_rows;
  };

  int64_t rows_in_a_block() const {
    const int64_t fitting = kBlockBytes / (4 * std::max<int64_t>(size_ + width_, 1));
    const int64_t shared = rows_ * y_.shape[0] * kv_heads_ / (6 * context_.pool.size());
    const int64_t most = std::clamp(std::min(fitting, shared), kFewestBlockRows, kMostBlockRows);
    return rows_ <= most ? most : round_up(divide_up(rows_, divide_up(rows_, most)), kBandRows);
  }

  static int64_t offset_in(const Tensor& x, const Block& b, int64_t row) {
    return b.batch * x.strides[0] + b.head[row] * x.strides[1] + b.query[row] * x.strides[2];
  }

  Block block_of(int64_t matrix, int64_t index, float* space, float* partial) const {
    Block b;
    b.batch = matrix / kv_heads_;
    b.kv_head = matrix % kv_heads_;
    b.count = std::min(block_rows_, rows_ - index * block_rows_);
    for (int64_t r = 0, query = index * block_rows_ / group_, member = index * block_rows_ % group_; r < b.count; ++r) {
      b.head[r] = static_cast<int32_t>(b.kv_head * group_ + member);
      b.query[r] = query;
      const auto bound = [&](const Tensor& x, int64_t otherwise) {
        return x.data ? std::clamp<int64_t>(x.integer(offset_in(x, b, r)), 0, keys_) : otherwise;
      };
      b.keys[r] = {bound(x_.first, 0), bound(x_.end, keys_)};
      if (++member < group_) continue;
      member = 0;
      ++query;
    }
    b.acc = partial;
    b.running = reinterpret_cast<RunningSoftmax*>(partial + b.count * acc_stride_);
    b.matrices = space;
    b.scores = space + 4 * matrix_floats_;
    b.mask_rows = b.scores + kBandRows * score_stride_;
    return b;
  }

  // Whether enough might be left out to pay for a look at all of q, k and v.
  bool may_skip() const {
    if (rule_.logits.mask_count && !is_few_ && keys_ > tile_) return true;
    const auto any_row = [&](const Tensor& x, auto excludes) {
      for (int64_t i = 0; x.data && i < y_.shape[0] * y_.shape[2]; ++i) {
        if (excludes(x.integer(i / y_.shape[2] * x.strides[0] + i % y_.shape[2] * x.strides[2]))) return true;
      }
      return false;
    };
    return any_row(x_.first, [](int64_t first) { return first >= kScoreLanes; }) ||
           any_row(x_.end, [&](int64_t end) { return end <= keys_ - kScoreLanes; });
  }

  float absmax(const Tensor& x) const {
    if (const auto known = KvCache::absmax_of(x)) return *known;
    const int across = x.strides[3] == 1 || x.shape[3] == 1 ? 3 : 2, down = 5 - across;
    std::vector<float> found(x.shape[0] * x.shape[1]);
    context_.each(x.shape[0] * x.shape[1], x.shape[2] * x.shape[3] / 2, [&](int64_t i, int) {
      const char* matrix = x.at(i / x.shape[1] * x.strides[0] + i % x.shape[1] * x.strides[1]);
      found[i] = kernels_.absmax_of_rows(matrix, x.type, x.shape[down], x.strides[down], x.shape[across]);
    });
    return kernels_.absmax_of_rows(reinterpret_cast<const char*>(found.data()), Type::f32, 1, 0,
                                   static_cast<int64_t>(found.size()));
  }

  // An excluded key adds exactly nothing, and so may be skipped, only if its score and its value are finite.
  void bound_scores() {
    const float bound = 2 * static_cast<float>(size_) * absmax(x_.q) * absmax(x_.k);  // 2 covers all rounding
    skips_ = std::isfinite(absmax(x_.v)) && std::isfinite(bound * rule_.logits.scale);
    largest_product_ = std::copysign(bound, rule_.logits.scale);
  }

  void start(const Block& b, bool with_sink) const {
    std::fill_n(b.acc, b.count * acc_stride_, 0);
    for (int64_t r = 0; r < b.count; ++r) {
      b.running[r] = {{}, -INFINITY};
      if (!with_sink || !x_.sink.data) continue;
      float logits[kScoreLanes];
      std::fill_n(logits, kScoreLanes, -INFINITY);
      logits[0] = x_.sink.as<float>()[offset_in(x_.sink, b, r)];
      kernels_.softmax_update(logits, 1, logits[0], b.running[r], nullptr, 0);
    }
  }

  // Scores of one row become logits, in place. Gives the largest.
  float logits(const Block& b, int64_t r, Range keys, float* scores) const {
    const Range own = b.keys[r].within(keys);
    ScoreRow row{scores, keys.size(), own.first - keys.first, own.end - keys.first, {}};
    for (int m = 0; m < rule_.logits.mask_count; ++m) {
      const Tensor& mask = x_.masks[m];
      const char* from = mask.at(offset_in(mask, b, r) + keys.first * mask.strides[3]);
      row.masks[m] = reinterpret_cast<const float*>(from);
      if (mask.type == Type::f32 && mask.strides[3] == 1) continue;
      kernels_.widen(from, mask.type, 1, 0, keys.size(), mask.strides[3], b.mask_rows + m * score_stride_);
      row.masks[m] = b.mask_rows + m * score_stride_;
    }
    return kernels_.attention_logits(rule_.logits, row);
  }

  // The largest logit that a row has if all its q.k are `product`; NaN if any is.
  float largest_logit(const Block& b, int64_t r, Range keys, float product) const {
    std::fill_n(b.scores, round_up(keys.size(), kScoreLanes), product);
    logits(b, r, keys, b.scores);
    float largest = 0;
    kernels_.reduce_rows(Reduction::max, b.scores, 1, keys.size(), &largest);
    return largest;
  }

  // The keys of a tile that can matter to a band of rows. It starts at a multiple of kScoreLanes.
  Range keys_for(const Block& b, Range rows, Range tile) const {
    if (!skips_) return tile;
    Range keys{0, 0};
    for (int64_t r = rows.first; r < rows.end; ++r) keys = keys.spanning(b.keys[r].within(tile));
    if (keys.size() <= 0) return keys;
    keys.first -= keys.first % kScoreLanes;
    if (!rule_.logits.mask_count) return keys;
    // Logits rise with the product, so if even the largest would get a weight of 0, all do.
    for (int64_t r = rows.end - 1; r >= rows.first; --r) {
      const float largest = largest_logit(b, r, keys, largest_product_);
      if (largest != -INFINITY && !(largest - b.running[r].max < kUnderflow)) return keys;
    }
    return {0, 0};
  }

  static const char* row_of(const Tensor& x, const Block& b, int64_t key) {
    return x.at(b.batch * x.strides[0] + b.kv_head * x.strides[1] + key * x.strides[2]);
  }

  static KvRows rows_of(const Tensor& x, const Block& b, Range keys, const char* upcoming) {
    return {row_of(x, b, keys.first), x.type, keys.size(), x.shape[3], x.strides[2] * size_of(x.type), upcoming};
  }

  void accumulate(const Block& b, Range span) {
    for (int64_t first = span.first; first < span.end; first += tile_) {
      const Range tile = Range{first, first + tile_}.within(span);
      DynamicB keys, values;
      bool is_packed = reads_in_place_;
      for (int64_t row = 0; row < b.count; row += kBandRows) {
        const Range rows{row, std::min(row + kBandRows, b.count)}, used = keys_for(b, rows, tile);
        if (used.size() <= 0) continue;
        if (!std::exchange(is_packed, true)) {
          const StridedMatrix k_tile{row_of(x_.k, b, first), x_.k.type,      size_, tile.size(),
                                     x_.k.strides[3],        x_.k.strides[2]};
          const StridedMatrix v_tile{row_of(x_.v, b, first), x_.v.type, tile.size(), width_, x_.v.strides[2], 1};
          keys = {kernels_, k_tile, b.matrices, b.matrices + matrix_floats_};
          values = {kernels_, v_tile, b.matrices + 2 * matrix_floats_, b.matrices + 3 * matrix_floats_};
        }
        accumulate_band(b, rows, used, {used.first - first, used.end - first}, keys, values);
      }
    }
  }

  // `in_tile` is `used`, counted from the tile's first key.
  void accumulate_band(const Block& b, Range rows, Range used, Range in_tile, const DynamicB& keys,
                       const DynamicB& values) {
    const int64_t count = rows.size();
    const auto scores_of = [&](int64_t i) { return b.scores + i * score_stride_; };
    const char* starts[kBandRows];
    float largest[kBandRows], *acc = b.acc + rows.first * acc_stride_;
    for (int64_t i = 0; i < count; ++i) starts[i] = x_.q.at(offset_in(x_.q, b, rows.first + i));
    if (reads_in_place_) {
      const KvRows own = rows_of(x_.k, b, used, row_of(x_.v, b, used.first));
      kernels_.dot_keys(starts, count, own, b.scores, score_stride_);
    } else {
      keys.multiply(starts, count, {0, size_}, in_tile, b.scores, score_stride_);
    }
    for (int64_t i = 0; i < count; ++i) largest[i] = logits(b, rows.first + i, used, scores_of(i));
    for (int64_t i = 0; i < count; ++i) {
      RunningSoftmax& running = b.running[rows.first + i];
      kernels_.softmax_update(scores_of(i), used.size(), largest[i], running, acc + i * acc_stride_, width_);
      if (rule_.round_softmax) kernels_.scale_row(scores_of(i), used.size(), 1 / sum_of(running), rule_.logits.rounded);
      starts[i] = reinterpret_cast<const char*>(scores_of(i));
    }
    if (!reads_in_place_) return values.multiply(starts, count, in_tile, {0, width_}, acc, acc_stride_, true);
    const char* next_keys = used.end < keys_ ? row_of(x_.k, b, used.end) : nullptr;
    kernels_.add_values(starts, count, rows_of(x_.v, b, used, next_keys), acc, acc_stride_);
  }

  static float sum_of(const RunningSoftmax& running) {
    float sums[kScoreLanes];
    std::copy_n(running.sums, kScoreLanes, sums);
    for (int step = kScoreLanes / 2; step > 0; step /= 2) {
      for (int i = 0; i < step; ++i) sums[i] += sums[i + step];
    }
    return sums[0];
  }

  // Adds what a later split of the keys gave. Both are first rescaled to the larger max.
  void merge(const Block& b, float* partial) const {
    auto* later = reinterpret_cast<RunningSoftmax*>(partial + b.count * acc_stride_);
    for (int64_t r = 0; r < b.count; ++r) {
      float *acc = b.acc + r * acc_stride_, *other = partial + r * acc_stride_;
      kernels_.softmax_update(nullptr, 0, later[r].max, b.running[r], acc, width_);
      kernels_.softmax_update(nullptr, 0, b.running[r].max, later[r], other, width_);
      kernels_.map(Op::add, acc, other, nullptr, width_, acc);
      kernels_.map(Op::add, b.running[r].sums, later[r].sums, nullptr, kScoreLanes, b.running[r].sums);
    }
  }

  bool is_fully_masked(const Block& b, int64_t r) const {
    for (int64_t first = 0; first < keys_; first += tile_) {
      if (largest_logit(b, r, {first, std::min(first + tile_, keys_)}, 0) != -INFINITY) return false;
    }
    return true;
  }

  void finish(const Block& b) {
    for (int64_t r = 0; r < b.count; ++r) {
      float* acc = b.acc + r * acc_stride_;
      const float sum = sum_of(b.running[r]);
      if (sum > 0) {
        if (!rule_.round_softmax) kernels_.scale_row(acc, width_, 1 / sum, Type::f32);
      } else if (rule_.empty_rows == EmptyRows::zero_if_nan) {
        std::fill_n(acc, width_, 0);
        zeroed_nan_ = true;
      } else {
        std::fill_n(acc, width_, rule_.empty_rows == EmptyRows::zero_if_masked && is_fully_masked(b, r) ? 0 : NAN);
      }
      kernels_.narrow(acc, width_, y_.type, y_.at(offset_in(y_, b, r)));
    }
  }

  Context& context_;
  const Kernels& kernels_;
  const AttentionRule& rule_;
  const AttentionOperands& x_;
  const Tensor& y_;
  int64_t kv_heads_, group_, rows_, keys_, size_, width_;
  int64_t acc_stride_, tile_, score_stride_, block_rows_, matrix_floats_ = 0;
  bool is_few_, reads_in_place_, skips_ = false;
  float largest_product_ = 0;
  std::atomic<bool> zeroed_nan_ = false;
};

}  // namespace

void attend(Context& context, const AttentionRule& rule, const AttentionOperands& operands, const Tensor& y) {
  Attention(context, rule, operands, y).run();
}

}  // namespace sonnx
