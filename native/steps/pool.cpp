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
    std::vector<const char*> lists(context.team.size() * room);
    context.each(x.shape[0] * pixels, channels * taps, [&](int64_t pixel, int thread) {
      const char** list = lists.data() + thread * room;
      int64_t count = 1, with_padding = 1;
      list[0] = x.at(pixel / pixels * steps[0]);
      for (int64_t i = window.rank - 1, rest = pixel; i >= 0; rest /= fit.output[i--]) {
        const int64_t start = rest % fit.output[i] * window.strides[i] - fit.before[i], size = x.shape[i + 1];
        count = branch(list, count, window.kernel[i], [&](int64_t tap) {
          const int64_t at = start + tap * window.dilations[i];
          return at >= 0 && at < size ? at * steps[i + 1] * size_of(x.type) : -1;
        });
        if (count_padding)
          with_padding *= std::min(window.kernel[i], divide_up(size + fit.after[i] - start, window.dilations[i]));
      }
      char* to = y.at(pixel * channels);
      if (!average) return context.kernels.pool_max(list, count, x.type, channels, to);
      context.kernels.pool_mean(list, count, x.type, channels, static_cast<float>(count_padding ? with_padding : count),
                                to);
    });
    v.set(y);
  };
}

const StepKind kind{"pool", pool};

}  // namespace
}  // namespace sonnx
