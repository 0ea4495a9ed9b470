// im2col without the copy: the windows of a convolution as the rows of a matrix, read where they lie.
#pragma once

#include "gemm/gemm.hpp"
#include "steps/window.hpp"

namespace sonnx {

// `x` has its channels last, in shape too. With `needs_slack`, a vector may be read past the result's end.
Tensor padded(Context& context, const Tensor& x, const Window::Fit& fit, int fill, bool needs_slack);

// Of an `x` that is padded. A segment covers `joined` taps that lie side by side.
Rows im2col(const Tensor& x, const Window& window, const Window::Fit& fit, int64_t joined, int64_t groups);

}  // namespace sonnx
