// The seam between the GEMM driver and the instruction sets. docs/kernels.md has pictures of the layouts.
#pragma once

#include <cstdint>

#include "kernels/types.hpp"

namespace sonnx {

// Up to this many rows of a GEMM, or queries of a head, each gets the bits that it would get alone.
constexpr int kFewRows = 8;
// Panels this wide are too few to share out evenly, so a tile of one row may be either half of one.
constexpr int kHalvedPanel = 64;

// A contiguous part of a row of A. K is counted in words of `GemmKernel::kr` elements.
struct KSegment {
  int64_t offset;  // bytes from the row's start
  int64_t words;
};

// How a panel of quantized or 16-bit weights is stored: blocks of `block` rows of B, one after the other.
//   [a scale for each column][an int8 zero point for each column][codes]      weight = (code - zero) * scale
// Float codes of 8 or 16 bits go row by row. int8 codes go four rows to a 32-bit word for each column, and those of
// 4 bits eight rows: byte j holds row j in its low half, and row j + 4 in its high half.
struct BlockFormat {
  Type codes;        // u4, e2m1, i8, e4m3, f16 or bf16
  Type scales;       // f32, f16, bf16, or e4m3 under a global scale; opaque for none
  Type rounded;      // what a dequantized weight is rounded to
  bool zero_points;  // whether blocks hold them
  int zero;          // if not, the zero point of all u4 codes
  int block;         // a multiple of 8
  int64_t block_bytes;
  const float* codebook = nullptr;  // if not null, the values of the 16 u4 codes
};

// The usual epilogue of a float32 layer, which a microkernel applies to its registers:
//   output = clip(acc * scale + bias + operand)
// Pointers are to the tile's first row and column, and all but `output` may be null. Strides count elements.
struct InlineEpilogue {
  float* output;
  const float *scale, *bias, *operand;
  int64_t stride, operand_stride;
  bool clips;
  float low, high;
};

// acc[r][c] (+)= sum over k of A[r][k] * B[k][c]. Row r of A is its segments, end to end.
struct Tile {
  const char* const* rows;
  int row_count;
  const KSegment* segments;
  int segment_count;
  const char* weights;    // B: for each word of K, a word for each column
  int64_t weight_stride;  // bytes from one word of K to the next
  int columns;            // at most `nr`; whole vectors are read and written
  void* acc;              // float32 or int32
  int64_t acc_stride;
  bool accumulate;
  const char* upcoming;        // memory to prefetch meanwhile; may be null
  int64_t upcoming_bytes = 0;  // by default, as many as `weights` holds

  // What `GemmKernel::prepare_a` made of the rows.
  const char* prepared = nullptr;
  int64_t prepared_stride = 0;  // bytes
  // For weights in blocks. The one segment covers whole blocks, and `acc_stride` is `nr`.
  const BlockFormat* format = nullptr;
  const float* global_scales = nullptr;
  int64_t first_column = 0;  // in the panel
  // For a depthwise convolution: column c reads only element `first_channel + c` of each segment. Whole vectors are
  // read, and `acc_stride` is `nr`.
  int64_t first_channel = 0;
  // For `gemm_f32` and `depthwise_f32`, and columns that fill their vectors. Nothing is then stored in `acc`.
  const InlineEpilogue* epilogue = nullptr;
};

// A part of B as the model holds it. Strides count elements.
struct UnpackedB {
  const char* data;
  int64_t k_size;
  int columns;
  int64_t k_stride, column_stride;
};

// For integer weights, by column: their sum, and whatever `GemmKernel::run` leaves in the accumulators beyond the
// product.
struct ColumnSums {
  uint32_t *total, *excess;
};

// How one instruction set multiplies one pair of operand types. The members after `run` may be null.
struct GemmKernel {
  int mr, nr;   // the rows and columns of the register tile; `run` takes any number of rows
  int kr;       // the elements of K in a word
  Type a_type;  // of the elements that `run` reads
  void (*run)(const Tile&);

  // Writes words for `width` columns to zeroed memory, and adds to the sums. Null for weights in a `BlockFormat`, which
  // all kernels share.
  void (*pack_b)(const UnpackedB&, char* to, int64_t width, ColumnSums) = nullptr;
  // Bytes to `a_type`, where that is another type.
  void (*convert_a)(const uint8_t* from, int64_t count, char* to) = nullptr;
  // The sum of `count` integers of `a_type`.
  uint32_t (*sum_a)(const char* from, int64_t count) = nullptr;
  // Work on the rows that is done once for all panels, into `prepared_bytes` for each, end to end. The tile covers all
  // of K.
  int64_t (*prepared_bytes)(const Tile&) = nullptr;
  void (*prepare_a)(const Tile&, char* to) = nullptr;

  __attribute__((always_inline)) void operator()(const Tile& tile) const { run(tile); }
};

}  // namespace sonnx
