// Depthwise convolution. It does too little with each element to afford a padded copy, so the taps that fall on
// padding point at a stretch of zeros instead.
#include "steps/depthwise.hpp"

#include <atomic>
#include <new>

namespace sonnx {
namespace {

constexpr int64_t kMostPixels = 32;

// Each thread keeps its own, which then stays in its cache.
const char* stretch_of(int64_t bytes, int32_t zero) {
  thread_local std::vector<char> kept;
  if (static_cast<int64_t>(kept.size()) < bytes || kept[0] != static_cast<char>(zero))
    kept.assign(bytes, static_cast<char>(zero));
  return kept.data();
}

// A band is a few neighbouring windows of a line. Its row pointers lie in the zeros, so the offset of a tap is 0 for
// padding, and otherwise the distance from there to the input.
class Bands {
 public:
  Bands(const Kernels& kernels, const Weights& weights, const Epilogue& epilogue, const Window& window, const Tensor& x,
        const Sweep& sweep)
      : kernels_(kernels),
        w_(weights),
        epilogue_(epilogue),
        window_(window),
        x_(x),
        sweep_(sweep),
        pixel_bytes_(weights.columns * size_of(x.type)),
        step_(pixel_bytes_ * window.strides[-1]),
        may_inline_(weights.kernel == &kernels.depthwise_f32 && is_common_in_floats(epilogue)),
        lines_(window.kernel.product() / window.kernel[-1]) {
    const int64_t count = std::min(kMostPixels, sweep.output[-1]);
    zeros_ = stretch_of((count - 1) * step_ + pixel_bytes_ + 4 * kWidestPanel, epilogue.input_zero);
    for (int64_t r = 0; r < count; ++r) rows_[r] = zeros_ + r * step_;
  }

  // Of the output, counted through all images.
  void start_line(int64_t line) {
    const int last = window_.rank - 1;
    int64_t position[Dims::kMost];
    first_result_ = sweep_.first;
    for (int64_t i = last - 1; i >= 0; line /= sweep_.output[i--]) {
      position[i] = line % sweep_.output[i];
      first_result_ += position[i] * sweep_.strides[i + 1];
    }
    first_result_ += line * sweep_.strides[0];
    for (size_t tap = 0; tap < lines_.size(); ++tap) {
      int64_t offset = line * x_.strides[0], rest = static_cast<int64_t>(tap);
      bool is_inside = true;
      for (int64_t i = last - 1; i >= 0 && is_inside; rest /= window_.kernel[i--]) {
        const int64_t at =
            position[i] * window_.strides[i] + rest % window_.kernel[i] * window_.dilations[i] - sweep_.before[i];
        is_inside = at >= 0 && at < x_.shape[i + 1];
        if (is_inside) offset += at * x_.strides[i + 1];
      }
      lines_[tap] = is_inside ? x_.at(offset) : nullptr;
    }
  }

  void convolve(int64_t first, int64_t end) {
    const int run_count = cut_runs(first, end);
    const int64_t row_step = sweep_.strides[-1], row = first_result_ + first * row_step;
    alignas(64) float acc[kMostPixels * kWidestPanel];
    Tile tile{};
    tile.rows = rows_;
    tile.segment_count = static_cast<int>(w_.segments);
    tile.weight_stride = 4 * w_.width;
    for (int64_t panel = 0; panel < w_.panels; ++panel) {
      tile.weights = w_.panel(panel);
      tile.first_channel = panel * w_.width;
      tile.columns = static_cast<int>(std::min(w_.width, w_.columns - tile.first_channel));
      const bool inlines = may_inline_ && tile.columns % kernels_.lanes == 0;
      for (int64_t run = 0, done = 0; run < run_count; done += lengths_[run++]) {
        tile.row_count = lengths_[run];
        tile.segments = &taps_[run * w_.segments];
        tile.acc = acc + done * kernels_.panel;
        InlineEpilogue own;
        tile.epilogue =
            inlines ? &(own = inlined(epilogue_, row + done * row_step, tile.first_channel, row_step)) : nullptr;
        (*w_.kernel)(tile);
      }
      if (!inlines)
        kernels_.epilogue(
            epilogue_, {acc, nullptr, row, tile.first_channel, static_cast<int>(end - first), tile.columns, row_step});
    }
  }

 private:
  // The windows that lie inside the line share their taps. Each of the others is a run of its own.
  int cut_runs(int64_t first, int64_t end) {
    const int64_t size = x_.shape[-2], stride = window_.strides[-1], extent = window_.extent(window_.rank - 1);
    int count = 0;
    taps_.clear();
    for (int64_t position = first; position < end; position += lengths_[count++]) {
      const int64_t start = position * stride - sweep_.before[-1], room = size - start - extent;
      lengths_[count] = static_cast<int>(start >= 0 && room >= 0 ? std::min(room / stride + 1, end - position) : 1);
      for (const char* line : lines_) {
        const auto distance = reinterpret_cast<intptr_t>(line) - reinterpret_cast<intptr_t>(zeros_);
        for (int64_t tap = 0, at = start; tap < window_.kernel[-1]; ++tap, at += window_.dilations[-1])
          taps_.push_back({line && at >= 0 && at < size ? distance + at * pixel_bytes_ : 0, 1});
      }
    }
    return count;
  }

  const Kernels& kernels_;
  const Weights& w_;
  const Epilogue& epilogue_;
  const Window& window_;
  const Tensor& x_;
  const Sweep& sweep_;
  int64_t pixel_bytes_, step_, first_result_ = 0;
  bool may_inline_;
  const char *zeros_, *rows_[kMostPixels] = {};
  std::vector<const char*> lines_;  // of the input, for each tap along all axes but the last; null for padding
  std::vector<KSegment> taps_;      // for each run
  int lengths_[kMostPixels] = {};
};

}  // namespace

void run_depthwise(Context& context, const Weights& weights, const Epilogue& epilogue, const Window& window,
                   const Tensor& x, const Sweep& sweep) {
  const int64_t width = sweep.output[-1], bands = divide_up(width, kMostPixels);
  const int64_t cost = times(divide_up(width, bands) * weights.columns, weights.segments / 4 + 1);
  require(times(weights.columns * kMostPixels, window.strides[-1]) < 1 << 26, "a stride that needs fewer zeros");
  std::atomic<bool> is_out_of_memory = false;
  context.ranges(x.shape[0] * (sweep.output.product() / width) * bands, cost, [&](int64_t first, int64_t last, int) {
    try {
      Bands own(context.kernels, weights, epilogue, window, x, sweep);
      for (int64_t i = first; i < last; ++i) {
        const int64_t band = i % bands;
        if (i == first || band == 0) own.start_line(i / bands);
        own.convolve(width * band / bands, width * (band + 1) / bands);
      }
    } catch (const std::bad_alloc&) {  // a task must not throw
      is_out_of_memory = true;
    }
  });
  if (is_out_of_memory) throw std::bad_alloc();
}

}  // namespace sonnx
