// GridSample. With channels last, a sample is a weighted sum of pixel vectors. `ops/sampling.py` has the formulas.
#include "kernels/interpolation.hpp"
#include "steps/interpolation.hpp"

namespace sonnx {
namespace {

enum class Padding : uint8_t { zeros, border, reflection };
constexpr int kMostAxes = 3;
constexpr int64_t kFewestLanes = 8;  // fewer channels are summed one by one

// One spatial axis of the input.
struct Extent {
  float size, low, span;
  int64_t stride;
  Padding padding;

  float folded(float at) const {
    if (padding != Padding::reflection) return std::min(std::max(at, -3.0F), size + 2);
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
      const auto place = static_cast<int64_t>(padding == Padding::reflection ? folded(index) : index);
      const int64_t inside = std::min(std::max<int64_t>(place, 0), static_cast<int64_t>(size) - 1);
      weights[t] = weight * static_cast<float>(padding != Padding::zeros || place == inside);
      offsets[t] = inside * stride;
    }
  }
};

// All three tensors have their channels last, but only the grid and y are dense.
template <int Reach, int Axes>
void sample(Context& context, const Tensor& x, const Tensor& grid, const Extent* given, const Tensor& y) {
  constexpr int kTaps = std::max(2 * Reach, 1), kCorners = kTaps * kTaps * (Axes == 3 ? kTaps : 1);
  const int64_t channels = x.shape[-1], samples = grid.count() / Axes, each = samples / x.shape[0],
                step = 4 * x.strides[-1];
  const bool by_vectors = step == 4 && channels >= kFewestLanes;
  context.ranges(samples, kTaps * (channels + 32), [&](int64_t first, int64_t last, int) {
    Extent extents[Axes];
    std::reverse_copy(given, given + Axes, extents);  // the grid names the innermost axis first
    for (int64_t i = first, image = first / each; i < last; ++i) {
      image += i == (image + 1) * each;
      const char* corners[kCorners] = {x.as<char>() + 4 * image * x.strides[0]};
      float weights[kCorners] = {1}, factors[kTaps], *to = y.as<float>() + i * channels;
      int64_t offsets[kTaps];
#pragma GCC unroll 3
      for (int axis = 0, count = 1; axis < Axes; ++axis, count *= kTaps) {
        extents[axis].template find_taps<Reach>(grid.as<float>()[i * Axes + axis], offsets, factors);
        combine_taps(offsets, factors, kTaps, 4, corners, weights, count);
      }
      if (by_vectors) {
        context.kernels.blend_rows({corners, weights, kCorners, channels, {Type::f32, 1, 0}, to});
        continue;
      }
      for (int64_t c = 0; c < channels; ++c) {
        const auto term = [&](int t) { return *reinterpret_cast<const float*>(corners[t] + c * step) * weights[t]; };
        float sum = term(0);
        for (int t = 1; t < kCorners; ++t) sum += term(t);
        to[c] = sum;
      }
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
    const Tensor grid = context.dense_floats(v[1]);
    Tensor x = context.floats(v[0].permuted(channels_last));
    // A transposition pays only where most pixels are read.
    if (x.shape[-1] >= kFewestLanes && 2 * grid.count() > x.count() / x.shape[-1]) x = context.float_rows(x);
    float farthest = 0;
    context.kernels.reduce_rows(Reduction::absmax, grid.as<float>(), 1, grid.count(), &farthest);
    require(farthest < kFarthest, "a finite grid");
    Extent extents[kMostAxes];
    for (int i = 0; i < axes; ++i) {
      require(x.shape[i + 1] < kLongestAxis, "shorter axes");
      const auto size = static_cast<float>(x.shape[i + 1]);
      extents[i] = {size, aligned ? 0 : -0.5F, aligned ? size - 1 : size, x.strides[i + 1], padding};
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
