// W4A8: 4-bit weights times activations that are quantized to int8, in the weights' blocks of 16 or 32.
// Weights become unsigned bytes, b = weight / unit + offset, because x86 multiplies unsigned by signed. Then
//   acc += b_scale * (a_scale * dot(a, b) + a_term),      a_term = -offset * a_scale * sum(a)
#include "gemm/microkernels/blocks.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

constexpr int kChunkK = 320, kShortestBlock = 16;

// How codes become bytes.
enum class Codes : uint8_t {
  plain,        // as they are: up to 15
  zero_points,  // code + 16 - zero point: up to 31
  e2m1,         // twice the value, plus 12, from a table: up to 24
};

Codes codes_of(const BlockFormat& format) {
  if (format.codes == Type::e2m1) return Codes::e2m1;
  return format.zero_points ? Codes::zero_points : Codes::plain;
}

// A block of a prepared row is this, and then its codes.
struct BlockHead {
  float a_scale, a_term;
};
constexpr int kHeadBytes = sizeof(BlockHead);

// Lane i of the result combines all lanes of x[i].
template <int Count = kLanes, class Combine> SONNX_INLINE I32 across_each(I32 (&x)[kLanes], Combine combine) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>{};
  unroll<Count / 2>(SONNX_EACH(i) {
    const F32 first = as<F32>(x[i]), second = as<F32>(x[i + Count / 2]);
    x[i] = combine(as<I32>(zip<0>(first, second, kAll)), as<I32>(zip<kLanes / 2>(first, second, kAll)));
  });
  if constexpr (Count > 2) return across_each<Count / 2>(x, combine);
  return x[0];
}

// The first `count` of a vector's worth of blocks, which share the work across lanes and the division.
template <int BlockK> void quantize_blocks(const float* const* from, int count, float offset, float unit, char* to) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const auto larger = [](I32 x, I32 y) { return x > y ? x : y; };
  const auto add = [](I32 x, I32 y) { return as<I32>(as<U32>(x) + as<U32>(y)); };
  I32 parts[kLanes];
  unroll<kLanes>(SONNX_EACH(b) {
    parts[b] = as<I32>(abs(load(from[b])));  // as integers, among which NaN is the largest
    for (int i = kLanes; i < BlockK; i += kLanes) parts[b] = larger(parts[b], as<I32>(abs(load(from[b] + i))));
  });
  const F32 scale = as<F32>(across_each(parts, larger)) * (1.0F / 127);
  const F32 inverse = scale > 1e-37F ? 1 / scale : F32{};
  for (int b = 0; b < count; ++b) {
    I32 sum{};
    for (int i = 0; i < BlockK; i += kLanes) {
      const I32 codes = as<I32>(load(from[b] + i) * inverse[b] + kRounder);
      store_8(to + b * (kHeadBytes + BlockK) + kHeadBytes + i, codes);
      sum = add(sum, codes);
    }
    parts[b] = sum;
  }
  const F32 sums = to_float(as<I32>(as<U32>(across_each(parts, add)) << 16) >> 16);
  const F32 a_scale = scale * unit, a_term = -offset * sums * a_scale;
  for (int b = 0; b < count; ++b) store(to + b * (kHeadBytes + BlockK), BlockHead{a_scale[b], a_term[b]});
}

int64_t prepared_bytes(const Tile& tile) { return block_count(tile) * (kHeadBytes + tile.format->block); }

void prepare_a(const Tile& tile, char* to) {
  const Codes codes = codes_of(*tile.format);
  const float offsets[] = {static_cast<float>(tile.format->zero), 16, 12}, unit = codes == Codes::e2m1 ? 0.5F : 1;
  const int64_t block = tile.format->block, blocks = block_count(tile);
  const auto quantize = block == 16 ? quantize_blocks<16> : quantize_blocks<32>;
  const float* from[kLanes];
  int count = 0;
  const auto flush = [&] {
    for (int b = count; b < kLanes; ++b) from[b] = from[0];
    quantize(from, count, offsets[static_cast<int>(codes)], unit, to);
    to += count * (kHeadBytes + block);
    count = 0;
  };
  for (int r = 0; r < tile.row_count; ++r) {
    for (int64_t b = 0; b < blocks; ++b) {
      from[count++] = reinterpret_cast<const float*>(tile.rows[r] + tile.segments[0].offset) + b * block;
      if (count == kLanes) flush();
    }
  }
  if (count > 0) flush();
}

