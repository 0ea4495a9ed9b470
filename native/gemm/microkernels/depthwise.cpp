// Depthwise convolution: a segment is one tap, and each column reads its own channel of it. Weights are float32.
#include "kernels/kernels.hpp"
#include "simd/convert.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

// Sums over bytes are whole numbers that float32 holds exactly, and are stored as int32.
template <Type T, int Vectors> void microkernel(const Tile& tile) {
  const auto zero = static_cast<float>(tile.a_zero);
  for (int r = 0; r < tile.row_count; ++r) {
    F32 acc[Vectors] = {};
    const char *row = tile.rows[r] + tile.first_channel * size_of(T), *weights = tile.weights;
    for (int tap = 0; tap < tile.segment_count; ++tap, weights += tile.weight_stride) {
      const char* at = row + tile.segments[tap].offset;
      unroll<Vectors>(SONNX_EACH(v) {
        const int count = v + 1 < Vectors ? kLanes : tile.columns - v * kLanes;
        const F32 x = load_some_as<T>(at + v * kLanes * size_of(T), count);
        acc[v] = fma(T == Type::f32 ? x : x - zero, load(weights + v * sizeof(F32)), acc[v]);
      });
    }
    float* out = static_cast<float*>(tile.acc) + r * tile.acc_stride;
    unroll<Vectors>(SONNX_EACH(v) { store(out + v * kLanes, T == Type::f32 ? acc[v] : as<F32>(to_int(acc[v]))); });
  }
}

template <Type T> void run(const Tile& tile) {
  with_constant<kVectors>((tile.columns + kLanes - 1) / kLanes,
                          [&](auto vectors) { microkernel<T, decltype(vectors)::value>(tile); });
}

}  // namespace

void add_depthwise(Kernels& kernels) {
  kernels.depthwise_f32 = {1, kPanel, 1, Type::f32, run<Type::f32>, kernels.gemm_f32.pack_b};
  kernels.depthwise_u8 = {1, kPanel, 1, Type::u8, run<Type::u8>, kernels.gemm_f32.pack_b};
}

}  // namespace sonnx::SONNX_TARGET
