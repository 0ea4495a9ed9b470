// What is done to the accumulators of a GEMM before they are stored.
#pragma once

#include "kernels/kernels.hpp"

namespace sonnx {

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

}  // namespace sonnx
