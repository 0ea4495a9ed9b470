// A matrix product with constant weights.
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

const StepKind kind{"linear", linear};

}  // namespace
}  // namespace sonnx
