// The GEMM driver. It cuts a GEMM into tasks for the threads, and K into chunks for the caches:
//   task (a block of rows, a slice of panels) > panel > chunk of K > band of rows > microkernel, then epilogue
// All that it knows of an instruction set is a `GemmKernel`.
#include "gemm/gemm.hpp"

namespace sonnx {
namespace {

using Kind = Weights::Kind;

// Rows between two calls of the epilogue, whose accumulators are then still in the first-level cache.
constexpr int kBand = 24;
constexpr int kMostRows = 12 * kBand, kUsualRows = 4 * kBand;
// Of packed weights at a time: they should outlast a pass over the rows in the second-level cache.
constexpr int64_t kChunkBytes = 64 << 10;
// About as much as a core can count on finding there again.
constexpr int64_t kCachedBytes = 256 << 10;
constexpr int64_t kDequantizedBytes = 32 << 10;
constexpr int64_t kSmallWeightBytes = 5 << 19;
// Up to here, dequantizing and rounding in registers for each row beats doing it once into memory.
constexpr int kRoundingGemvRows = 2;
// In words times rows times panels, below which a task is not worth sending to another core.
constexpr int64_t kSmallestTask = 512;
constexpr int64_t kMostPreparedAgain = 4 << 10;  // bytes

const GemmKernel& choose_kernel(const Kernels& kernels, const Weights& weights, const Rows& rows, bool quantize_a) {
  if (weights.kind != Kind::blocks) return *weights.kernel;
  if (quantize_a) return kernels.gemm_a8;
  const int few = weights.format.rounded == Type::f32 ? kFewRows : kRoundingGemvRows;
  return rows.shape.product() > few ? kernels.gemm_f32 : kernels.gemv;
}

class GemmDriver {
 public:
  GemmDriver(Context& context, const Weights& weights, const Rows& rows, bool quantize_a, const Epilogue& epilogue)
      : context_(context),
        kernel_(choose_kernel(context.kernels, weights, rows, quantize_a)),
        w_(weights),
        rows_(rows),
        epilogue_(epilogue),
        zero_(epilogue.input_zero),
        row_count_(rows.shape.product()),
        panel_count_(weights.groups * weights.panels),
        k_words_(weights.segments * weights.words),
        reads_blocks_(kernel_.pack_b == nullptr),
        dequantizes_(weights.kind == Kind::blocks && !reads_blocks_),
        may_inline_(&kernel_ == &context.kernels.gemm_f32 && is_common_in_floats(epilogue) &&
                    rows.result_strides.size() == 0) {}

  void run() {
    cut_chunks();
    if (kernel_.prepare_a) prepared_stride_ = kernel_.prepared_bytes(all_of_k());
    const int64_t worth = std::max<int64_t>(1, row_count_ * k_words_ / kSmallestTask * panel_count_);
    const bool is_brief = row_count_ == 1 && w_.groups == 1 && panel_count_ < 16 * context_.pool.size();
    if (is_brief && worth > 1 && prepared_stride_ <= kMostPreparedAgain) return share_out_one_row();
    if (kernel_.prepare_a) prepare_rows();
    share_out_panels(worth);
  }

 private:
  struct Chunk {
    int first_segment, segment_count;
    int64_t first_word, words;
  };

  struct RowBlock {
    int64_t first;
    int count;
    float *acc, *dequantized;
    const char* prepared;
    const char* rows[kMostRows];
    int32_t sums[kMostRows];  // of each row less its zero point, for weights that have zero points
  };

  // It takes microseconds, so each thread has one task, which may start or end in the middle of a panel. It prepares
  // the row for itself: that is quicker than waiting for another core to do it.
  void share_out_one_row() {
    const int64_t parts = w_.width == kHalvedPanel ? 2 : 1, width = w_.width / parts;
    const int64_t count = divide_up(w_.columns, width), slices = std::min<int64_t>(count, context_.pool.size());
    context_.pool.run(slices, [&](int64_t slice, int) {
      alignas(64) float acc[kWidestPanel];
      alignas(64) char prepared[kMostPreparedAgain];
      RowBlock block;
      block.first = 0;
      block.count = 1;
      block.acc = acc;
      locate(block, 0);
      block.prepared = prepared;
      if (kernel_.prepare_a) prepare(block.rows, 1, prepared);
      for (int64_t part = count * slice / slices, end = count * (slice + 1) / slices; part < end;) {
        const int64_t taken = std::min(parts - part % parts, end - part);
        multiply(block, part / parts, part % parts * width, taken * width);
        part += taken;
      }
    });
  }

