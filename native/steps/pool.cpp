// Maximum and average pools, and the gradient of the first, channels last.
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

Step pool(const Settings& settings) {
  const Window window(settings);
  const bool average = settings.integer("average") != 0, count_padding = settings.integer("count_padding") != 0;
  for (int i = 0; i < window.rank; ++i) {
    require(std::max(window.before[i], window.after[i]) < window.extent(i), "padding smaller than the window");
  }
  return [=](Context& context, Values& v) {
    require(is_float(v[0].type) || (is_byte(v[0].type) && !average), "floats, or bytes for a maximum");
    const Window::Fit fit = window.fit(v[0]);
    const Tensor x = context.dense(v[0].permuted(window.channels_last()));
    const int64_t channels = x.shape[-1], pixels = fit.output.product(), taps = window.kernel.product(),
                  room = taps + 16;
    const Tensor y = context.allocate(x.type, Dims{x.shape[0], channels} + fit.output, window.channels_last());
    // Returns how many of the new taps count towards the divisor.
    const auto add_axis = [&](const char** list, int64_t& count, int64_t i, int64_t position) {
      count = add_taps(list, count, window, fit, x, i, position);
      const int64_t reach = x.shape[i + 1] + fit.after[i] + fit.before[i] - position * window.strides[i];
      return count_padding ? std::min(window.kernel[i], divide_up(reach, window.dilations[i])) : 1;
    };
    const int64_t width = fit.output[-1], lines = pixels / width;
    std::vector<const char*> lists(2 * room * context.pool.size());
    context.each(x.shape[0] * lines, times(width * channels, taps), [&](int64_t line, int thread) {
      const char **outer = lists.data() + 2 * room * thread, **list = outer + room;
      int64_t outer_count = 1, outer_padded = 1;
      outer[0] = x.at(line / lines * x.strides[0]);
      for (int64_t i = window.rank - 2, rest = line; i >= 0; rest /= fit.output[i--]) {
        outer_padded *= add_axis(outer, outer_count, i, rest % fit.output[i]);
      }
      for (int64_t position = 0; position < width; ++position) {
        int64_t count = outer_count;
        for (int64_t t = 0; t < count; ++t) list[t] = outer[t];
        const int64_t padded = outer_padded * add_axis(list, count, window.rank - 1, position);
        char* to = y.at((line * width + position) * channels);
        if (average) {
          context.kernels.sum_vectors(list, count, x.type, channels, static_cast<float>(count_padding ? padded : count),
                                      to);
        } else {
          context.kernels.pool_max(list, count, x.type, channels, to);
        }
      }
    });
    v.set(y);
  };
}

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

const StepKind kinds[] = {{"pool", pool}, {"pool_max_gradient", pool_max_gradient}};

}  // namespace
}  // namespace sonnx
