// The register tile under every matrix product and convolution, for floats and for 8-bit integers.
#include "kernels/kernels.hpp"
#include "simd/vector.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

// A word of weights takes `kPasses` words of a row, and one pass over the sums for each.
struct Floats {
  using Word = float;
  using Vector = F32;
  static constexpr int kRows = kFloatRows, kPasses = 1;
  template <int> static SONNX_INLINE F32 weights(F32 w) { return w; }
  static SONNX_INLINE F32 step(F32 sum, F32 x, F32 w) { return fma(x, w, sum); }
};

struct Integers {
  using Word = int32_t;
  using Vector = I32;
#ifdef SONNX_PAIRS
  static constexpr int kRows = kIntegerRows, kPasses = 2;
  template <int Pass> static SONNX_INLINE I32 weights(I32 w) { return signed_pair<Pass>(w); }
  static SONNX_INLINE I32 step(I32 sum, I32 x, I32 w) { return dot2(sum, x, w); }
#else
  static constexpr int kRows = kIntegerRows, kPasses = 1;
  template <int> static SONNX_INLINE I32 weights(I32 w) { return w; }
  static SONNX_INLINE I32 step(I32 sum, I32 x, I32 w) { return dot4(sum, x, w); }
#endif
};

// Fetches `fetch_step` bytes further into `upcoming` for each word.
template <class Kind, int Rows, int Vectors>
__attribute__((noinline)) void multiply_registers(const Tile& tile, int first, const char* upcoming,
                                                  int64_t fetch_step) {
  using Vector = typename Kind::Vector;
  using Word = typename Kind::Word;
  Word* out = static_cast<Word*>(tile.sums) + first * tile.sum_stride;
  const int64_t sum_stride = tile.sum_stride;
  Vector sums[Rows * Vectors];
  unroll<Rows * Vectors>(SONNX_EACH(i) {
    sums[i] = tile.accumulate ? load<Vector>(out + i / Vectors * sum_stride + i % Vectors * kLanes) : Vector{};
  });
  const char* rows[Rows];
  unroll<Rows>(SONNX_EACH(r) { rows[r] = tile.rows[first + r]; });
  const char* weights = tile.weights;
  const int64_t stride = tile.weight_stride;
  for (const Piece* piece = tile.pieces; piece != tile.pieces + tile.piece_count; ++piece) {
    for (int64_t at = piece->offset, end = at + 4 * Kind::kPasses * piece->words; at != end; at += 4 * Kind::kPasses) {
      __builtin_prefetch(upcoming, 0, 2);
      unroll<Kind::kPasses>(SONNX_EACH(pass) {
        Vector w[Vectors];
        if constexpr (pass > 0) asm("" : "+r"(weights));  // load again, since no register is free to keep them
        unroll<Vectors>(SONNX_EACH(v) {
          w[v] = Kind::template weights<decltype(pass)::value>(load<Vector>(weights + v * sizeof(Vector)));
        });
        unroll<Rows>(SONNX_EACH(r) {
          const Vector x = splat(load<Word>(rows[r] + at + 4 * pass));
          unroll<Vectors>(SONNX_EACH(v) { sums[r * Vectors + v] = Kind::step(sums[r * Vectors + v], x, w[v]); });
        });
      });
      weights += stride;
      upcoming += fetch_step;
    }
  }
  unroll<Rows * Vectors>(SONNX_EACH(i) { store(out + i / Vectors * sum_stride + i % Vectors * kLanes, sums[i]); });
}

template <class Kind> void multiply(const Tile& tile) {
  int64_t words = 0;
  for (int p = 0; p < tile.piece_count; ++p) words += tile.pieces[p].words;
  // Rows are shared out evenly, because a last tile of one row would wait on its own latency.
  const int tiles = (tile.row_count + Kind::kRows - 1) / Kind::kRows;
  const char* upcoming = tile.upcoming ? tile.upcoming : tile.weights;
  const int64_t fetch_step = tile.upcoming ? least<int64_t>(64, (tile.weight_stride + tiles - 1) / tiles) : 0;
  for (int first = 0, left = tiles; left > 0; --left, upcoming += words * fetch_step) {
    const int count = (tile.row_count - first + left - 1) / left;
    with_constant<kVectors>((tile.columns + kLanes - 1) / kLanes, [&](auto vectors) {
      with_constant<Kind::kRows>(count, [&](auto rows) {
        multiply_registers<Kind, decltype(rows)::value, decltype(vectors)::value>(tile, first, upcoming, fetch_step);
      });
    });
    first += count;
  }
}

void pack_transposed(const float* from, int64_t depth, int columns, int64_t column_stride, float* to, int64_t stride) {
  for (int c = 0; c < columns; c += kLanes) {
    for (int64_t k = 0; k < depth; k += kLanes) {
      F32 square[kLanes];
      unroll<kLanes>(SONNX_EACH(i) {
        square[i] = c + i < columns ? load_some(from + (c + i) * column_stride + k, depth - k) : F32{};
      });
      transpose(square);
      unroll<kLanes>(SONNX_EACH(i) {
        if (k + i < depth) store(to + (k + i) * stride + c, square[i]);
      });
    }
  }
}

void pack_columns(const float* from, int64_t depth, int columns, int64_t depth_stride, int64_t column_stride, float* to,
                  int64_t stride) {
  if (column_stride != 1 && depth_stride == 1) return pack_transposed(from, depth, columns, column_stride, to, stride);
  for (int64_t k = 0; k < depth; ++k, from += depth_stride, to += stride) {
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

}  // namespace

void add_products(Kernels& kernels) {
  kernels.multiply_floats = multiply<Floats>;
  kernels.row_integers = Integers::kPasses == 1 ? Type::u8 : Type::u16;
  kernels.multiply_integers = multiply<Integers>;
  kernels.pack_columns = pack_columns;
}

}  // namespace sonnx::SONNX_TARGET
