// uint8 times int8, summed in int32 that wraps. A word is four elements of K.
#include "gemm/microkernels/register_tile.hpp"
#include "kernels/kernels.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

SONNX_INLINE I32 words_of(I32 a, I32 b, I32 c, I32 d) {
  return as<I32>(as<U32>(a & 0xFF) | as<U32>(b & 0xFF) << 8 | as<U32>(c & 0xFF) << 16 | as<U32>(d) << 24);
}

#ifndef SONNX_PAIRS

struct Integers {
  using Scalar = int32_t;
  using Vector = I32;
  using Element = uint8_t;
  static constexpr int kRows = kIntegerRows, kParts = 1;
  static SONNX_INLINE I32 start(const Tile&, int) { return I32{}; }
  template <int> static SONNX_INLINE I32 part(I32 b) { return b; }
  static SONNX_INLINE I32 step(I32 acc, const I32* a, const I32* b) { return dot4(acc, *a, *b); }

  // Words of B in the kernel's order, from their four elements, and the excess of each.
  static SONNX_INLINE I32 arranged(const I32 (&b)[4]) { return words_of(b[0], b[1], b[2], b[3]); }
  static SONNX_INLINE I32 excess(const I32 (&b)[4]) { return -kDotOffset * (b[0] + b[1] + b[2] + b[3]); }
  static void describe(GemmKernel&) {}
};

#else

// Without a dot product of bytes, A is widened to 16 bits and multiplied in pairs, at half the multiplications:
//   (a0 + b2)(a2 + b0) + (a1 + b3)(a3 + b1)  =  a . b  +  (a0 a2 + a1 a3)  +  (b0 b2 + b1 b3)
// Accumulators start from minus the row's term. The column's term is the excess.
struct Integers {
  using Scalar = int32_t;
  using Vector = I32;
  using Element = uint16_t;
  using I16 = int16_t __attribute__((vector_size(sizeof(I32))));
  using U16 = uint16_t __attribute__((vector_size(sizeof(I32))));
  static constexpr int kRows = kIntegerRows, kParts = 2;

  static SONNX_INLINE I32 start(const Tile& tile, int row) { return splat(load<int32_t>(tile.prepared + 4 * row)); }
  // A word is stored as b0 b2 b1 b3, so its odd bytes are (b2, b3) and its even ones (b0, b1).
  template <int Part> static SONNX_INLINE I32 part(I32 b) { return as<I32>(as<I16>(as<U16>(b) << (8 * Part)) >> 8); }
  static SONNX_INLINE I32 step(I32 acc, const I32* a, const I32* b) {
    return dot2(acc, as<I32>(as<I16>(a[0]) + as<I16>(b[0])), as<I32>(as<I16>(a[1]) + as<I16>(b[1])));
  }

  static SONNX_INLINE I32 arranged(const I32 (&b)[4]) { return words_of(b[0], b[2], b[1], b[3]); }
  static SONNX_INLINE I32 excess(const I32 (&b)[4]) { return b[0] * b[2] + b[1] * b[3]; }

  static uint32_t row_term(const Tile& tile, const char* row) {
    using Words = uint64_t __attribute__((vector_size(sizeof(I32))));
    constexpr int64_t kWords = kLanes / 2;
    I32 term{};
    const auto take = [&](Words a) { term = dot2(term, as<I32>(a), as<I32>(a >> 32)); };
    for (const KSegment* segment = tile.segments; segment != tile.segments + tile.segment_count; ++segment) {
      const char* words = row + segment->offset;
      int64_t i = 0;
      for (; i + kWords <= segment->words; i += kWords) take(load<Words>(words + 8 * i));
      for (; i < segment->words; ++i) take(Words{load<uint64_t>(words + 8 * i)});
    }
    return sum_across(as<U32>(term))[0];
  }

  static void describe(GemmKernel& kernel) {
    kernel.a_type = Type::u16;
    kernel.convert_a = [](const uint8_t* __restrict from, int64_t count, char* __restrict to) {
      for (int64_t i = 0; i < count; ++i) reinterpret_cast<uint16_t*>(to)[i] = from[i];
    };
    kernel.prepared_bytes = [](const Tile&) -> int64_t { return 4; };
    kernel.prepare_a = [](const Tile& tile, char* to) {
      for (int r = 0; r < tile.row_count; ++r) store(to + 4 * r, 0U - row_term(tile, tile.rows[r]));
    };
  }
};

#endif

// Rows k to k + 3 of B, for a vector of columns from c on. There are zeros beyond its edges.
SONNX_INLINE void read_b(const UnpackedB& b, int64_t k, int c, I32 (&rows)[4]) {
  const char* corner = b.data + k * b.k_stride + c * b.column_stride;
  const int columns = least(kLanes, b.columns - c);
  if (k + 4 <= b.k_size && columns == kLanes && b.column_stride == 1) {
    unroll<4>(SONNX_EACH(i) { rows[i] = load_i8(corner + i * b.k_stride); });
    return;
  }
  char words[sizeof(U32)] = {};
  for (int j = 0; j < columns; ++j) {
    if (k + 4 <= b.k_size && b.k_stride == 1) {
      std::memcpy(words + 4 * j, corner + j * b.column_stride, 4);
    } else {
      for (int i = 0; i < least<int64_t>(4, b.k_size - k); ++i)
        words[4 * j + i] = corner[i * b.k_stride + j * b.column_stride];
    }
  }
  unroll<4>(SONNX_EACH(i) { rows[i] = as<I32>(load<U32>(words) << (24 - 8 * i)) >> 24; });
}

void pack_b(const UnpackedB& given, char* to, int64_t width, ColumnSums sums) {
  const UnpackedB b = given;
  for (int c = 0; c < b.columns; c += kLanes) {
    U32 total{}, excess{};
    for (int64_t k = 0; k < b.k_size; k += 4) {
      I32 rows[4];
      read_b(b, k, c, rows);
      store(to + k * width + 4 * c, Integers::arranged(rows));
      total += as<U32>(rows[0] + rows[1] + rows[2] + rows[3]);
      excess += as<U32>(Integers::excess(rows));
    }
    for (int j = 0; j < least(kLanes, b.columns - c); ++j) {
      sums.total[c + j] += total[j];
      sums.excess[c + j] += excess[j];
    }
  }
}

uint32_t sum_a(const char* from, int64_t count) {
  uint32_t total = 0;
  for (int64_t i = 0; i < count; ++i) total += reinterpret_cast<const Integers::Element*>(from)[i];
  return total;
}

}  // namespace

void add_gemm_u8s8(Kernels& kernels) {
  kernels.gemm_u8s8 = {kIntegerRows, kPanel, 4, Type::u8, run_register_tiles<Integers>, pack_b, nullptr, sum_a};
  Integers::describe(kernels.gemm_u8s8);
}

}  // namespace sonnx::SONNX_TARGET
