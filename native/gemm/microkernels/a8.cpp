// W4A8 and W8A8: weights of 4 or 8 bits times activations that are quantized to int8, in blocks of 16 or 32.
// Weights become unsigned bytes, b = weight / unit + offset, because x86 multiplies unsigned by signed. Then
//   acc += b_scale * a_scale * (dot(a, b) - offset * sum(a))
// Every row goes through the same operations, however many there are.
#include "gemm/microkernels/blocks.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

constexpr int kChunkWords = 80, kShortestBlock = 16, kLongestBlock = 32;
constexpr int kGemvRows = kA8Rows < 4 ? kA8Rows : 4;
constexpr float kRounder = 0x1.8p23F;  // the bits of kRounder + n are its own plus n, for a whole n below 2^22

#ifdef SONNX_PAIRS
// Products are summed in int16, so a byte is multiplied as two planes: its low half, and its high half.
constexpr int kBytePlanes = 2, kByteOffset = 128;
constexpr bool kSumsAreFloats = false;
#else
constexpr int kBytePlanes = 1, kByteOffset = 128 - kDotOffset;
// Integer sums that start from the bits of kRounder need no conversion. The fma that scales them takes it off again.
constexpr bool kSumsAreFloats = true;
#endif

// How codes become bytes.
enum class Codes : uint8_t {
  plain,        // as they are: up to 15
  zero_points,  // code + 16 - zero point: up to 31
  e2m1,         // twice the value, plus 12, from a table: up to 24
  int8,         // code + 128
};

template <Codes Kind> constexpr int kLargest = Kind == Codes::plain ? 15 : (Kind == Codes::int8 ? 255 : 31);
template <int Largest> constexpr int kPlanes = Largest == 255 ? kBytePlanes : 1;

Codes codes_of(const BlockFormat& format) {
  if (format.codes != Type::u4) return format.codes == Type::e2m1 ? Codes::e2m1 : Codes::int8;
  return format.zero_points ? Codes::zero_points : Codes::plain;
}

// Longer blocks of weights meet several of activations.
int a_block_of(const Tile& tile) { return least(tile.format->block, kLongestBlock); }

// A block of a prepared row is this, and then its codes. Its product is  a_scale * float(start + dot(a, b)) + a_term.
struct BlockHead {
  float a_scale, a_term;
  int32_t start;
  float a_sum;  // a_scale * sum(a), for the zero points of int8 weights
};
constexpr int kHeadBytes = sizeof(BlockHead);

// The first `count` of a vector's worth of blocks, which share the work across lanes and the division.
template <int BlockK> void quantize_blocks(const float* const* from, int count, int offset, float unit, char* to) {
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
  const I32 sums = as<I32>(as<U32>(across_each(parts, add)) << 16) >> 16;
  const F32 a_scale = as<F32>(as<U32>(scale * unit) & ~3U);  // so that its product with kRounder is exact
  const F32 a_term = (kSumsAreFloats ? splat(-kRounder) : to_float(-offset * sums)) * a_scale;
  const I32 start = kSumsAreFloats ? as<int32_t>(kRounder) - offset * sums : I32{};
  const F32 a_sum = to_float(sums) * a_scale;
  for (int b = 0; b < count; ++b)
    store(to + b * (kHeadBytes + BlockK), BlockHead{a_scale[b], a_term[b], start[b], a_sum[b]});
}

int64_t prepared_bytes(const Tile& tile) {
  return tile.segments[0].words / a_block_of(tile) * (kHeadBytes + a_block_of(tile));
}

void prepare_a(const Tile& tile, char* to) {
  const Codes codes = codes_of(*tile.format);
  const int offsets[] = {tile.format->zero, 16, 12, kByteOffset};
  const float unit = codes == Codes::e2m1 ? 0.5F : 1;
  const int64_t block = a_block_of(tile), blocks = tile.segments[0].words / block;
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
      from[count++] = row_of(tile, r) + b * block;
      if (count == kLanes) flush();
    }
  }
  if (count > 0) flush();
}

