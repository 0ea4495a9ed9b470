// What is done to the accumulators of a GEMM before they are stored: a short list of `map`'s operations.
#pragma once

#include "kernels/kernels.hpp"

namespace sonnx {

// x = op(x, b, c), with as many arguments as `op` takes.
struct EpilogueOp {
  // Where b comes from. `scale` is by column too, but is an input of the step.
  enum class Source : uint8_t { number, column, scale, operand };

  Op op;
  Source source;
  float b, c;
  const float* column;  // padded to a whole panel
};

// The list that most layers have, which the fast paths take without interpreting it. Each part may be missing:
//   mul scale; add bias; clip inner_low inner_high, round, mul inner_scale; add operand; clip low high;
//   quantize divisor zero
struct CommonEpilogue {
  bool matches;
  const float *scale, *bias;
  bool requantizes, adds_operand, clips, quantizes;
  float inner_low, inner_high, inner_scale, low, high, divisor, zero;
};

struct Epilogue {
  static constexpr int kMostOps = 16;

  // Integer accumulators, for which `offset` is not null, first become the true sums:
  //   acc + offset[c] - input_zero * column_total[c] - weight_zero[c] * row_total[r]
  const int32_t *offset, *column_total, *weight_zero;
  int32_t input_zero;

  EpilogueOp ops[kMostOps];
  int op_count;
  CommonEpilogue common;
  decltype(Kernels::map) map;  // for operations that are too rare to inline

  // A matrix laid out as the output is. Bytes are read as (operand - operand_zero) * operand_scale.
  const char* operand;
  Type operand_type;
  float operand_zero, operand_scale;

  char* output;
  Type output_type;
  int64_t stride;  // elements from row to row
};

struct Accumulators {
  const void* values;  // a panel for each row
  const int32_t* row_total;
  int64_t first_row, first_column;
  int rows, columns;
};

class Settings;
struct Weights;

// All but what changes from call to call. Settings:
//   epilogue       such as "mul s; add operand; clip low high". An argument is "operand", "scale", or the name of a
//                  float32 setting: one number or, for a first argument, one for each column
//   offset         int32 by column, for integer accumulators only
//   operand_zero, operand_scale, output_type
Epilogue make_epilogue(const Settings& settings, const Weights& weights);
// Gives the argument "scale" its values for one call.
void bind_scale(Epilogue& epilogue, const float* by_column);

}  // namespace sonnx
