// What each instruction set provides. A kernel runs on one thread, allocates nothing and checks nothing.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/types.hpp"

namespace sonnx {

enum class Op : uint8_t {
  // one operand
  copy,
  neg,
  abs,
  sqrt,
  reciprocal,
  exp,
  log,
  sin,
  cos,
  erf,
  tanh,
  sigmoid,
  floor,
  round,
  round_f16,
  round_bf16,
  gelu,
  gelu_tanh,
  silu,
  hard_swish,
  // two
  add,
  sub,
  mul,
  div,
  pow,
  max,
  min,
  less,
  less_equal,
  equal,
  // three
  clip,
  select,
  quantize,    // round(x / scale) + zero
  dequantize,  // (x - zero) * scale
};

enum class Reduction : uint8_t { sum, max, min, absmax };

// A contiguous part of a row of A. K is counted in words: one float, or four 8-bit integers.
struct KSegment {
  int64_t offset;  // bytes from the row's start
  int64_t words;
};

// acc[r][c] (+)= sum over k of A[r][k] * B[k][c]. Row r of A is its segments end to end; B is `weights`.
struct Tile {
  const char* const* rows;
  int row_count;
  const KSegment* segments;
  int segment_count;
  const char* weights;    // a word for each column, for each word of the rows
  int64_t weight_stride;  // bytes
  int columns;            // at most a panel; whole vectors are read and written
  void* acc;
  int64_t acc_stride;  // words
  bool accumulate;
  const char* upcoming;             // memory to fetch meanwhile, as much as `weights` holds; may be null
  const int32_t* starts = nullptr;  // for each row: see `row_correction`
};

// How the weights of a panel are stored narrow. Each block of `block` rows holds a scale for each column,
// then an int8 zero point for each column if there are any, then its codes. Codes of 8 or 16 bits go row by
// row. Nibbles go eight rows to a 32-bit word: byte j holds row j in its low half and row j + 4 above it.
struct BlockFormat {
  Type codes;    // e2m1, i4, u4, i8, e4m3, f16 or bf16
  Type scales;   // f32, or e4m3 under a factor for each column; opaque for none
  Type rounded;  // what a decoded weight is rounded to
  bool zero_points;
  int block;  // a multiple of 8
  int64_t block_bytes;
};

struct BlockPanel {
  const BlockFormat* format;
  const char* blocks;
  int64_t block_count;
  const float* factors;
};

// Activations quantized to int8 in blocks of 16 or 32.
struct QuantizedRows {
  int8_t* codes;
  float* scales;
  int32_t* starts;  // what each block's sums start from
};

// What turns accumulators into results, in this order. Null and zero members are skipped.
struct Epilogue {
  // Integer sums only: sum + offset[c] - input_zero * column_total[c] - weight_zero[c] * row_total[r].
  const int32_t *offset, *column_total, *weight_zero;
  int32_t input_zero;
  const float *scale, *bias;
  Type rounded;  // what the result of each stage is rounded to
  bool round_before_bias;
  // A quantization that is undone at once: clamp(round(x), inner_low, inner_high) * inner_scale.
  float inner_low, inner_high, inner_scale;
  // (operand - operand_zero) * operand_scale is added before the activation, or multiplies after it.
  const char* operand;
  Type operand_type;
  float operand_zero, operand_scale;
  bool operand_multiplies;
  Op activation;
  float low, high;  // for clip
  // An 8-bit output is round(x / divisor) + output_zero.
  float divisor, output_zero;
  char* output;
  Type output_type;
  int64_t stride;  // elements from row to row, of the operand and the output
};

struct Accumulators {
  const void* values;  // a panel for each row
  const int32_t* row_total;
  int64_t first_row, first_column;
  int rows, columns;
};

struct Scores {
  float scale;
  const float* mask;  // added; may be null
  // The stages whose bit is set round to `rounded`: the product, the scaling, the masking and the softmax.
  Type rounded;
  int stages;
};

struct Strided {
  const float* data;
  int64_t stride;  // floats from row to row
};

struct Transpose {
  static constexpr int64_t kSide = 64;  // the most rows and columns
  const char* from;
  char* to;
  int64_t rows, columns, from_stride, to_stride;  // in elements
};

struct Kernels {
  const char* name;
  int lanes, panel;
  int dot_offset;  // what `gemm_u8s8` takes from every unsigned row entry

