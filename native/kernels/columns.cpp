// Sums down the columns of a matrix, vectorised across them.
#include "kernels/kernels.hpp"
#include "simd/vector.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

// Calls `body(first, vectors, count)` for bands of two vectors, and then of one; only the last count is not a constant.
template <class Body> SONNX_INLINE void by_band(int64_t columns, Body body) {
  int64_t c = 0;
  for (; c + 2 * kLanes <= columns; c += 2 * kLanes) body(c, std::integral_constant<int, 2>{}, kLanes);
  for (; c < columns; c += kLanes) body(c, std::integral_constant<int, 1>{}, columns - c);
}

void add_column_products(Strided a, Strided b, int64_t rows, int64_t columns, float* sums) {
  by_band(columns, [&](int64_t c, auto vectors, int64_t count) __attribute__((always_inline)) {
    constexpr int kCount = decltype(vectors)::value;
    F32 total[kCount] = {};
    for (int64_t r = 0; r < rows; ++r) {
      unroll<kCount>(SONNX_EACH(v) {
        const int64_t at = c + v * kLanes;
        total[v] =
            fma(load_some(a.data + r * a.stride + at, count), load_some(b.data + r * b.stride + at, count), total[v]);
      });
    }
    unroll<kCount>(SONNX_EACH(v) {
      float* to = sums + c + v * kLanes;
      store_some(to, load_some(to, count) + total[v], count);
    });
  });
}

void column_moments(const float* x, const float* z, int64_t rows, int64_t columns, float* to) {
  const auto height = static_cast<float>(rows);
  by_band(columns, [&](int64_t c, auto vectors, int64_t count) __attribute__((always_inline)) {
    constexpr int kCount = decltype(vectors)::value;
    const auto each_pair = [&](auto take) __attribute__((always_inline)) {
      for (int64_t at = c; at < rows * columns; at += columns) {
        unroll<kCount>(
            SONNX_EACH(v) { take(v, load_some(x + at + v * kLanes, count), load_some(z + at + v * kLanes, count)); });
      }
    };
    // Sums are of distances from the first row, which are small even where the values are not.
    F32 start[kCount], mean[2][kCount] = {}, product[2][kCount] = {};
    unroll<kCount>(SONNX_EACH(v) { start[v] = load_some(x + c + v * kLanes, count); });
    each_pair([&](int v, F32 a, F32 b) __attribute__((always_inline)) {
      mean[0][v] += a - start[v];
      mean[1][v] += b;
    });
    unroll<kCount>(SONNX_EACH(v) {
      mean[0][v] = start[v] + mean[0][v] / height;
      mean[1][v] /= height;
    });
    each_pair([&](int v, F32 a, F32 b) __attribute__((always_inline)) {
      const F32 centred = a - mean[0][v];
      product[0][v] = fma(centred, centred, product[0][v]);
      product[1][v] = fma(centred, b - mean[1][v], product[1][v]);
    });
    unroll<2 * kCount>(SONNX_EACH(j) {
      const int i = j / kCount, v = j % kCount;
      store_some(to + i * columns + c + v * kLanes, mean[i][v], count);
      store_some(to + (2 + i) * columns + c + v * kLanes, product[i][v] / height, count);
    });
  });
}

}  // namespace

void add_columns(Kernels& kernels) {
  kernels.add_column_products = add_column_products;
  kernels.column_moments = column_moments;
}

}  // namespace sonnx::SONNX_TARGET
