// RoiAlign by averages. With channels last, a bin is one weighted sum of pixel vectors.
#include "kernels/interpolation.hpp"
#include "steps/interpolation.hpp"

namespace sonnx {
namespace {

// One side of a region, in pixels.
struct Side {
  double start, bin;
  int64_t samples, size, stride;

  // The two taps of each of a bin's samples, with weights that average the samples.
  void find_taps(int64_t index, int64_t* offsets, float* weights) const {
    const auto count = static_cast<double>(samples), last = static_cast<double>(size - 1);
    for (int64_t s = 0; s < samples; ++s) {
      const double at = start + (static_cast<double>(index) + (static_cast<double>(s) + 0.5) / count) * bin;
      const double inside = std::clamp(at, 0.0, last), share = at >= -1 && at <= last + 1 ? 1 / count : 0;
      const auto low = static_cast<int64_t>(inside);
      const double fraction = inside - static_cast<double>(low);
      offsets[2 * s] = low * stride;
      offsets[2 * s + 1] = std::min(low + 1, size - 1) * stride;
      weights[2 * s] = static_cast<float>((1 - fraction) * share);
      weights[2 * s + 1] = static_cast<float>(fraction * share);
    }
  }
};

// Inputs: x, the regions as left, top, right and bottom, and the image of each.
Step roi_align(const Settings& settings) {
  static constexpr int64_t kMostSamples = 32, kMostTaps = 2 * kMostSamples;  // along one side of a bin
  const Dims bins = settings.integers("bins");
  const int64_t ratio = settings.integer("sampling_ratio");
  const bool half_pixel = settings.flag("half_pixel");
  require(bins.size() == 2 && bins[0] > 0 && bins[1] > 0, "a positive height and width");
  return [=, scale = settings.number("spatial_scale", 1)](Context& context, Values& v) {
    require(is_float(v[0].type) && v[0].rank() == 4 && v[0].count() > 0, "images of floats");
    require(is_float(v[1].type) && v[2].rank() == 1 && v[1].shape == Dims{v[2].shape[0], 4},
            "four sides for each region");
    const Dims channels_last{0, 2, 3, 1};
    const Tensor x = context.dense_floats(v[0].permuted(channels_last)), regions = context.dense_floats(v[1]);
    const int64_t count = regions.shape[0], channels = x.shape[3];
    const Tensor y = context.allocate(Type::f32, {count, channels, bins[0], bins[1]}, channels_last);
    std::vector<Side> sides;
    std::vector<const char*> images;
    for (int64_t r = 0; r < count; ++r) {
      const int64_t image = v[2].integer(r * v[2].strides[0]);
      require(image >= 0 && image < x.shape[0], "indices within the batch");
      images.push_back(x.at(image * x.strides[0]));
      for (const int axis : {0, 1}) {
        const auto edge = [&](int i) {
          return regions.as<float>()[4 * r + i - axis] * scale - (half_pixel ? 0.5F : 0);
        };
        const float length = half_pixel ? edge(3) - edge(1) : std::max(edge(3) - edge(1), 1.0F);
        const float bin = length / static_cast<float>(bins[axis]);
        const float samples = ratio > 0 ? static_cast<float>(ratio) : std::max(std::ceil(bin), 0.0F);
        require(std::isfinite(edge(1)) && std::isfinite(bin) && samples <= kMostSamples,
                "finite bins of at most 32 by 32 samples");
        sides.push_back({edge(1), bin, static_cast<int64_t>(samples), x.shape[1 + axis], x.strides[1 + axis]});
      }
    }
    const Scratch all_corners = context.scratch(2 * kMostTaps * kMostTaps),
                  all_weights = context.scratch(kMostTaps * kMostTaps);
    context.each(count * bins[0] * bins[1], 4 * channels + 128, [&](int64_t i, int thread) {
      const int64_t region = i / (bins[0] * bins[1]), bin[] = {i / bins[1] % bins[0], i % bins[1]};
      auto* corners = reinterpret_cast<const char**>(all_corners.of(thread));
      float *weights = all_weights.of(thread), factors[kMostTaps], *to = y.as<float>() + i * channels;
      int64_t offsets[kMostTaps], taps = 1;
      corners[0] = images[region];
      weights[0] = 1;
      for (const int axis : {1, 0}) {
        const Side& side = sides[2 * region + axis];
        side.find_taps(bin[axis], offsets, factors);
        combine_taps(offsets, factors, 2 * side.samples, 4, corners, weights, taps);
        taps *= 2 * side.samples;
      }
      if (taps > 0) return context.kernels.blend_rows({corners, weights, taps, channels, {Type::f32, 1, 0}, to});
      std::fill_n(to, channels, 0);
    });
    v.set(context.narrowed(y, v[0].type));
  };
}

const StepKind kind{"roi_align", roi_align};

}  // namespace
}  // namespace sonnx
