// W4A8: 4-bit weights times activations quantized to int8: an integer dot product for each block, then its two scales.
#include "gemm/microkernels/blocks.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

// Weights become unsigned bytes by adding this. Each sum starts from minus as many times its row's total.
constexpr int kOffset = 16;
constexpr int kRows = kVectors == 2 ? 2 : kIntegerRows / 2;  // each sum needs an integer and a float register
constexpr int kChunkK = 256, kShortestBlock = 16;

void quantize_row(const float* row, int64_t blocks, int block, const QuantizedRows& out) {
  for (int64_t b = 0; b < blocks; ++b, row += block) {
    I32 absmax{};  // as integers, among which NaN is the largest
    for (int i = 0; i < block; i += kLanes) {
      const I32 size = as<I32>(abs(load(row + i)));
      absmax = size > absmax ? size : absmax;
    }
    const F32 scale = as<F32>(across(absmax, [](I32 x, I32 y) { return x > y ? x : y; })) * (1.0F / 127);
    const F32 inverse = scale > 1e-37F ? 1 / scale : F32{};
    I32 total{};
    for (int i = 0; i < block; i += kLanes) {
      const I32 codes = saturated(load(row + i) * inverse, -127, 127);
      store_8(out.codes + b * block + i, codes);
      total += codes;
    }
    out.scales[b] = scale[0];
    out.starts[b] = -kOffset * sum_across(total)[0];
  }
}

// A nibble's value is (its byte - kOffset) * unit.
struct ByteCodes {
  I32 table;
  float unit;

  explicit ByteCodes(Type codes) : unit(codes == Type::e2m1 ? 0.5F : 1) {
    uint8_t bytes[16], repeated[sizeof table];
    for (int i = 0; i < 16; i += kLanes) store_8(bytes + i, to_int(load(values_of(codes) + i) / unit) + kOffset);
    for (size_t i = 0; i < sizeof table; i += 16) std::memcpy(repeated + i, bytes, 16);
    table = load<I32>(repeated);
  }
};

// Calls `use(four, v, bytes)` for vector v of each four rows of a block, with the zero points taken off.
template <bool ZeroPoints, class Use> SONNX_INLINE void each_four_rows(const Block& block, int rows, I32 table,
                                                                       Use use) {
  const char* codes = block.codes;
  for (int four = 0; four < rows / 4; four += 2, codes += kVectors * sizeof(U32)) {
    fetch_ahead<4 * kPanel>(codes);
    unroll<2 * kVectors>(SONNX_EACH(i) {
      constexpr int kHalf = i / kVectors, kVector = i % kVectors;
      I32 bytes = lookup(table, load<U32>(codes + kVector * sizeof(U32)) >> (4 * kHalf) & 0x0F0F0F0FU);
      if constexpr (ZeroPoints)
        bytes = as<I32>(as<U32>(bytes) - as<U32>(to_int(block.zero[kVector])) * 0x01010101U);  // no byte borrows
      use(four + kHalf, kVector, bytes);
    });
  }
}

template <bool ZeroPoints> void multiply_one_row(const BlockPanel& panel, const QuantizedRows& x, float* out) {
  const BlockFormat format = *panel.format;
  const ByteCodes bytes(format.codes);
  F32 totals[kVectors] = {};
  for (int64_t b = 0; b < panel.block_count; ++b) {
    const Block block(format, panel.factors, panel.blocks + b * format.block_bytes);
    const int8_t* row = x.codes + b * format.block;
    I32 acc[kVectors];
    unroll<kVectors>(SONNX_EACH(v) { acc[v] = splat(x.starts[b]); });
    each_four_rows<ZeroPoints>(block, format.block, bytes.table,
                               [&](int64_t four, int v, I32 w) __attribute__((always_inline)) {
                                 acc[v] = dot4_small(acc[v], w, splat(load<int32_t>(row + 4 * four)));
                               });
    unroll<kVectors>(SONNX_EACH(v) { totals[v] = fma(to_float(acc[v]), block.scale[v] * x.scales[b], totals[v]); });
  }
  unroll<kVectors>(SONNX_EACH(v) { store(out + v * kLanes, totals[v] * bytes.unit); });
}

// Some blocks of a panel as bytes, decoded once for many rows.
struct Chunk {
  I32 weights[kChunkK / 4][kVectors];
  F32 scales[kChunkK / kShortestBlock][kVectors];
  int blocks;
  bool is_first;
};

