// Depthwise convolution of bytes, by dot products over four taps. A panel of channels is one vector of bytes, and two
// rounds of zipping turn those of four taps into four vectors of words.
#include "kernels/kernels.hpp"
#include "simd/vector.hpp"

namespace sonnx::SONNX_TARGET {

// Apple's compilers define the feature for every target, the scalar one too.
#if (defined(__AVX512VNNI__) && SONNX_LANES == 16) || (defined(__ARM_FEATURE_DOTPROD) && defined(SONNX_BASE))

namespace {

// Zips stay inside groups of 16 bytes, where they are quick. So channel 16 g + 4 v + i is in lane 4 g + i of vector v.
template <class Element, int Half, int... I> SONNX_INLINE I32 zipped(I32 a, I32 b, std::integer_sequence<int, I...>) {
  typedef Element Vector __attribute__((vector_size(sizeof(I32))));  // NOLINT(modernize-use-using): GCC needs this form
  constexpr int kGroup = 16 / sizeof(Element), kCount = sizeof...(I);
  return as<I32>(__builtin_shufflevector(
      as<Vector>(a), as<Vector>(b), (I / kGroup * kGroup + Half * kGroup / 2 + I % kGroup / 2 + I % 2 * kCount)...));
}
template <class Element, int Half> SONNX_INLINE I32 zipped(I32 a, I32 b) {
  return zipped<Element, Half>(a, b, std::make_integer_sequence<int, sizeof(I32) / sizeof(Element)>{});
}

// The even or the odd groups of a, and then those of b.
template <int Odd, int... I> SONNX_INLINE I32 groups_of(I32 a, I32 b, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(a, b, (I / 4 * 8 + Odd * 4 + I % 4)...);
}

// Exchanges g and v above, which puts the channels in order.
SONNX_INLINE void put_in_order(I32* acc) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>{};
  if constexpr (kLanes == 16) {
    unroll<2>(SONNX_EACH() {
      const I32 a = acc[0], b = acc[1], c = acc[2], d = acc[3];
      acc[0] = groups_of<0>(a, b, kAll);
      acc[1] = groups_of<0>(c, d, kAll);
      acc[2] = groups_of<1>(a, b, kAll);
      acc[3] = groups_of<1>(c, d, kAll);
    });
  }
}

constexpr int kRows = 4;

template <int Rows> __attribute__((noinline)) void depthwise_tile(const Tile& tile, int first) {
  static_assert(kVectors == 4);
  const char* rows[Rows];
  unroll<Rows>(SONNX_EACH(r) { rows[r] = tile.rows[first + r] + tile.first_channel; });
  I32 acc[Rows * 4] = {};
  const char* weights = tile.weights;
  const auto add_taps = [&](const int64_t (&at)[4]) __attribute__((always_inline)) {
    I32 w[4];
    unroll<4>(SONNX_EACH(v) { w[v] = load<I32>(weights + v * sizeof(I32)); });
    unroll<Rows>(SONNX_EACH(r) {
      I32 x[4];
      unroll<4>(SONNX_EACH(k) { x[k] = load<I32>(rows[r] + at[k]); });
      unroll<2>(SONNX_EACH(half) {
        constexpr int kHalf = decltype(half)::value, kV = 2 * kHalf;
        const I32 early = zipped<uint8_t, kHalf>(x[0], x[1]), late = zipped<uint8_t, kHalf>(x[2], x[3]);
        acc[4 * r + kV] = dot4(acc[4 * r + kV], zipped<uint16_t, 0>(early, late), w[kV]);
        acc[4 * r + kV + 1] = dot4(acc[4 * r + kV + 1], zipped<uint16_t, 1>(early, late), w[kV + 1]);
      });
    });
    weights += 4 * sizeof(I32);
  };
  // Taps beyond the last have weights of zero. Square windows of an odd size leave one tap over.
  const KSegment *tap = tile.segments, *last = tap + tile.segment_count - 1;
  for (; last - tap >= 3; tap += 4) add_taps({tap[0].offset, tap[1].offset, tap[2].offset, tap[3].offset});
  if (tap == last) {
    add_taps({tap->offset, tap->offset, tap->offset, tap->offset});
  } else if (tap < last) {
    add_taps({tap[0].offset, tap[1].offset, last->offset, last->offset});
  }
  unroll<Rows>(SONNX_EACH(r) { put_in_order(acc + 4 * r); });
  int32_t* out = static_cast<int32_t*>(tile.acc) + first * kPanel;
  unroll<Rows * 4>(SONNX_EACH(i) { store(out + i * kLanes, acc[i]); });
}

void run(const Tile& tile) {
  for (int first = 0; first < tile.row_count; first += kRows) {
    with_constant<kRows>(tile.row_count - first,
                         [&](auto rows) { depthwise_tile<decltype(rows)::value>(tile, first); });
  }
}

void pack_b(const UnpackedB& b, char* to, int64_t, ColumnSums sums) {
  for (int64_t c = 0; c < b.columns; ++c) {
    const int64_t lane = c % 16 / 4 * kLanes + c / 16 * 4 + c % 4;
    for (int64_t k = 0; k < b.k_size; ++k) {
      const auto weight = load<int16_t>(b.data + 2 * (k * b.k_stride + c * b.column_stride));
      to[4 * (k / 4 * kPanel + lane) + k % 4] = static_cast<char>(weight);
      sums.total[c] += weight;
      sums.excess[c] -= kDotOffset * weight;
    }
  }
}

}  // namespace

void add_depthwise_u8s8(Kernels& kernels) { kernels.depthwise_u8s8 = {kRows, kPanel, 4, Type::u8, run, pack_b}; }

#else

void add_depthwise_u8s8(Kernels& kernels) { kernels.depthwise_u8s8 = kernels.depthwise_u8; }

#endif

}  // namespace sonnx::SONNX_TARGET
