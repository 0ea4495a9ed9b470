#include "steps/window.hpp"

namespace sonnx {

Window::Window(const Settings& settings)
    : kernel(settings.integers("kernel")),
      rank(kernel.size()),
      same(settings.text("same")),
      ceil(settings.flag("ceil")) {
  named(same, {"", "upper", "lower"});
  const auto read = [&](const char* name, int64_t least) {
    const Dims values = settings.has(name) ? settings.integers(name) : Dims::filled(rank, least);
    require(values.size() == rank, "a window with one entry for each spatial axis");
    for (const int64_t value : values) require(value >= least && value <= INT32_MAX, "a window of positive sizes");
    return values;
  };
  require(rank > 0 && rank + 2 <= Dims::kMost, "1 to 6 spatial axes");
  require(read("kernel", 1).product() <= 1 << 20, "a smaller kernel");
  strides = read("strides", 1);
  dilations = read("dilations", 1);
  before = read("before", 0);
  after = read("after", 0);
}

Window::Fit Window::fit(const Tensor& x) const {
  require(x.rank() == rank + 2 && x.shape.part(1, x.rank()).product() > 0,
          "an input with channels and the window's axes");
  Fit fit{kernel, before, after};
  for (int i = 0; i < rank; ++i) {
    const int64_t size = x.shape[i + 2];
    if (!same.empty()) {
      const int64_t total = std::max<int64_t>((divide_up(size, strides[i]) - 1) * strides[i] + extent(i) - size, 0);
      fit.before[i] = same == "upper" ? total / 2 : total - total / 2;
      fit.after[i] = total - fit.before[i];
    }
    const int64_t room = size + fit.before[i] + fit.after[i] - extent(i);
    require(room >= 0, "an input that holds the window");
    fit.output[i] = (ceil && same.empty() ? divide_up(room, strides[i]) : room / strides[i]) + 1;
    if (ceil && (fit.output[i] - 1) * strides[i] >= size + fit.before[i])
      --fit.output[i];  // it would start in the padding
  }
  return fit;
}

}  // namespace sonnx
