// A constant right-hand operand, packed once into panels of columns.
#pragma once

#include "runtime/step.hpp"

namespace sonnx {

// Settings:
//   weights            [groups, segments, length, columns]. A segment meets one `KSegment` of a row.
//   kind               float32, int8, depthwise (float32, of length 1) or blocks (one group and segment)
// for int8:
//   weight_zero        int32 zero points by column
// for blocks, which stay as they are until they are multiplied:
//   block              rows to a block
//   scales             [blocks, columns] floats, or e4m3 under a float32 "global_scale"
//   zero_points        [blocks, columns] int8
//   codebook           16 float32 that uint4 codes stand for, in place of zero points
//   dequantized_type   what a dequantized weight is rounded to
//   packed_type        if `weights` is uint8 with two codes of this type in a byte, the first in its low half,
//   packed_axis        along this axis: 2 or 3
struct Weights {
  enum class Kind : uint8_t { float32, int8, depthwise, blocks };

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
  const float* global_scales = nullptr;

 private:
  void pack_dense(const Settings& settings, const Tensor& given);
  void pack_blocks(const Settings& settings, const Tensor& given);
};

// A stored copy of a setting with one entry for each column, padded to a whole panel; null if it is absent.
char* by_column(const Settings& settings, const std::string& name, Type type, int64_t columns);

}  // namespace sonnx
