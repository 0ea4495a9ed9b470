// im2col without the copy: the windows of a convolution as the rows of a matrix, read where they lie.
#pragma once

#include "gemm/gemm.hpp"
#include "steps/window.hpp"

namespace sonnx {

// In all of these, `x` has its channels last, in shape too.

// Whether the pixels along the last spatial axis lie end to end.
bool has_dense_lines(const Tensor& x);

// The results have dense lines. With `needs_slack`, a vector may be read past their end.
Tensor readable(Context& context, const Tensor& x, bool needs_slack);
Tensor padded(Context& context, const Tensor& x, const Window::Fit& fit, int fill, bool needs_slack);

// Of an `x` that is padded. A segment covers `joined` taps that lie side by side.
Rows im2col(const Tensor& x, const Window& window, const Window::Fit& fit, int64_t joined, int64_t groups);

}  // namespace sonnx
