// The gradient of a convolution's filters: each is the sum of all patches, weighted by its output's gradient.
// The pixels are summed in parts that depend on the shapes alone, so any number of threads gives the same bits.
#include "steps/im2col.hpp"

namespace sonnx {
namespace {

// A task multiplies a chunk of pixels at a time. These keep its operands and its sums in the second-level cache.
constexpr int64_t kChunk = 256, kMostFilters = 264, kMostColumns = 256;
constexpr int64_t kTransposedStride = kChunk + 16;  // so that rows fall in different cache sets
constexpr int64_t kEnoughTasks = 24;
// Columns of patches that are packed at once. One cache line from each of many rows would be read slowly.
constexpr int64_t kSlab = 64;

class FilterGradient {
 public:
  // `dy` is dense, with its channels last.
  FilterGradient(Context& context, const Rows& patches, const Tensor& dy, int64_t groups, int64_t length)
      : context_(context),
        kernels_(context.kernels),
        patches_(patches),
        dy_(dy.as<float>()),
        groups_(groups),
        filters_(dy.shape[-1]),
        pixels_(patches.shape.product()),
        segments_(static_cast<int64_t>(patches.segments.size())),
        length_(length),
        width_(round_up(length, kernels_.lanes)) {}

  // Into [filter, channel, tap].
  void dense(const Tensor& y) {
    const int64_t each = filters_ / groups_, blocks = divide_up(each, kMostFilters);
    const int64_t slabs = segments_ * divide_up(width_, kSlab);
    const int64_t slices = divide_up(segments_ * width_, kMostColumns), tasks = groups_ * blocks * slices;
    // Not by `tasks`, which follows from the width of a vector.
    cut_parts(groups_ * blocks * divide_up(segments_ * length_, kMostColumns), times(filters_, segments_ * width_));
    const Scratch scratch = context_.scratch(kMostFilters * kTransposedStride + kChunk * kSlab);
    context_.pool.run(parts_ * tasks, [&](int64_t task, int thread) {
      const int64_t slice = task % slices, block = task / slices % blocks, group = task % tasks / (slices * blocks);
      const Range filters = share(each, block, blocks, group * each);
      multiply(task / tasks, group, filters, share(slabs, slice, slices), scratch.of(thread));
    });
    gather_filters(y);
  }

  // For filters of one channel each, into [channel, tap].
  void depthwise(const Tensor& y) {
    cut_parts(1, times(segments_, filters_));
    context_.pool.run(parts_, [&](int64_t part, int) {
      float* sums = sums_.as<float>() + part * part_size_;
      std::fill_n(sums, part_size_, 0);
      each_line(share(pixels_, part, parts_), 0, [&](int64_t pixel, int64_t count, const char* start) {
        for (int64_t tap = 0; tap < segments_; ++tap) {
          const Strided x{reinterpret_cast<const float*>(start + patches_.segments[tap]), patches_.strides[-1] / 4};
          kernels_.add_column_products(x, {dy_ + pixel * filters_, filters_}, count, filters_, sums + tap * filters_);
        }
      });
    });
    const Tensor total = context_.allocate(Type::f32, {segments_, filters_});
    add_parts(0, part_size_, total.as<float>());
    context_.copy(total.permuted({1, 0}), context_.reshaped(y, {filters_, segments_}));
  }

 private:
  struct Range {
    int64_t first, last;
  };

  struct Line {
    const char* start;
    int64_t count;
  };

  static Range share(int64_t total, int64_t index, int64_t shares, int64_t start = 0) {
    return {start + total * index / shares, start + total * (index + 1) / shares};
  }

  void cut_parts(int64_t tasks, int64_t part_size) {
    parts_ = std::clamp<int64_t>(pixels_ / (2 * kChunk), 1, divide_up(kEnoughTasks, tasks));
    part_size_ = part_size;
    sums_ = context_.allocate(Type::f32, {parts_, part_size});
  }

  // Calls `body(pixel, count, start)` for each run of evenly spaced patches.
  template <class Body> void each_line(Range pixels, int64_t group, const Body& body) const {
    const int64_t line = patches_.shape[-1];
    for (int64_t pixel = pixels.first, count = 0; pixel < pixels.last; pixel += count) {
      count = std::min(line - pixel % line, pixels.last - pixel);
      const char* start = nullptr;
      patches_.locate(pixel, 1, group, &start);
      body(pixel, count, start);
    }
  }

  // Into panels of `width` columns and kChunk rows, a few rows at a time.
  void pack_slab(const Line* line, const Line* end, int64_t offset, int64_t columns, int64_t width, float* to) const {
    const int64_t step = patches_.strides[-1] / 4, most = width < columns ? 4 : kChunk;
    for (; line != end; ++line) {
      for (int64_t row = 0, count = 0; row < line->count; row += count, to += count * width) {
        count = std::min(most, line->count - row);
        const float* from = reinterpret_cast<const float*>(line->start + offset) + row * step;
        for (int64_t c = 0; c < columns; c += width)
          kernels_.pack_columns(from + c, count, static_cast<int>(std::min(width, columns - c)), step, 1,
                                to + c * kChunk, width);
      }
    }
  }

  Extent gradients_of(Range pixels) const {
    return {reinterpret_cast<const char*>(dy_ + pixels.first * filters_), 4 * (pixels.last - pixels.first) * filters_};
  }

  // Nothing, unless they are the rows of a dense matrix.
  Extent patches_of(Range pixels) const {
    const int64_t step = patches_.strides[-1];
    if (segments_ > 1 || patches_.shape[-1] != pixels_ || step != 4 * length_) return {};
    return {patches_.data + pixels.first * step, (pixels.last - pixels.first) * step};
  }

