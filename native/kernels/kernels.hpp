// What each instruction set provides. A kernel runs on one thread, allocates nothing and checks nothing.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gemm/microkernel.hpp"
#include "kernels/attention.hpp"
#include "kernels/pool.hpp"
#include "kernels/types.hpp"
#include "kernels/winograd.hpp"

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
  atan,
  expm1,
  floor,
  round,
  round_f16,
  round_bf16,
  gelu,
  gelu_slope,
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
  prelu,  // x < 0 ? x * slope : x
  // three
  clip,
  select,
  quantize,    // round(x / scale) + zero
  dequantize,  // (x - zero) * scale
};

enum class Reduction : uint8_t { sum, max, min, absmax };

struct Epilogue;
struct Accumulators;
struct Recurrence;
enum class CellStage : uint8_t;
struct Cell;
struct CellRow;
struct IntegerSums;
struct Blend;
struct Resampling;

// (a, b) becomes (a cos - b sin, b cos + a sin), for pairs that are neighbours or lie `pairs` apart.
struct Rotation {
  int64_t pairs;
  bool interleaved;
  bool by_channel;  // the tables have an entry for each channel, and not for each pair
  Type rounded;     // what each product is rounded to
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

  GemmKernel gemm_f32, gemm_u8s8;
  GemmKernel gemm_bf16;  // its `run` is null where the CPU has no such products
  // Floats; bytes and int16 weights; and bytes and int16 weights that all fit in int8.
  GemmKernel depthwise_f32, depthwise_u8, depthwise_u8s8;
  // For weights in a `BlockFormat`. With many float rows, a chunk of them is dequantized for `gemm_f32`.
  GemmKernel gemv, gemm_a8;
  void (*dequantize_panel)(const Tile&, float* to);
  // Copies a [K, columns] matrix with any strides into rows of `stride` floats, padded with zeros to whole vectors.
  void (*pack_columns)(const float* from, int64_t k_size, int columns, int64_t k_stride, int64_t column_stride,
                       float* to, int64_t stride);
  void (*epilogue)(const Epilogue&, const Accumulators&);

  // Strides count elements. `widen` reads `rows` runs of `count` and writes them end to end.
  void (*widen)(const char* from, Type, int64_t rows, int64_t row_stride, int64_t count, int64_t stride, float* to);
  void (*narrow)(const float* from, int64_t count, Type, char* to);
  void (*map)(Op, const float* a, const float* b, const float* c, int64_t count, float* to);
  // `widen` or `narrow` of bytes, with the operation of that name, for a quantization that `is_ordinary`.
  void (*dequantize)(const char* from, Type, int64_t count, Quantization, float* to);
  void (*quantize)(const float* from, int64_t count, Quantization, Type, char* to);
  // to[r][c] = table[from[r][c]], for rows that are `stride` apart in both.
  void (*look_up)(const uint8_t* table, const uint8_t* from, int64_t rows, int64_t stride, int64_t count, uint8_t* to);

  void (*reduce_rows)(Reduction, const float* from, int64_t rows, int64_t count, float* to);
  // Of at least one value. Both are NaN if any value is not finite.
  void (*min_max)(const float* from, int64_t count, float* least, float* greatest);
  void (*softmax)(const float* from, int64_t count, float* to);
  void (*log_softmax)(const float* from, int64_t count, float* to);
  void (*normalize)(const float* from, int64_t count, bool center, float epsilon, const float* gain, const float* bias,
                    float* to);
  void (*rotate)(const Rotation&, const float* from, const float* cos, const float* sin, float* to);

  // These read and write whole multiples of kScoreLanes. The first turns scores into logits, and gives the largest.
  float (*attention_logits)(const LogitRule&, const ScoreRow&);
  // Logits become exp(logit - max). Where `largest` is a new max, the sums and `acc` are rescaled to it.
  void (*softmax_update)(float* logits, int64_t count, float largest, RunningSoftmax&, float* acc, int64_t width);
  void (*scale_row)(float* row, int64_t count, float factor, Type rounded);
  // Attention's two products for a few rows. scores[r][j] = q[r] . key j, and may write kScoreLanes more.
  void (*dot_keys)(const char* const* q, int64_t rows, const KvRows& keys, float* scores, int64_t stride);
  // acc[r] += the sum over j of weights[r][j] * value j.
  void (*add_values)(const char* const* weights, int64_t rows, const KvRows& values, float* acc, int64_t stride);
  // NaN if any value is.
  float (*absmax_of_rows)(const char* from, Type, int64_t rows, int64_t row_stride, int64_t count);

  void (*linear_attention)(const Recurrence&);
  // to[c] = bias[c] + the sum over t of taps[t][c] * weights[t][c], and then SiLU if it `activates`. Bias may be null.
  void (*convolve_taps)(const float* const* taps, int64_t tap_count, Strided weights, const float* bias, bool activates,
                        int64_t channels, float* to);

  void (*update_cell)(CellStage, const Cell&, const CellRow&);
  // One row of A by whole panels of float32 weights that lie end to end. It gives the bits of `gemm_f32`.
  void (*multiply_row)(const float* a, int64_t k_size, const float* weights, int64_t panels, float* to);
  void (*quantize_bytes)(const float* from, int64_t count, float scale, float zero, uint8_t* to);
  void (*dequantize_sums)(const IntegerSums&);

  void (*blend_rows)(const Blend&);
  void (*resample_row)(const Resampling&);

  // sums[c] += the sum over r of a[r][c] * b[r][c].
  void (*add_column_products)(Strided a, Strided b, int64_t rows, int64_t columns, float* sums);
  // Four rows, for the columns of two dense matrices: the means of x and z, the variances of x, and the covariances.
  void (*column_moments)(const float* x, const float* z, int64_t rows, int64_t columns, float* to);

  void (*winograd_input)(const WinogradInput&);
  // Whether all results are finite.
  bool (*winograd_output)(const WinogradOutput&);

  void (*pool_max)(const Pooling&);
  // Gives float32: the sum over the taps in their order, over the divisor. Bytes are dequantized first.
  void (*pool_average)(const Pooling&, Quantization, float divisor);
  // Adds `dy` to the first tap that holds the maximum, in a `dx` that is laid out as the `x` of the taps is.
  void (*pool_max_gradient)(const char* const* taps, int64_t tap_count, int64_t channels, const float* dy,
                            const float* x, float* dx);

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
void add_gemm_f32(Kernels&);
void add_gemm_u8s8(Kernels&);
void add_gemm_bf16(Kernels&);
void add_depthwise(Kernels&);
void add_depthwise_u8s8(Kernels&);
void add_winograd(Kernels&);
void add_epilogue(Kernels&);
void add_weight_only(Kernels&);
void add_gemm_a8(Kernels&);
void add_elementwise(Kernels&);
void add_rows(Kernels&);
void add_attention(Kernels&);
void add_recurrence(Kernels&);
void add_cells(Kernels&);
void add_interpolation(Kernels&);
void add_kv_products(Kernels&);
void add_columns(Kernels&);
void add_pools(Kernels&);
void add_transposes(Kernels&);
void add_bits(Kernels&);
Kernels table();
}  // namespace SONNX_TARGET
#endif

}  // namespace sonnx
