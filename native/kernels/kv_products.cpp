// Attention's two products for a few queries, as in decoding. They take as long as reading the keys and values does,
// so those are read once, row by row, in the type in which they are kept.
#include "kernels/kernels.hpp"
#include "simd/convert.hpp"
#include "simd/sums.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

constexpr int kMostRows = 4;
static_assert(kScoreLanes == kSumLanes);

SONNX_INLINE void fetch_row(const char* row, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(row + at, 0, 2);
}

// A dot product is summed in kScoreLanes chains, which are then folded by halves. The folding is shared by a vector's
// worth of products: a few rows by a few keys.
template <Type T, int Rows>
__attribute__((noinline)) void dot_tile(const char* const* q, KvRows keys, float* scores, int64_t stride) {
  constexpr int kKeys = kLanes / (Rows == 3 ? 4 : Rows);
  for (int64_t first = 0, taken = kKeys; first < keys.count; first += taken) {
    if (first + kKeys > keys.count) taken = 1;
    const int64_t step = taken == 1 ? 0 : keys.stride;
    const char* key = keys.data + first * keys.stride;
    for (int64_t j = 0; j < taken && keys.upcoming; ++j)
      fetch_row(keys.upcoming + (first + j) * keys.stride, keys.size * size_of(T));
    F32 sums[kSumParts][kLanes];
    unroll<kSumParts>(SONNX_EACH(part) {
      unroll<kLanes>(SONNX_EACH(i) { sums[part][i] = F32{}; });
      for (int64_t d = part * kLanes; d < keys.size; d += kScoreLanes) {
        F32 query[Rows];
        unroll<Rows>(SONNX_EACH(r) { query[r] = load(q[r] + 4 * d); });
        unroll<kKeys>(SONNX_EACH(j) {
          const F32 k = load_as<T>(key + j * step + d * size_of(T));
          unroll<Rows>(SONNX_EACH(r) { sums[part][r * kKeys + j] = fma(query[r], k, sums[part][r * kKeys + j]); });
        });
      }
    });
    unroll<kLanes>(SONNX_EACH(i) { sums[0][i] = parts_combined(SONNX_EACH(part) { return sums[part][i]; }, kPlus); });
    float dots[kLanes];
    store(dots, across_each(sums[0], kPlus));
    unroll<Rows>(SONNX_EACH(r) { std::memcpy(scores + r * stride + first, dots + r * kKeys, 4 * kKeys); });
  }
}

// Each accumulator is one chain along the keys, as in the float GEMM.
template <Type T, int Rows, int Vectors>
__attribute__((noinline)) void value_tile(const char* const* weights, KvRows values, float* to, int64_t stride) {
  F32 acc[Rows * Vectors];
  unroll<Rows * Vectors>(SONNX_EACH(i) { acc[i] = load(to + i / Vectors * stride + i % Vectors * kLanes); });
  const char *value = values.data, *upcoming = values.upcoming ? values.upcoming : values.data;
  for (int64_t j = 0; j < values.count; ++j, value += values.stride, upcoming += values.stride) {
    fetch_row(upcoming, Vectors * kLanes * size_of(T));
    F32 v[Vectors];
    unroll<Vectors>(SONNX_EACH(i) { v[i] = load_as<T>(value + i * kLanes * size_of(T)); });
    unroll<Rows>(SONNX_EACH(r) {
      const F32 weight = splat(load<float>(weights[r] + 4 * j));
      unroll<Vectors>(SONNX_EACH(i) { acc[r * Vectors + i] = fma(weight, v[i], acc[r * Vectors + i]); });
    });
  }
  unroll<Rows * Vectors>(SONNX_EACH(i) { store(to + i / Vectors * stride + i % Vectors * kLanes, acc[i]); });
}

// Calls `body(type, height, first row, kv)` for tiles of rows. Only the first prefetches.
template <class Body> SONNX_INLINE void in_tiles(int64_t rows, KvRows kv, Body body) {
  for (int64_t first = 0; first < rows; first += kMostRows, kv.upcoming = nullptr) {
    with_type<Type::f32, Type::f16, Type::bf16>(kv.type, [&](auto type) {
      const auto height = static_cast<int>(least<int64_t>(rows - first, kMostRows));
      with_constant<kMostRows>(height, [&](auto known) { body(type, known, first, kv); });
    });
  }
}

void dot_keys(const char* const* q, int64_t rows, const KvRows& keys, float* scores, int64_t stride) {
  in_tiles(rows, keys, [&](auto type, auto height, int64_t first, const KvRows& kv) {
    dot_tile<decltype(type)::value, decltype(height)::value>(q + first, kv, scores + first * stride, stride);
  });
}

void add_values(const char* const* weights, int64_t rows, const KvRows& values, float* acc, int64_t stride) {
  in_tiles(rows, values, [&](auto type, auto height, int64_t first, KvRows kv) {
    constexpr Type kType = decltype(type)::value;
    constexpr int kRows = decltype(height)::value;
    for (float* to = acc + first * stride; kv.size > 0;) {
      const int width = kv.size >= kPanel ? kPanel : kLanes;
      (width == kPanel ? value_tile<kType, kRows, kVectors> : value_tile<kType, kRows, 1>)(weights + first, kv, to,
                                                                                           stride);
      to += width;
      kv.size -= width;
      kv.data += width * size_of(kType);
      if (kv.upcoming) kv.upcoming += width * size_of(kType);
    }
  });
}

}  // namespace

void add_kv_products(Kernels& kernels) {
  kernels.dot_keys = dot_keys;
  kernels.add_values = add_values;
}

}  // namespace sonnx::SONNX_TARGET
