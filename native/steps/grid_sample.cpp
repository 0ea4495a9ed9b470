// GridSample. With channels last, a sample is a weighted sum of pixel vectors. `ops/sampling.py` has the formulas.
#include "kernels/interpolation.hpp"
#include "steps/interpolation.hpp"

namespace sonnx {
namespace {

enum class Padding : uint8_t { zeros, border, reflection };
constexpr int kMostAxes = 3, kMostTaps = 4, kMostCorners = kMostTaps * kMostTaps * kMostTaps;

// One spatial axis of the input.
struct Extent {
  float size, low, span;
  int64_t stride;
  Padding padding;

  float folded(float at) const {
    if (padding != Padding::reflection) return std::clamp(at, -3.0F, size + 2);
    if (span == 0) return low;
    float phase = at - low;
    if (phase < 0 || phase >= 2 * span) phase = std::fmod(phase, 2 * span);
    return low + span - std::abs((phase < 0 ? phase + 2 * span : phase) - span);
  }

  // For a coordinate from -1 to 1.
  template <int Reach> void find_taps(float coordinate, int64_t* offsets, float* weights) const {
    const float at = folded((coordinate + 1) / 2 * span + low);
    const auto truncated = static_cast<float>(static_cast<int32_t>(at));
    const float first = Reach ? truncated - static_cast<float>(truncated > at) + (1 - Reach) : std::nearbyint(at);
    for (int t = 0; t < std::max(2 * Reach, 1); ++t) {
      const float index = first + static_cast<float>(t), weight = Reach ? weight_at(index - at, Reach, -0.75F) : 1;
      weights[t] = padding != Padding::zeros || (index >= 0 && index < size) ? weight : 0;
      const float place = padding == Padding::reflection ? folded(index) : index;
      offsets[t] = static_cast<int64_t>(std::clamp(place, 0.0F, size - 1)) * stride;
    }
  }
};

// All three tensors are dense, with channels last.
template <int Reach, int Axes>
void sample(Context& context, const Tensor& x, const Tensor& grid, const Extent* extents, const Tensor& y) {
  constexpr int kTaps = std::max(2 * Reach, 1);
  const int64_t channels = x.shape[-1], samples = grid.count() / Axes, each = samples / x.shape[0];
  context.ranges(samples, kTaps * (channels + 32), [&](int64_t first, int64_t last, int) {
    const char* corners[kMostCorners];
    float weights[kMostCorners], factors[kMostTaps];
    int64_t offsets[kMostTaps];
    for (int64_t i = first; i < last; ++i) {
      corners[0] = x.at(i / each * x.strides[0]);
      weights[0] = 1;
      int count = 1;
      for (int axis = 0; axis < Axes; ++axis, count *= kTaps) {  // the grid names the innermost axis first
        extents[Axes - 1 - axis].find_taps<Reach>(grid.as<float>()[i * Axes + axis], offsets, factors);
        combine_taps(offsets, factors, kTaps, 4, corners, weights, count);
      }
      context.kernels.blend_rows({corners, weights, count, channels, {Type::f32, 1, 0}, y.as<float>() + i * channels});
    }
  });
}

Step grid_sample(const Settings& settings) {
  const auto padding = one_of<Padding>(settings, "padding", {"zeros", "border", "reflection"});
  return [=, reach = reach_of(settings), aligned = settings.flag("align_corners")](Context& context, Values& v) {
    constexpr int64_t kLongestAxis = 1 << 23;  // float32 must tell its pixels apart
    constexpr float kFarthest = 1e30F;
    const int rank = v[0].rank(), axes = rank - 2;
    require(is_float(v[0].type) && is_float(v[1].type) && (axes == 2 || axes == kMostAxes), "floats of 4 or 5 axes");
    require(v[1].rank() == rank && v[1].shape[-1] == axes && v[1].shape[0] == v[0].shape[0],
            "a grid that fits the data");
    require(v[0].count() > 0 && v[1].count() > 0, "tensors that are not empty");
    const Dims channels_last = Dims{0} + Dims::counting(rank).part(2, rank) + Dims{1};
    const Tensor x = context.dense_floats(v[0].permuted(channels_last)), grid = context.dense_floats(v[1]);
    float farthest = 0;
    context.kernels.reduce_rows(Reduction::absmax, grid.as<float>(), 1, grid.count(), &farthest);
    require(farthest < kFarthest, "a finite grid");
    const Dims strides = dense_strides(x.shape, Dims::counting(rank));
    Extent extents[kMostAxes];
    for (int i = 0; i < axes; ++i) {
      require(x.shape[i + 1] < kLongestAxis, "shorter axes");
      const auto size = static_cast<float>(x.shape[i + 1]);
      extents[i] = {size, aligned ? 0 : -0.5F, aligned ? size - 1 : size, strides[i + 1], padding};
    }
    const Tensor y = context.allocate(Type::f32, v[0].shape.part(0, 2) + grid.shape.part(1, rank - 1), channels_last);
    constexpr decltype(&sample<0, 2>) kSamplers[][2] = {
        {sample<0, 2>, sample<0, 3>}, {sample<1, 2>, sample<1, 3>}, {sample<2, 2>, sample<2, 3>}};
    kSamplers[reach][axes - 2](context, x, grid, extents, y);
    v.set(context.narrowed(y, v[0].type));
  };
}

const StepKind kind{"grid_sample", grid_sample};

}  // namespace
}  // namespace sonnx
