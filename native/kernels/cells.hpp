// What the kernels of RNN, GRU and LSTM are given.
#pragma once

#include <cstdint>

namespace sonnx {

struct CellActivation {
  enum class Kind : uint8_t {
    sigmoid,
    tanh,
    relu,
    hard_sigmoid,
    affine,
    leaky_relu,
    thresholded_relu,
    scaled_tanh,
    softsign
  };
  Kind kind;
  float alpha, beta;
};

// One direction of a layer. Gates lie in ONNX's order: i o f c for LSTM, and z r h for GRU.
struct Cell {
  int64_t size;
  CellActivation f, g, h;
  float clip;  // of the gates' sums; infinite for none
  bool input_forget;
  const float* peepholes;   // may be null
  const float* reset_bias;  // null unless a GRU is linear before its reset gate
};

enum class CellStage : uint8_t {
  rnn,
  lstm,
  // Leaves z in its place among the sums. Linear before reset, the candidate's sums become r (sums + reset_bias).
  // Otherwise c = r h, which the step multiplies by the candidate's weights.
  gru_gates,
  gru_state,
};

// One sequence at one time. The states are updated in place.
struct CellRow {
  const float* projected;  // x W + bias
  float* sums;             // h R
  float *h, *c;
};

// In place, int32 accumulators of one row become (acc - excess - zero * total - weight_zero * row_total) * scale.
struct IntegerSums {
  void* sums;
  int64_t columns;
  const uint32_t* excess;
  const int32_t *column_total, *weight_zero;  // the last may be null
  const float* weight_scale;
  int32_t zero, row_total;
  float scale;
};

}  // namespace sonnx