  void multiply(int64_t part, int64_t group, Range filters, Range slabs, float* transposed) const {
    const int height = static_cast<int>(filters.last - filters.first);
    const int64_t panel = kernels_.panel, per_segment = divide_up(width_, kSlab), stride = segments_ * width_;
    float* packed = transposed + kMostFilters * kTransposedStride;
    float* sums = sums_.as<float>() + part * part_size_ + filters.first * stride;
    const char* rows[kMostFilters];
    for (int r = 0; r < height; ++r) rows[r] = reinterpret_cast<const char*>(transposed + r * kTransposedStride);

    const Range own = share(pixels_, part, parts_);
    const int64_t chunks = divide_up(own.last - own.first, kChunk);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const Range pixels = share(own.last - own.first, chunk, chunks, own.first);
      const KSegment k_size{0, pixels.last - pixels.first};
      kernels_.pack_columns(dy_ + pixels.first * filters_ + filters.first, height, static_cast<int>(k_size.words), 1,
                            filters_, transposed, kTransposedStride);
      Line lines[kChunk], *end = lines;
      each_line(pixels, group, [&](int64_t, int64_t count, const char* start) { *end++ = {start, count}; });
      // Packing would wait for memory, so the products take turns to prefetch the next chunk of each operand.
      const Range later{pixels.last, std::min(pixels.last + k_size.words, pixels_)};
      const bool has_all_columns = slabs.last - slabs.first == per_segment;
      const Extent upcoming[] = {height == filters_ ? gradients_of(later) : Extent{},
                                 has_all_columns ? patches_of(later) : Extent{}};
      const int64_t pairs_of_calls = divide_up((slabs.last - slabs.first) * divide_up(kSlab, panel), 2);
      for (int64_t slab = slabs.first, call = 0; slab < slabs.last; ++slab) {
        const int64_t segment = slab / per_segment, first = slab % per_segment * kSlab;
        const int64_t count = std::min(kSlab, width_ - first), width = std::min(panel, count);
        pack_slab(lines, end, patches_.segments[segment] + 4 * first, count, width, packed);
        for (int64_t c = 0; c < count; c += width, ++call) {
          const Extent next = upcoming[call % 2];
          const int64_t bytes = next.bytes / pairs_of_calls;
          kernels_.gemm_f32({rows, height, &k_size, 1, reinterpret_cast<const char*>(packed + c * kChunk), 4 * width,
                             static_cast<int>(std::min(width, count - c)), sums + segment * width_ + first + c, stride,
                             chunk > 0, bytes ? next.data + call / 2 * bytes : nullptr, bytes});
        }
      }
    }
  }

  void add_parts(int64_t first, int64_t count, float* to) const {
    const char* parts[kEnoughTasks];
    for (int64_t part = 0; part < parts_; ++part) parts[part] = sums_.at(part * part_size_ + first);
    kernels_.pool_average({parts, parts_, Type::f32, count, reinterpret_cast<char*>(to)}, {}, 1);
  }

  void gather_filters(const Tensor& y) const {
    const int64_t channels = y.shape[1], joined = length_ / channels, taps = segments_ * joined;
    const int64_t stride = segments_ * width_;
    context_.each(filters_, stride * (parts_ + 1), [&](int64_t filter, int) {
      float *total = sums_.as<float>() + filter * stride, *to = y.as<float>() + filter * channels * taps;
      if (taps == 1) return add_parts(filter * stride, channels, to);
      if (parts_ > 1) add_parts(filter * stride, stride, total);
      for (int64_t tap = 0; tap < taps; ++tap) {
        const float* from = total + tap / joined * width_ + tap % joined * channels;
        for (int64_t c = 0; c < channels; ++c) to[c * taps + tap] = from[c];
      }
    });
  }

  Context& context_;
  const Kernels& kernels_;
  const Rows& patches_;
  const float* dy_;
  int64_t groups_, filters_, pixels_, segments_, length_, width_;
  int64_t parts_ = 1, part_size_ = 0;
  Tensor sums_;
};

// Inputs: a convolution's input, and the gradient of its output. Settings: those of `Window`, and "groups".
Step filter_gradient(const Settings& settings) {
  const Window window(settings);
  const int64_t groups = settings.integer("groups", 1);
  require(groups > 0 && !window.ceil, "the window and the groups of a convolution");
  return [=](Context& context, Values& v) {
    const Window::Fit fit = window.fit(v[0]);
    require(v[0].type == Type::f32 && v[1].type == Type::f32, "float32");
    require(
        v[1].rank() == v[0].rank() && v[1].count() > 0 && v[1].shape == Dims{v[0].shape[0], v[1].shape[1]} + fit.output,
        "a gradient of the output's shape");
    const int64_t channels = v[0].shape[1] / groups, filters = v[1].shape[1];
    require(v[0].shape[1] % groups == 0 && filters % groups == 0, "channels that divide into the groups");
    const bool depthwise = groups > 1 && groups == filters && channels == 1;
    const int64_t joined = groups == 1 && window.dilations[-1] == 1 ? window.kernel[-1] : 1, length = joined * channels;
    const bool reads_past = !depthwise && length % context.kernels.lanes != 0;

    const Tensor x = padded(context, v[0].permuted(window.channels_last()), fit, 0, reads_past);
    const Tensor dy = context.dense(v[1].permuted(window.channels_last()));
    const Tensor y = context.allocate(Type::f32, Dims{filters, channels} + window.kernel);
    const Rows patches = im2col(x, window, fit, joined, groups);
    FilterGradient gradient(context, patches, dy, groups, length);
    depthwise ? gradient.depthwise(y) : gradient.dense(y);
    v.set(y);
  };
}

const StepKind kind{"filter_gradient", filter_gradient};

}  // namespace
}  // namespace sonnx
