// How a reduction divides the axes of its input.
#pragma once

#include "runtime/tensor.hpp"

namespace sonnx {

struct Reduced {
  // Over `axes` or, if there are none, over all from `first_axis` on.
  Reduced(const Tensor& x, const Dims& axes, int64_t first_axis, bool keep_dims) {
    Dims marks = Dims::filled(x.rank(), 0);
    for (const int64_t axis : axes) require(marks[x.axis(axis)]++ == 0, "distinct axes");
    for (int i = 0; i < x.rank(); ++i) {
      const bool goes = axes.size() ? marks[i] != 0 : i >= first_axis;
      (goes ? reduced : kept).push(i);
      if (keep_dims || !goes) shape.push(goes ? 1 : x.shape[i]);
    }
    count = x.shape.in_order(reduced).product();
    require(count > 0, "something to reduce");
  }

  Dims kept, reduced;  // axes of the input
  Dims shape;          // of the result
  int64_t count;       // of the elements that make one result
};

}  // namespace sonnx
