// Float activations times weights that stay quantized in memory: a GEMV, and dequantization for the float GEMM.
#include "gemm/microkernels/blocks.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

// The value of each 4-bit code, less the zero point that all share.
struct NibbleValues {
  float values[16];

  explicit NibbleValues(const BlockFormat& format) {
    for (int i = 0; i < 16; ++i)
      values[i] = format.codes == Type::e2m1 ? kE2m1[i] : static_cast<float>(i - format.zero);
    if (format.codebook) std::memcpy(values, format.codebook, sizeof values);
  }
};

// Calls `use(k, v, values)` for vector v of each of the next eight rows of codes, and moves past them.
// u4 stands for e2m1 too.
template <Type Codes, int Vectors, class Use>
SONNX_INLINE void eight_rows(const Nibbles& nibbles, Block<Vectors>& block, Use use) {
  // A line has an entry for each column.
  constexpr int kEntry = Codes == Type::u4 || Codes == Type::i8 ? 4 : size_of(Codes), kLine = kPanel * kEntry;
  constexpr int kBytes = Codes == Type::u4 ? kLine : 8 * kPanel * size_of(Codes);
  const char* codes = block.codes;
  block.codes += kBytes;
  if constexpr (Vectors == kVectors) {
    block.template prefetch<kBytes>(codes);
  } else {
    unroll<kBytes / kLine>(SONNX_EACH(i) { block.template prefetch<kLine / 2>(codes + i * kLine); });
  }
  if constexpr (Codes == Type::u4) {
    unroll<Vectors>(SONNX_EACH(v) {
      F32 values[8];
      nibbles.decode(load<U32>(codes + v * sizeof(U32)), values);
      unroll<8>(SONNX_EACH(k) { use(k, v, values[k]); });
    });
  } else if constexpr (Codes == Type::i8) {
    unroll<8>(SONNX_EACH(k) {
      unroll<Vectors>(SONNX_EACH(v) {
        const U32 word = load<U32>(codes + (k / 4 * kVectors + v) * sizeof(U32));
        use(k, v, to_float(as<I32>(word << (24 - k % 4 * 8)) >> 24));
      });
    });
  } else {
    unroll<8>(SONNX_EACH(k) {
      unroll<Vectors>(SONNX_EACH(v) {
        const char* at = codes + (k * kPanel + v * kLanes) * size_of(Codes);
        use(k, v, Codes == Type::e4m3 ? load_e4m3(at) * 256 : load_as<Codes>(at));
      });
    });
  }
}

template <class Body> SONNX_INLINE void with_codes(Type codes, Body body) {
  with_type<Type::u4, Type::i8, Type::e4m3, Type::f16, Type::bf16>(codes == Type::e2m1 ? Type::u4 : codes, body);
}

// Calls `use(k, v, weights)` with every weight of the panel as the graph defines it.
template <int Vectors, Type Codes, Type Rounded, class Use> SONNX_INLINE void each_weight(const Tile& tile, Use use) {
  const BlockFormat format = *tile.format;
  const NibbleValues table(format);
  const Nibbles nibbles(table.values);
  for (int64_t b = 0, count = block_count(tile); b < count; ++b) {
    Block<Vectors> block(format, tile, tile.weights + b * format.block_bytes);
    F32 zero[Vectors];
    unroll<Vectors>(SONNX_EACH(v) { zero[v] = format.zero_points ? to_float(block.zero_point(v)) : F32{}; });
    for (int64_t first = b * format.block; first < (b + 1) * format.block; first += 8) {
      eight_rows<Codes>(nibbles, block, [&](int k, auto v, F32 value) __attribute__((always_inline)) {
        use(first + k, v, round_to(Rounded, (value - zero[v]) * block.scale[v]));
      });
    }
  }
}

template <int Vectors, class Use> SONNX_INLINE void each_weight(const Tile& tile, Use use) {
  with_codes(
      tile.format->codes, SONNX_EACH(codes) {
        constexpr Type kCodes = decltype(codes)::value;
        if constexpr (size_of(kCodes) == 2) {
          each_weight<Vectors, kCodes, Type::f32>(tile, use);
        } else {
          with_type<Type::f32, Type::f16, Type::bf16>(
              tile.format->rounded,
              SONNX_EACH(rounded) { each_weight<Vectors, kCodes, decltype(rounded)::value>(tile, use); });
        }
      });
}

