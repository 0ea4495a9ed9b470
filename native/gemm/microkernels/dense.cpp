// The microkernel under every GEMM and convolution, for floats and for 8-bit integers.
#include "kernels/kernels.hpp"
#include "simd/vector.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

// A word of weights meets `kParts` 32-bit parts of a row, and is split into as many.
struct Floats {
  using Word = float;
  using Vector = F32;
  static constexpr int kRows = kFloatRows, kParts = 1;
  template <int> static SONNX_INLINE F32 part(F32 w) { return w; }
  static SONNX_INLINE F32 step(F32 sum, const F32* x, const F32* w) { return fma(*x, *w, sum); }
};

struct Integers {
  using Word = int32_t;
  using Vector = I32;
#ifdef SONNX_PAIRS
  // Multiplying in pairs takes half the multiplications: (x0 + w2)(x2 + w0) + (x1 + w3)(x3 + w1) is the
  // dot product, and an excess of x0 x2 + x1 x3 for the row and of w0 w2 + w1 w3 for the column.
  static constexpr int kRows = kIntegerRows, kParts = 2;
  template <int Part> static SONNX_INLINE I32 part(I32 w) { return Part == 0 ? odd_bytes(w) : even_bytes(w); }
  static SONNX_INLINE I32 step(I32 sum, const I32* x, const I32* w) {
    return dot2(sum, add_pairs(x[0], w[0]), add_pairs(x[1], w[1]));
  }
#else
  static constexpr int kRows = kIntegerRows, kParts = 1;
  template <int> static SONNX_INLINE I32 part(I32 w) { return w; }
  static SONNX_INLINE I32 step(I32 sum, const I32* x, const I32* w) { return dot4(sum, *x, *w); }
#endif
};

#ifdef SONNX_PAIRS
int32_t row_correction(const char* row, const KSegment* segments, int segment_count) {
  using Words = uint64_t __attribute__((vector_size(sizeof(I32))));
  constexpr int64_t kWords = kLanes / 2;
  I32 excess{};
  const auto take = [&](Words x) { excess = dot2(excess, as<I32>(x), as<I32>(x >> 32)); };
  for (const KSegment* segment = segments; segment != segments + segment_count; ++segment) {
    int64_t word = 0;
    for (; word + kWords <= segment->words; word += kWords) take(load<Words>(row + segment->offset + 8 * word));
    for (; word < segment->words; ++word) take(Words{load<uint64_t>(row + segment->offset + 8 * word)});
  }
  return static_cast<int32_t>(0U - sum_across(as<U32>(excess))[0]);
}
#endif

// Fetches `fetch_step` bytes further into `upcoming` for each word.
template <class Kind, int Rows, int Vectors>
__attribute__((noinline)) void microkernel(const Tile& tile, int first, const char* upcoming, int64_t fetch_step) {
  using Vector = typename Kind::Vector;
  using Word = typename Kind::Word;
  constexpr int kParts = Kind::kParts;
  Word* out = static_cast<Word*>(tile.acc) + first * tile.acc_stride;
  const int64_t acc_stride = tile.acc_stride;
  Vector acc[Rows * Vectors];
  unroll<Rows * Vectors>(SONNX_EACH(i) {
    if (tile.accumulate) {
      acc[i] = load<Vector>(out + i / Vectors * acc_stride + i % Vectors * kLanes);
    } else {
      acc[i] = kParts == 1 ? Vector{} : as<Vector>(splat(tile.starts[first + i / Vectors]));
    }
  });
  const char* rows[Rows];
  unroll<Rows>(SONNX_EACH(r) { rows[r] = tile.rows[first + r]; });
  const char* weights = tile.weights;
  const int64_t stride = tile.weight_stride;
  for (const KSegment* segment = tile.segments; segment != tile.segments + tile.segment_count; ++segment) {
    for (int64_t at = segment->offset, end = at + 4 * kParts * segment->words; at != end; at += 4 * kParts) {
      __builtin_prefetch(upcoming, 0, 2);
      Vector w[Vectors * kParts];
      unroll<Vectors * kParts>(SONNX_EACH(i) {
        w[i] = Kind::template part<decltype(i)::value % kParts>(load<Vector>(weights + i / kParts * sizeof(Vector)));
      });
      unroll<Rows>(SONNX_EACH(r) {
        Vector x[kParts];
        unroll<kParts>(SONNX_EACH(i) { x[i] = splat(load<Word>(rows[r] + at + 4 * i)); });
        unroll<Vectors>(SONNX_EACH(v) { acc[r * Vectors + v] = Kind::step(acc[r * Vectors + v], x, w + v * kParts); });
      });
      weights += stride;
      upcoming += fetch_step;
    }
  }
  unroll<Rows * Vectors>(SONNX_EACH(i) { store(out + i / Vectors * acc_stride + i % Vectors * kLanes, acc[i]); });
}

template <class Kind> void multiply(const Tile& tile) {
  int64_t words = 0;
  for (int p = 0; p < tile.segment_count; ++p) words += tile.segments[p].words;
  // Rows are shared out evenly, because a last tile of one row would wait on its own latency.
  const int tiles = (tile.row_count + Kind::kRows - 1) / Kind::kRows;
  const char* upcoming = tile.upcoming ? tile.upcoming : tile.weights;
  const int64_t fetch_step = tile.upcoming ? least<int64_t>(64, (tile.weight_stride + tiles - 1) / tiles) : 0;
  for (int first = 0, left = tiles; left > 0; --left, upcoming += words * fetch_step) {
    const int count = (tile.row_count - first + left - 1) / left;
    with_constant<kVectors>((tile.columns + kLanes - 1) / kLanes, [&](auto vectors) {
      with_constant<Kind::kRows>(count, [&](auto rows) {
        microkernel<Kind, decltype(rows)::value, decltype(vectors)::value>(tile, first, upcoming, fetch_step);
      });
    });
    first += count;
  }
}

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

}  // namespace

void add_dense_gemm(Kernels& kernels) {
  kernels.gemm_f32 = multiply<Floats>;
#ifdef SONNX_PAIRS
  kernels.row_correction = row_correction;
#endif
  kernels.gemm_u8s8 = multiply<Integers>;
  kernels.pack_columns = pack_columns;
}

}  // namespace sonnx::SONNX_TARGET
