// Matrix products with packed weights, and a lookup in those weights.
#include <cstring>

#include "gemm/dynamic.hpp"
#include "gemm/gemm.hpp"

namespace sonnx {
namespace {

// Rows that are contiguous, and padded with zeros to `padded` elements.
Tensor whole_rows(Context& context, const Tensor& x, int64_t padded) {
  if (x.shape[-1] == padded && (x.strides[-1] == 1 || padded == 1)) return x;
  Dims shape = x.shape;
  shape[-1] = padded;
  Tensor rows = context.allocate(x.type, shape);
  if (x.shape[-1] != padded) std::memset(rows.data, 0, rows.count() * size_of(x.type));
  context.copy(x, rows.sliced(x.rank() - 1, 0, x.shape[-1]));
  return rows;
}

Step linear(const Settings& settings) {
  const Gemm gemm(settings);
  const Weights& packed = gemm.weights();
  require(packed.groups == 1 && packed.segments == 1 && packed.kind != Weights::Kind::depthwise, "one matrix");
  const auto read_ahead = std::make_shared<ReadAhead>(Extent{packed.data, packed.panels * packed.panel_bytes});
  return [gemm, read_ahead, is_matrix = settings.flag("only_matrix"), transposed = settings.flag("transpose_a")](
             Context& context, Values& v) {
    const Weights& w = gemm.weights();
    require(is_matrix ? v[0].rank() == 2 : v[0].rank() > 0, "a matrix");
    const Tensor given = transposed ? v[0].permuted({1, 0}) : v[0];
    require(given.shape[-1] == w.length, "rows as long as the weights' columns");
    const int64_t padded = w.words * w.kr;
    const Tensor x = gemm.for_kernel(context, whole_rows(context, gemm.as_a(context, given), padded));
    const int leading = x.rank() - 1;
    Rows rows{x.data, x.type, x.shape.part(0, leading), x.strides.part(0, leading), {0}, 0};
    for (int64_t& stride : rows.strides) stride *= size_of(x.type);
    if (rows.shape.product() <= kFewRows) context.pool.streams(*read_ahead);
    v.set(gemm(context, v, rows, rows.shape + Dims{w.columns}, Dims::counting(x.rank())));
  };
}

constexpr int64_t kLongestIntegerSum = 32768;

// A batched product of bytes, whose right operand is an input, and is packed in each run.
Step integer_matmul(const Settings& settings) {
  return [unpacked = Gemm(settings, nullptr, 1)](Context& context, Values& v) {
    const Tensor& right = v[Gemm::kWeights];
    require(v[0].rank() > 1 && right.rank() > 1 && v[0].shape[-1] == right.shape[-2],
            "matrices that can be multiplied");
    require(!v.has(Gemm::kWeightZero) || v[Gemm::kWeightZero].rank() <= 1, "a zero point for all columns or for each");
    const int64_t length = right.shape[-2], columns = right.shape[-1];
    require(length <= kLongestIntegerSum, "sums that int32 holds");
    const Dims batch = broadcast_shapes(leading(v[0]), leading(right)), shape = batch + Dims{v[0].shape[-2], columns};
    // Each matrix on the right is a group. A single one meets all rows at once.
    const bool is_single = leading(right).product() == 1;
    const int64_t groups = is_single ? 1 : batch.product();
    const Tensor b = context.reshaped(is_single ? right : with_leading(right, batch), {groups, 1, length, columns});
    const Gemm gemm = unpacked.with({context, b, v.has(Gemm::kWeightZero) ? &v[Gemm::kWeightZero] : nullptr});
    const int64_t height = shape.product() / columns / groups, padded = gemm.weights().words * gemm.weights().kr;
    const Tensor a = context.reshaped(with_leading(gemm.as_a(context, v[0]), batch), {groups, height, length});
    const Tensor x = gemm.for_kernel(context, whole_rows(context, a, padded));
    Rows rows{x.data, x.type, {height}, {x.strides[1] * size_of(x.type)}, {0}, x.strides[0] * size_of(x.type)};
    rows.result_group_stride = height - 1;  // a group's columns start one row further already
    v.set(gemm(context, v, rows, shape, Dims::counting(shape.size())));
  };
}

// `space` holds a block of a panel.
void read_column(const Weights& w, int64_t column, float* space, float* to) {
  if (w.kind == Weights::Kind::bfloat16) {
    const char* words = w.panel(column / w.width) + column % w.width * 4;
    return w.target->widen(words, Type::bf16, w.words, 2 * w.width, 2, 1, to);
  }
  const bool has_blocks = w.kind == Weights::Kind::blocks;
  const KSegment part{0, has_blocks ? w.format.block : w.length};
  Tile tile{};
  tile.segments = &part;
  tile.format = &w.format;
  tile.global_scales = w.global_scales ? w.global_scales + column / w.width * w.width : nullptr;
  tile.weights = w.panel(column / w.width);
  for (int64_t first = 0; first < w.length; first += part.words, tile.weights += w.format.block_bytes) {
    if (has_blocks) w.target->dequantize_panel(tile, space);
    const float* from = (has_blocks ? space : reinterpret_cast<const float*>(tile.weights)) + column % w.width;
    for (int64_t k = first; k < std::min(first + part.words, w.length); ++k, from += w.width) to[k] = *from;
  }
}

// Rows of an embedding table that is tied to an output layer, and so are columns of its packed "weights".
// With "or_zeros", an index that is out of range gives zeros.
Step gather_columns(const Settings& settings) {
  const auto weights = settings.object<Weights>("weights");
  const Type type = settings.type("type");
  if (weights->target != &settings.context.kernels) throw BadSetting("the weights are packed for another target");
  const bool of_floats = weights->kind == Weights::Kind::float32 || weights->kind == Weights::Kind::bfloat16 ||
                         weights->kind == Weights::Kind::blocks;
  require(weights->groups == 1 && weights->segments == 1 && of_floats && is_float(type), "one matrix of floats");
  return [=, or_zeros = settings.flag("or_zeros")](Context& context, Values& v) {
    const Weights& w = *weights;
    const Tensor indices = context.dense(v[0]), y = context.allocate(Type::f32, indices.shape + Dims{w.length});
    std::vector<int64_t> columns(indices.count());
    for (int64_t i = 0; i < indices.count(); ++i) {
      const int64_t index = indices.integer(i);
      columns[i] = or_zeros && (index < -w.columns || index >= w.columns) ? -1 : checked_index(index, w.columns);
    }
    const Scratch scratch = context.scratch(w.format.block * w.width);
    context.each(indices.count(), 8 * w.length, [&](int64_t i, int thread) {
      float* row = y.as<float>() + i * w.length;
      if (columns[i] >= 0) return read_column(w, columns[i], scratch.of(thread), row);
      std::fill_n(row, w.length, 0);
    });
    v.set(context.narrowed(y, type));
  };
}

const StepKind kinds[] = {{"linear", linear}, {"integer_matmul", integer_matmul}, {"gather_columns", gather_columns}};

}  // namespace
}  // namespace sonnx
