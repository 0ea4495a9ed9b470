// Convolutions, channels last. Once the input is padded, a window is a few contiguous stretches at fixed
// offsets from its corner, so the product reads them where they lie and no patch is ever copied.
#include <cstring>

#include "steps/product.hpp"
#include "steps/window.hpp"

namespace sonnx {
namespace {

// `x` has its channels last, in shape too.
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

// The weights have a segment for each tap, or for each line of taps along the last axis.
Step convolution(const Settings& settings) {
  const Product product(settings);
  const Window window(settings);
  const Weights& packed = product.weights();
  const int64_t taps = window.kernel.product(), joined = packed.segments == taps ? 1 : window.kernel[-1];
  const bool depthwise = packed.kind == Weights::Kind::depthwise;
  require(packed.kind != Weights::Kind::narrow && !window.ceil, "a convolution of floats or integers");
  require(packed.segments * joined == taps && packed.length % joined == 0, "weights of the window's size");
  require(joined == 1 || (packed.groups == 1 && window.dilations[-1] == 1), "taps that lie side by side");
  const int64_t channels = depthwise ? packed.columns : packed.groups * packed.length / joined;

  return [=](Context& context, Values& v) {
    const Weights& w = product.weights();
    const Window::Fit fit = window.fit(v[0]);
    require(v[0].shape[1] == channels, "as many channels as the weights have");
    const Dims order = window.channels_last();
    const bool reads_past = w.kind == Weights::Kind::integers && w.length % 4 != 0;
    const int fill = is_byte(v[0].type) ? Product::zero_of(v) : 0;
    const Tensor given = product.as_operand(context, v[0]).permuted(order);
    const Tensor x = product.for_kernel(context, padded(context, given, fit, fill, reads_past));

    const int64_t size = size_of(x.type);
    const Dims steps = dense_strides(x.shape, Dims::counting(x.rank()));
    Rows rows{x.data, x.type, Dims{x.shape[0]} + fit.output, {steps[0] * size}, {}, channels / w.groups * size};
    Dims tap_strides;
    for (int i = 0; i < window.rank; ++i) {
      rows.strides.push(times(steps[i + 1] * size, window.strides[i]));
      tap_strides.push(times(steps[i + 1] * size, window.dilations[i]));
    }
    for (int64_t tap = 0; tap < taps; tap += joined)
      rows.segments.push_back(offset_of(tap, window.kernel, tap_strides));
    v.set(product(context, v, rows, Dims{x.shape[0], w.all_columns()} + fit.output, order));
  };
}

// Every input pixel is multiplied into one contribution for each tap, and each output pixel sums those that
// land on it. Weights are [groups, 1, channels, taps * outputs]; "extra" is added to the output's size.
Step transposed_convolution(const Settings& settings) {
  const Product product(settings);
  const Window window(settings);
  const Weights& packed = product.weights();
  const int64_t taps = window.kernel.product(), outputs = packed.columns / taps;
  const Dims extra = settings.integers("extra");
  require(packed.kind == Weights::Kind::floats && packed.segments == 1 && outputs * taps == packed.columns,
          "weights of the window's size");
  require(extra.size() == window.rank && settings.type("output_type") == Type::f32, "an extra size for each axis");
  const char* bias = by_column(settings, "output_bias", Type::f32, packed.groups * outputs);

  return [=](Context& context, Values& v) {
    const Weights& w = product.weights();
    require(v.size() == 1 && v[0].rank() == window.rank + 2 && v[0].shape[1] == w.groups * w.length && v[0].count() > 0,
            "an input with the weights' channels and the window's axes");
    const Tensor x = context.dense(product.as_operand(context, v[0]).permuted(window.channels_last()));
    const Dims input = x.shape.part(1, window.rank + 1);
    Dims output;
    for (int i = 0; i < window.rank; ++i) {
      output.push(times(input[i] - 1, window.strides[i]) + window.extent(i) + times(extra[i], 1) - window.before[i] -
                  window.after[i]);
    }
    const Tensor y = context.allocate(Type::f32, Dims{x.shape[0], w.groups * outputs} + output, window.channels_last());
    const Rows rows{x.data, x.type, {x.count() / x.shape[-1]}, {4 * x.shape[-1]}, {0}, 4 * w.length};
    const Tensor parts = product(context, v, rows, rows.shape + Dims{w.all_columns()}, {0, 1});

    const int64_t pixels = output.product(), room = taps + 16;
    std::vector<const char*> lists(context.team.size() * room);
    context.each(x.shape[0] * pixels, w.groups * outputs * taps, [&](int64_t pixel, int thread) {
      const char** list = lists.data() + thread * room;
      int64_t count = 1, pixel_stride = w.all_columns(), tap_stride = outputs;
      list[0] = parts.at(pixel / pixels * input.product() * pixel_stride);
      for (int64_t i = window.rank - 1, rest = pixel; i >= 0; rest /= output[i--]) {
        count = branch(list, count, window.kernel[i], [&](int64_t tap) {
          const int64_t at = rest % output[i] + window.before[i] - tap * window.dilations[i],
                        source = at / window.strides[i];
          const bool lands = at >= 0 && at % window.strides[i] == 0 && source < input[i];
          return lands ? 4 * (source * pixel_stride + tap * tap_stride) : -1;
        });
        pixel_stride *= input[i];
        tap_stride *= window.kernel[i];
      }
      for (int64_t group = 0; group < w.groups; ++group) {
        list[count] = bias ? bias + 4 * group * outputs : nullptr;
        context.kernels.pool_mean(list, count + (bias != nullptr), Type::f32, outputs, 1,
                                  y.at((pixel * w.groups + group) * outputs));
        for (int64_t t = 0; t < count; ++t) list[t] += 4 * w.columns;
      }
    });
    v.set(context.narrowed(y, v[0].type));
  };
}

const StepKind kinds[] = {{"convolution", convolution}, {"transposed_convolution", transposed_convolution}};

}  // namespace
}  // namespace sonnx