// The bytes of one block: `bytes(word, v)` is rows 4 * word to 4 * word + 3 of vector v.
template <Codes Kind> class BlockBytes {
 public:
  SONNX_INLINE explicit BlockBytes(const Block& block) : codes_(block.codes) {
    if constexpr (Kind == Codes::zero_points)
      unroll<kVectors>(SONNX_EACH(v) { lift_[v] = as<U32>(16 - block.zero_point(v)) * 0x01010101U; });
  }

  SONNX_INLINE I32 operator()(int word, int v) const {
    const char* at = codes_ + (word / 2 * kVectors + v) * sizeof(U32);
    if (word % 2 == 0 && v * sizeof(U32) % 64 == 0) fetch_ahead<64>(at);
    const U32 nibbles = load<U32>(at) >> (word % 2 * 4) & 0x0F0F0F0FU;
    if constexpr (Kind == Codes::e2m1) return lookup(load<I32>(kTable), nibbles);
    return as<I32>(Kind == Codes::zero_points ? nibbles + lift_[v] : nibbles);
  }

 private:
#define SONNX_E2M1_BYTES 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0
  static constexpr uint8_t kTable[64] = {SONNX_E2M1_BYTES, SONNX_E2M1_BYTES, SONNX_E2M1_BYTES, SONNX_E2M1_BYTES};
  const char* codes_;
  U32 lift_[kVectors] = {};
};

// dots[r][v] = dot(a, b) over one block. `a` points at the codes of the first row.
template <int Rows, int BlockK, int Largest, class Bytes>
SONNX_INLINE void block_dots(const char* a, int64_t stride, const Bytes& bytes, I32 (&dots)[Rows * kVectors]) {
  const auto each_product = [&](int word, auto take) __attribute__((always_inline)) {
    I32 b[kVectors];
    unroll<kVectors>(SONNX_EACH(v) { b[v] = bytes(word, v); });
    unroll<Rows>(SONNX_EACH(r) {
      const I32 entries = splat(load<int32_t>(a + r * stride + 4 * word));
      unroll<kVectors>(SONNX_EACH(v) { take(r * kVectors + v, b[v], entries); });
    });
  };
#define SONNX_PRODUCT(i, b, a) [&](int i, I32 b, I32 a) __attribute__((always_inline))
#ifdef SONNX_PAIRS
  // Sums stay in int16 for as many words as fit: each adds two products of at most Largest * 127.
  constexpr int kRun = BlockK / 4 * 2 * Largest * 127 <= INT16_MAX ? BlockK / 4 : 4;
  static_assert(kRun * 2 * Largest * 127 <= INT16_MAX);
  unroll<BlockK / 4 / kRun>(SONNX_EACH(run) {
    I32 pairs[Rows * kVectors];
    each_product(run * kRun, SONNX_PRODUCT(i, b, x) { pairs[i] = dot2_bytes(b, x); });
    unroll<kRun - 1>(SONNX_EACH(word) {
      each_product(run * kRun + word + 1, SONNX_PRODUCT(i, b, x) { pairs[i] = dot2_bytes(pairs[i], b, x); });
    });
    const I32 ones = splat(0x00010001);
    unroll<Rows * kVectors>(
        SONNX_EACH(i) { dots[i] = run == 0 ? dot2(pairs[i], ones) : dot2(dots[i], pairs[i], ones); });
  });
#else
  unroll<Rows * kVectors>(SONNX_EACH(i) { dots[i] = I32{}; });
  unroll<BlockK / 4>(
      SONNX_EACH(word) { each_product(word, SONNX_PRODUCT(i, b, x) { dots[i] = dot4_small(dots[i], b, x); }); });
#endif
}

// Adds one block to the accumulators, which are rows of a panel. `a` points at its head in the first row.
template <int Rows, int BlockK, int Largest, class Bytes>
SONNX_INLINE void add_block(const char* a, int64_t stride, const Bytes& bytes, const F32* b_scales, float* acc) {
  I32 dots[Rows * kVectors];
  block_dots<Rows, BlockK, Largest>(a + kHeadBytes, stride, bytes, dots);
  F32 b_scale[kVectors];
  unroll<kVectors>(SONNX_EACH(v) { b_scale[v] = b_scales[v]; });
  unroll<Rows>(SONNX_EACH(r) {
    const F32 a_scale = splat(load<float>(a + r * stride)), a_term = splat(load<float>(a + r * stride + 4));
    unroll<kVectors>(SONNX_EACH(v) {
      const int i = r * kVectors + v;
      store(acc + i * kLanes, fma(fma(to_float(dots[i]), a_scale, a_term), b_scale[v], load(acc + i * kLanes)));
    });
  });
}

template <Codes Kind> constexpr int kLargest = Kind == Codes::plain ? 15 : 31;

