// Reading weights in a `BlockFormat`.
#pragma once

#include "kernels/kernels.hpp"
#include "simd/convert.hpp"

namespace sonnx::SONNX_TARGET {

constexpr float kE2m1[16] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

// One block of a panel, or of the half of it that starts at `first_column`, with its scales in registers.
template <int Vectors = kVectors> struct Block {
  F32 scale[Vectors];
  const char *zero_points, *codes;

  SONNX_INLINE Block(const BlockFormat& format, const Tile& tile, const char* at)
      : column_(Vectors == kVectors ? 0 : tile.first_column),
        // A half must be whole blocks ahead, or it would fetch the other half.
        distance_(Vectors == kVectors ? fetch_distance : 6 * format.block_bytes) {
    if (format.scales == Type::e4m3) {
      const char* own = at + column_;
      prefetch<kLanes * Vectors>(own);
      unroll<Vectors>(
          SONNX_EACH(v) { scale[v] = load_e4m3(own + v * kLanes) * load(tile.global_scales + v * kLanes); });
      at += kPanel;
    } else if (format.scales == Type::f32) {
      at = read_scales<Type::f32>(at);
    } else if (format.scales == Type::bf16) {
      at = read_scales<Type::bf16>(at);
    } else if (format.scales == Type::f16) {
      at = read_scales<Type::f16>(at);
    } else {
      unroll<Vectors>(SONNX_EACH(v) { scale[v] = splat(1.0F); });
    }
    zero_points = at + column_;
    const bool are_words = format.codes == Type::u4 || format.codes == Type::e2m1 || format.codes == Type::i8;
    codes = at + (format.zero_points ? kPanel : 0) + column_ * (are_words ? 4 : size_of(format.codes));
  }

  SONNX_INLINE I32 zero_point(int v) const { return load_i8(zero_points + v * kLanes); }
  // What to prefetch while `at` is read. Were the sum visible, GCC would keep each line's offset in a register.
  SONNX_INLINE const char* ahead_of(const char* at) const {
    const char* ahead = at + distance_;
    asm("" : "+r"(ahead));
    return ahead;
  }
  template <int Bytes> SONNX_INLINE void prefetch(const char* at) const { fetch_ahead<Bytes>(ahead_of(at), 0); }

 private:
  template <Type T> SONNX_INLINE const char* read_scales(const char* at) {
    const char* own = at + column_ * size_of(T);
    prefetch<kLanes * Vectors * size_of(T)>(own);
    unroll<Vectors>(SONNX_EACH(v) { scale[v] = load_as<T>(own + v * kLanes * size_of(T)); });
    return at + kPanel * size_of(T);
  }

  int64_t column_, distance_;
};

// Calls `body(vectors)` with the width that a single row takes.
template <class Body> SONNX_INLINE void with_row_width(const Tile& tile, Body body) {
  if constexpr (kPanel == kHalvedPanel) {
    if (tile.columns <= kPanel / 2) return body(std::integral_constant<int, kVectors / 2>{});
  }
  body(std::integral_constant<int, kVectors>{});
}

SONNX_INLINE int64_t block_count(const Tile& tile) { return tile.segments[0].words / tile.format->block; }

SONNX_INLINE const float* row_of(const Tile& tile, int row) {
  return reinterpret_cast<const float*>(tile.rows[row] + tile.segments[0].offset);
}

// Calls `body(height, first)` for tiles of `Tallest` rows, and then of two and one.
template <int Tallest, class Body> SONNX_INLINE void in_row_tiles(int rows, Body body) {
  int first = 0;
  for (; first + Tallest <= rows; first += Tallest) body(std::integral_constant<int, Tallest>{}, first);
  for (; first + 2 <= rows; first += 2) body(std::integral_constant<int, 2>{}, first);
  if (first < rows) body(std::integral_constant<int, 1>{}, first);
}

}  // namespace sonnx::SONNX_TARGET
