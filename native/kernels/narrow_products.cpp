// Products with weights that stay narrow in memory and are decoded in registers.
#include "kernels/kernels.hpp"
#include "simd/convert.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

constexpr float kE2m1[16] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
constexpr float kInt4[16] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
constexpr float kUint4[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
// Hardware prefetch alone leaves a single stream well short of the memory's bandwidth.
constexpr int kFetchAhead = 4096;

const float* values_of(Type codes) {
  if (codes == Type::e2m1) return kE2m1;
  return codes == Type::i4 ? kInt4 : kUint4;
}

template <int Bytes> SONNX_INLINE void fetch_ahead(const char* at) {
  unroll<(Bytes + 63) / 64>(SONNX_EACH(line) { __builtin_prefetch(at + kFetchAhead + 64 * line); });
}

// The scales and zero points at the head of a block.
struct Block {
  F32 scale[kVectors], zero[kVectors];
  const char* codes;

  SONNX_INLINE Block(const Encoding& encoding, const float* factors, const char* at) {
    if (encoding.scales == Type::e4m3) {
      fetch_ahead<kPanel>(at);
      unroll<kVectors>(SONNX_EACH(v) { scale[v] = load_e4m3(at + v * kLanes) * load(factors + v * kLanes); });
      at += kPanel;
    } else if (encoding.scales == Type::f32) {
      fetch_ahead<4 * kPanel>(at);
      unroll<kVectors>(SONNX_EACH(v) { scale[v] = load(at + v * sizeof(F32)); });
      at += kVectors * sizeof(F32);
    } else {
      unroll<kVectors>(SONNX_EACH(v) { scale[v] = splat(1.0F); });
    }
    unroll<kVectors>(SONNX_EACH(v) { zero[v] = encoding.zero_points ? to_float(load_i8(at + v * kLanes)) : F32{}; });
    codes = at + (encoding.zero_points ? kPanel : 0);
  }
};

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
template <Type Codes, Type Rounded, class Use> SONNX_INLINE void each_weight(const NarrowPanel& panel, Use use) {
  const Encoding encoding = *panel.encoding;
  const Nibbles nibbles(values_of(encoding.codes));
  for (int64_t b = 0; b < panel.block_count; ++b) {
    Block block(encoding, panel.factors, panel.blocks + b * encoding.block_bytes);
    for (int64_t first = b * encoding.block; first < (b + 1) * encoding.block; first += 8) {
      eight_rows<Codes>(nibbles, block.codes, [&](int k, auto v, F32 value) __attribute__((always_inline)) {
        use(first + k, v, round_to(Rounded, (value - block.zero[v]) * block.scale[v]));
      });
    }
  }
}

template <class Use> SONNX_INLINE void each_weight(const NarrowPanel& panel, Use use) {
  with_codes(
      panel.encoding->codes, SONNX_EACH(codes) {
        constexpr Type kCodes = decltype(codes)::value;
        if constexpr (size_of(kCodes) == 2) {
          each_weight<kCodes, Type::f32>(panel, use);
        } else {
          with_type<Type::f32, Type::f16, Type::bf16>(
              panel.encoding->rounded,
              SONNX_EACH(rounded) { each_weight<kCodes, decltype(rounded)::value>(panel, use); });
        }
      });
}

void decode(const NarrowPanel& panel, float* weights) {
  each_weight(panel, [weights](int64_t k, int v, F32 w)
                         __attribute__((always_inline)) { store(weights + k * kPanel + int64_t{v} * kLanes, w); });
}

// Where no weight is rounded, a block's scale is applied once, to its sum.
template <Type Codes, bool ZeroPoints> void multiply_then_scale(const NarrowPanel& panel, const float* row,
                                                                float* out) {
  const Encoding encoding = *panel.encoding;
  const Nibbles nibbles(values_of(encoding.codes));
  F32 total[kVectors] = {};
  for (int64_t b = 0; b < panel.block_count; ++b) {
    Block block(encoding, panel.factors, panel.blocks + b * encoding.block_bytes);
    F32 sums[kVectors] = {};
    for (const float* end = row + encoding.block; row != end; row += 8) {
      eight_rows<Codes>(nibbles, block.codes, [&](int k, auto v, F32 value) __attribute__((always_inline)) {
        sums[v] = fma(ZeroPoints ? value - block.zero[v] : value, splat(row[k]), sums[v]);
      });
    }
    unroll<kVectors>(SONNX_EACH(v) { total[v] = fma(sums[v], block.scale[v], total[v]); });
  }
  unroll<kVectors>(SONNX_EACH(v) { store(out + v * kLanes, total[v]); });
}

void scale_then_multiply(const NarrowPanel& panel, const float* row, float* out) {
  F32 sums[kVectors] = {};
  each_weight(panel, [&](int64_t k, auto v, F32 w)
                         __attribute__((always_inline)) { sums[v] = fma(w, splat(row[k]), sums[v]); });
  unroll<kVectors>(SONNX_EACH(v) { store(out + v * kLanes, sums[v]); });
}

void multiply_narrow(const NarrowPanel& panel, const float* row, float* out) {
  if (panel.encoding->rounded != Type::f32) return scale_then_multiply(panel, row, out);
  with_codes(panel.encoding->codes, [&](auto codes) {
    constexpr Type kCodes = decltype(codes)::value;
    if (panel.encoding->zero_points) return multiply_then_scale<kCodes, true>(panel, row, out);
    multiply_then_scale<kCodes, false>(panel, row, out);
  });
}

void round_row(const float* row, int64_t blocks, int block, const RoundedRows& out) {
  for (int64_t b = 0; b < blocks; ++b, row += block) {
    I32 peak{};  // as integers, among which NaN is the largest
    for (int i = 0; i < block; i += kLanes) {
      const I32 size = as<I32>(abs(load(row + i)));
      peak = size > peak ? size : peak;
    }
    const F32 scale = as<F32>(across(peak, [](I32 x, I32 y) { return x > y ? x : y; })) * (1.0F / 127);
    const F32 inverse = scale > 1e-37F ? 1 / scale : F32{};
    I32 total{};
    for (int i = 0; i < block; i += kLanes) {
      const I32 codes = saturated(load(row + i) * inverse, -127, 127);
      store_8(out.codes + b * block + i, codes);
      total += codes;
    }
    out.scales[b] = scale[0];
    out.totals[b] = sum_across(total)[0];
  }
}

// Nibbles as unsigned bytes: value = (byte - offset) * unit.
struct ByteCodes {
  I32 table;
  int32_t offset;
  float unit;

  explicit ByteCodes(Type codes) : offset(codes == Type::e2m1 ? 12 : 8), unit(codes == Type::e2m1 ? 0.5F : 1) {
    uint8_t bytes[16], repeated[sizeof table];
    for (int i = 0; i < 16; i += kLanes) store_8(bytes + i, to_int(load(values_of(codes) + i) / unit) + offset);
    for (size_t i = 0; i < sizeof table; i += 16) std::memcpy(repeated + i, bytes, 16);
    table = load<I32>(repeated);
  }
};

template <int Rows, bool ZeroPoints>
__attribute__((noinline)) void multiply_rounded_rows(const NarrowPanel& panel, const ByteCodes& bytes, RoundedRows x,
                                                     float* out) {
  const Encoding encoding = *panel.encoding;
  const int64_t blocks = panel.block_count, depth = blocks * encoding.block;
  const int64_t head = encoding.block_bytes - encoding.block * kPanel / 2;
  const I32 table = bytes.table;
  std::memset(out, 0, sizeof(float) * Rows * kPanel);
  for (int64_t b = 0; b < blocks; ++b) {
    const char* start = panel.blocks + b * encoding.block_bytes;
    I32 sums[Rows * kVectors];
    unroll<Rows * kVectors>(SONNX_EACH(i) {
      const int32_t total = x.totals[i / kVectors * blocks + b];
      sums[i] = splat(-bytes.offset * total);
      if constexpr (ZeroPoints) sums[i] -= load_i8(start + head - kPanel + i % kVectors * kLanes) * total;
    });
    for (const char* codes = start + head; codes != start + encoding.block_bytes; codes += kVectors * sizeof(U32)) {
      fetch_ahead<4 * kPanel>(codes);
      unroll<2>(SONNX_EACH(half) {
        I32 w[kVectors];
        unroll<kVectors>(
            SONNX_EACH(v) { w[v] = lookup(table, load<U32>(codes + v * sizeof(U32)) >> (4 * half) & 0x0F0F0F0FU); });
        unroll<Rows>(SONNX_EACH(r) {
          const I32 four = splat(load<int32_t>(x.codes + r * depth));
          unroll<kVectors>(SONNX_EACH(v) { sums[r * kVectors + v] = dot4_small(sums[r * kVectors + v], w[v], four); });
        });
        x.codes += 4;
      });
    }
    const Block block(encoding, panel.factors, start);
    unroll<Rows * kVectors>(SONNX_EACH(i) {
      const F32 scale = block.scale[i % kVectors] * x.scales[i / kVectors * blocks + b];
      store(out + i * kLanes, fma(to_float(sums[i]), scale, load(out + i * kLanes)));
    });
  }
  unroll<Rows * kVectors>(SONNX_EACH(i) { store(out + i * kLanes, load(out + i * kLanes) * bytes.unit); });
}

void multiply_rounded(const NarrowPanel& panel, const RoundedRows& x, int rows, float* out) {
  const ByteCodes bytes(panel.encoding->codes);
  for (int first = 0, left = (rows + kIntegerRows - 1) / kIntegerRows; left > 0; --left) {
    const int count = (rows - first + left - 1) / left;
    const int64_t block = first * panel.block_count;
    const RoundedRows part{x.codes + block * panel.encoding->block, x.scales + block, x.totals + block};
    float* sums = out + int64_t{first} * kPanel;
    with_constant<kIntegerRows>(count, [&](auto n) {
      if (panel.encoding->zero_points) return multiply_rounded_rows<decltype(n)::value, true>(panel, bytes, part, sums);
      multiply_rounded_rows<decltype(n)::value, false>(panel, bytes, part, sums);
    });
    first += count;
  }
}

}  // namespace

void add_narrow_products(Kernels& kernels) {
  kernels.decode = decode;
  kernels.multiply_narrow = multiply_narrow;
  kernels.round_row = round_row;
  kernels.multiply_rounded = multiply_rounded;
}

}  // namespace sonnx::SONNX_TARGET
