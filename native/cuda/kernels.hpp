// Each function queues kernels on the current device. They give the bits of native/steps/bits.cpp.
//
// Unless it has strides, `from` is dense and starts on a vector. `to` is padded to whole vectors.
// `count` is the number of elements in `from`.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/types.hpp"

namespace sonnx::cuda {

constexpr int kVector = 16;  // bytes in the widest load

struct Axis {
  int64_t size, stride;  // the stride is in bytes
};

struct Matrices {
  int64_t count, rows, columns;  // of the values, not of their packed bytes
};

// How four bits become int32 or, if `scaled`, float32.
struct Nibbles {
  bool is_signed, scaled;
  float scale;
};

// The same array as bytes, in the fewest axes. The last has the stride 1, and is the only one if the array is dense.
std::vector<Axis> merged_bytes(std::vector<Axis> axes, int width);
// Copies elements of `width` bytes, at any address, into row-major order.
void gather(const void* from, const std::vector<Axis>& axes, int width, void* to);

void pack_signs(const void* from, Type type, int64_t count, void* to);
void unpack_signs(const void* from, int64_t count, const void* scales, int64_t rows, void* to);
void pack_codes(const void* from, int64_t count, int bits, void* to);
void unpack_codes(const void* from, int64_t count, int bits, void* to);

void pack_pairs(const void* from, int64_t count, void* to);
void unpack_pairs(const void* from, int64_t count, Nibbles nibbles, void* to);
void pack_pairs_transposed(const void* from, Matrices matrices, void* to);
void unpack_pairs_transposed(const void* from, Matrices matrices, Nibbles nibbles, void* to);

struct MinMax {
  float least = 0, greatest = 0;
};
// This one waits for its kernel. If a value is not finite, neither is one of the two.
MinMax min_max(const void* from, int64_t count);
void pack_range(const void* from, int64_t count, float lowest, float range, void* to);

void encode(const void* from, Type type, int64_t count, Type encoded, void* to);

}  // namespace sonnx::cuda