  void share_out_panels(int64_t worth) {
    // A thread keeps to its own rows if they are the larger operand, or if the weights are small: then it also made
    // those rows, and need not fetch them from another core. Otherwise it keeps to its own panels.
    const int64_t threads = context_.pool.size();
    const bool has_small_weights = w_.kind != Kind::blocks && panel_count_ * w_.panel_bytes <= kSmallWeightBytes;
    const bool by_rows = row_count_ >= w_.all_columns() || panel_count_ < threads ||
                         (has_small_weights && row_count_ >= kBand * threads);
    int64_t blocks = divide_up(row_count_, by_rows ? kUsualRows : kMostRows);
    if (by_rows && worth > 1) blocks = round_up(blocks, threads);
    const int64_t multiple = blocks > 8 * threads ? kBand : by_rows && has_small_weights ? 1 : kernel_.mr;
    const int64_t height = std::min<int64_t>(round_up(divide_up(row_count_, blocks), multiple), kMostRows);
    blocks = divide_up(row_count_, height);
    const int64_t slices = std::min(panel_count_, divide_up(std::min(worth, 16 * threads), blocks));

    // With one chunk, the accumulators are one band's. On the stack, no other core has had them.
    const bool is_one_band = chunks_.size() == 1 && w_.kind != Kind::blocks;
    const int64_t acc_floats = is_one_band ? 0 : height * context_.kernels.panel;
    prefetches_results_ = is_one_band && by_rows && w_.groups == 1 && rows_.result_strides.size() == 0 &&
                          epilogue_.stride == w_.columns && panel_count_ * w_.panel_bytes <= kCachedBytes &&
                          row_count_ * w_.columns * size_of(epilogue_.output_type) > kCachedBytes * threads;
    const Scratch scratch = context_.scratch(acc_floats + (dequantizes_ ? chunks_[0].words * w_.width : 0));
    context_.pool.run(blocks * slices, [&](int64_t task, int thread) {
      const int64_t slice = by_rows ? task % slices : task / blocks;
      RowBlock block;
      block.first = (by_rows ? task / slices : task % blocks) * height;
      block.count = static_cast<int>(std::min(height, row_count_ - block.first));
      alignas(64) float band[(kBand + kBand / 4) * kWidestPanel];
      block.acc = is_one_band ? band : scratch.of(thread);
      block.dequantized = scratch.of(thread) + acc_floats;
      const int64_t begin = panel_count_ * slice / slices, end = panel_count_ * (slice + 1) / slices;
      for (int64_t panel = begin; panel < end; ++panel) {
        if (panel == begin || panel % w_.panels == 0) locate(block, panel / w_.panels);
        multiply(block, panel, 0, w_.width);
      }
    });
  }

  int64_t words_in_a_chunk() const {
    const int64_t word_bytes = 4 * w_.width;
    if (reads_blocks_) return k_words_;
    if (dequantizes_) return std::max<int64_t>(kDequantizedBytes / word_bytes, w_.format.block);
    return divide_up(k_words_, divide_up(k_words_ * word_bytes, kChunkBytes));
  }

  void cut_chunks() {
    const int64_t most = words_in_a_chunk(), a_word_bytes = kernel_.kr * size_of(kernel_.a_type);
    int64_t done = 0;
    for (const int64_t offset : rows_.segments) {
      for (int64_t at = 0; at < w_.words;) {
        if (done % most == 0) chunks_.push_back({static_cast<int>(segments_.size()), 0, done, 0});
        const int64_t words = std::min(w_.words - at, most - done % most);
        segments_.push_back({offset + at * a_word_bytes, words});
        ++chunks_.back().segment_count;
        chunks_.back().words += words;
        at += words;
        done += words;
      }
    }
  }

