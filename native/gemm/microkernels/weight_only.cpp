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
template <Type Codes, class Use> SONNX_INLINE void eight_rows(const Nibbles& nibbles, const char*& codes, Use use) {
  constexpr int kBytes = Codes == Type::u4 ? 4 * kPanel : 8 * kPanel * size_of(Codes);
  fetch_ahead<kBytes>(codes);
  if constexpr (Codes == Type::u4) {
    unroll<kVectors>(SONNX_EACH(v) {
      F32 values[8];
      nibbles.decode(load<U32>(codes + v * sizeof(U32)), values);
      unroll<8>(SONNX_EACH(k) { use(k, v, values[k]); });
    });
  } else {
    unroll<8>(SONNX_EACH(k) {
      unroll<kVectors>(SONNX_EACH(v) {
        const char* at = codes + (k * kPanel + v * kLanes) * size_of(Codes);
        use(k, v, Codes == Type::e4m3 ? load_e4m3(at) * 256 : load_as<Codes>(at));
      });
    });
  }
  codes += kBytes;
}

template <class Body> SONNX_INLINE void with_codes(Type codes, Body body) {
  with_type<Type::u4, Type::i8, Type::e4m3, Type::f16, Type::bf16>(codes == Type::e2m1 ? Type::u4 : codes, body);
}

// Calls `use(k, v, weights)` with every weight of the panel as the graph defines it.
template <Type Codes, Type Rounded, class Use> SONNX_INLINE void each_weight(const Tile& tile, Use use) {
  const BlockFormat format = *tile.format;
  const NibbleValues table(format);
  const Nibbles nibbles(table.values);
  for (int64_t b = 0, count = block_count(tile); b < count; ++b) {
    Block block(format, tile.global_scales, tile.weights + b * format.block_bytes);
    F32 zero[kVectors];
    unroll<kVectors>(SONNX_EACH(v) { zero[v] = format.zero_points ? to_float(block.zero_point(v)) : F32{}; });
    for (int64_t first = b * format.block; first < (b + 1) * format.block; first += 8) {
      eight_rows<Codes>(nibbles, block.codes, [&](int k, auto v, F32 value) __attribute__((always_inline)) {
        use(first + k, v, round_to(Rounded, (value - zero[v]) * block.scale[v]));
      });
    }
  }
}

template <class Use> SONNX_INLINE void each_weight(const Tile& tile, Use use) {
  with_codes(
      tile.format->codes, SONNX_EACH(codes) {
        constexpr Type kCodes = decltype(codes)::value;
        if constexpr (size_of(kCodes) == 2) {
          each_weight<kCodes, Type::f32>(tile, use);
        } else {
          with_type<Type::f32, Type::f16, Type::bf16>(
              tile.format->rounded, SONNX_EACH(rounded) { each_weight<kCodes, decltype(rounded)::value>(tile, use); });
        }
      });
}

void dequantize_panel(const Tile& tile, float* weights) {
  each_weight(tile, [weights](int64_t k, int v, F32 w)
                        __attribute__((always_inline)) { store(weights + k * kPanel + int64_t{v} * kLanes, w); });
}

// Where no weight is rounded, a block's scale is applied once, to its sum.
template <Type Codes, bool ZeroPoints> void multiply_then_scale(const Tile& tile, const float* row, float* out) {
  const BlockFormat format = *tile.format;
  const NibbleValues table(format);
  const Nibbles nibbles(table.values);
  F32 total[kVectors] = {};
  for (int64_t b = 0, count = block_count(tile); b < count; ++b) {
    Block block(format, tile.global_scales, tile.weights + b * format.block_bytes);
    F32 zero[kVectors];
    unroll<kVectors>(SONNX_EACH(v) { zero[v] = ZeroPoints ? to_float(block.zero_point(v)) : F32{}; });
    F32 acc[kVectors] = {};
    for (const float* end = row + format.block; row != end; row += 8) {
      eight_rows<Codes>(nibbles, block.codes, [&](int k, auto v, F32 value) __attribute__((always_inline)) {
        acc[v] = fma(value - zero[v], splat(row[k]), acc[v]);
      });
    }
    unroll<kVectors>(SONNX_EACH(v) { total[v] = fma(acc[v], block.scale[v], total[v]); });
  }
  unroll<kVectors>(SONNX_EACH(v) { store(out + v * kLanes, total[v]); });
}

void scale_then_multiply(const Tile& tile, const float* row, float* out) {
  F32 acc[kVectors] = {};
  each_weight(tile,
              [&](int64_t k, auto v, F32 w) __attribute__((always_inline)) { acc[v] = fma(w, splat(row[k]), acc[v]); });
  unroll<kVectors>(SONNX_EACH(v) { store(out + v * kLanes, acc[v]); });
}

void multiply_row(const Tile& tile, const float* row, float* out) {
  if (tile.format->rounded != Type::f32) return scale_then_multiply(tile, row, out);
  with_codes(tile.format->codes, [&](auto codes) {
    constexpr Type kCodes = decltype(codes)::value;
    if (tile.format->zero_points) return multiply_then_scale<kCodes, true>(tile, row, out);
    multiply_then_scale<kCodes, false>(tile, row, out);
  });
}

void gemv(const Tile& tile) {
  for (int r = 0; r < tile.row_count; ++r) {
    const auto* row = reinterpret_cast<const float*>(tile.rows[r] + tile.segments[0].offset);
    multiply_row(tile, row, static_cast<float*>(tile.acc) + r * tile.acc_stride);
  }
}

}  // namespace

void add_weight_only(Kernels& kernels) {
  kernels.dequantize_panel = dequantize_panel;
  kernels.gemv = {1, kPanel, 1, Type::f32, gemv};
}

}  // namespace sonnx::SONNX_TARGET
