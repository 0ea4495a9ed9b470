// The GEMM driver. It cuts a GEMM into tasks for the threads, and K into chunks for the caches.
#include <numeric>

#include "gemm/gemm.hpp"

namespace sonnx {
namespace {

using Kind = Weights::Kind;

// Rows between two calls of `epilogue`, whose sums are then still in the first-level cache.
constexpr int kBand = 24;
constexpr int kMostRows = 12 * kBand, kUsualRows = 4 * kBand;
// Of packed weights at a time: they should outlast a pass over the rows in the second-level cache.
constexpr int64_t kChunkBytes = 64 << 10;
constexpr int64_t kDecodedBytes = 32 << 10;
// Up to here, decoding in registers for each row beats decoding once into memory.
constexpr int kFewRows = 2;
// In words times rows times panels, below which a task is not worth sending to another core.
constexpr int64_t kSmallestTask = 512;

struct Chunk {
  int first_segment, segment_count;
  int64_t first_word, words;
};

class GemmDriver {
 public:
  GemmDriver(Context& context, const Weights& weights, const Rows& rows, int32_t zero, const Epilogue& epilogue)
      : context_(context),
        kernels_(context.kernels),
        w_(weights),
        rows_(rows),
        epilogue_(epilogue),
        zero_(zero),
        row_count_(rows.shape.product()),
        panel_count_(weights.groups * weights.panels) {}

  void run(bool quantize_rows) {
    quantize_rows &= row_count_ > 1 || kernels_.quantizes_one_row;
    if (quantize_rows) quantize_all_rows();
    const bool direct = quantize_rows || (w_.kind == Kind::narrow && row_count_ <= kFewRows);
    if (!direct) cut_chunks();
    if (w_.column_excess) find_starts();

    // A thread keeps to its own rows if they are the larger operand, and otherwise to its own panels.
    const int64_t threads = context_.pool.size(), k_size = w_.segments * w_.words;
    const bool by_rows = row_count_ >= w_.all_columns() || panel_count_ < threads;
    const int64_t worth = std::max<int64_t>(1, row_count_ * k_size / kSmallestTask * panel_count_);
    int64_t blocks = divide_up(row_count_, by_rows ? kUsualRows : kMostRows);
    if (by_rows && worth > 1) blocks = round_up(blocks, threads);
    const int64_t height = round_up(divide_up(row_count_, blocks), w_.column_excess ? 4 : 6);
    blocks = divide_up(row_count_, height);
    const int64_t slices = std::min(panel_count_, divide_up(std::min(worth, 16 * threads), blocks));

    const int64_t decoded = w_.kind == Kind::narrow && !direct ? chunks_[0].words * w_.width : 0;
    const Scratch scratch = context_.scratch(height * kernels_.panel + decoded);
    context_.pool.run(blocks * slices, [&](int64_t task, int thread) {
      const int64_t first = (by_rows ? task / slices : task % blocks) * height,
                    slice = by_rows ? task % slices : task / blocks;
      Block block;
      block.first = first;
      block.count = static_cast<int>(std::min(height, row_count_ - first));
      block.acc = scratch.of(thread);
      block.decoded = block.acc + height * kernels_.panel;
      const int64_t begin = panel_count_ * slice / slices, end = panel_count_ * (slice + 1) / slices;
      for (int64_t p = begin; p < end; ++p) {
        if (p == begin || p % w_.panels == 0) locate(block, p / w_.panels);
        direct ? multiply_direct(block, p) : multiply_chunks(block, p);
      }
    });
  }

 private:
  struct Block {
    int64_t first;
    int count;
    float *acc, *decoded;
    const char* rows[kMostRows];
    int32_t totals[kMostRows];
  };

  void cut_chunks() {
    const int64_t k_size = w_.segments * w_.words, word_bytes = 4 * w_.width;
    int64_t most = divide_up(k_size, divide_up(k_size * word_bytes, kChunkBytes));
    if (w_.kind == Kind::narrow) most = std::max<int64_t>(kDecodedBytes / word_bytes, w_.format.block);
    if (w_.kind == Kind::depthwise) most = k_size;
    int64_t done = 0;
    for (const int64_t offset : rows_.segments) {
      for (int64_t at = 0; at < w_.words;) {
        if (done % most == 0) chunks_.push_back({static_cast<int>(k_segments_.size()), 0, done, 0});
        const int64_t words = std::min(w_.words - at, most - done % most);
        k_segments_.push_back({offset + (rows_.type == Type::u16 ? 8 : 4) * at, words});
        ++chunks_.back().segment_count;
        chunks_.back().words += words;
        at += words;
        done += words;
      }
    }
  }

  void find_starts() {
    starts_ = context_.allocate(Type::i32, {w_.groups, row_count_});
    const int64_t bands = divide_up(row_count_, kBand);
    context_.each(w_.groups * bands, kBand * w_.segments * w_.words, [&](int64_t task, int) {
      const int64_t group = task / bands, first = task % bands * kBand;
      const int count = static_cast<int>(std::min<int64_t>(kBand, row_count_ - first));
      const char* rows[kBand];
      rows_.locate(first, count, group, rows);
      int32_t* starts = starts_.as<int32_t>() + group * row_count_ + first;
      for (int r = 0; r < count; ++r)
        starts[r] = kernels_.row_correction(rows[r], k_segments_.data(), static_cast<int>(k_segments_.size()));
    });
  }

