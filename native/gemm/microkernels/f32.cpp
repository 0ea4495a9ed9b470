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
  static SONNX_INLINE F32 step(F32 acc, const F32* a, const F32* b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    // Spelled out, or GCC moves the sums among the 16 registers, and puts one of their chains through the stack.
    asm("vfmadd231ps %2, %1, %0" : "+x"(acc) : "x"(*a), "x"(*b));
    return acc;
#else
    return fma(*a, *b, acc);
#endif
  }
};

// Packing reads a short piece of each of many rows, which no hardware prefetcher follows.
constexpr int kLine = 16, kRowsAhead = 12;

// A square of `kLanes` columns, or the part of one that exists.
SONNX_INLINE void pack_square(const float* from, int64_t k_size, int columns, int64_t column_stride, float* to,
                              int64_t stride) {
  F32 square[kLanes];
  unroll<kLanes>(SONNX_EACH(i) { square[i] = i < columns ? load_some(from + i * column_stride, k_size) : F32{}; });
  transpose(square);
  unroll<kLanes>(SONNX_EACH(i) {
    if (i < k_size) store(to + i * stride, square[i]);
  });
}

// It writes whole cache lines, since it comes back to a row only after all the others.
void pack_transposed(const float* from, int64_t k_size, int columns, int64_t column_stride, float* to, int64_t stride) {
  for (int first = 0; first < columns; first += kLine) {
    for (int64_t k = 0; k < k_size; k += kLanes) {
      for (int c = first; c < least(first + kLine, columns); c += kLanes) {
        const float* corner = from + c * column_stride + k;
        if (k + kLanes <= k_size && c + kLanes <= columns) {
          if (k % kLine == 0)
            unroll<kLanes>(SONNX_EACH(i) { fetch_ahead<64>(corner, 4 * (kLine + i) * column_stride); });
          pack_square(corner, kLanes, kLanes, column_stride, to + k * stride + c, stride);
        } else {
          pack_square(corner, k_size - k, columns - c, column_stride, to + k * stride + c, stride);
        }
      }
    }
  }
}

void pack_columns(const float* from, int64_t k_size, int columns, int64_t k_stride, int64_t column_stride, float* to,
                  int64_t stride) {
  if (column_stride != 1 && k_stride == 1) return pack_transposed(from, k_size, columns, column_stride, to, stride);
  if (column_stride == 1 && columns == kPanel) {
    for (int64_t k = 0; k < k_size; ++k, from += k_stride, to += stride) {
      fetch_ahead<4 * kPanel>(from, 4 * kRowsAhead * k_stride);
      unroll<kVectors>(SONNX_EACH(v) { store(to + v * kLanes, load(from + v * kLanes)); });
    }
    return;
  }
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
