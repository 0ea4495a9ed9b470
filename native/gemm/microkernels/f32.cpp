// float32 times float32. Each accumulator is one chain of fused multiply-adds along K, whatever the tile's size.
#include "gemm/microkernels/register_tile.hpp"
#include "kernels/kernels.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

struct Floats {
  using Scalar = float;
  using Vector = F32;
  static constexpr int kRows = kFloatRows, kParts = 1;
  static SONNX_INLINE F32 start(const Tile&, int) { return F32{}; }
  template <int> static SONNX_INLINE F32 part(F32 b) { return b; }
  static SONNX_INLINE F32 step(F32 acc, const F32* a, const F32* b) { return fma(*a, *b, acc); }
};

void pack_transposed(const float* from, int64_t k_size, int columns, int64_t column_stride, float* to, int64_t stride) {
  for (int c = 0; c < columns; c += kLanes) {
    for (int64_t k = 0; k < k_size; k += kLanes) {
      F32 square[kLanes];
      unroll<kLanes>(SONNX_EACH(i) {
        square[i] = c + i < columns ? load_some(from + (c + i) * column_stride + k, k_size - k) : F32{};
      });
      transpose(square);
      unroll<kLanes>(SONNX_EACH(i) {
        if (k + i < k_size) store(to + (k + i) * stride + c, square[i]);
      });
    }
  }
}

void pack_columns(const float* from, int64_t k_size, int columns, int64_t k_stride, int64_t column_stride, float* to,
                  int64_t stride) {
  if (column_stride != 1 && k_stride == 1) return pack_transposed(from, k_size, columns, column_stride, to, stride);
  for (int64_t k = 0; k < k_size; ++k, from += k_stride, to += stride) {
    for (int c = 0; c < columns; c += kLanes) {
      F32 v{};
      if (column_stride == 1) {
        v = load_some(from + c, columns - c);
      } else {
        for (int i = 0; i < least(kLanes, columns - c); ++i) v[i] = from[(c + i) * column_stride];
      }
      store(to + c, v);
    }
  }
}

void pack_b(const UnpackedB& b, char* to, int64_t width, ColumnSums) {
  pack_columns(reinterpret_cast<const float*>(b.data), b.k_size, b.columns, b.k_stride, b.column_stride,
               reinterpret_cast<float*>(to), width);
}

}  // namespace

void add_gemm_f32(Kernels& kernels) {
  kernels.gemm_f32 = {kFloatRows, kPanel, 1, Type::f32, run_register_tiles<Floats>, pack_b};
  kernels.pack_columns = pack_columns;
}

}  // namespace sonnx::SONNX_TARGET
