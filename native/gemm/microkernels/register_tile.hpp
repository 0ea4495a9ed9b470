// The loop of the dense microkernels: a tile of accumulators in registers, and one outer product for each word of K.
//
// `Operands` says what a word is and how it is multiplied:
//   Scalar, Vector        of the accumulators
//   kRows                 the height of a tile that is a panel wide
//   kParts                the 32-bit parts of a word of A; a word of B is split into as many
//   start(tile, row)      the first value of a row's accumulators
//   part<i>(b)            part i of a vector of words of B
//   step(acc, a, b)       acc + a * b, from their parts
#pragma once

#include <type_traits>

#include "gemm/microkernel.hpp"
#include "simd/vector.hpp"

namespace sonnx::SONNX_TARGET {

// A narrow tile is taller, so that it still has sums enough to hide their latency. Each row's pointer takes a register.
constexpr int height_of_tile(int rows, int vectors) {
  return rows * kVectors / vectors < 8 ? rows * kVectors / vectors : 8;
}

// Calls `body(rows, vectors, first, tiles)` for each register tile, with its height and width as constants. Rows are
// shared out evenly, because a last tile of one row would wait on its own latency.
template <int Rows, class Body> SONNX_INLINE void each_register_tile(const Tile& tile, Body body) {
  with_constant<kVectors>((tile.columns + kLanes - 1) / kLanes, [&](auto vectors) {
    constexpr int kHeight = height_of_tile(Rows, decltype(vectors)::value);
    const int tiles = (tile.row_count + kHeight - 1) / kHeight;
    for (int first = 0, left = tiles; left > 0; --left) {
      const int count = tile.row_count - first == left * kHeight ? kHeight : (tile.row_count - first + left - 1) / left;
      with_constant<kHeight>(count, [&](auto rows) { body(rows, vectors, first, tiles); });
      first += count;
    }
  });
}

// The same operations as `float_rows` in epilogue.cpp, and so the same bits.
template <int Rows, int Vectors>
SONNX_INLINE void finish_inline(const InlineEpilogue& given, int first, F32 (&acc)[Rows * Vectors]) {
  const InlineEpilogue e = given;  // a copy, which stores to the output cannot alias
  if (e.scale) unroll<Rows * Vectors>(SONNX_EACH(i) { acc[i] *= load(e.scale + i % Vectors * kLanes); });
  if (e.bias) unroll<Rows * Vectors>(SONNX_EACH(i) { acc[i] += load(e.bias + i % Vectors * kLanes); });
  if (e.operand) {
    const float* operand = e.operand + first * e.operand_stride;
    unroll<Rows * Vectors>(
        SONNX_EACH(i) { acc[i] += load(operand + i / Vectors * e.operand_stride + i % Vectors * kLanes); });
  }
  if (e.clips) unroll<Rows * Vectors>(SONNX_EACH(i) { acc[i] = clamp(acc[i], splat(e.low), splat(e.high)); });
  float* output = e.output + first * e.stride;
  unroll<Rows * Vectors>(SONNX_EACH(i) { store(output + i / Vectors * e.stride + i % Vectors * kLanes, acc[i]); });
}

// Prefetches `fetch_step` bytes further into `upcoming` for each word.
template <class Operands, int Rows, int Vectors>
__attribute__((noinline)) void microkernel(const Tile& tile, int first, const char* upcoming, int64_t fetch_step) {
  using Vector = typename Operands::Vector;
  using Scalar = typename Operands::Scalar;
  constexpr int kParts = Operands::kParts, kWordBytes = 4 * kParts;
  const int64_t acc_stride = tile.acc_stride;
  Scalar* out = static_cast<Scalar*>(tile.acc) + first * acc_stride;
  Vector acc[Rows * Vectors];
  unroll<Rows * Vectors>(SONNX_EACH(i) {
    if (tile.accumulate) {
      acc[i] = load<Vector>(out + i / Vectors * acc_stride + i % Vectors * kLanes);
    } else {
      acc[i] = Operands::start(tile, first + i / Vectors);
    }
  });
  const char* rows[Rows];
  unroll<Rows>(SONNX_EACH(r) { rows[r] = tile.rows[first + r]; });
  const char* weights = tile.weights;
  const int64_t stride = tile.weight_stride;
  const auto outer_product = [&](int64_t at, const char* words) __attribute__((always_inline)) {
    Vector b[Vectors * kParts];
    unroll<Vectors * kParts>(SONNX_EACH(i) {
      b[i] = Operands::template part<decltype(i)::value % kParts>(load<Vector>(words + i / kParts * sizeof(Vector)));
    });
    unroll<Rows>(SONNX_EACH(r) {
      Vector a[kParts];
      unroll<kParts>(SONNX_EACH(i) { a[i] = splat(load<Scalar>(rows[r] + at + 4 * i)); });
      unroll<Vectors>(
          SONNX_EACH(v) { acc[r * Vectors + v] = Operands::step(acc[r * Vectors + v], a, b + v * kParts); });
    });
  };
  for (const KSegment* segment = tile.segments; segment != tile.segments + tile.segment_count; ++segment) {
    const int64_t end = segment->offset + kWordBytes * segment->words;
    int64_t at = segment->offset;
    // Beside a tile of two vectors, the loop's own instructions are a fifth of all. So four words share them.
    if constexpr (kVectors == 2 && Vectors == 2 && Rows + 1 >= Operands::kRows) {
      constexpr int64_t kStride = 2 * sizeof(Vector);
      if (stride == kStride && 4 * fetch_step <= 64) {
        for (const int64_t last = end - 4 * kWordBytes; at <= last; at += 4 * kWordBytes) {
          __builtin_prefetch(upcoming, 0, 2);
          unroll<4>(SONNX_EACH(i) { outer_product(at + i * kWordBytes, weights + i * kStride); });
          weights += 4 * kStride;
          upcoming += 4 * fetch_step;
        }
      }
    }
    for (; at != end; at += kWordBytes) {
      if constexpr (Rows == 1) {
        if (fetch_step) fetch_ahead<4 * Vectors * kLanes>(weights);  // a single row waits for memory
      } else {
        __builtin_prefetch(upcoming, 0, 2);
      }
      outer_product(at, weights);
      weights += stride;
      upcoming += fetch_step;
    }
  }
  if constexpr (std::is_same_v<Scalar, float>) {
    if (tile.epilogue) return finish_inline<Rows, Vectors>(*tile.epilogue, first, acc);
  }
  unroll<Rows * Vectors>(SONNX_EACH(i) { store(out + i / Vectors * acc_stride + i % Vectors * kLanes, acc[i]); });
}

template <class Operands> void run_register_tiles(const Tile& tile) {
  int64_t words = 0;
  for (int s = 0; s < tile.segment_count; ++s) words += tile.segments[s].words;
  const char* upcoming = tile.upcoming ? tile.upcoming : tile.weights;
  const int64_t each_word = tile.upcoming_bytes ? (tile.upcoming_bytes + words - 1) / words : tile.weight_stride;
  each_register_tile<Operands::kRows>(tile, [&](auto rows, auto vectors, int first, int tiles) {
    const int64_t fetch_step = tile.upcoming ? least<int64_t>(64, (each_word + tiles - 1) / tiles) : 0;
    microkernel<Operands, decltype(rows)::value, decltype(vectors)::value>(tile, first, upcoming, fetch_step);
    upcoming += words * fetch_step;
  });
}

}  // namespace sonnx::SONNX_TARGET
