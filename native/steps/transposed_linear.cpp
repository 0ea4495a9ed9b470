// y[M, K] = x[M, N] W', for the blocks of a W[K, N] that `linear` reads too. It is that step's backward product.
// A part of W is dequantized and transposed into the panels of a float GEMM. N is never split among threads.
#include "gemm/gemm.hpp"

namespace sonnx {
namespace {

// A part of W has this many columns, and about this many rows: it then stays in the second-level cache.
constexpr int64_t kChunk = 256, kSlice = 96;
constexpr int64_t kMostRows = 288;

class TransposedGemm {
 public:
  TransposedGemm(Context& context, const Weights& w, const Rows& rows, const Tensor& y)
      : context_(context), kernels_(context.kernels), w_(w), rows_(rows), y_(y) {}

  void run() const {
    // Blocks and panels are powers of two, so a unit is a whole number of both.
    const int64_t unit = std::max<int64_t>(w_.format.block, kernels_.panel), units = divide_up(w_.words, unit);
    const int64_t row_count = rows_.shape.product(), threads = context_.pool.size();
    const int64_t slices = std::min(units, round_up(divide_up(w_.words, kSlice), threads));
    const int64_t blocks = std::min(row_count, std::max(divide_up(row_count, kMostRows), threads / slices));
    const int64_t widest = divide_up(units, slices) * unit, height = divide_up(row_count, blocks);
    const Scratch scratch = context_.scratch(widest * (w_.width + kChunk + height));
    context_.each(blocks * slices, widest * w_.columns, [&](int64_t task, int thread) {
      const int64_t slice = task % slices, block = task / slices, first_row = row_count * block / blocks;
      Task own{};
      own.first_k = units * slice / slices * unit;
      own.width = units * (slice + 1) / slices * unit - own.first_k;
      own.first_row = first_row;
      own.row_count = static_cast<int>(row_count * (block + 1) / blocks - first_row);
      own.dequantized = scratch.of(thread);
      own.transposed = own.dequantized + widest * w_.width;
      own.acc = own.transposed + widest * kChunk;
      multiply(own);
    });
  }

 private:
  struct Task {
    int64_t first_k, width, first_row;
    int row_count;
    float *dequantized, *transposed, *acc;
  };

  int64_t kept(const Task& task) const { return std::min(task.width, w_.length - task.first_k); }

  // Columns [first, first + count) of the task's rows of W become the rows of panels that lie `kChunk` rows apart.
  void unpack(const Task& task, int64_t first, int64_t count) const {
    const KSegment depth{0, std::min(task.width, w_.words - task.first_k)};
    const int64_t panel = kernels_.panel, rows = kept(task);
    Tile tile{};
    tile.segments = &depth;
    tile.segment_count = 1;
    tile.format = &w_.format;
    for (int64_t n = 0; n < count; n += w_.width) {
      tile.weights = w_.panel((first + n) / w_.width) + task.first_k / w_.format.block * w_.format.block_bytes;
      tile.global_scales = w_.global_scales ? w_.global_scales + first + n : nullptr;
      kernels_.dequantize_panel(tile, task.dequantized);
      for (int64_t k = 0; k < rows; k += panel) {
        kernels_.pack_columns(task.dequantized + k * w_.width, std::min(w_.width, count - n),
                              static_cast<int>(std::min(panel, rows - k)), 1, w_.width,
                              task.transposed + k * kChunk + n * panel, panel);
      }
    }
  }

  void multiply(const Task& task) const {
    const char* starts[kMostRows];
    rows_.locate(task.first_row, task.row_count, 0, starts);
    const int64_t panel = kernels_.panel, columns = kept(task);
    // One register tile of rows meets all panels. More rows of a long x would evict each other from the cache.
    const int band = kernels_.gemm_f32.mr;
    const int64_t corner = task.first_row * w_.length + task.first_k;
    const bool sums_in_place = y_.type == Type::f32 && columns % kernels_.lanes == 0;
    float* acc = sums_in_place ? y_.as<float>() + corner : task.acc;
    const int64_t stride = sums_in_place ? w_.length : task.width;
    for (int64_t n = 0; n < w_.columns; n += kChunk) {
      const KSegment depth{4 * n, std::min(kChunk, w_.columns - n)};
      unpack(task, n, depth.words);
      for (int r = 0; r < task.row_count; r += band) {
        for (int64_t k = 0; k < columns; k += panel) {
          kernels_.gemm_f32({starts + r, std::min(band, task.row_count - r), &depth, 1,
                             reinterpret_cast<const char*>(task.transposed + k * kChunk), 4 * panel,
                             static_cast<int>(std::min(panel, columns - k)), acc + r * stride + k, stride, n > 0,
                             nullptr});
        }
      }
    }
    for (int r = 0; r < task.row_count && !sums_in_place; ++r)
      kernels_.narrow(acc + r * stride, columns, y_.type, y_.at(corner + r * w_.length));
  }

  Context& context_;
  const Kernels& kernels_;
  const Weights& w_;
  const Rows& rows_;
  const Tensor& y_;
};

// Input: x. Setting: the packed "weights".
Step transposed_linear(const Settings& settings) {
  const auto weights = settings.object<Weights>("weights");
  check_weights(settings.context, *weights, false);
  require(weights->kind == Weights::Kind::blocks, "weights in blocks");
  return [weights](Context& context, Values& v) {
    require(is_float(v[0].type) && v[0].rank() > 0 && v[0].shape[-1] == weights->columns,
            "float rows as long as the weights' rows");
    const Tensor x = context.float_rows(v[0]);
    const int leading = x.rank() - 1;
    Rows rows{x.data, x.type, x.shape.part(0, leading), x.strides.part(0, leading), {}, 0};
    for (int64_t& stride : rows.strides) stride *= size_of(x.type);
    const Tensor y = context.allocate(v[0].type, rows.shape + Dims{weights->length});
    if (y.count() > 0) TransposedGemm(context, *weights, rows, y).run();
    v.set(y);
  };
}

const StepKind kind{"transposed_linear", transposed_linear};

}  // namespace
}  // namespace sonnx
