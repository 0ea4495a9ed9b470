// GEMMs whose B changes from run to run, and is packed by the thread that uses it.
#pragma once

#include "runtime/context.hpp"

namespace sonnx {

// One matrix of the right operand, as the microkernel reads it.
class DynamicB {
 public:
  static int64_t floats_for(const Kernels& kernels, const Tensor& b) {
    return times(b.shape[-2], round_up(b.shape[-1], kernels.panel));
  }

  DynamicB(const Kernels& kernels, const Tensor& b, int64_t offset, float* space)
      : kernels_(kernels),
        k_(b.shape[-2]),
        count_(b.shape[-1]),
        data_(b.as<float>() + offset),
        stride_(b.strides[-2]),
        panel_step_(1) {
    // Rows that are few cache lines apart are read where they lie.
    if (b.strides[-1] == 1 && count_ % kernels.lanes == 0 && stride_ > 0 && stride_ <= 128) return;
    for (int64_t c = 0; c < count_; c += kernels.panel) {
      kernels.pack_columns(data_ + c * b.strides[-1], k_, width_at(c), stride_, b.strides[-1], space + c * k_,
                           kernels.panel);
    }
    data_ = space;
    stride_ = kernels.panel;
    panel_step_ = k_;
  }

  // Writes whole vectors.
  void multiply(const char* const* rows, int row_count, float* sums, int64_t sum_stride) const {
    const KSegment segment{0, k_};
    for (int64_t c = 0; c < count_; c += kernels_.panel) {
      kernels_.gemm_f32({rows, row_count, &segment, 1, reinterpret_cast<const char*>(data_ + c * panel_step_),
                         4 * stride_, width_at(c), sums + c, sum_stride, false, nullptr});
    }
  }

 private:
  int width_at(int64_t column) const { return static_cast<int>(std::min<int64_t>(kernels_.panel, count_ - column)); }

  const Kernels& kernels_;
  int64_t k_, count_;
  const float* data_;
  int64_t stride_, panel_step_;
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
