// Sums over rows whose columns are contiguous, as in a global pool over channels last.
#pragma once

#include <vector>

#include "runtime/context.hpp"

namespace sonnx {

// `x` is floats or bytes. Its last `reduced` axes are summed, and the one before them is contiguous. A sum is made of
// partial sums of a fixed length, which keeps it accurate, and the same for any number of threads.
inline void sum_columns(Context& context, const Tensor& x, Quantization q, int reduced, float divisor,
                        const Tensor& y) {
  constexpr int64_t kPart = 128;
  const int last = x.rank() - reduced - 1;
  const Dims outer = x.shape.part(0, last), inner = x.shape.part(last + 1, x.rank());
  const Dims strides = x.strides.part(last + 1, x.rank());
  const int64_t count = inner.product(), width = x.shape[last], parts = divide_up(count, kPart);
  const Tensor sums = parts > 1 ? context.allocate(Type::f32, {outer.product(), parts, width}) : y;
  context.each(outer.product() * parts, std::min(count, kPart) * width / 2, [&](int64_t task, int) {
    const int64_t first = task % parts * kPart, length = std::min(kPart, count - first);
    const int64_t corner = offset_of(task / parts, outer, x.strides);
    const char* rows[kPart];
    for (int64_t i = 0; i < length;) {
      int64_t at = corner + offset_of(first + i, inner, strides);
      for (int64_t left = inner[-1] - (first + i) % inner[-1]; left > 0 && i < length; --left, at += strides[-1])
        rows[i++] = x.at(at);
    }
    context.kernels.pool_average({rows, length, x.type, width, sums.at(task * width)}, q, parts > 1 ? 1 : divisor);
  });
  if (parts > 1) sum_columns(context, sums.permuted({0, 2, 1}), {}, 1, divisor, y);
}

}  // namespace sonnx
