// A constant right-hand operand, packed once into panels of columns.
#pragma once

#include "runtime/step.hpp"

namespace sonnx {

// Settings:
//   weights        [groups, segments, length, columns]. A segment meets one contiguous stretch of a row.
//   kind           floats, integers (int8), depthwise (floats, of length 1) or narrow (one group and segment)
//   weight_zero    for integers: int32 zero points by column
//   block, scales, factors, zero_points, weight_type
//                  for narrow: rows to a block; [blocks, columns] as float32, or e4m3 with a float32 factor
//                  for each column; [blocks, columns] int8; and what a decoded weight is rounded to
//   packed_type, packed_axis
//                  for narrow: `weights` is uint8, with two codes of this 4-bit type in a byte (the first in the
//                  low half) along this axis, 2 or 3
struct Weights {
  enum class Kind : uint8_t { floats, integers, depthwise, narrow };

  explicit Weights(const Settings& settings);

  const char* panel(int64_t index) const { return data + index * panel_bytes; }
  int64_t all_columns() const { return groups * columns; }

  const Kernels* target;
  Kind kind;
  int64_t groups, segments, length, columns;
  int64_t kr = 1;  // elements of K in a word
  int64_t words;   // in a segment, once padded
  int64_t width;   // columns in a panel
  int64_t panels;  // in a group
  int64_t panel_bytes = 0;
  char* data = nullptr;
  const int32_t *column_total = nullptr, *weight_zero = nullptr;
  const uint32_t* column_excess = nullptr;  // see `GemmKernel::pack_b`
  BlockFormat format{};
  const float* factors = nullptr;

 private:
  void pack_dense(const Settings& settings, const Tensor& given);
  void pack_blocks(const Settings& settings, const Tensor& given);
};

// A stored copy of a setting with one entry for each column, padded to a whole panel; null if it is absent.
char* by_column(const Settings& settings, const std::string& name, Type type, int64_t columns);

}  // namespace sonnx
