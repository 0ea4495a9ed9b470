// A matrix product with constant weights, and a lookup in those weights.
#include <cstring>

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
  return [gemm, is_matrix = settings.integer("only_matrix") != 0, transposed = settings.integer("transpose_a") != 0](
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
    v.set(gemm(context, v, rows, rows.shape + Dims{w.columns}, Dims::counting(x.rank())));
  };
}

// `space` holds a block of a panel.
void read_column(const Weights& w, int64_t column, float* space, float* to) {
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
  const bool of_floats = weights->kind == Weights::Kind::float32 || weights->kind == Weights::Kind::blocks;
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

const StepKind kinds[] = {{"linear", linear}, {"gather_columns", gather_columns}};

}  // namespace
}  // namespace sonnx
