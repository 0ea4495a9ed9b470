// Convolutions, channels last. Once the input is padded, a window is a few contiguous stretches at fixed
// offsets from its corner, so the product reads them where they lie and no patch is ever copied.
#include "steps/im2col.hpp"

namespace sonnx {
namespace {

// The weights have a segment for each tap, or for each line of taps along the last axis.
Step convolution(const Settings& settings) {
  const Gemm gemm(settings);
  const Window window(settings);
  const Weights& packed = gemm.weights();
  const int64_t taps = window.kernel.product(), joined = packed.segments == taps ? 1 : window.kernel[-1];
  const bool depthwise = packed.kind == Weights::Kind::depthwise;
  require(packed.kind != Weights::Kind::blocks && !window.ceil, "a convolution of floats or integers");
  require(packed.segments * joined == taps && packed.length % joined == 0, "weights of the window's size");
  require(joined == 1 || (packed.groups == 1 && window.dilations[-1] == 1), "taps that lie side by side");
  const int64_t channels = depthwise ? packed.columns : packed.groups * packed.length / joined;

  return [=](Context& context, Values& v) {
    const Weights& w = gemm.weights();
    const Window::Fit fit = window.fit(v[0]);
    require(v[0].shape[1] == channels, "as many channels as the weights have");
    const Dims order = window.channels_last();
    const bool reads_past = w.length % w.kr != 0;
    const int fill = is_byte(v[0].type) ? Gemm::zero_of(v) : 0;
    const Tensor given = gemm.as_a(context, v[0]).permuted(order);
    const Tensor x = gemm.for_kernel(context, padded(context, given, fit, fill, reads_past));

    const Rows rows = im2col(x, window, fit, joined, w.groups);
    v.set(gemm(context, v, rows, Dims{x.shape[0], w.all_columns()} + fit.output, order));
  };
}

// Every input pixel is multiplied into one contribution for each tap, and each output pixel sums those that
// land on it. Weights are [groups, 1, channels, taps * outputs]; "output_padding" is added to the output's size.
Step transposed_convolution(const Settings& settings) {
  const Gemm gemm(settings);
  const Window window(settings);
  const Weights& packed = gemm.weights();
  const int64_t taps = window.kernel.product(), outputs = packed.columns / taps;
  const Dims extra = settings.integers("output_padding");
  require(packed.kind == Weights::Kind::float32 && packed.segments == 1 && outputs * taps == packed.columns,
          "weights of the window's size");
  require(extra.size() == window.rank && settings.type("output_type") == Type::f32, "output padding for each axis");
  const char* bias = by_column(settings, "output_bias", Type::f32, packed.groups * outputs);

  return [=](Context& context, Values& v) {
    const Weights& w = gemm.weights();
    require(v.size() == 1 && v[0].rank() == window.rank + 2 && v[0].shape[1] == w.groups * w.length && v[0].count() > 0,
            "an input with the weights' channels and the window's axes");
    const Tensor x = context.dense(gemm.as_a(context, v[0]).permuted(window.channels_last()));
    const Dims input = x.shape.part(1, window.rank + 1);
    Dims output;
    for (int i = 0; i < window.rank; ++i) {
      output.push(times(input[i] - 1, window.strides[i]) + window.extent(i) + times(extra[i], 1) - window.before[i] -
                  window.after[i]);
    }
    const Tensor y = context.allocate(Type::f32, Dims{x.shape[0], w.groups * outputs} + output, window.channels_last());
    const Rows rows{x.data, x.type, {x.count() / x.shape[-1]}, {4 * x.shape[-1]}, {0}, 4 * w.length};
    const Tensor parts = gemm(context, v, rows, rows.shape + Dims{w.all_columns()}, {0, 1});

    const int64_t pixels = output.product(), room = taps + 16;
    std::vector<const char*> lists(context.pool.size() * room);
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
        context.kernels.sum_vectors(list, count + (bias != nullptr), Type::f32, outputs, 1,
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
