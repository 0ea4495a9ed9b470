// Float activations times weights that stay quantized in memory: a GEMV, and dequantization for the float GEMM.
#include "gemm/microkernels/blocks.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

// Calls `use(k, v, values)` for vector v of each of the next eight rows of codes, and moves past them.
// u4 stands for all nibbles.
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
  const bool nibbles = codes == Type::e2m1 || codes == Type::i4;
  with_type<Type::u4, Type::i8, Type::e4m3, Type::f16, Type::bf16>(nibbles ? Type::u4 : codes, body);
}

// Calls `use(k, v, weights)` with every weight of the panel as the graph defines it.
template <Type Codes, Type Rounded, class Use> SONNX_INLINE void each_weight(const BlockPanel& panel, Use use) {
  const BlockFormat format = *panel.format;
  const Nibbles nibbles(values_of(format.codes));
  for (int64_t b = 0; b < panel.block_count; ++b) {
    Block block(format, panel.factors, panel.blocks + b * format.block_bytes);
    for (int64_t first = b * format.block; first < (b + 1) * format.block; first += 8) {
      eight_rows<Codes>(nibbles, block.codes, [&](int k, auto v, F32 value) __attribute__((always_inline)) {
        use(first + k, v, round_to(Rounded, (value - block.zero[v]) * block.scale[v]));
      });
    }
  }
}

template <class Use> SONNX_INLINE void each_weight(const BlockPanel& panel, Use use) {
  with_codes(
      panel.format->codes, SONNX_EACH(codes) {
        constexpr Type kCodes = decltype(codes)::value;
        if constexpr (size_of(kCodes) == 2) {
          each_weight<kCodes, Type::f32>(panel, use);
        } else {
          with_type<Type::f32, Type::f16, Type::bf16>(
              panel.format->rounded,
              SONNX_EACH(rounded) { each_weight<kCodes, decltype(rounded)::value>(panel, use); });
        }
      });
}

void dequantize_panel(const BlockPanel& panel, float* weights) {
  each_weight(panel, [weights](int64_t k, int v, F32 w)
                         __attribute__((always_inline)) { store(weights + k * kPanel + int64_t{v} * kLanes, w); });
}

// Where no weight is rounded, a block's scale is applied once, to its sum.
template <Type Codes, bool ZeroPoints> void multiply_then_scale(const BlockPanel& panel, const float* row, float* out) {
  const BlockFormat format = *panel.format;
  const Nibbles nibbles(values_of(format.codes));
  F32 total[kVectors] = {};
  for (int64_t b = 0; b < panel.block_count; ++b) {
    Block block(format, panel.factors, panel.blocks + b * format.block_bytes);
    F32 acc[kVectors] = {};
    for (const float* end = row + format.block; row != end; row += 8) {
      eight_rows<Codes>(nibbles, block.codes, [&](int k, auto v, F32 value) __attribute__((always_inline)) {
        acc[v] = fma(ZeroPoints ? value - block.zero[v] : value, splat(row[k]), acc[v]);
      });
    }
    unroll<kVectors>(SONNX_EACH(v) { total[v] = fma(acc[v], block.scale[v], total[v]); });
  }
  unroll<kVectors>(SONNX_EACH(v) { store(out + v * kLanes, total[v]); });
}

void scale_then_multiply(const BlockPanel& panel, const float* row, float* out) {
  F32 acc[kVectors] = {};
  each_weight(panel,
              [&](int64_t k, auto v, F32 w) __attribute__((always_inline)) { acc[v] = fma(w, splat(row[k]), acc[v]); });
  unroll<kVectors>(SONNX_EACH(v) { store(out + v * kLanes, acc[v]); });
}

void gemv(const BlockPanel& panel, const float* row, float* out) {
  if (panel.format->rounded != Type::f32) return scale_then_multiply(panel, row, out);
  with_codes(panel.format->codes, [&](auto codes) {
    constexpr Type kCodes = decltype(codes)::value;
    if (panel.format->zero_points) return multiply_then_scale<kCodes, true>(panel, row, out);
    multiply_then_scale<kCodes, false>(panel, row, out);
  });
}

}  // namespace

void add_weight_only_gemm(Kernels& kernels) {
  kernels.dequantize_panel = dequantize_panel;
  kernels.gemv = gemv;
}

}  // namespace sonnx::SONNX_TARGET
