// Depthwise convolution in float32: a segment is one tap, and each column reads its own channel of it.
#include "gemm/microkernels/register_tile.hpp"
#include "kernels/kernels.hpp"
#include "simd/convert.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

// Sums over bytes are whole numbers that float32 holds exactly, and are stored as int32.
template <Type T, int Rows, int Vectors> __attribute__((noinline)) void depthwise_tile(const Tile& tile, int first) {
  const char* rows[Rows];
  unroll<Rows>(SONNX_EACH(r) { rows[r] = tile.rows[first + r]; });
  F32 acc[Rows * Vectors] = {};
  const char* weights = tile.weights;
  for (int tap = 0; tap < tile.segment_count; ++tap, weights += tile.weight_stride) {
    const int64_t at = tile.segments[tap].offset + tile.first_channel * size_of(T);
    F32 w[Vectors];
    unroll<Vectors>(SONNX_EACH(v) { w[v] = load(weights + v * sizeof(F32)); });
    unroll<Rows * Vectors>(SONNX_EACH(i) {
      acc[i] = fma(load_as<T>(rows[i / Vectors] + at + i % Vectors * kLanes * size_of(T)), w[i % Vectors], acc[i]);
    });
  }
  if (T == Type::f32 && tile.epilogue) return finish_inline<Rows, Vectors>(*tile.epilogue, first, acc);
  float* out = static_cast<float*>(tile.acc) + first * kPanel;
  unroll<Rows * Vectors>(SONNX_EACH(i) {
    store(out + i / Vectors * kPanel + i % Vectors * kLanes, T == Type::f32 ? acc[i] : as<F32>(to_int(acc[i])));
  });
}

template <Type T> void run(const Tile& tile) {
  each_register_tile<kFloatRows>(tile, [&](auto rows, auto vectors, int first, int) {
    depthwise_tile<T, decltype(rows)::value, decltype(vectors)::value>(tile, first);
  });
}

void pack_integers(const UnpackedB& b, char* to, int64_t width, ColumnSums sums) {
  for (int64_t k = 0; k < b.k_size; ++k) {
    for (int64_t c = 0; c < b.columns; ++c) {
      const auto weight = load<int16_t>(b.data + 2 * (k * b.k_stride + c * b.column_stride));
      store<float>(to + 4 * (k * width + c), weight);
      sums.total[c] += weight;
    }
  }
}

}  // namespace

void add_depthwise(Kernels& kernels) {
  kernels.depthwise_f32 = {kFloatRows, kPanel, 1, Type::f32, run<Type::f32>, kernels.gemm_f32.pack_b};
  kernels.depthwise_u8 = {kFloatRows, kPanel, 1, Type::u8, run<Type::u8>, pack_integers};
}

}  // namespace sonnx::SONNX_TARGET
