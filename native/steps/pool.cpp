// Maximum and average pools, and the gradient of the first, channels last.
#include "runtime/concat_place.hpp"
#include "steps/quantization.hpp"
#include "steps/window.hpp"

namespace sonnx {
namespace {

// Grows a list by the taps that the window at `position` has along one axis of `x`, which has its channels last.
int64_t add_taps(const char** list, int64_t count, const Window& window, const Window::Fit& fit, const Tensor& x,
                 int64_t axis, int64_t position) {
  const int64_t start = position * window.strides[axis] - fit.before[axis], size = x.shape[axis + 1];
  const int64_t dilation = window.dilations[axis], step = x.strides[axis + 1] * size_of(x.type);
  return branch(list, count, window.kernel[axis], [=](int64_t tap) {
    const int64_t at = start + tap * dilation;
    return at >= 0 && at < size ? at * step : -1;
  });
}

// An average of bytes has the settings "input_scale" and "input_zero", and gives float32, or "output_type" by
// "output_scale" and "output_zero". The second input is the neighbour of a `ConcatPlace`.
class Pool {
 public:
  explicit Pool(const Settings& settings)
      : window_(settings),
        place_(settings),
        average_(settings.flag("average")),
        count_padding_(settings.flag("count_padding")),
        dequantizes_(settings.has("input_scale")),
        from_(quantization_of(settings, "input")),
        to_(quantization_of(settings, "output")),
        output_type_(settings.type("output_type")) {
    for (int i = 0; i < window_.rank; ++i)
      require(std::max(window_.before[i], window_.after[i]) < window_.extent(i), "padding smaller than the window");
    require(output_type_ == Type::f32 || is_byte(output_type_), "an output of float32 or bytes");
  }

  void operator()(Context& context, Values& v) const {
    require(is_float(v[0].type) || is_byte(v[0].type), "floats or bytes");
    require(dequantizes_ == (average_ && is_byte(v[0].type)), "a scale for an average of bytes");
    const Window::Fit fit = window_.fit(v[0]);
    const Dims order = window_.channels_last();
    const Tensor x = context.dense(v[0].permuted(order));
    const int64_t channels = x.shape[-1], width = fit.output[-1], lines = fit.output.product() / width;
    const Type type = dequantizes_ ? output_type_ : x.type;
    const Tensor y = place_.allocate(context, v, 1, type, Dims{x.shape[0], channels} + fit.output, order);
    const int64_t stride = place_.stride(channels), room = window_.kernel.product() + 16;
    const bool narrows = average_ && type != Type::f32;
    const Scratch scratch = context.scratch(narrows ? times(width, channels) : 0);
    std::vector<const char*> lists(2 * room * context.pool.size());
    context.each(x.shape[0] * lines, times(width * channels, window_.kernel.product()), [&](int64_t line, int thread) {
      const char** taps = lists.data() + 2 * room * thread;
      Line from{x, fit, taps, 1, 1, taps + room};
      taps[0] = x.at(line / lines * x.strides[0]);
      for (int64_t i = window_.rank - 2, rest = line; i >= 0; rest /= fit.output[i--]) {
        from.count = add_taps(taps, from.count, window_, fit, x, i, rest % fit.output[i]);
        from.padded_count *= padded_taps(from, i, rest % fit.output[i]);
      }
      char* to = y.at(line * width * stride);
      if (!narrows) return pool_line(context.kernels, from, to, size_of(type), stride);
      float* averages = scratch.of(thread);
      pool_line(context.kernels, from, reinterpret_cast<char*>(averages), 4, channels);
      const int64_t run = stride == channels ? width * channels : channels;
      for (int64_t done = 0; done < width * channels; done += run, to += stride * size_of(type)) {
        is_byte(type) ? context.kernels.quantize(averages + done, run, to_, type, to)
                      : context.kernels.narrow(averages + done, run, type, to);
      }
    });
    v.set(y);
  }