// The weights that meet one block of activations. `bytes(word, v)` is rows 4 * word to 4 * word + 3 of vector v, and
// a second plane follows the first.
template <Codes Kind, int BlockK, int Vectors = kVectors> class BlockBytes {
 public:
  SONNX_INLINE BlockBytes(const Block<Vectors>& block, int64_t part)
      : codes_(block.codes + part * BlockK * kPanel / kCodesInAByte), ahead_(block.ahead_of(codes_)) {
    if constexpr (Kind == Codes::zero_points)
      unroll<Vectors>(SONNX_EACH(v) { lift_[v] = as<U32>(16 - block.zero_point(v)) * 0x01010101U; });
  }

  SONNX_INLINE I32 operator()(int word, int v) const {
    const size_t at = (word % (BlockK / 4) / kCodesInAByte * kVectors + v) * sizeof(U32);
    const int half = Kind == Codes::int8 ? word / (BlockK / 4) : word % 2;
    if (half == 0 && v * sizeof(U32) % 64 == 0) __builtin_prefetch(ahead_ + at);
    U32 stored = load<U32>(codes_ + at) ^ (Kind == Codes::int8 ? 0x80808080U : 0);
#ifdef __AVX512F__
    asm("" : "+v"(stored));  // or GCC loads it once for each half
#endif
    if constexpr (Kind == Codes::int8 && kBytePlanes == 1) return as<I32>(stored);
    const U32 nibbles = stored >> (half * 4) & 0x0F0F0F0FU;
    if constexpr (Kind == Codes::e2m1) return lookup(load<I32>(kTable), nibbles);
    return as<I32>(Kind == Codes::zero_points ? nibbles + lift_[v] : nibbles);
  }

 private:
#define SONNX_E2M1_BYTES 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0
  static constexpr uint8_t kTable[64] = {SONNX_E2M1_BYTES, SONNX_E2M1_BYTES, SONNX_E2M1_BYTES, SONNX_E2M1_BYTES};
  static constexpr int kCodesInAByte = Kind == Codes::int8 ? 1 : 2;
  const char *codes_, *ahead_;
  U32 lift_[Vectors] = {};
};

// dots[r][v] = start + dot(a, b) over one block. `a` points at its head in the first row.
template <int Rows, int Vectors, int BlockK, int Largest, class Bytes>
SONNX_INLINE void block_dots(const char* a, int64_t stride, const Bytes& bytes, I32 (&dots)[Rows * Vectors]) {
  constexpr int kWords = BlockK / 4;
  const auto each_product = [&](int word, auto take) __attribute__((always_inline)) {
    I32 b[Vectors];
    unroll<Vectors>(SONNX_EACH(v) { b[v] = bytes(word, v); });
    unroll<Rows>(SONNX_EACH(r) {
      const I32 entries = splat(load<int32_t>(a + r * stride + kHeadBytes + word % kWords * 4));
      unroll<Vectors>(SONNX_EACH(v) { take(r * Vectors + v, b[v], entries); });
    });
  };
#define SONNX_PRODUCT(i, b, a) [&](int i, I32 b, I32 a) __attribute__((always_inline))
#ifdef SONNX_PAIRS
  // Sums stay in int16 for as many words as fit: each adds two products of at most kTop * 127.
  constexpr int kTop = Largest == 255 ? 15 : Largest, kRun = kWords * 2 * kTop * 127 <= INT16_MAX ? kWords : 4;
  static_assert(kRun * 2 * kTop * 127 <= INT16_MAX);
  unroll<kPlanes<Largest> * kWords / kRun>(SONNX_EACH(run) {
    I32 pairs[Rows * Vectors];
    each_product(run * kRun, SONNX_PRODUCT(i, b, x) { pairs[i] = dot2_bytes(b, x); });
    unroll<kRun - 1>(SONNX_EACH(word) {
      each_product(run * kRun + word + 1, SONNX_PRODUCT(i, b, x) { pairs[i] = dot2_bytes(pairs[i], b, x); });
    });
    const I32 worth = splat(run * kRun < kWords ? 0x00010001 : 0x00100010);
    unroll<Rows * Vectors>(
        SONNX_EACH(i) { dots[i] = run == 0 ? dot2(pairs[i], worth) : dot2(dots[i], pairs[i], worth); });
    if constexpr (Largest == 255) asm("" ::: "memory");  // or the first plane's loads are kept, on the stack
  });
#else
  unroll<Rows * Vectors>(
      SONNX_EACH(i) { dots[i] = splat(load<int32_t>(a + i / Vectors * stride + offsetof(BlockHead, start))); });
  unroll<kWords>(SONNX_EACH(word) {
    each_product(
        word, SONNX_PRODUCT(i, b, x) { dots[i] = Largest == 255 ? dot4(dots[i], b, x) : dot4_small(dots[i], b, x); });
  });
#endif
}

