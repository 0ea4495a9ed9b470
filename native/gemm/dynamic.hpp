// GEMMs whose B changes from run to run, and is packed by the thread that uses it.
#pragma once

#include "runtime/context.hpp"

namespace sonnx {

struct Range {
  int64_t first, end;
  int64_t size() const { return end - first; }
  Range within(Range other) const { return {std::max(first, other.first), std::min(end, other.end)}; }
  Range spanning(Range other) const {
    if (size() <= 0 || other.size() <= 0) return size() <= 0 ? other : *this;
    return {std::min(first, other.first), std::max(end, other.end)};
  }
};

struct StridedMatrix {
  const char* data;
  Type type;
  int64_t rows, columns, row_stride, column_stride;
};

// One matrix of the right operand, as the microkernel reads it.
class DynamicB {
 public:
  DynamicB() = default;
  // `space` holds the matrix with its columns padded to a panel. Half types are first widened into `staging`.
  DynamicB(const Kernels& kernels, const StridedMatrix& b, float* space, float* staging = nullptr)
      : kernels_(&kernels), data_(reinterpret_cast<const float*>(b.data)), stride_(b.row_stride) {
    int64_t column_stride = b.column_stride;
    if (b.type != Type::f32) {
      const bool by_rows = column_stride == 1;
      kernels.widen(b.data, b.type, by_rows ? b.rows : b.columns, by_rows ? b.row_stride : column_stride,
                    by_rows ? b.columns : b.rows, by_rows ? 1 : b.row_stride, staging);
      data_ = staging;
      stride_ = by_rows ? b.columns : 1;
      column_stride = by_rows ? 1 : b.rows;
    }
    // Rows that are few cache lines apart are read where they lie.
    const int64_t widest_stride = b.rows <= 128 ? 256 : 128;
    if (column_stride == 1 && b.columns % kernels.lanes == 0 && stride_ > 0 && stride_ <= widest_stride) return;
    for (int64_t c = 0; c < b.columns; c += kernels.panel) {
      const int width = static_cast<int>(std::min<int64_t>(kernels.panel, b.columns - c));
      kernels.pack_columns(data_ + c * column_stride, b.rows, width, stride_, column_stride, space + c * b.rows,
                           kernels.panel);
    }
    data_ = space;
    stride_ = kernels.panel;
    panel_rows_ = b.rows;
  }

  // acc[r][c - columns.first] (+)= sum over k in `depth` of a[r][k - depth.first] * B[k][c]. Writes whole vectors.
  void multiply(const char* const* a, int64_t count, Range depth, Range columns, float* acc, int64_t acc_stride,
                bool accumulate = false) const {
    const KSegment segment{0, depth.size()};
    for (int64_t c = columns.first, width = 0; c < columns.end; c += width) {
      const int64_t inside = c % kernels_->panel;
      width = std::min(kernels_->panel - inside, columns.end - c);
      const float* b = data_ + (c - inside) * panel_rows_ + inside + depth.first * stride_;
      kernels_->gemm_f32({a, static_cast<int>(count), &segment, 1, reinterpret_cast<const char*>(b), 4 * stride_,
                          static_cast<int>(width), acc + (c - columns.first), acc_stride, accumulate, nullptr});
    }
  }

 private:
  const Kernels* kernels_ = nullptr;
  const float* data_ = nullptr;
  int64_t stride_ = 0, panel_rows_ = 1;
};

// Calls `body(matrix, first_row, last_row, thread)`, splitting matrices only as far as the threads need it.
template <class Body> void share_matrices(Context& context, int64_t matrices, int64_t rows, int64_t row_cost,
                                          const Body& body) {
  const int64_t threads = context.pool.size();
  const int64_t wanted = matrices % threads == 0 || matrices > 8 * threads ? 1 : threads;
  const int64_t splits = std::clamp<int64_t>(rows / 12, 1, wanted);
  context.each(matrices * splits, std::min(row_cost, int64_t{1} << 14) * (rows / splits + 8),
               [&](int64_t task, int thread) {
                 body(task / splits, rows * (task % splits) / splits, rows * (task % splits + 1) / splits, thread);
               });
}

inline Dims leading(const Tensor& x) { return x.shape.part(0, x.rank() - 2); }
inline Tensor with_leading(const Tensor& x, const Dims& batch) {
  return x.broadcast(batch + x.shape.part(x.rank() - 2, x.rank()));
}

}  // namespace sonnx