 private:
  // The taps of a line of windows along all axes but the last.
  struct Line {
    const Tensor& x;
    const Window::Fit& fit;
    const char** taps;
    int64_t count, padded_count;
    const char** space;
  };

  // Those that fall on the input or its padding.
  int64_t padded_taps(const Line& line, int64_t axis, int64_t position) const {
    const int64_t size = line.x.shape[axis + 1] + line.fit.before[axis] + line.fit.after[axis];
    return std::min(window_.kernel[axis], divide_up(size - position * window_.strides[axis], window_.dilations[axis]));
  }

  void pool_line(const Kernels& kernels, const Line& line, char* to, int64_t size, int64_t stride) const {
    const int last = window_.rank - 1;
    const int64_t channels = line.x.shape[-1], step = window_.strides[last], width = line.fit.output[last];
    Pooling run{line.space, 0, line.x.type, channels, to, 1, step * channels * size_of(line.x.type), stride * size};
    for (int64_t position = 0, windows = 1; position < width; position += windows) {
      // The windows that lie inside the line all have the same taps.
      const int64_t start = position * step - line.fit.before[last],
                    room = line.x.shape[-2] - start - window_.extent(last);
      windows = start >= 0 && room >= 0 ? std::min(room / step + 1, width - position) : 1;
      std::copy_n(line.taps, line.count, line.space);
      run.tap_count = add_taps(line.space, line.count, window_, line.fit, line.x, last, position);
      run.to = to + position * run.to_step;
      const bool is_flat = step == 1 && stride == channels;
      run.windows = is_flat ? 1 : windows;
      run.channels = is_flat ? windows * channels : channels;
      const int64_t divisor = count_padding_ ? line.padded_count * padded_taps(line, last, position) : run.tap_count;
      average_ ? kernels.pool_average(run, from_, static_cast<float>(divisor)) : kernels.pool_max(run);
    }
  }

  Window window_;
  ConcatPlace place_;
  bool average_, count_padding_, dequantizes_;
  Quantization from_, to_;
  Type output_type_;
};

// Inputs: the input of a maximum pool, and the gradient of its output. Windows overlap, so a task takes a whole image.
Step pool_max_gradient(const Settings& settings) {
  return [window = Window(settings)](Context& context, Values& v) {
    const Window::Fit fit = window.fit(v[0]);
    require(v[0].type == Type::f32 && v[1].type == Type::f32, "float32");
    require(v[1].shape == v[0].shape.part(0, 2) + fit.output, "a gradient of the output's shape");
    const Dims order = window.channels_last();
    const Tensor x = context.dense(v[0].permuted(order)), dy = context.dense(v[1].permuted(order));
    const Tensor dx = context.allocate(Type::f32, v[0].shape, order);
    const int64_t channels = x.shape[-1], pixels = fit.output.product(), size = x.shape.part(1, x.rank()).product();
    const int64_t room = window.kernel.product() + 16;
    std::vector<const char*> lists(room * context.pool.size());
    context.each(x.shape[0], 4 * size, [&](int64_t image, int thread) {
      const char** list = lists.data() + room * thread;
      std::fill_n(dx.as<float>() + image * size, size, 0);
      for (int64_t pixel = 0; pixel < pixels; ++pixel) {
        int64_t count = 1;
        list[0] = x.at(image * size);
        // From the last axis on, which lists the taps in row-major order.
        for (int64_t i = window.rank - 1, rest = pixel; i >= 0; rest /= fit.output[i--])
          count = add_taps(list, count, window, fit, x, i, rest % fit.output[i]);
        context.kernels.pool_max_gradient(list, count, channels, dy.as<float>() + (image * pixels + pixel) * channels,
                                          x.as<float>(), dx.as<float>());
      }
    });
    v.set(dx);
  };
}

const StepKind kinds[] = {{"pool", [](const Settings& settings) -> Step { return Pool(settings); }},
                          {"pool_max_gradient", pool_max_gradient}};

}  // namespace
}  // namespace sonnx
