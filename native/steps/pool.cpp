// Maximum and average pools, channels last.
#include "steps/window.hpp"

namespace sonnx {
namespace {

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
    const Dims steps = dense_strides(x.shape, Dims::counting(x.rank()));
    // Grows a list by the taps of one axis. Returns how many of them count towards the divisor.
    const auto add_axis = [&](const char** list, int64_t& count, int64_t i, int64_t position) {
      const int64_t start = position * window.strides[i] - fit.before[i], size = x.shape[i + 1];
      const int64_t dilation = window.dilations[i], step = steps[i + 1] * size_of(x.type);
      count = branch(list, count, window.kernel[i], [=](int64_t tap) {
        const int64_t at = start + tap * dilation;
        return at >= 0 && at < size ? at * step : -1;
      });
      return count_padding ? std::min(window.kernel[i], divide_up(size + fit.after[i] - start, dilation)) : 1;
    };
    const int64_t width = fit.output[-1], lines = pixels / width;
    std::vector<const char*> lists(2 * room * context.team.size());
    context.each(x.shape[0] * lines, times(width * channels, taps), [&](int64_t line, int thread) {
      const char **outer = lists.data() + 2 * room * thread, **list = outer + room;
      int64_t outer_count = 1, outer_padded = 1;
      outer[0] = x.at(line / lines * steps[0]);
      for (int64_t i = window.rank - 2, rest = line; i >= 0; rest /= fit.output[i--]) {
        outer_padded *= add_axis(outer, outer_count, i, rest % fit.output[i]);
      }
      for (int64_t position = 0; position < width; ++position) {
        int64_t count = outer_count;
        for (int64_t t = 0; t < count; ++t) list[t] = outer[t];
        const int64_t padded = outer_padded * add_axis(list, count, window.rank - 1, position);
        char* to = y.at((line * width + position) * channels);
        if (average) {
          context.kernels.pool_mean(list, count, x.type, channels, static_cast<float>(count_padding ? padded : count),
                                    to);
        } else {
          context.kernels.pool_max(list, count, x.type, channels, to);
        }
      }
    });
    v.set(y);
  };
}

const StepKind kind{"pool", pool};

}  // namespace
}  // namespace sonnx
