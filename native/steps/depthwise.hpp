#pragma once

#include "gemm/gemm.hpp"
#include "steps/window.hpp"

namespace sonnx {

// Where the windows of a convolution fall on its input, and which rows of the output they make.
struct Sweep {
  Dims output, before;  // `before` may be negative
  // The window at position p, counted with the image's number, makes row `first + p . strides`.
  int64_t first;
  Dims strides;
};

// `x` has its channels last and dense lines, and a vector may be read past its end.
void run_depthwise(Context& context, const Weights& weights, const Epilogue& epilogue, const Window& window,
                   const Tensor& x, const Sweep& sweep);

}  // namespace sonnx