  void (*gemm_f32)(const Tile&);
  void (*gemm_u8s8)(const Tile&);
  // Only on a target that multiplies in pairs. Its rows are bytes widened to uint16, its words of weights are in the
  // order 0, 2, 1, 3, and its sums start from this and hold an excess for the column, of w0 w2 + w1 w3 over all words.
  int32_t (*row_correction)(const char* row, const KSegment* segments, int segment_count);
  // Copies a [depth, columns] matrix with any strides into rows of `stride` floats, padded with zeros.
  void (*pack_columns)(const float* from, int64_t k_size, int columns, int64_t k_stride, int64_t column_stride,
                       float* to, int64_t stride);
  void (*epilogue)(const Epilogue&, const Accumulators&);

  void (*dequantize_panel)(const BlockPanel&, float* weights);
  void (*gemv)(const BlockPanel&, const float* row, float* sums);
  bool quantizes_one_row;  // false where `gemv` already keeps up with the memory
  void (*quantize_row)(const float* row, int64_t blocks, int block, const QuantizedRows&);
  void (*gemm_w4a8)(const BlockPanel&, const QuantizedRows&, int rows, float* sums);

  // Strides count elements. `widen` reads `rows` runs of `count` and writes them end to end.
  void (*widen)(const char* from, Type, int64_t rows, int64_t row_stride, int64_t count, int64_t stride, float* to);
  void (*narrow)(const float* from, int64_t count, Type, char* to);
  void (*map)(Op, const float* a, const float* b, const float* c, int64_t count, float* to);

  void (*reduce_rows)(Reduction, const float* from, int64_t rows, int64_t count, float* to);
  // Of at least one value. Both are NaN if any value is not finite.
  void (*min_max)(const float* from, int64_t count, float* least, float* greatest);
  void (*softmax)(const float* from, int64_t count, const Scores&, float* to);
  void (*normalize)(const float* from, int64_t count, bool center, float epsilon, const float* gain, const float* bias,
                    float* to);
  void (*rotate)(const float* from, const float* cos, const float* sin, int64_t half, Type rounded, float* to);

  // sums[c] += the sum over r of a[r][c] * b[r][c].
  void (*add_column_products)(Strided a, Strided b, int64_t rows, int64_t columns, float* sums);
  // Four rows, for the columns of two dense matrices: the means of x and z, the variances of x, and the covariances.
  void (*column_moments)(const float* x, const float* z, int64_t rows, int64_t columns, float* to);

  // Over the channels that lie at each of `taps`.
  void (*pool_max)(const char* const* taps, int64_t tap_count, Type, int64_t channels, char* to);
  // to[c] = (sum over t of taps[t][c]) / divisor. Also the general sum of vectors.
  void (*sum_vectors)(const char* const* taps, int64_t tap_count, Type, int64_t channels, float divisor, char* to);
  // Adds `dy` to the first tap that holds the maximum, in a `dx` that is laid out as the `x` of the taps is.
  void (*pool_max_gradient)(const char* const* taps, int64_t tap_count, int64_t channels, const float* dy,
                            const float* x, float* dx);
  // A tile in which column c reads only channel c of each segment. Weights are floats; uint8 rows give int32 sums.
  void (*depthwise)(const Tile&, Type type, float input_zero);

  // to[c][r] = from[r][c], for elements of one byte and of four.
  void (*transpose_bytes)(const Transpose&);
  void (*transpose_words)(const Transpose&);

  // Counts are of packed bytes.
  void (*pack_signs)(const char* from, Type, int64_t count, uint8_t* to);
  void (*unpack_signs)(const uint8_t* from, int64_t count, float scale, float* to);
  void (*pack_codes)(const uint8_t* from, int bits, int64_t count, uint8_t* to);
  void (*unpack_codes)(const uint8_t* from, int bits, int64_t count, uint8_t* to);
  void (*pack_pairs)(const int32_t* high, const int32_t* low, int64_t count, uint8_t* to);  // null low: adjacent
  // Without `low`, both halves go side by side to `high`. A `scale` makes floats.
  void (*unpack_pairs)(const uint8_t* from, int64_t count, bool is_signed, const float* scale, void* high, void* low);
  void (*pack_range)(const float* from, int64_t count, float lowest, float range, uint8_t* to);
};

#ifdef SONNX_TARGET
namespace SONNX_TARGET {
void add_dense_gemm(Kernels&);
void add_epilogue(Kernels&);
void add_weight_only_gemm(Kernels&);
void add_w4a8_gemm(Kernels&);
void add_elementwise(Kernels&);
void add_rows(Kernels&);
void add_columns(Kernels&);
void add_windows(Kernels&);
void add_transposes(Kernels&);
void add_bits(Kernels&);
Kernels table();
}  // namespace SONNX_TARGET
#endif

}  // namespace sonnx