void dequantize_panel(const Tile& tile, float* weights) {
  each_weight<kVectors>(tile, [weights](int64_t k, int v, F32 w) __attribute__((always_inline)) {
    store(weights + k * kPanel + int64_t{v} * kLanes, w);
  });
}

// Where no weight is rounded, a block's scale is applied once, to its sum. The rows share the decoding.
template <Type Codes, bool ZeroPoints, int Rows, int Vectors = kVectors>
__attribute__((noinline)) void multiply_then_scale(const Tile& tile, int first_row) {
  const BlockFormat format = *tile.format;
  const NibbleValues table(format);
  const Nibbles nibbles(table.values);
  const float* rows[Rows];
  unroll<Rows>(SONNX_EACH(r) { rows[r] = row_of(tile, first_row + r); });
  float* total = static_cast<float*>(tile.acc) + first_row * kPanel;
  unroll<Rows * Vectors>(SONNX_EACH(i) { store(total + i * kLanes, F32{}); });
  for (int64_t b = 0, count = block_count(tile); b < count; ++b) {
    Block<Vectors> block(format, tile, tile.weights + b * format.block_bytes);
    F32 zero[Vectors];
    unroll<Vectors>(SONNX_EACH(v) { zero[v] = ZeroPoints ? to_float(block.zero_point(v)) : F32{}; });
    F32 acc[Rows * Vectors] = {};
    for (int64_t first = b * format.block; first != (b + 1) * format.block; first += 8) {
      eight_rows<Codes>(nibbles, block, [&](int k, auto v, F32 value) __attribute__((always_inline)) {
        const F32 weight = value - zero[v];
        unroll<Rows>(
            SONNX_EACH(r) { acc[r * Vectors + v] = fma(weight, splat(rows[r][first + k]), acc[r * Vectors + v]); });
      });
    }
    unroll<Rows * Vectors>(
        SONNX_EACH(i) { store(total + i * kLanes, fma(acc[i], block.scale[i % Vectors], load(total + i * kLanes))); });
  }
}

// One chain along K, so the bits are those of `dequantize_panel` and the float GEMM.
template <int Vectors> void scale_then_multiply(const Tile& tile, const float* row, float* out) {
  F32 acc[Vectors] = {};
  each_weight<Vectors>(
      tile, [&](int64_t k, auto v, F32 w) __attribute__((always_inline)) { acc[v] = fma(w, splat(row[k]), acc[v]); });
  unroll<Vectors>(SONNX_EACH(v) { store(out + v * kLanes, acc[v]); });
}

template <Type Codes, bool ZeroPoints> void multiply_rows(const Tile& tile) {
  if (tile.row_count == 1) {
    return with_row_width(
        tile, [&](auto vectors) { multiply_then_scale<Codes, ZeroPoints, 1, decltype(vectors)::value>(tile, 0); });
  }
  in_row_tiles<4>(tile.row_count, [&](auto height, int first) {
    multiply_then_scale<Codes, ZeroPoints, decltype(height)::value>(tile, first);
  });
}

void gemv(const Tile& tile) {
  if (tile.format->rounded != Type::f32) {
    return with_row_width(tile, [&](auto vectors) {
      for (int r = 0; r < tile.row_count; ++r)
        scale_then_multiply<decltype(vectors)::value>(tile, row_of(tile, r),
                                                      static_cast<float*>(tile.acc) + r * kPanel);
    });
  }
  with_codes(tile.format->codes, [&](auto codes) {
    constexpr Type kCodes = decltype(codes)::value;
    if constexpr (kCodes == Type::u4 || kCodes == Type::i8) {
      if (tile.format->zero_points) return multiply_rows<kCodes, true>(tile);
    }
    multiply_rows<kCodes, false>(tile);
  });
}

}  // namespace

void add_weight_only(Kernels& kernels) {
  kernels.dequantize_panel = dequantize_panel;
  kernels.gemv = {1, kPanel, 1, Type::f32, gemv};
}

}  // namespace sonnx::SONNX_TARGET
