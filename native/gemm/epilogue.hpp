// What is done to the accumulators of a GEMM before they are stored: a short list of `map`'s operations.
#pragma once

#include "gemm/microkernel.hpp"
#include "kernels/kernels.hpp"

namespace sonnx {

// x = op(x, b, c), with as many arguments as `op` takes, but `copy` is x = b.
struct EpilogueOp {
  // Where b comes from. `scale` is by column too, but is an input of the step. `earlier` is what x was before the
  // operation numbered `position`, which then `keeps_x`.
  enum class Source : uint8_t { number, column, scale, operand, earlier };

  Op op;
  Source source;
  bool keeps_x;
  int position;
  float b, c;
  const float* column;  // padded to a whole panel
  int c_position = -1;  // if c is an earlier x too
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
  static constexpr int kMostOps = 32;

  // Integer accumulators, for which `offset` is not null, first become the true sums:
  //   acc + offset[c] - input_zero * column_total[c] - weight_zero[c] * row_total[r]
  const int32_t *offset, *column_total, *weight_zero;
  int32_t input_zero;

  EpilogueOp ops[kMostOps];
  int op_count;
  CommonEpilogue common;
  const uint8_t* table;  // if not null, stored bytes are replaced by these 256
  Type table_type;
  const Kernels* kernels;  // for the table, and for operations that are too rare to inline

  // A matrix of the output's shape. Bytes are read as (operand - operand_zero) * operand_scale.
  const char* operand;
  Type operand_type;
  float operand_zero, operand_scale;

  char* output;
  Type output_type;
  int64_t stride, operand_stride;  // elements from row to row
};

struct Accumulators {
  void* values;  // a panel for each row; they may be overwritten
  const int32_t* row_total;
  int64_t first_row, first_column;
  int rows, columns;
  int64_t row_step = 1;  // in the output and the operand
};

// Whether it is  clip(acc * scale + bias + operand)  in float32. Each target needs its own copy of the code.
__attribute__((always_inline)) inline bool is_common_in_floats(const Epilogue& e) {
  const CommonEpilogue& common = e.common;
  return common.matches && e.output_type == Type::f32 && !common.requantizes && !common.quantizes &&
         (!common.adds_operand || e.operand_type == Type::f32);
}

inline InlineEpilogue inlined(const Epilogue& e, int64_t row, int64_t column, int64_t row_step) {
  const CommonEpilogue& common = e.common;
  const auto* operand = reinterpret_cast<const float*>(e.operand);
  return {reinterpret_cast<float*>(e.output) + row * e.stride + column,
          common.scale ? common.scale + column : nullptr,
          common.bias ? common.bias + column : nullptr,
          common.adds_operand ? operand + row * e.operand_stride + column : nullptr,
          row_step * e.stride,
          row_step * e.operand_stride,
          common.clips,
          common.low,
          common.high};
}

class Settings;
struct Weights;

// All but what changes from call to call. Settings:
//   epilogue       such as "mul s; add operand; clip low high". An argument is the name of a float32
//                  setting with one number. It may be "@3" for x as it was before operation 3. A first one may also be
//                  "operand", "scale", or a setting with a number for each column
//   table          256 bytes of the result's type, indexed by the bits of "output_type"
//   offset         int32 by column, for integer accumulators only
//   operand_zero, operand_scale, output_type
// Those by column may hold a part of the columns, which `repeats`.
Epilogue make_epilogue(const Settings& settings, const Weights& weights, int64_t repeats = 1);
// For integer weights that are not known yet, and so with nothing by column.
Epilogue make_integer_epilogue(const Settings& settings);
// Gives the argument "scale" its values for one call, padded by `repeat_into_padding`.
void bind_scale(Epilogue& epilogue, const float* by_column);

}  // namespace sonnx