// Rows of `x` are `stride` blocks apart.
template <int Rows, int BlockK>
__attribute__((noinline)) void multiply_chunk(const Chunk& chunk, QuantizedRows x, int64_t stride, const char* upcoming,
                                              float* out) {
  F32 totals[Rows * kVectors];
  unroll<Rows * kVectors>(SONNX_EACH(i) { totals[i] = chunk.is_first ? F32{} : load(out + i * kLanes); });
  for (int64_t b = 0; b < chunk.blocks; ++b) {
    __builtin_prefetch(upcoming + 64 * b, 0, 2);
    I32 acc[Rows * kVectors];
    unroll<Rows * kVectors>(SONNX_EACH(i) { acc[i] = splat(x.starts[i / kVectors * stride + b]); });
    const int8_t* codes = x.codes + b * BlockK;
#ifdef SONNX_PAIRS
    for (int64_t four = 0; four < BlockK / 4; four += 4) {
      const auto* w = chunk.weights + b * BlockK / 4 + four;
      unroll<Rows>(SONNX_EACH(r) {
        I32 entries[4];
        unroll<4>(SONNX_EACH(i) { entries[i] = splat(load<int32_t>(codes + r * stride * BlockK + 4 * (four + i))); });
        unroll<kVectors>(SONNX_EACH(v) {
          acc[r * kVectors + v] = dot16_tiny(acc[r * kVectors + v], {w[0][v], w[1][v], w[2][v], w[3][v]}, entries);
        });
        asm("" ::: "memory");  // weights are cheaper to load again than to keep
      });
    }
#else
#pragma GCC unroll 1
    for (int64_t four = 0; four < BlockK / 4; ++four) {
      const I32* w = chunk.weights[b * BlockK / 4 + four];
      unroll<Rows>(SONNX_EACH(r) {
        const I32 entries = splat(load<int32_t>(codes + r * stride * BlockK + 4 * four));
        unroll<kVectors>(SONNX_EACH(v) { acc[r * kVectors + v] = dot4_small(acc[r * kVectors + v], w[v], entries); });
      });
    }
#endif
    unroll<Rows * kVectors>(SONNX_EACH(i) {
      totals[i] = fma(to_float(acc[i]), chunk.scales[b][i % kVectors] * x.scales[i / kVectors * stride + b], totals[i]);
    });
  }
  unroll<Rows * kVectors>(SONNX_EACH(i) { store(out + i * kLanes, totals[i]); });
}

QuantizedRows from_block(const QuantizedRows& x, int64_t index, int block) {
  return {x.codes + index * block, x.scales + index, x.starts + index};
}

template <bool ZeroPoints> void multiply_rows(const BlockPanel& panel, const QuantizedRows& x, int rows, float* out) {
  if (rows == 1) return multiply_one_row<ZeroPoints>(panel, x, out);
  const BlockFormat format = *panel.format;
  const ByteCodes bytes(format.codes);
  const int64_t stride = panel.block_count, most = kChunkK / format.block;
  Chunk chunk;
  for (int64_t first = 0, left = (stride + most - 1) / most; left > 0; --left, first += chunk.blocks) {
    chunk.blocks = static_cast<int>((stride - first + left - 1) / left);
    chunk.is_first = first == 0;
    for (int b = 0; b < chunk.blocks; ++b) {
      const Block block(format, panel.factors, panel.blocks + (first + b) * format.block_bytes);
      unroll<kVectors>(SONNX_EACH(v) { chunk.scales[b][v] = block.scale[v] * bytes.unit; });
      auto* weights = chunk.weights + b * format.block / 4;
      each_four_rows<ZeroPoints>(block, format.block, bytes.table,
                                 [weights](int four, int v, I32 w) { weights[four][v] = w; });
    }
    const char* upcoming = panel.blocks + (first + chunk.blocks) * format.block_bytes;
    for (int r = 0; r < rows; r += kRows, upcoming += int64_t{64} * chunk.blocks) {
      const QuantizedRows part = from_block(x, r * stride + first, format.block);
      with_constant<kRows>(rows - r, [&](auto count) {
        constexpr int kCount = decltype(count)::value;
        const auto multiply = format.block == 16 ? multiply_chunk<kCount, 16> : multiply_chunk<kCount, 32>;
        multiply(chunk, part, stride, upcoming, out + int64_t{r} * kPanel);
      });
    }
  }
}

void gemm_w4a8(const BlockPanel& panel, const QuantizedRows& x, int rows, float* out) {
  (panel.format->zero_points ? multiply_rows<true> : multiply_rows<false>)(panel, x, rows, out);
}

}  // namespace

void add_w4a8_gemm(Kernels& kernels) {
  kernels.quantizes_one_row = kLanes < 16;
  kernels.quantize_row = quantize_row;
  kernels.gemm_w4a8 = gemm_w4a8;
}

}  // namespace sonnx::SONNX_TARGET
