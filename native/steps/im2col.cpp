#include "steps/im2col.hpp"

#include <cstring>

namespace sonnx {

Tensor padded(Context& context, const Tensor& x, const Window::Fit& fit, int fill, bool needs_slack) {
  Dims shape = x.shape;
  for (int i = 0; i < fit.output.size(); ++i) shape[i + 1] += fit.before[i] + fit.after[i];
  if (shape == x.shape) return needs_slack ? context.copied(x) : context.dense(x);
  Tensor y = context.allocate(x.type, shape);
  const int64_t size = size_of(x.type);
  if (!x.is_dense()) {
    std::memset(y.data, fill, y.count() * size);
    Tensor inside = y;
    for (int i = 0; i < fit.output.size(); ++i) inside = inside.sliced(i + 1, fit.before[i], x.shape[i + 1]);
    context.copy(x, inside);
    return y;
  }
  const int last = x.rank() - 2;
  const int64_t pixel = shape[-1] * size, line = shape[last] * pixel;
  const int64_t left = fit.before[-1] * pixel, middle = x.shape[last] * pixel;
  const Dims steps = dense_strides(x.shape, Dims::counting(x.rank()));
  context.each(shape.part(0, last).product(), line / 2, [&](int64_t index, int) {
    char* to = y.data + index * line;
    int64_t offset = 0;
    for (int64_t i = last - 1, rest = index; i >= 0; rest /= shape[i--]) {
      const int64_t at = rest % shape[i] - (i ? fit.before[i - 1] : 0);
      if (at < 0 || at >= x.shape[i]) return static_cast<void>(std::memset(to, fill, line));
      offset += at * steps[i];
    }
    std::memset(to, fill, left);
    std::memcpy(to + left, x.at(offset), middle);
    std::memset(to + left + middle, fill, line - left - middle);
  });
  return y;
}

Rows im2col(const Tensor& x, const Window& window, const Window::Fit& fit, int64_t joined, int64_t groups) {
  const int64_t size = size_of(x.type), taps = window.kernel.product();
  const Dims steps = dense_strides(x.shape, Dims::counting(x.rank()));
  Rows rows{x.data, x.type, Dims{x.shape[0]} + fit.output, {steps[0] * size}, {}, x.shape[-1] / groups * size};
  Dims tap_strides;
  for (int i = 0; i < window.rank; ++i) {
    rows.strides.push(times(steps[i + 1] * size, window.strides[i]));
    tap_strides.push(times(steps[i + 1] * size, window.dilations[i]));
  }
  for (int64_t tap = 0; tap < taps; tap += joined) rows.segments.push_back(offset_of(tap, window.kernel, tap_strides));
  return rows;
}

}  // namespace sonnx
