// The low four bits of int32 values, two to a byte, the first in the high half.
#include <algorithm>

#include "cuda/map.cuh"

namespace sonnx::cuda {
namespace {

// Where value j of eight lies in a word.
__device__ constexpr int shift_of(int j) { return 4 * (j ^ 1); }

struct PackPairs {
  using Out = uint16_t;
  __device__ Out operator()(const Words<4>& x) const {
    uint32_t bytes = 0;
    for (int j = 0; j < 4; ++j) bytes |= (x.at[j] & 15) << shift_of(j);
    return bytes;
  }
};

template <bool kScaled> struct UnpackPairs {
  using Out = Words<4>;
  int flip;
  float scale, nan;

  // Processors differ in the NaN that a product gives, so the host is asked for its own.
  explicit UnpackPairs(Nibbles nibbles) : flip(nibbles.is_signed ? 8 : 0), scale(nibbles.scale), nan(0 * scale) {}

  __device__ uint32_t value(uint32_t word, int j) const {
    const int whole = static_cast<int>((word >> shift_of(j) & 15) ^ flip) - flip;
    if (!kScaled) return whole;
    const float product = __fmul_rn(static_cast<float>(whole), scale);
    return isnan(product) ? __float_as_uint(nan) : __float_as_uint(product);
  }
  __device__ Out operator()(uint16_t x) const { return {{value(x, 0), value(x, 1), value(x, 2), value(x, 3)}}; }
};

// A block transposes a tile of values. Only packed words, of eight rows each, pass through shared memory.
constexpr int kTileRows = 256, kTileColumns = 64, kTileWords = kTileRows / 8;
using SharedTile = uint32_t[kTileColumns][kTileWords + 1];  // an odd stride spreads a column over the banks

struct Tiling {
  Matrices matrices;
  Divisor across, down;

  explicit Tiling(Matrices m)
      : matrices(m), across(divide_up(m.columns, kTileColumns)), down(divide_up(m.rows, kTileRows)) {}
  int64_t tiles() const { return matrices.count * across.value * down.value; }
};

struct Tile {
  int rows, columns;
  int64_t first_value, value_stride, first_byte, byte_stride;

  __device__ explicit Tile(const Tiling& tiling) {
    const Matrices& m = tiling.matrices;
    int64_t matrix = blockIdx.x;
    const int64_t column = tiling.across.split(matrix) * kTileColumns, row = tiling.down.split(matrix) * kTileRows;
    rows = min(m.rows - row, int64_t{kTileRows});
    columns = min(m.columns - column, int64_t{kTileColumns});
    value_stride = m.columns;
    first_value = (matrix * m.rows + row) * value_stride + column;
    byte_stride = m.rows / 2;
    first_byte = (matrix * m.columns + column) * byte_stride + row / 2;
  }

  // body(column, word, index of the word's first value, how many of its rows exist). Lanes run along a row.
  template <class Body> __device__ void each_word(const Body& body) const {
    constexpr int kStep = kThreads / kTileColumns;
    const int column = threadIdx.x % kTileColumns, first = threadIdx.x / kTileColumns;
    const auto index = [&](int word) { return first_value + 8 * word * value_stride + column; };
    if (column >= columns) return;
    if (rows == kTileRows) {
#pragma unroll
      for (int j = 0; j < kTileWords; j += kStep) body(column, first + j, index(first + j), 8);
    } else {
      for (int word = first; 8 * word < rows; word += kStep) body(column, word, index(word), rows - 8 * word);
    }
  }

