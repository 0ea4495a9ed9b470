#include "steps/im2col.hpp"

#include <cstring>

namespace sonnx {

namespace {

constexpr int64_t kFewChannels = 4;

// A line of an image whose few channels lie in planes, as a network's input does.
template <class Word> void interleave(const Tensor& x, int64_t offset, char* line) {
  const Word* __restrict from = x.as<Word>() + offset;
  Word* __restrict to = reinterpret_cast<Word*>(line);
  const int64_t width = x.shape[-2], plane = x.strides[-1];
  const auto copy = [&](auto channels) {
    for (int64_t i = 0; i < width; ++i) {
      for (int64_t c = 0; c < channels; ++c) to[i * channels + c] = from[c * plane + i];
    }
  };
  x.shape[-1] == 3 ? copy(std::integral_constant<int64_t, 3>{}) : copy(x.shape[-1]);
}

}  // namespace

bool has_dense_lines(const Tensor& x) {
  return (x.shape[-1] == 1 || x.strides[-1] == 1) && (x.shape[-2] == 1 || x.strides[-2] == x.shape[-1]);
}

Tensor readable(Context& context, const Tensor& x, bool needs_slack) {
  return has_dense_lines(x) && (!needs_slack || x.storage->own_bytes > 0) ? x : context.copied(x);
}

Tensor padded(Context& context, const Tensor& x, const Window::Fit& fit, int fill, bool needs_slack) {
  Dims shape = x.shape;
  for (int i = 0; i < fit.output.size(); ++i) shape[i + 1] += fit.before[i] + fit.after[i];
  if (shape == x.shape) return readable(context, x, needs_slack);
  Tensor y = context.allocate(x.type, shape);
  const int64_t size = size_of(x.type);
  const bool is_planar =
      !has_dense_lines(x) && x.strides[-2] == 1 && x.shape[-1] <= kFewChannels && (size == 1 || size == 4);
  if ((!has_dense_lines(x) && !is_planar) || x.count() == 0) {
    std::memset(y.data, fill, y.count() * size);
    Tensor inside = y;
    for (int i = 0; i < fit.output.size(); ++i) inside = inside.sliced(i + 1, fit.before[i], x.shape[i + 1]);
    context.copy(x, inside);
    return y;
  }
  const int last = x.rank() - 2;
  const int64_t pixel = shape[-1] * size, line = shape[last] * pixel;
  const int64_t left = fit.before[-1] * pixel, middle = x.shape[last] * pixel;
  context.each(shape.part(0, last).product(), line / 4, [&](int64_t index, int) {
    char* to = y.data + index * line;
    int64_t offset = 0;
    for (int64_t i = last - 1, rest = index; i >= 0; rest /= shape[i--]) {
      const int64_t at = rest % shape[i] - (i ? fit.before[i - 1] : 0);
      if (at < 0 || at >= x.shape[i]) return static_cast<void>(std::memset(to, fill, line));
      offset += at * x.strides[i];
    }
    std::memset(to, fill, left);
    if (!is_planar) {
      std::memcpy(to + left, x.at(offset), middle);
    } else if (size == 1) {
      interleave<uint8_t>(x, offset, to + left);
    } else {
      interleave<uint32_t>(x, offset, to + left);
    }
    std::memset(to + left + middle, fill, line - left - middle);
  });
  return y;
}

Rows im2col(const Tensor& x, const Window& window, const Window::Fit& fit, int64_t joined, int64_t groups) {
  const int64_t size = size_of(x.type), taps = window.kernel.product();
  const Dims& steps = x.strides;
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