// Adds one block to the accumulators, which are rows of a panel. `a` points at its head in the first row.
template <int Rows, int Vectors, int BlockK, int Largest, class Bytes>
SONNX_INLINE void add_block(const char* a, int64_t stride, const Bytes& bytes, const F32* b_scales, float* acc) {
  I32 dots[Rows * Vectors];
  block_dots<Rows, Vectors, BlockK, Largest>(a, stride, bytes, dots);
  F32 b_scale[Vectors];
  unroll<Vectors>(SONNX_EACH(v) { b_scale[v] = b_scales[v]; });
  unroll<Rows>(SONNX_EACH(r) {
    const F32 a_scale = splat(load<float>(a + r * stride)), a_term = splat(load<float>(a + r * stride + 4));
    unroll<Vectors>(SONNX_EACH(v) {
      const int i = r * Vectors + v;
      const F32 sum = kSumsAreFloats ? as<F32>(dots[i]) : to_float(dots[i]);
      float* at = acc + r * kPanel + v * kLanes;
      store(at, fma(fma(sum, a_scale, a_term), b_scale[v], load(at)));
    });
  });
}

// Accumulators start from 0, less what the zero points of int8 weights add over all of K.
template <int Vectors> void start_accumulators(const Tile& tile) {
  const BlockFormat format = *tile.format;
  auto* acc = static_cast<float*>(tile.acc);
  for (int i = 0; i < tile.row_count * kVectors; ++i) store(acc + i * kLanes, F32{});
  if (format.codes != Type::i8 || !format.zero_points) return;
  const int64_t parts = format.block / a_block_of(tile), step = kHeadBytes + a_block_of(tile);
  for (int64_t b = 0, count = block_count(tile); b < count; ++b) {
    const Block<Vectors> block(format, tile, tile.weights + b * format.block_bytes);
    F32 term[Vectors];
    unroll<Vectors>(SONNX_EACH(v) { term[v] = to_float(-block.zero_point(v)) * block.scale[v]; });
    for (int r = 0; r < tile.row_count; ++r) {
      const char* heads = tile.prepared + r * tile.prepared_stride + b * parts * step;
      float sum = 0, *row = acc + r * kPanel;
      for (int64_t part = 0; part < parts; ++part) sum += load<BlockHead>(heads + part * step).a_sum;
      unroll<Vectors>(SONNX_EACH(v) { store(row + v * kLanes, fma(splat(sum), term[v], load(row + v * kLanes))); });
    }
  }
}

// A few rows read the weights once or twice, so their bytes never leave the registers.
template <Codes Kind, int BlockK, int Rows, int Vectors = kVectors> __attribute__((noinline)) void gemv(
    const Tile& tile, int first) {
  const BlockFormat format = *tile.format;
  const int64_t stride = tile.prepared_stride, parts = BlockK == kShortestBlock ? 1 : format.block / BlockK;
  const char *a = tile.prepared + first * stride, *weights = tile.weights;
  float* acc = static_cast<float*>(tile.acc) + first * kPanel;
  const int64_t panel_bytes = block_count(tile) * format.block_bytes;
  for (int64_t left = block_count(tile); left > 0; --left, weights += format.block_bytes) {
    // A second pass finds its weights in the cache, and leaves the memory free to bring the next panel.
    for (int64_t at = 0; Rows > 1 && first > 0 && at < format.block_bytes; at += 64)
      __builtin_prefetch(weights + panel_bytes + at, 0, 2);
    const Block<Vectors> block(format, tile, weights);
    for (int64_t part = 0; part < parts; ++part, a += kHeadBytes + BlockK) {
      const BlockBytes<Kind, BlockK, Vectors> bytes(block, part);
      add_block<Rows, Vectors, BlockK, kLargest<Kind>>(a, stride, bytes, block.scale, acc);
    }
  }
}

// Some blocks of a panel as bytes, unpacked once for many rows. They stay in the first-level cache.
struct Chunk {
  I32 bytes[kChunkWords][kVectors];
  F32 scales[kChunkWords / (kShortestBlock / 4)][kVectors];
  int64_t blocks;
};