  Tile all_of_k() const {
    Tile tile{};
    tile.segments = segments_.data();
    tile.segment_count = static_cast<int>(segments_.size());
    tile.format = &w_.format;
    tile.prepared_stride = prepared_stride_;
    return tile;
  }

  void prepare(const char* const* rows, int count, char* to) const {
    Tile tile = all_of_k();
    tile.rows = rows;
    tile.row_count = count;
    kernel_.prepare_a(tile, to);
  }

  void prepare_rows() {
    constexpr int kRows = 8;
    prepared_ = context_.allocate(Type::u8, {w_.groups, row_count_, prepared_stride_});
    const int64_t bands = divide_up(row_count_, kRows);
    context_.each(w_.groups * bands, kRows * (k_words_ + 2 * prepared_stride_), [&](int64_t task, int) {
      const int64_t group = task / bands, first = task % bands * kRows;
      const int count = static_cast<int>(std::min<int64_t>(kRows, row_count_ - first));
      const char* rows[kRows];
      rows_.locate(first, count, group, rows);
      prepare(rows, count, prepared_row(group, first));
    });
  }

  char* prepared_row(int64_t group, int64_t row) const {
    return prepared_.data + (group * row_count_ + row) * prepared_stride_;
  }

  void locate(RowBlock& block, int64_t group) const {
    rows_.locate(block.first, block.count, group, block.rows);
    block.prepared = prepared_.data ? prepared_row(group, block.first) : nullptr;
    for (int r = 0; r < block.count && w_.weight_zero; ++r) {
      auto sum = static_cast<uint32_t>(-zero_ * w_.segments * w_.length);
      for (const int64_t offset : rows_.segments) sum += kernel_.sum_a(block.rows[r] + offset, w_.length);
      block.sums[r] = static_cast<int32_t>(sum);
    }
  }

  const char* weights_at(int64_t panel, int64_t word) const {
    if (w_.kind != Kind::blocks) return w_.panel(panel) + word * 4 * w_.width;
    return w_.panel(panel) + word / w_.format.block * w_.format.block_bytes;
  }

  void multiply(const RowBlock& block, int64_t panel, int64_t first_column, int64_t width) const {
    const int64_t group = panel / w_.panels, column = panel % w_.panels * w_.width + first_column;
    Tile tile{};
    tile.weight_stride = 4 * w_.width;
    tile.columns = static_cast<int>(std::min(width, w_.columns - column));
    tile.first_column = first_column;
    tile.acc_stride = context_.kernels.panel;
    tile.prepared_stride = prepared_stride_;
    tile.format = &w_.format;
    tile.global_scales = w_.global_scales ? w_.global_scales + column : nullptr;
    const bool inlines = may_inline_ && tile.columns % context_.kernels.lanes == 0;
    for (const Chunk& chunk : chunks_) {
      const bool is_last = &chunk == &chunks_.back();
      tile.segments = &segments_[chunk.first_segment];
      tile.segment_count = chunk.segment_count;
      tile.weights = weights_at(panel, chunk.first_word) + (reads_blocks_ ? 0 : 4 * first_column);
      tile.accumulate = chunk.first_word > 0;
      if (dequantizes_) {
        context_.kernels.dequantize_panel(tile, block.dequantized);
        tile.weights = reinterpret_cast<const char*>(block.dequantized);
      }
      // What follows a chunk in the store is the next chunk, panel or layer. The store may also end after the last
      // panel, and prefetching from pages that are not mapped is too slow to do for every block of rows.
      const bool may_end = is_last && panel + 1 == panel_count_ && block.first + block.count < row_count_;
      const char* following = may_end ? nullptr : weights_at(panel, chunk.first_word + chunk.words);
      for (int first = 0; first < block.count; first += tile.row_count) {
        // A kernel that reads blocks unpacks them in each call, so it gets all rows at once.
        const int left = block.count - first;
        tile.row_count = reads_blocks_ || left < kBand + kBand / 4 ? left : kBand;
        tile.rows = block.rows + first;
        tile.prepared = block.prepared + first * prepared_stride_;
        tile.acc = block.acc + (chunks_.size() > 1 ? first * tile.acc_stride : 0);
        tile.upcoming = first == 0 ? following : nullptr;
        if (prefetches_results_) aim_at_next_results(tile, block, column, first);
        InlineEpilogue own;
        if (is_last && inlines)
          tile.epilogue =
              &(own = inlined(epilogue_, result_row(block.first + first, group), group * w_.columns + column, 1));
        kernel_(tile);
        if (!is_last || inlines) continue;
        finish({tile.acc, block.sums + first, block.first + first, group * w_.columns + column, tile.row_count,
                tile.columns},
               group);
      }
    }
  }

