// A batched product of two tensors that both change from run to run.
#include "gemm/dynamic.hpp"
#include "gemm/gemm.hpp"

namespace sonnx {
namespace {

constexpr int kBand = 24;

Step matmul(const Settings&) {
  return [](Context& context, Values& v) {
    require(is_float(v[0].type) && v[1].type == v[0].type && v[0].rank() > 0 && v[1].rank() > 0, "two float tensors");
    const Tensor left = v[0].rank() == 1 ? context.reshaped(v[0], {1, v[0].count()}) : v[0];
    const Tensor right = v[1].rank() == 1 ? context.reshaped(v[1], {v[1].count(), 1}) : v[1];
    require(left.shape[-1] == right.shape[-2], "rows as long as the columns");
    const Dims batch = broadcast_shapes(leading(left), leading(right));
    const Tensor a = with_leading(context.float_rows(left), batch), b = with_leading(context.floats(right), batch);
    const int64_t rows = a.shape[-2], columns = b.shape[-1];
    Dims shape = batch;
    if (v[0].rank() > 1) shape.push(rows);
    if (v[1].rank() > 1) shape.push(columns);
    const Tensor y = context.allocate(v[0].type, shape);
    if (y.count() == 0) return v.set(y);

    const Kernels& kernels = context.kernels;
    const int64_t panel = kernels.panel, panels = divide_up(columns, panel), k_size = a.shape[-1];
    const Scratch scratch = context.scratch(times(k_size + kBand, panel));
    share_matrices(context, batch.product() * panels, rows, 4 * k_size,
                   [&](int64_t task, int64_t first, int64_t last, int thread) {
                     const int64_t matrix = task / panels, column = task % panels * panel,
                                   width = std::min(panel, columns - column);
                     float* sums = scratch.of(thread);
                     const char* corner = b.at(offset_of(matrix, batch, b.strides) + column * b.strides[-1]);
                     const DynamicB packed(kernels, {corner, Type::f32, k_size, width, b.strides[-2], b.strides[-1]},
                                           sums + kBand * panel);
                     const Rows own{
                         a.at(offset_of(matrix, batch, a.strides)), Type::f32, {rows}, {4 * a.strides[-2]}, {}, 0};
                     for (; first < last; first += kBand) {
                       const int count = static_cast<int>(std::min<int64_t>(kBand, last - first));
                       const char* starts[kBand];
                       own.locate(first, count, 0, starts);
                       const int64_t at = (matrix * rows + first) * columns + column;
                       if (y.type == Type::f32 && width % kernels.lanes == 0) {
                         packed.multiply(starts, count, {0, k_size}, {0, width}, y.as<float>() + at, columns);
                         continue;
                       }
                       packed.multiply(starts, count, {0, k_size}, {0, width}, sums, panel);
                       for (int r = 0; r < count; ++r)
                         kernels.narrow(sums + r * panel, width, y.type, y.at(at + r * columns));
                     }
                   });
    v.set(y);
  };
}

const StepKind kind{"matmul", matmul};

}  // namespace
}  // namespace sonnx
