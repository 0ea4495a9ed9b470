#pragma once

#include "runtime/context.hpp"

namespace sonnx {

// Of dense float32 of one shape with the channels last. Gives four rows with an entry for each channel: the mean of
// x, the mean of z, the variance of x, and the covariance of the two.
Tensor column_moments(Context& context, const Tensor& x, const Tensor& z);

}  // namespace sonnx