  // Results are written a panel at a time, a cache line in each row, which no hardware prefetcher follows. So each
  // band prefetches as many bytes as it writes of the next block's results, in the order in which they lie.
  void aim_at_next_results(Tile& tile, const RowBlock& block, int64_t column, int first) const {
    const int64_t next = block.first + block.count, size = size_of(epilogue_.output_type);
    if (next >= row_count_ || k_words_ == 0) return;
    const int64_t done = column * block.count + int64_t{first} * tile.columns;
    tile.upcoming = epilogue_.output + (result_row(next, 0) * epilogue_.stride + done) * size;
    tile.upcoming_bytes = size * tile.row_count * tile.columns;
  }

  int64_t result_row(int64_t row, int64_t group) const {
    const int64_t place = rows_.result_strides.size() ? offset_of(row, rows_.shape, rows_.result_strides) : row;
    return rows_.first_result + group * rows_.result_group_stride + place;
  }

  // The epilogue takes rows whose results are evenly spaced.
  void finish(Accumulators acc, int64_t group) const {
    if (rows_.result_strides.size() == 0) {
      acc.first_row = result_row(acc.first_row, group);
      return finish_run(acc);
    }
    acc.row_step = rows_.result_strides[-1];
    for (int64_t row = acc.first_row, end = row + acc.rows; row < end; row += acc.rows) {
      acc.first_row = result_row(row, group);
      acc.rows = static_cast<int>(std::min(end - row, rows_.shape[-1] - row % rows_.shape[-1]));
      finish_run(acc);
      acc.values = static_cast<float*>(acc.values) + int64_t{acc.rows} * context_.kernels.panel;
      acc.row_total += acc.rows;
    }
  }

  // Rows of a few columns would leave the epilogue's vectors nearly empty. If their results are contiguous, several
  // become one row. Arrays by column repeat into their padding for this.
  void finish_run(const Accumulators& acc) const {
    const Epilogue& e = epilogue_;
    const int panel = context_.kernels.panel, columns = acc.columns, joined = panel / columns;
    const bool is_contiguous = acc.row_step * e.stride == columns && e.operand_stride == e.stride;
    if (joined < 5 || panel_count_ > 1 || !is_contiguous || e.weight_zero) return context_.kernels.epilogue(e, acc);
    auto* values = static_cast<uint32_t*>(acc.values);
    for (int64_t r = 0, row = 0; r < acc.rows; ++row) {
      for (uint32_t *to = values + row * panel, *end = to + int64_t{joined} * columns; to < end && r < acc.rows; ++r) {
        for (int c = 0; c < columns; ++c) *to++ = values[r * panel + c];
      }
    }
    const int whole = acc.rows / joined, left = acc.rows % joined;
    const int64_t step = acc.row_step * joined;
    if (whole) context_.kernels.epilogue(e, {values, nullptr, acc.first_row, 0, whole, joined * columns, step});
    if (left)
      context_.kernels.epilogue(
          e, {values + int64_t{whole} * panel, nullptr, acc.first_row + whole * step, 0, 1, left * columns});
  }

  Context& context_;
  const GemmKernel& kernel_;
  const Weights& w_;
  const Rows& rows_;
  const Epilogue& epilogue_;
  int32_t zero_;
  int64_t row_count_, panel_count_, k_words_;
  bool reads_blocks_, dequantizes_, may_inline_, prefetches_results_ = false;
  std::vector<KSegment> segments_;
  std::vector<Chunk> chunks_;
  Tensor prepared_;
  int64_t prepared_stride_ = 0;
};

}  // namespace

void run_gemm(Context& context, const Weights& weights, const Rows& rows, bool quantize_a, const Epilogue& epilogue) {
  GemmDriver(context, weights, rows, quantize_a, epilogue).run();
}

}  // namespace sonnx