// The registers go to the integer sums. Accumulators stay in the cache, since each block touches them only once.
template <int Rows, int BlockK, int Largest>
__attribute__((noinline)) void microkernel(const Chunk& chunk, const char* a, int64_t stride, const char* upcoming,
                                           float* acc) {
  for (int64_t b = 0; b < chunk.blocks; ++b, a += kHeadBytes + BlockK) {
    unroll<2>(SONNX_EACH(line) { __builtin_prefetch(upcoming + 128 * b + 64 * line, 0, 2); });
    const auto* words = chunk.bytes + b * (kPlanes<Largest> * BlockK / 4);
    const auto bytes = [words](int word, int v) __attribute__((always_inline)) { return words[word][v]; };
    add_block<Rows, kVectors, BlockK, Largest>(a, stride, bytes, chunk.scales[b], acc);
    asm("" ::: "memory");  // or the compiler moves the accumulators to the stack, and back
  }
}

template <Codes Kind, int BlockK> void gemm(const Tile& tile) {
  const BlockFormat format = *tile.format;
  constexpr int kWords = kPlanes<kLargest<Kind>> * BlockK / 4, kMostBlocks = kChunkWords / kWords;
  // In a short block, all kinds of 4 bits fit the same sums.
  constexpr int kTop = BlockK == kShortestBlock && Kind == Codes::plain ? 31 : kLargest<Kind>;
  // Two planes keep the sums of the first in registers too.
  constexpr int kRows = kPlanes<kTop> == 2 ? kA8Rows / 2 : kA8Rows;
  const int64_t blocks = tile.segments[0].words / BlockK, parts = format.block / BlockK, stride = tile.prepared_stride;
  const char* weights = tile.weights;
  int64_t part = 0;
  Chunk chunk;
  for (int64_t first = 0, left = (blocks + kMostBlocks - 1) / kMostBlocks; left > 0; --left, first += chunk.blocks) {
    chunk.blocks = (blocks - first + left - 1) / left;
    for (int64_t b = 0; b < chunk.blocks; ++b) {
      const Block<> block(format, tile, weights);
      const BlockBytes<Kind, BlockK> bytes(block, part);
      unroll<kVectors>(SONNX_EACH(v) { chunk.scales[b][v] = block.scale[v]; });
      unroll<kWords * kVectors>(
          SONNX_EACH(i) { chunk.bytes[b * kWords + i / kVectors][i % kVectors] = bytes(i / kVectors, i % kVectors); });
      if (++part < parts) continue;
      part = 0;
      weights += format.block_bytes;
    }
    const char* upcoming = weights;
    in_row_tiles<kRows>(tile.row_count, [&](auto height, int r) {
      microkernel<decltype(height)::value, BlockK, kTop>(chunk,
                                                         tile.prepared + r * stride + first * (kHeadBytes + BlockK),
                                                         stride, upcoming, static_cast<float*>(tile.acc) + r * kPanel);
      upcoming += 128 * chunk.blocks;
    });
  }
}

template <Codes Kind, int BlockK> void run_in_blocks(const Tile& tile) {
  if (tile.row_count == 1) {
    return with_row_width(tile, [&](auto vectors) {
      start_accumulators<decltype(vectors)::value>(tile);
      gemv<Kind, BlockK, 1, decltype(vectors)::value>(tile, 0);
    });
  }
  start_accumulators<kVectors>(tile);
  if (tile.row_count > kFewRows) return gemm<Kind, BlockK>(tile);
  in_row_tiles<kGemvRows>(tile.row_count,
                          [&](auto height, int first) { gemv<Kind, BlockK, decltype(height)::value>(tile, first); });
}

template <Codes Kind> void run_as(const Tile& tile) {
  if (tile.format->block == kShortestBlock) return run_in_blocks<Kind, kShortestBlock>(tile);
  run_in_blocks<Kind, kLongestBlock>(tile);
}

void run(const Tile& tile) {
  switch (codes_of(*tile.format)) {
    case Codes::plain: return run_as<Codes::plain>(tile);
    case Codes::zero_points: return run_as<Codes::zero_points>(tile);
    case Codes::e2m1: return run_as<Codes::e2m1>(tile);
    case Codes::int8: return run_as<Codes::int8>(tile);
  }
}

}  // namespace

void add_gemm_a8(Kernels& kernels) {
  kernels.gemm_a8 = {kA8Rows, kPanel, 1, Type::f32, run, nullptr, nullptr, nullptr, prepared_bytes, prepare_a};
}

}  // namespace sonnx::SONNX_TARGET