  void quantize_all_rows() {
    const int64_t blocks = w_.words / w_.format.block;
    quantized_memory_ = context_.allocate(Type::u8, {row_count_, w_.words + 8 * blocks});
    quantized_.scales = quantized_memory_.as<float>();
    quantized_.starts = quantized_memory_.as<int32_t>() + row_count_ * blocks;
    quantized_.codes = quantized_memory_.as<int8_t>() + row_count_ * blocks * 8;
    context_.each(row_count_, 4 * w_.words, [&](int64_t r, int) {
      const char* row = nullptr;
      rows_.locate(r, 1, 0, &row);
      kernels_.quantize_row(reinterpret_cast<const float*>(row), blocks, w_.format.block, quantized_from(r));
    });
  }

  QuantizedRows quantized_from(int64_t row) const {
    const int64_t block = row * (w_.words / w_.format.block);
    return {quantized_.codes + row * w_.words, quantized_.scales + block, quantized_.starts + block};
  }

  void locate(Block& block, int64_t group) const {
    rows_.locate(block.first, block.count, group, block.rows);
    for (int r = 0; r < block.count && w_.weight_zero; ++r) {
      auto total = static_cast<uint32_t>(-zero_ * w_.segments * w_.length);
      for (const int64_t offset : rows_.segments) {
        const auto* bytes = reinterpret_cast<const uint8_t*>(block.rows[r] + offset);
        total = std::accumulate(bytes, bytes + w_.length * size_of(rows_.type), total);  // high bytes are 0
      }
      block.totals[r] = static_cast<int32_t>(total);
    }
  }

  int columns_of(int64_t panel) const {
    return static_cast<int>(std::min(w_.width, w_.columns - panel % w_.panels * w_.width));
  }

  BlockPanel narrow(int64_t panel, int64_t first_word, int64_t words) const {
    const BlockFormat& e = w_.format;
    const float* factors = w_.factors ? w_.factors + panel * w_.width : nullptr;
    return {&e, w_.panel(panel) + first_word / e.block * e.block_bytes, words / e.block, factors};
  }

  void epilogue(const Block& block, int64_t panel, int first, int count, const float* acc) const {
    const int64_t column = panel / w_.panels * w_.columns + panel % w_.panels * w_.width;
    kernels_.epilogue(epilogue_, {acc, block.totals + first, block.first + first, column, count, columns_of(panel)});
  }

  void multiply_direct(const Block& block, int64_t panel) const {
    const BlockPanel weights = narrow(panel, 0, w_.words);
    if (quantized_.codes) kernels_.gemm_w4a8(weights, quantized_from(block.first), block.count, block.acc);
    for (int r = 0; r < block.count && !quantized_.codes; ++r) {
      kernels_.gemv(weights, reinterpret_cast<const float*>(block.rows[r]), block.acc + r * w_.width);
    }
    epilogue(block, panel, 0, block.count, block.acc);
  }

  void multiply_chunks(const Block& block, int64_t panel) const {
    const int64_t word_bytes = 4 * w_.width, stride = kernels_.panel;
    for (const Chunk& chunk : chunks_) {
      // What follows a chunk in the store is the next chunk, panel or layer.
      const char *weights = reinterpret_cast<const char*>(block.decoded), *following = nullptr;
      if (w_.kind == Kind::narrow) {
        kernels_.dequantize_panel(narrow(panel, chunk.first_word, chunk.words), block.decoded);
        following = narrow(panel, chunk.first_word + chunk.words, 0).blocks;
      } else {
        weights = w_.panel(panel) + chunk.first_word * word_bytes;
        following = weights + chunk.words * word_bytes;
      }
      // The store may end there, and fetching from pages that are not mapped is too slow to do for every block.
      if (panel + 1 == panel_count_ && &chunk == &chunks_.back() && block.first + block.count < row_count_)
        following = nullptr;
      for (int first = 0, count = 0; first < block.count; first += count) {
        count = block.count - first < kBand + 6 ? block.count - first : kBand;
        float* acc = block.acc + (chunks_.size() > 1 ? first * stride : 0);
        const char* upcoming = first == 0 ? following : nullptr;
        const int64_t row = panel / w_.panels * row_count_ + block.first + first;
        const Tile tile{block.rows + first,   count,    &k_segments_[chunk.first_segment],
                        chunk.segment_count,  weights,  word_bytes,
                        columns_of(panel),    acc,      stride,
                        chunk.first_word > 0, upcoming, starts_.data ? starts_.as<int32_t>() + row : nullptr};
        if (w_.kind == Kind::depthwise) {
          multiply_depthwise(tile, panel);
        } else {
          (w_.kind == Kind::integers ? kernels_.gemm_u8s8 : kernels_.gemm_f32)(tile);
        }
        if (&chunk == &chunks_.back()) epilogue(block, panel, first, count, acc);
      }
    }
  }

  void multiply_depthwise(Tile tile, int64_t panel) const {
    const char* starts[kBand + 6];
    for (int r = 0; r < tile.row_count; ++r) starts[r] = tile.rows[r] + panel * w_.width * size_of(rows_.type);
    tile.rows = starts;
    kernels_.depthwise(tile, rows_.type, static_cast<float>(zero_));
  }

  Context& context_;
  const Kernels& kernels_;
  const Weights& w_;
  const Rows& rows_;
  const Epilogue& epilogue_;
  int32_t zero_;
  int64_t row_count_, panel_count_;
  std::vector<KSegment> k_segments_;
  std::vector<Chunk> chunks_;
  Tensor starts_, quantized_memory_;
  QuantizedRows quantized_{};
};

}  // namespace

void run_gemm(Context& context, const Weights& weights, const Rows& rows, int32_t zero, bool quantize_rows,
              const Epilogue& epilogue) {
  GemmDriver(context, weights, rows, zero, epilogue).run(quantize_rows);
}

}  // namespace sonnx