  // body(a unit of the shared tile, its index in the packed array). Lanes run along a packed row.
  template <class Unit, class Body> __device__ void each_packed(SharedTile& shared, const Body& body) const {
    constexpr int kSize = sizeof(Unit), kUnits = 4 * kTileWords / kSize;
    const int unit = threadIdx.x % kUnits;
    if (2 * kSize * unit >= rows) return;
#pragma unroll
    for (int j = 0; j < kTileColumns; j += kThreads / kUnits) {
      const int column = j + threadIdx.x / kUnits;
      if (column < columns)
        body(reinterpret_cast<Unit*>(shared[column])[unit], uint64_t(first_byte + column * byte_stride) / kSize + unit);
    }
  }
};

template <class Unit> __global__ void pack_tiles(const uint32_t* __restrict__ from, Tiling tiling, void* to) {
  __shared__ SharedTile shared;
  const Tile tile(tiling);
  tile.each_word([&](int column, int word, int64_t i, int rows) {
    uint32_t bytes = 0;
#pragma unroll
    for (int j = 0; j < 8; ++j) bytes |= (j < rows ? from[i + j * tile.value_stride] & 15 : 0) << shift_of(j);
    shared[column][word] = bytes;
  });
  __syncthreads();
  tile.each_packed<Unit>(shared, [&](const Unit& unit, int64_t i) { static_cast<Unit*>(to)[i] = unit; });
}

template <class Unit, class Op> __global__ void unpack_tiles(const void* from, Tiling tiling, Op op, uint32_t* to) {
  __shared__ SharedTile shared;
  const Tile tile(tiling);
  tile.each_packed<Unit>(shared, [&](Unit& unit, int64_t i) { unit = __ldg(static_cast<const Unit*>(from) + i); });
  __syncthreads();
  tile.each_word([&](int column, int word, int64_t i, int rows) {
    const uint32_t bytes = shared[column][word];
#pragma unroll
    for (int j = 0; j < 8; ++j)
      if (j < rows) to[i + j * tile.value_stride] = op.value(bytes, j);
  });
}

int64_t size_of(Matrices m) { return m.count * m.rows * m.columns; }
bool rows_are_words(Matrices m) { return m.rows % 8 == 0; }

// Tiles of such matrices would be nearly empty, so `gather` transposes them in a pass of its own.
bool is_thin(Matrices m) {
  return std::min<int64_t>(m.rows, kTileRows) * std::min<int64_t>(m.columns, kTileColumns) < 2 * kThreads;
}

void transpose(const void* from, Matrices m, void* to) {
  gather(from, {{m.count, 4 * m.rows * m.columns}, {m.columns, 4}, {m.rows, 4 * m.columns}}, 4, to);
}

template <class Body> void with_unpacker(Nibbles nibbles, const Body& body) {
  nibbles.scaled ? body(UnpackPairs<true>(nibbles)) : body(UnpackPairs<false>(nibbles));
}

}  // namespace

void pack_pairs(const void* from, int64_t count, void* to) { map(Units<Words<4>>{from, 4 * count}, PackPairs{}, to); }

void unpack_pairs(const void* from, int64_t count, Nibbles nibbles, void* to) {
  with_unpacker(nibbles, [&](auto op) { map(Units<uint16_t>{from, count}, op, to); });
}

void pack_pairs_transposed(const void* from, Matrices matrices, void* to) {
  if (is_thin(matrices)) {
    const Memory values(4 * size_of(matrices));
    transpose(from, matrices, values.data());
    return pack_pairs(values.data(), size_of(matrices), to);
  }
  const Tiling tiling(matrices);
  launch(rows_are_words(matrices) ? pack_tiles<uint32_t> : pack_tiles<uint8_t>, tiling.tiles(),
         static_cast<const uint32_t*>(from), tiling, to);
}

void unpack_pairs_transposed(const void* from, Matrices matrices, Nibbles nibbles, void* to) {
  if (is_thin(matrices)) {
    const Memory values(4 * size_of(matrices));
    unpack_pairs(from, size_of(matrices) / 2, nibbles, values.data());
    return transpose(values.data(), {matrices.count, matrices.columns, matrices.rows}, to);
  }
  const Tiling tiling(matrices);
  with_unpacker(nibbles, [&](auto op) {
    using Op = decltype(op);
    launch(rows_are_words(matrices) ? unpack_tiles<uint32_t, Op> : unpack_tiles<uint8_t, Op>, tiling.tiles(), from,
           tiling, op, static_cast<uint32_t*>(to));
  });
}

}  // namespace sonnx::cuda
