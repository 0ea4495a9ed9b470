// A constant right-hand operand, packed once into panels of columns.
#pragma once

#include "runtime/step.hpp"

namespace sonnx {

constexpr int kWidestPanel = 64;  // columns in a panel, on any target

// Settings:
//   weights            [groups, segments, length, columns]. A segment meets one `KSegment` of a row.
//   kind               float32, int8, depthwise (float32 or int16, of length 1), winograd (float32, with a segment for
//                      each tap) or blocks (one group and segment)
// for float32 and blocks, where the weights and the activations are bfloat16:
//   native_bfloat16    multiply them as they are if the CPU can, which makes the kind bfloat16
// for int8:
//   weight_zero        int32 zero points by column
// for winograd, where each point then is a segment, and the taps of a line are cut into pieces that lie end to end:
//   tile               the points and outputs of a `WinogradTile`, and 1 if it is square
// for blocks, which stay as they are until they are multiplied:
//   block              rows to a block
//   scales             [blocks, columns] floats, or e4m3 under a float32 "global_scale"
//   zero_points        [blocks, columns] int8
//   codebook           16 float32 that uint4 codes stand for, in place of zero points
//   dequantized_type   what a dequantized weight is rounded to
//   packed_type        if `weights` is uint8 with two codes of this type in a byte, the first in its low half,
//   packed_axis        along this axis: 2 or 3
struct Weights {
  enum class Kind : uint8_t { float32, bfloat16, int8, depthwise, winograd, blocks };

  explicit Weights(const Settings& settings);
  // Bytes [groups, segments, length, columns] that last for one run, and their zero points, if any, which broadcast to
  // [groups, columns].
  Weights(Context& context, const Tensor& given, const Tensor* zero_points);

  const char* panel(int64_t index) const { return data + index * panel_bytes; }
  int64_t all_columns() const { return groups * columns; }

  bool are_integers() const { return column_total != nullptr; }

  const Kernels* target;
  const GemmKernel* kernel = nullptr;  // blocks have several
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
  WinogradTile tile{};
  int64_t taps = 0;  // of a filter that was transformed

 private:
  void take_shape(const Tensor& given);
  void lay_out_panels(const GemmKernel& chosen);
  template <class Take> void pack_dense(Context& context, const Tensor& given, const Take& take);
  void pack_winograd(const Settings& settings, const Tensor& given);
  void pack_blocks(const Settings& settings, const Tensor& given);

  std::vector<std::shared_ptr<Storage>> memory_;  // of weights that last for one run
};

// Arrays by column are followed by a panel of padding. Where the columns are fewer than that, it repeats them.
void repeat_into_padding(void* values, int64_t size, int64_t columns, int64_t panel);

// A stored copy of a setting with one entry for each column, padded to a whole panel; null if it is absent.
// The setting covers a part of the columns if that `repeats`.
char* by_column(const Settings& settings, const std::string& name, Type type, int64_t columns, int64_t repeats = 1);

// Bytes with their highest bit inverted, which makes int8 of uint8 and the reverse.
Tensor sign_flipped(Context& context, const Tensor& x);

}  // namespace sonnx