// One row reads each weight once, so its bytes never leave the registers.
template <Codes Kind, int BlockK> void gemv(const Tile& tile) {
  const BlockFormat format = *tile.format;
  const char *a = tile.prepared, *weights = tile.weights;
  float acc[kPanel] = {};
  for (int64_t left = block_count(tile); left > 0; --left, a += kHeadBytes + BlockK, weights += format.block_bytes) {
    const Block block(format, tile.global_scales, weights);
    add_block<1, BlockK, kLargest<Kind>>(a, 0, BlockBytes<Kind>(block), block.scale, acc);
  }
  std::memcpy(tile.acc, acc, sizeof acc);
}

// Some blocks of a panel as bytes, unpacked once for many rows. They stay in the first-level cache.
struct Chunk {
  I32 bytes[kChunkK / 4][kVectors];
  F32 scales[kChunkK / kShortestBlock][kVectors];
  int64_t blocks;
  bool is_first;
};

// The registers go to the integer sums. Accumulators stay in the cache, since each block touches them only once.
template <int Rows, int BlockK, int Largest>
__attribute__((noinline)) void microkernel(const Chunk& chunk, const char* a, int64_t stride, const char* upcoming,
                                           float* acc) {
  if (chunk.is_first) unroll<Rows * kVectors>(SONNX_EACH(i) { store(acc + i * kLanes, F32{}); });
  for (int64_t b = 0; b < chunk.blocks; ++b, a += kHeadBytes + BlockK) {
    unroll<2>(SONNX_EACH(line) { __builtin_prefetch(upcoming + 128 * b + 64 * line, 0, 2); });
    const auto* words = chunk.bytes + b * (BlockK / 4);
    const auto bytes = [words](int word, int v) __attribute__((always_inline)) { return words[word][v]; };
    add_block<Rows, BlockK, Largest>(a, stride, bytes, chunk.scales[b], acc);
    asm("" ::: "memory");  // or the compiler moves the accumulators to the stack, and back
  }
}

template <Codes Kind, int BlockK> void gemm(const Tile& tile) {
  const BlockFormat format = *tile.format;
  constexpr int64_t kMostBlocks = kChunkK / BlockK;
  const int64_t blocks = block_count(tile), stride = tile.prepared_stride;
  const char* weights = tile.weights;
  Chunk chunk;
  for (int64_t first = 0, left = (blocks + kMostBlocks - 1) / kMostBlocks; left > 0; --left, first += chunk.blocks) {
    chunk.blocks = (blocks - first + left - 1) / left;
    chunk.is_first = first == 0;
    for (int64_t b = 0; b < chunk.blocks; ++b, weights += format.block_bytes) {
      const Block block(format, tile.global_scales, weights);
      const BlockBytes<Kind> bytes(block);
      unroll<kVectors>(SONNX_EACH(v) { chunk.scales[b][v] = block.scale[v]; });
      unroll<BlockK / 4 * kVectors>(SONNX_EACH(i) {
        chunk.bytes[b * (BlockK / 4) + i / kVectors][i % kVectors] = bytes(i / kVectors, i % kVectors);
      });
    }
    const char* upcoming = weights;
    int64_t r = 0;
    const auto take_tiles = [&](auto height) {
      constexpr int kRows = decltype(height)::value;
      constexpr int kTop = BlockK == 16 ? 31 : kLargest<Kind>;  // in a short block, all kinds fit the same sums
      for (; r + kRows <= tile.row_count; r += kRows, upcoming += 128 * chunk.blocks) {
        const char* a = tile.prepared + r * stride + first * (kHeadBytes + BlockK);
        microkernel<kRows, BlockK, kTop>(chunk, a, stride, upcoming, static_cast<float*>(tile.acc) + r * kPanel);
      }
    };
    take_tiles(std::integral_constant<int, kW4a8Rows>{});
    take_tiles(std::integral_constant<int, 2>{});
    take_tiles(std::integral_constant<int, 1>{});
  }
}

template <Codes Kind> void run_as(const Tile& tile) {
  const bool is_short = tile.format->block == 16;
  if (tile.row_count == 1) return is_short ? gemv<Kind, 16>(tile) : gemv<Kind, 32>(tile);
  return is_short ? gemm<Kind, 16>(tile) : gemm<Kind, 32>(tile);
}

void run(const Tile& tile) {
  switch (codes_of(*tile.format)) {
    case Codes::plain: return run_as<Codes::plain>(tile);
    case Codes::zero_points: return run_as<Codes::zero_points>(tile);
    case Codes::e2m1: return run_as<Codes::e2m1>(tile);
  }
}

}  // namespace

void add_gemm_w4a8(Kernels& kernels) {
  kernels.gemm_w4a8 = {kW4a8Rows, kPanel, 1, Type::f32, run, nullptr, nullptr, nullptr, prepared_bytes, prepare_a};
}

}  // namespace sonnx::SONNX_TARGET
